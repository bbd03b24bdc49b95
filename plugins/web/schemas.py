"""Our records in the shapes of Airflow's REST API."""

from __future__ import annotations

import uuid

from tinyflow import (
    DagRecord,
    FileRecord,
    Json,
    RunRecord,
    Schedule,
    TaskRecord,
    TaskSpec,
    TickTimetable,
    TryRecord,
    from_timestamp,
)
from tinyflow_plugins.web import reads
from tinyflow_plugins.web.formatting import schedule_in_words
from tinyflow_plugins.web.redaction import hidden
from tinyflow_plugins.web.request_args import engine

Shape = dict[str, Json]
_RUN_TYPES = {"dataset_triggered": "asset_triggered"}


def _name_of(dag_id: str) -> Shape:
    name = engine.store.connection.execute(
        "SELECT json_extract(details, '$.dag_display_name') FROM dag WHERE dag_id = ?", [dag_id]
    ).fetchone()
    return {"dag_id": dag_id, "dag_display_name": (name and name[0]) or dag_id}


def dag(record: DagRecord) -> Shape:
    details, name = record.details, _name_of(record.dag_id)
    file = record.file and engine.store.get(FileRecord, path=record.file)
    folder, nodes = engine.settings.folder("dags_folder"), engine.graph(record).nodes.values()
    periodic = not details["timetable"] or isinstance(Schedule(record).timetable, TickTimetable)
    same = ("description", "owners", "max_active_runs", "max_active_tasks")
    return name | {
        **{key: details[key] for key in same},
        "is_paused": record.paused,
        "is_stale": not record.active,
        "last_parsed_time": file.parsed_at if file else None,
        "has_import_errors": bool(file and file.error),
        "bundle_name": "dags-folder" if file else None,
        "fileloc": record.fileloc,
        "relative_fileloc": record.fileloc.removeprefix(f"{folder}/"),
        "file_token": record.source or "",
        "timetable_summary": None if details["schedule"] == "None" else details["schedule"],
        "timetable_description": schedule_in_words(details),
        "timetable_partitioned": False,
        "timetable_periodic": periodic,
        "is_backfillable": periodic,
        "tags": [name | {"name": tag} for tag in details["tags"]],
        "max_consecutive_failed_dag_runs": details["max_consecutive_failed_dag_runs"] or 0,
        "has_task_concurrency_limits": any(
            one.max_active_tis_per_dag or one.max_active_tis_per_dagrun for one in nodes
        ),
        "next_dagrun_logical_date": record.next_start,
        "next_dagrun_data_interval_start": record.next_start,
        "next_dagrun_data_interval_end": record.next_end,
        "next_dagrun_run_after": record.next_run_after,
    }


def dag_details(record: DagRecord) -> Shape:
    details, timeout = record.details, engine.graph(record).timeout
    return dag(record) | {
        **{key: details[key] for key in ("catchup", "doc_md", "timezone")},
        **{key: details[key] and from_timestamp(details[key]) for key in ("start_date", "end_date")},
        "concurrency": details["max_active_tasks"],
        "dag_run_timeout": timeout and f"PT{timeout:.0f}S",
        "asset_expression": details["assets"],
        "is_paused_upon_creation": details["paused_at_creation"],
        "render_template_as_native_obj": bool(details.get("render_template_as_native_obj")),
        "params": {
            name: {"value": hidden(one.get("default"), name), "description": one["description"]}
            | {"schema": one["schema"]}
            for name, one in details["params"].items()
        },
    }


def run(record: RunRecord) -> Shape:
    same = "state logical_date data_interval_start data_interval_end run_after queued_at start_date end_date".split()
    return _name_of(record.dag_id) | {
        **{key: getattr(record, key) for key in same},
        "dag_run_id": record.run_id,
        "run_type": _RUN_TYPES.get(record.run_type, record.run_type),
        "duration": reads.seconds(record) if record.end_date else None,
        "conf": hidden(record.conf),
        "note": note(record),
        "dag_versions": [],
    }


def note(record: RunRecord) -> Json:
    return next(iter(engine.notes("run-note", note_key(record)).values()), None)


def note_key(record: RunRecord) -> str:
    return f"{record.dag_id} {record.run_id} {record.id}"


def run_of_version_1(record: RunRecord) -> Shape:
    by_hand = record.run_type in ("manual", "operator_triggered")
    kind = "manual" if by_hand else record.run_type.replace("asset", "dataset")
    shape = run(record) | {"execution_date": record.logical_date, "external_trigger": by_hand, "run_type": kind}
    newer = ("dag_display_name", "dag_versions", "duration", "queued_at", "run_after")
    return {name: value for name, value in shape.items() if name not in newer}


def _node(record: RunRecord, task_id: str) -> TaskSpec:
    return engine.graph(record).nodes.get(task_id) or TaskSpec({"task_id": task_id, "operator": None})


def _of_task(record: RunRecord, task_id: str, map_index: int) -> Shape:
    return _name_of(record.dag_id) | {
        "task_id": task_id,
        "task_display_name": _node(record, task_id).task_display_name or task_id,
        "map_index": map_index,
        "logical_date": record.logical_date,
        "run_after": record.run_after,
    }


def task_instance(record: RunRecord, task: TaskRecord | TryRecord) -> Shape:
    node = _node(record, task.task_id)
    return _of_task(record, task.task_id, task.map_index) | {
        **{key: getattr(task, key) for key in ("state", "try_number", "start_date", "end_date")},
        **{key: getattr(node, key) for key in ("pool", "pool_slots", "queue", "executor", "operator")},
        "id": uuid.uuid5(uuid.NAMESPACE_URL, f"{record.dag_id}/{record.run_id}/{task.label}/{task.try_number}"),
        "dag_run_id": record.run_id,
        "duration": reads.seconds(task) if task.end_date else None,
        "max_tries": getattr(task, "max_tries", node.retries),
        "priority_weight": node.priority,
        "operator_name": node.operator,
        "queued_when": task.queued_at,
        "executor_config": "{}",
        "rendered_fields": task.rendered or {},
        "rendered_map_index": str(task.map_index) if task.map_index >= 0 else None,
    }


def xcom(record: RunRecord, task: TaskRecord, key: str) -> Shape:
    """The time of a push is not kept, so `timestamp` is that of its try."""
    at = task.end_date or task.start_date or record.queued_at
    return _of_task(record, task.task_id, task.map_index) | {"key": key, "run_id": record.run_id, "timestamp": at}


def task(node: TaskSpec) -> Shape:
    same = "task_id owner trigger_rule depends_on_past wait_for_downstream retries queue pool pool_slots doc_md"
    return {key: getattr(node, key) for key in [*same.split(), "priority_weight", "weight_rule"]} | {
        "task_display_name": node.task_display_name or node.task_id,
        "operator_name": node.operator,
        "downstream_task_ids": node.downstream,
        "is_mapped": node.size is not None,
        "retry_exponential_backoff": 2.0
        if node.retry_exponential_backoff is True
        else float(node.retry_exponential_backoff),
        "extra_links": [],
    }
