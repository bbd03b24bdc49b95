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
    TaskState,
    Watcher,
    format_error,
    hookimpl,
    log,
)

_TASK_EVENTS = {
    "success": "on_task_instance_success",
    "failure": "on_task_instance_failed",
    "retry": "on_task_instance_failed",
    "skipped": "on_task_instance_skipped",
}
_RUN_EVENTS = {"success": "on_dag_run_success", "failure": "on_dag_run_failed"}
_SCHEDULER_EVENTS = ("on_dag_run_running", "on_starting", "before_stopping")
EVENTS = frozenset({"on_task_instance_running", *_TASK_EVENTS.values(), *_RUN_EVENTS.values(), *_SCHEDULER_EVENTS})


class Listeners:
    """The plugin that calls other plugins' listeners. `events` are those that at least one of them takes."""

    def __init__(self, events: Collection[str], settings: Settings) -> None:
        self.events = events
        self.settings = settings

    def notify(self, event: str, **arguments: Any) -> None:
        """Call each listener with those of the arguments that it names. What it raises changes no outcome."""
        from tinyflow_plugins.operators.python import determine_kwargs

        if event not in self.events:
            return
        for listener in self.settings.gather("tinyflow_listeners"):
            try:
                function = getattr(listener, event, None)
                if function:
                    function(**determine_kwargs(function, (), arguments))
            except (Exception, SystemExit) as error:
                log.warning("The listener %s failed:\n%s", event, format_error(error))

    def _notify_of_task(self, event: str, context: Context, previous: TaskState = TaskState.RUNNING) -> None:
        error = context.get("exception")
        self.notify(event, previous_state=previous, task_instance=context["ti"], error=error, session=None)

    def _notify_of_run(self, event: str, context: Context) -> None:
        self.notify(event, dag_run=context["dag_run"], msg=context["reason"])

    @hookimpl
    def tinyflow_before_execute(self, context: Context) -> None:
        self._notify_of_task("on_task_instance_running", context, TaskState.SCHEDULED)

    @hookimpl
    def tinyflow_callbacks(self, owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
        if isinstance(owner, DAG):
            event = _RUN_EVENTS.get(kind)
            notify = self._notify_of_run
        else:
            event = _TASK_EVENTS[kind]
            notify = self._notify_of_task
        if event is None or event not in self.events:
            return None
        return [functools.partial(notify, event)]

    @hookimpl
    def tinyflow_watcher(self, engine: Engine, run: Run | None) -> Watcher | None:
        if not any(event in self.events for event in _SCHEDULER_EVENTS):
            return None
        return _SchedulerEvents(self, engine, is_service=run is None)


class _SchedulerEvents(Watcher):
    """Tells the listeners when a run starts, and when a scheduler that is a service starts and stops."""

    def __init__(self, listeners: Listeners, engine: Engine, is_service: bool) -> None:
        self.listeners = listeners
        self.engine = engine
        self.is_service = is_service
        if is_service:
            listeners.notify("on_starting", component=engine)

    def changed(self, changes: Sequence[Change]) -> None:
        from tinyflow_plugins.runtime.instances import DagRun

        for change in changes:
            if change.task_id or change.state != RunState.RUNNING:
                continue
            run = change.run
            for stored in self.engine.runs(run.dag_id, run_id=run.run_id):
                self.listeners.notify("on_dag_run_running", dag_run=DagRun(stored.facts()._asdict()), msg="started")

    def close(self) -> None:
        if self.is_service:
            self.listeners.notify("before_stopping", component=self.engine)
