"""Health, and metrics for Prometheus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from flask import Blueprint, Response
from flask.typing import ResponseReturnValue

from tinyflow_plugins.admin.health import scheduler_health
from tinyflow_plugins.web import reads
from tinyflow_plugins.web.request_args import engine, now
from tinyflow_plugins.web.resources import KINDS

blueprint = Blueprint("monitor", __name__)

# The run of each DAG in a state that was made last. It is one index look-up, however long the history.
_LAST = (
    "SELECT dag.dag_id, {} FROM dag JOIN run ON run.id = "
    "(SELECT max(id) FROM run WHERE state = '{}' AND dag_id = dag.dag_id) WHERE active"
)
_QUERIES = {
    "dag_paused": ("1 if the DAG is paused.", "dag_id", "SELECT dag_id, paused FROM dag WHERE active"),
    "dag_next_run_timestamp_seconds": (
        "When the DAG's next run is due.",
        "dag_id",
        "SELECT dag_id, next_run_after FROM dag WHERE active AND NOT paused",
    ),
    "dag_runs": ("Runs on record.", "state dag_id", "SELECT state, dag_id, count(*) FROM run GROUP BY 1, 2"),
    "dag_last_success_timestamp_seconds": (
        "When the DAG's latest successful run ended.",
        "dag_id",
        _LAST.format("end_date", "success"),
    ),
    "dag_last_failure_timestamp_seconds": (
        "When the DAG's latest failed run ended.",
        "dag_id",
        _LAST.format("end_date", "failed"),
    ),
    "dag_last_success_duration_seconds": (
        "How long the DAG's latest successful run took.",
        "dag_id",
        _LAST.format("end_date - start_date", "success"),
    ),
    "import_errors": ("DAG files that fail to import.", "", "SELECT count(error) FROM file"),
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


@blueprint.get("/api/v2/monitor/health")
@blueprint.get("/api/v1/health")
@blueprint.get("/health")
def health() -> ResponseReturnValue:
    """As in Airflow, the answer is in the body. The scheduler also runs triggers and imports the DAG files."""
    scheduler = scheduler_health(engine)
    status = "healthy" if scheduler.ok else "unhealthy"
    beat = now() - timedelta(seconds=scheduler.silent_for) if scheduler.pid else None
    engine.pools()  # If the database cannot be read, the answer is an error.
    return {"metadatabase": {"status": "healthy"}} | {
        part: {"status": status, f"latest_{part}_heartbeat": beat}
        for part in ("scheduler", "triggerer", "dag_processor")
    }


def _gauge(name: str, meaning: str, labels: str, rows: Iterable[Any]) -> Iterator[str]:
    """Each row is the values of the labels, and then the number."""
    yield f"# HELP tinyflow_{name} {meaning}\n# TYPE tinyflow_{name} gauge\n"
    shape = ",".join(f'{label}="%s"' for label in labels.split())
    shape = f"tinyflow_{name}{f'{{{shape}}}' if shape else ''} %s\n"
    for *values, amount in rows:
        if amount is not None:
            yield shape % (*(value.translate(_ESCAPES) for value in values), amount)


@blueprint.get("/metrics")
def metrics() -> ResponseReturnValue:
    tasks: Counter[tuple[str, str | None]] = Counter()
    for dag_id, _, _, state, amount in reads.unfinished_tasks():
        tasks[dag_id, state] += amount
    pools = KINDS["pools"].show(KINDS["pools"].names())
    gauges: list[tuple[str, str, str, Iterable[Any]]] = [
        ("scheduler_up", "1 if a scheduler is running.", "", [[int(scheduler_health(engine).ok)]]),
        ("tasks", "Task instances under way.", "dag_id state", [(*key, amount) for key, amount in tasks.items()]),
        ("pool_slots", "The pool's size; -1 is no limit.", "pool", [(one["name"], one["slots"]) for one in pools]),
        ("pool_used_slots", "Slots in use.", "pool", [(one["name"], one["occupied_slots"]) for one in pools]),
    ]
    for name, (meaning, labels, sql) in _QUERIES.items():
        gauges.append((name, meaning, labels, engine.store.connection.execute(sql).fetchall()))
    text = "".join(line for gauge in gauges for line in _gauge(*gauge))
    return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")
