"""What the side panel says of the selected run or task."""

from __future__ import annotations

import json
from typing import Any

from tinyflow import FINISHED, LogRecord, Run, RunState, TaskRecord, TaskState
from tinyflow_plugins.admin.why import why_run, why_task
from tinyflow_plugins.web import reads, schemas
from tinyflow_plugins.web.redaction import hidden
from tinyflow_plugins.web.request_args import engine, number
from tinyflow_plugins.web.url_state import Place

_INSTANCES = 100
_LONGEST_VALUE = 20_000


def _tasks(run: Run, *conditions: Any) -> Any:
    return TaskRecord.select().where(TaskRecord.run == run.record.id, *conditions)


def of_run(run: Run) -> dict[str, Any]:
    notable = TaskRecord.state.in_(["failed", "running", "up_for_retry", "deferred", "up_for_reschedule"])
    callbacks = LogRecord.select(LogRecord.size).where(LogRecord.run == run.record.id, LogRecord.task_id == "")
    return {
        "kind": "run",
        "counts": reads.total(reads.state_counts(run.record).values()),
        "notable": engine.select(_tasks(run, notable).order_by(TaskRecord.state).limit(8)),
        "why": why_run(run) if run.record.state == RunState.QUEUED else [],
        "conf": run.record.conf and readable(json.dumps(hidden(run.record.conf))),
        "note": schemas.note(run.record),
        "has_log": bool(reads.tuples(callbacks.limit(1))),
    }


def of_task(run: Run, task_id: str, place: Place) -> dict[str, Any]:
    index = -1 if place.map_index is None else place.map_index
    node = run.graph.nodes.get(task_id)
    if not (task := engine.store.get(TaskRecord, run=run.record.id, task_id=task_id, map_index=index)):
        instances = _tasks(run, TaskRecord.task_id == task_id).order_by(TaskRecord.map_index)
        offset = number("instances", 0)
        return {
            "kind": "mapped" if index < 0 and reads.count(instances) else "absent",
            "node": node,
            "counts": reads.state_counts(run.record)[task_id],
            "instances": engine.select(instances.offset(offset).limit(_INSTANCES)),
            "offset": offset,
            "size": _INSTANCES,
        }
    tries, wanted = run.tries(task_id, index), number("try", 0)
    tab = place.tab if place.tab in ("templates", "xcoms", "details") else "log"
    idle = task.state not in FINISHED and task.state != TaskState.RUNNING
    passed_over = task.state in (TaskState.SKIPPED, TaskState.UPSTREAM_FAILED) and not task.start_date
    return {
        "kind": "task",
        "node": node,
        "task": task,
        "tries": tries,
        "shown": next((one for one in tries if one.try_number == wanted), tries[-1] if tries else task),
        "tab": tab,
        "why": why_task(run, task_id, index)[1:] if node and (idle or passed_over) else [],
        "xcoms": _xcoms(run, task) if tab == "xcoms" else {},
    }


def _xcoms(run: Run, task: TaskRecord) -> dict[str, str]:
    return {key: readable(text, key) for key, text in run.xcoms(task.task_id, task.map_index).items()}


def readable(text: str, name: str = "") -> str:
    """JSON text laid out to be read, without its secrets, and cut short if it is long."""
    if len(text) > 50 * _LONGEST_VALUE:
        return f"{len(text):,} characters of JSON: too long to show here. The REST API has it."
    text = json.dumps(hidden(json.loads(text), name), indent=2, ensure_ascii=False)
    return text[:_LONGEST_VALUE] + f"\n… and {len(text) - _LONGEST_VALUE:,} more characters" * (
        len(text) > _LONGEST_VALUE
    )
