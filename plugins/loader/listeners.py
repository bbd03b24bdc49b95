"""Airflow's listener events, delivered through our plugin hooks.

Those for the end of a task or run are callbacks: they run outside the scheduler, and at least once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tinyflow import (
    DAG,
    BaseOperator,
    Change,
    Context,
    Engine,
    Run,
    RunState,
    Settings,
    TaskService,
    TaskState,
    Watcher,
    format_error,
    hookimpl,
    log,
)

_OF_TASKS = {
    "success": "on_task_instance_success",
    "failure": "on_task_instance_failed",
    "retry": "on_task_instance_failed",
    "skipped": "on_task_instance_skipped",
}
_OF_RUNS = {"success": "on_dag_run_success", "failure": "on_dag_run_failed"}
_OF_SCHEDULERS = ("on_dag_run_running", "on_starting", "before_stopping")
EVENTS = frozenset({"on_task_instance_running", *_OF_TASKS.values(), *_OF_RUNS.values(), *_OF_SCHEDULERS})


class Listeners:
    def __init__(self, events: Collection[str], settings: Settings) -> None:
        self.events, self.settings = events, settings

    def tell(self, event: str, **facts: Any) -> None:
        """Call each listener with those of the facts that it names. What it raises changes no outcome."""
        from tinyflow_plugins.operators.python import determine_kwargs

        for listener in self.settings.gather("tinyflow_listeners") if event in self.events else ():
            try:
                if function := getattr(listener, event, None):
                    function(**determine_kwargs(function, (), facts))
            except (Exception, SystemExit) as error:
                log.warning("The listener %s failed:\n%s", event, format_error(error))

    def _of_task(self, event: str, context: Context, previous: TaskState = TaskState.RUNNING) -> None:
        error = context.get("exception")
        self.tell(event, previous_state=previous, task_instance=context["ti"], error=error, session=None)

    def _of_run(self, event: str, context: Context) -> None:
        self.tell(event, dag_run=context["dag_run"], msg=context["reason"])

    @hookimpl
    def tinyflow_before_execute(self, context: Context) -> None:
        self._of_task("on_task_instance_running", context, TaskState.SCHEDULED)

    @hookimpl
    def tinyflow_callbacks(self, owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
        event, tell = (_OF_RUNS.get(kind), self._of_run) if isinstance(owner, DAG) else (_OF_TASKS[kind], self._of_task)
        return [functools.partial(tell, event)] if event and event in self.events else None

    @hookimpl
    def tinyflow_watcher(self, engine: Engine, run: Run | None) -> Watcher | None:
        return _Starts(self, engine, run is None) if any(event in self.events for event in _OF_SCHEDULERS) else None


class _Starts(Watcher):
    def __init__(self, listeners: Listeners, engine: Engine, is_service: bool) -> None:
        self.listeners, self.engine, self.is_service = listeners, engine, is_service
        if is_service:
            listeners.tell("on_starting", component=engine)

    def changed(self, changes: Sequence[Change]) -> None:
        from tinyflow_plugins.runtime.instances import DagRun

        for run in (change.run for change in changes if not change.task_id and change.state == RunState.RUNNING):
            for facts in TaskService(self.engine).ask_runs(run.dag_id, run_id=run.run_id):
                self.listeners.tell("on_dag_run_running", dag_run=DagRun(facts), msg="started")

    def close(self) -> None:
        if self.is_service:
            self.listeners.tell("before_stopping", component=self.engine)
