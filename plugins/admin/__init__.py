"""Retention, backups, backfills, the scheduler's health, and answers to "why": all that the CLI and web UI share."""

from __future__ import annotations

from tinyflow import DagRecord, Engine, RunRecord, RunState, Scheduler, Watcher, hookimpl


@hookimpl
def tinyflow_run_ended(engine: Engine, run: RunRecord) -> None:
    """Pause a DAG that has reached its `max_consecutive_failed_dag_runs`."""
    if run.state != RunState.FAILED:
        return
    for dag in engine.select(DagRecord.select().where(DagRecord.dag_id == run.dag_id)):
        if _has_failed_too_often(engine, dag):
            engine.pause(dag.dag_id)


def _has_failed_too_often(engine: Engine, dag: DagRecord) -> bool:
    limit = dag.details["max_consecutive_failed_dag_runs"]
    if not limit:
        return False
    latest = engine.runs(dag.dag_id, limit=limit)
    return len(latest) == limit and all(run.record.state == RunState.FAILED for run in latest)


@hookimpl
def tinyflow_watcher(scheduler: Scheduler) -> Watcher | None:
    if not scheduler.serves:
        return None
    from tinyflow_plugins.admin.maintenance import Maintenance

    return Maintenance(scheduler)
