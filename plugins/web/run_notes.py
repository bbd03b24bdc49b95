"""The note that a user can attach to a run through the REST API."""

from __future__ import annotations

from tinyflow import RunRecord
from tinyflow_plugins.web.request_args import engine

_TOPIC = "run-note"


def note_key(run: RunRecord) -> str:
    return f"{run.dag_id} {run.run_id} {run.id}"


def get_note(run: RunRecord) -> str | None:
    key = note_key(run)
    return engine.notes(_TOPIC, key).get(key)


def set_note(run: RunRecord, text: str | None) -> None:
    """Store a run's note, or with None delete it."""
    engine.set_note(_TOPIC, note_key(run), text)
