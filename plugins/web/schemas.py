"""Our records as the JSON objects of Airflow's REST API."""

from __future__ import annotations

import uuid
import zlib
from datetime import datetime

from flask import g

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
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.formatting import schedule_in_words
from tinyflow_plugins.web.redaction import redact
from tinyflow_plugins.web.request_args import engine
from tinyflow_plugins.web.run_notes import get_note

JsonObject = dict[str, Json]

_BUNDLE_NAME = "dags-folder"
_RUN_TYPES = {"dataset_triggered": "asset_triggered"}
_NOT_IN_VERSION_1 = ("dag_display_name", "dag_versions", "duration", "queued_at", "run_after")


def _dag_names(dag_id: str) -> JsonObject:
    """A DAG's id and display name. The name is read once in a request, as each entry of a list repeats it."""
    names: dict[str, str] = g.setdefault("dag_display_names", {})
    if dag_id not in names:
        query = DagRecord.select(queries.dag_detail("dag_display_name").alias("name"))
        row = queries.first(query.where(DagRecord.dag_id == dag_id))
        names[dag_id] = row.name if row and row.name else dag_id
    return {"dag_id": dag_id, "dag_display_name": names[dag_id]}


def _optional_date(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else from_timestamp(timestamp)


def _final_duration(record: RunRecord | TaskRecord | TryRecord) -> float | None:
    return queries.elapsed_seconds(record) if record.end_date else None


def dag(record: DagRecord) -> JsonObject:
    details = record.details
    names = {"dag_id": record.dag_id, "dag_display_name": details["dag_display_name"] or record.dag_id}
    file = None
    if record.file:
        file = queries.first(
            FileRecord.select(FileRecord.parsed_at, FileRecord.error).where(FileRecord.path == record.file)
        )
    folder = engine.settings.folder("dags_folder")
    nodes = engine.graph(record).nodes.values()
    has_task_limits = any(node.max_active_tis_per_dag or node.max_active_tis_per_dagrun for node in nodes)
    is_periodic = not details["timetable"] or isinstance(Schedule(record).timetable, TickTimetable)
    return {
        **names,
        "description": details["description"],
        "owners": details["owners"],
        "max_active_runs": details["max_active_runs"],
        "max_active_tasks": details["max_active_tasks"],
        "is_paused": record.paused,
        "is_stale": not record.active,
        "last_parsed_time": file.parsed_at if file else None,
        "has_import_errors": bool(file and file.error),
        "bundle_name": _BUNDLE_NAME if file else None,
        "fileloc": record.fileloc,
        "relative_fileloc": record.fileloc.removeprefix(f"{folder}/"),
        "file_token": record.source or "",
        "timetable_summary": None if details["schedule"] == "None" else details["schedule"],
        "timetable_description": schedule_in_words(details),
        "timetable_partitioned": False,
        "timetable_periodic": is_periodic,
        "is_backfillable": is_periodic,
        "tags": [{**names, "name": tag} for tag in details["tags"]],
        "max_consecutive_failed_dag_runs": details["max_consecutive_failed_dag_runs"] or 0,
        "has_task_concurrency_limits": has_task_limits,
        "next_dagrun_logical_date": record.next_start,
        "next_dagrun_data_interval_start": record.next_start,
        "next_dagrun_data_interval_end": record.next_end,
        "next_dagrun_run_after": record.next_run_after,
    }


def _param(name: str, stored: JsonObject) -> JsonObject:
    return {
        "value": redact(stored.get("default"), name),
        "description": stored["description"],
        "schema": stored["schema"],
    }


def dag_details(record: DagRecord) -> JsonObject:
    details = record.details
    timeout = engine.graph(record).timeout
    return {
        **dag(record),
        "catchup": details["catchup"],
        "doc_md": details["doc_md"],
        "timezone": details["timezone"],
        "start_date": _optional_date(details["start_date"]),
        "end_date": _optional_date(details["end_date"]),
        "concurrency": details["max_active_tasks"],
        "dag_run_timeout": f"PT{timeout:.0f}S" if timeout else None,
        "asset_expression": details["assets"],
        "is_paused_upon_creation": details["paused_at_creation"],
        "render_template_as_native_obj": bool(details.get("render_template_as_native_obj")),
        "params": {name: _param(name, stored) for name, stored in details["params"].items()},
    }


def run(record: RunRecord) -> JsonObject:
    return {
        **_dag_names(record.dag_id),
        "state": record.state,
        "logical_date": record.logical_date,
        "data_interval_start": record.data_interval_start,
        "data_interval_end": record.data_interval_end,
        "run_after": record.run_after,
        "queued_at": record.queued_at,
        "start_date": record.start_date,
        "end_date": record.end_date,
        "dag_run_id": record.run_id,
        "run_type": _RUN_TYPES.get(record.run_type, record.run_type),
        "duration": _final_duration(record),
        "conf": redact(record.conf),  # Never `Run.conf`, which has the secrets in it.
        "note": get_note(record),
        "dag_versions": [],
    }


def run_v1(record: RunRecord) -> JsonObject:
    """A run as version 1 of the API has it."""
    fields = {name: value for name, value in run(record).items() if name not in _NOT_IN_VERSION_1}
    is_external = record.run_type in ("manual", "operator_triggered")
    return {
        **fields,
        "execution_date": record.logical_date,
        "external_trigger": is_external,
        "run_type": "manual" if is_external else record.run_type.replace("asset", "dataset"),
    }


def _node(record: RunRecord, task_id: str) -> TaskSpec:
    """A task of a run's graph, or a stand-in with default values if it has been removed."""
    nodes = engine.graph(record).nodes
    if task_id in nodes:
        return nodes[task_id]
    return TaskSpec({"task_id": task_id, "operator": ""})


def _instance_names(record: RunRecord, task: TaskRecord | TryRecord) -> JsonObject:
    """The fields that say which task instance something belongs to."""
    return {
        **_dag_names(record.dag_id),
        "task_id": task.task_id,
        "task_display_name": _node(record, task.task_id).task_display_name or task.task_id,
        "map_index": task.map_index,
        "logical_date": record.logical_date,
        "run_after": record.run_after,
    }


def task_instance(record: RunRecord, task: TaskRecord | TryRecord) -> JsonObject:
    node = _node(record, task.task_id)
    operator = node.operator or None
    return {
        **_instance_names(record, task),
        "state": task.state,
        "try_number": task.try_number,
        "start_date": task.start_date,
        "end_date": task.end_date,
        "pool": node.pool,
        "pool_slots": node.pool_slots,
        "queue": node.queue,
        "executor": node.executor,
        "operator": operator,
        "id": uuid.uuid5(uuid.NAMESPACE_URL, f"{record.dag_id}/{record.run_id}/{task.label}/{task.try_number}"),
        "dag_run_id": record.run_id,
        "duration": _final_duration(task),
        "max_tries": task.max_tries if isinstance(task, TaskRecord) else node.retries,
        "priority_weight": node.priority,
        "operator_name": operator,
        "queued_when": task.queued_at,
        "executor_config": "{}",
        "rendered_fields": task.rendered or {},
        "rendered_map_index": str(task.map_index) if task.map_index >= 0 else None,
    }


def xcom(record: RunRecord, task: TaskRecord, key: str) -> JsonObject:
    """An XCom without its value. The time of a push is not stored, so `timestamp` is that of its try."""
    timestamp = task.end_date or task.start_date or record.queued_at
    return {**_instance_names(record, task), "key": key, "run_id": record.run_id, "timestamp": timestamp}


def task(node: TaskSpec) -> JsonObject:
    backoff = node.retry_exponential_backoff
    return {
        "task_id": node.task_id,
        "owner": node.owner,
        "trigger_rule": node.trigger_rule,
        "depends_on_past": node.depends_on_past,
        "wait_for_downstream": node.wait_for_downstream,
        "retries": node.retries,
        "queue": node.queue,
        "pool": node.pool,
        "pool_slots": node.pool_slots,
        "doc_md": node.doc_md,
        "priority_weight": node.priority_weight,
        "weight_rule": node.weight_rule,
        "task_display_name": node.task_display_name or node.task_id,
        "operator_name": node.operator,
        "downstream_task_ids": node.downstream,
        "is_mapped": node.size is not None,
        "retry_exponential_backoff": 2.0 if backoff is True else float(backoff),
        "extra_links": [],
    }


def import_error(file: FileRecord) -> JsonObject:
    return {
        "import_error_id": zlib.crc32(file.path.encode()),
        "filename": file.path,
        "stack_trace": file.error,
        "timestamp": file.parsed_at,
        "bundle_name": _BUNDLE_NAME,
    }
