"""Waiting for a task, a group or a run of another DAG."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

from tinyflow import (
    AirflowException,
    AirflowNotFoundException,
    AirflowSkipException,
    Context,
    RunState,
    TaskState,
    current_client,
    reach,
)
from tinyflow_plugins.operators.empty import EmptyOperator
from tinyflow_plugins.operators.python import determine_kwargs
from tinyflow_plugins.runtime.instances import DagRun
from tinyflow_plugins.sensors.base import DeferrableSensor
from tinyflow_plugins.sensors.times import TimeDeltaTrigger


class ExternalTaskSensor(DeferrableSensor):
    """Looks at the other DAG's run with the same logical date, or the dates that the delta or function gives."""

    template_fields: Sequence[str] = (
        "external_dag_id",
        "external_task_id",
        "external_task_ids",
        "external_task_group_id",
    )

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        allowed_states: Collection[str] | None = None,
        skipped_states: Collection[str] | None = None,
        failed_states: Collection[str] | None = None,
        execution_delta: timedelta | None = None,
        execution_date_fn: Callable[..., Any] | None = None,
        check_existence: bool = False,
        poll_interval: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_dag_id, self.external_task_group_id = external_dag_id, external_task_group_id
        self.external_task_id, self.external_task_ids = external_task_id, external_task_ids
        self.allowed_states = list(allowed_states or ["success"])
        self.skipped_states, self.failed_states = list(skipped_states or ()), list(failed_states or ())
        self.execution_delta, self.execution_date_fn = execution_delta, execution_date_fn
        self.check_existence, self.poll_interval = check_existence, poll_interval or min(self.poke_interval, 10)
        targets = sum(map(bool, (external_task_id, external_task_ids, external_task_group_id)))
        states = self.allowed_states + self.skipped_states + self.failed_states
        if targets > 1 or (execution_delta is not None and execution_date_fn):
            raise ValueError(
                f"Task {self.task_id!r}: give one kind of target, and one way to find its date, not several."
            )
        if len(set(states)) < len(states) or not {*states} <= {None, *(TaskState if targets else RunState)}:
            raise ValueError(
                f"Task {self.task_id!r}: {states} must be different states of a {'task' if targets else 'run'}."
            )

    def _dates(self, context: Context) -> list[datetime]:
        date = context.get("logical_date") or context["dag_run"].run_after
        if not self.execution_date_fn:
            return [date - (self.execution_delta or timedelta())]
        offered = {name: context[name] for name in context if name not in ("logical_date", "execution_date")}
        dates = self.execution_date_fn(date, **determine_kwargs(self.execution_date_fn, [date], offered))
        return dates if isinstance(dates, list) else [dates]

    def _task_ids(self) -> Collection[str] | None:
        """The tasks to look at, or None for the run itself."""
        named = [self.external_task_id] if self.external_task_id else self.external_task_ids
        if not (self.check_existence or self.external_task_group_id):
            return named or None
        try:
            dag = current_client().request("dag", dag_id=self.external_dag_id)
        except AirflowNotFoundException:
            if self.check_existence:
                raise
            return []
        if group := self.external_task_group_id:
            inside = {group} | reach(
                [group], lambda one: [name for name, parent in dag["groups"].items() if parent == one]
            )
            named = [task_id for task_id, parent in dag["tasks"].items() if parent in inside]
        missing = [name for name in named or () if name not in dag["tasks"]] or ([group] if group and not named else [])
        if self.check_existence and missing:
            raise AirflowException(f"DAG {self.external_dag_id!r} has no task or group {missing[0]!r}.")
        return named if named or group else None

    def poke(self, context: Context) -> bool:
        dates, task_ids = self._dates(context), self._task_ids()
        runs = DagRun.find(self.external_dag_id, logical_date=dates) if dates else []
        if task_ids is None:
            states: list[Any] = [run.state for run in runs]
            complete = len(runs) == len(set(dates))
        else:
            tasks = [one for run in runs for one in run.get_task_instances() if one.task_id in task_ids]
            states = [one.state for one in tasks if one.state != TaskState.REMOVED]
            complete = len({(one.run_id, one.task_id) for one in tasks}) == len(set(dates)) * max(len(task_ids), 1)
        target = f"{', '.join(task_ids or ['the run'])} of DAG {self.external_dag_id}"
        if found := [state for state in states if state in self.failed_states]:
            raise (AirflowSkipException if self.soft_fail else AirflowException)(f"Found {target} {found[0]}.")
        if found := [state for state in states if state in self.skipped_states]:
            raise AirflowSkipException(f"Found {target} {found[0]}.")
        if not (done := complete and all(state in self.allowed_states for state in states)):
            self.log.info("Waiting for %s at %s.", target, ", ".join(date.isoformat() for date in dates))
        return done

    def trigger(self, context: Context) -> TimeDeltaTrigger:
        return TimeDeltaTrigger(timedelta(seconds=self.poll_interval))


class ExternalTaskMarker(EmptyOperator):
    """Shows that a task of another DAG depends on this one. Clearing this task does not clear that one."""

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str,
        execution_date: Any = None,
        logical_date: Any = None,
        recursion_depth: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_dag_id, self.external_task_id = external_dag_id, external_task_id
