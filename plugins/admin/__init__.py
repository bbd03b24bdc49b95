"""Retention, backups, backfills, the scheduler's health, and answers to "why": all that the CLI and web UI share."""

from __future__ import annotations

from tinyflow import DagRecord, Engine, RunRecord, RunState, Scheduler, Watcher, hookimpl


@hookimpl
def tinyflow_run_ended(engine: Engine, run: RunRecord) -> None:
    """Pause a DAG that has reached its `max_consecutive_failed_dag_runs`."""
    dag = engine.store.get(DagRecord, dag_id=run.dag_id) if run.state == RunState.FAILED else None
    limit = dag.details["max_consecutive_failed_dag_runs"] if dag else 0
    if limit and [one.record.state for one in engine.runs(run.dag_id, limit=limit)] == [RunState.FAILED] * limit:
        engine.pause(run.dag_id)


@hookimpl
def tinyflow_watcher(scheduler: Scheduler) -> Watcher | None:
    if not scheduler.serves:
        return None
    from tinyflow_plugins.admin.maintenance import Caretaker

    return Caretaker(scheduler)
