"""Alerts that are yet to be delivered. Each is a note, written with the change that caused it and deleted once sent."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from tinyflow import Engine, Json, NoteRecord, RunFacts, current_client
from tinyflow_plugins.alerts.rules import Rules

_TOPIC = "outbox"
LONGEST_WAIT = 3600
_MOST_TEXT = 200_000


class Letter(NamedTuple):
    """One alert on its way through one channel."""

    id: str  # The same in each channel and at each attempt, so that a receiver can tell a repeat.
    channel: str  # "email", "webhook" or "command". Its address is looked up when it is sent.
    event: str
    dag_id: str
    run_id: str
    subject: str
    body: str
    created: float
    to: Sequence[str] = ()  # Who gets a mail, if not those in [alerts] email.
    due: float = 0
    attempts: int = 0
    error: str = ""

    @property
    def key(self) -> str:
        """Keys sort by when they are due, so the index finds the letters to send."""
        return f"{_stamp(self.due)} {_stamp(self.created)} {self.id} {self.channel}"


def _stamp(seconds: float) -> str:
    return f"{seconds:017.6f}"


def _letters(channels: Sequence[str], **alert: Json) -> list[Letter]:
    alert_id = f"{time.time_ns():x}{os.urandom(3).hex()}"
    return [Letter(alert_id, channel, **alert) for channel in channels]


def post(engine: Engine, event: str, dag_id: str, run_id: str, subject: str, body: str) -> None:
    """Queue an alert on each of a DAG's channels. The text must be masked already."""
    alert = {"event": event, "dag_id": dag_id, "run_id": run_id, "subject": subject, "body": body}
    for letter in _letters(Rules(engine.settings, dag_id).channels, created=engine.clock(), **alert):
        engine.set_note(_TOPIC, letter.key, letter._asdict())


def send_alert(subject: str, body: str = "", *, to: str | Sequence[str] | None = None) -> None:
    """From a task or a callback: queue plain text for the channels in [alerts], or as a mail `to` these addresses.

    It is on disk when this returns, with secrets masked. It is retried until it is sent, and shows in status meanwhile.
    """
    from tinyflow_plugins.connections.sensitive import masked

    client = current_client()
    run = client.runner.request.run if client.runner else RunFacts(0, "", "")
    subject, body = masked(subject), masked(body)
    if len(body) > _MOST_TEXT:
        body = f"[... {len(body) - _MOST_TEXT:,} characters left out ...]\n{body[-_MOST_TEXT:]}"
    addresses = [one.strip() for one in ([to] if isinstance(to, str) else to or ()) if one.strip(", \t\n")]
    # With no channel, it waits as an undeliverable mail, where status shows it.
    channels = (
        ["email"] * bool(addresses) if to is not None else Rules(client.settings, run.dag_id).channels or ["email"]
    )
    alert = {"event": "message", "dag_id": run.dag_id, "run_id": run.run_id, "subject": " ".join(subject.split())}
    for letter in _letters(channels, body=body, created=time.time(), to=addresses, **alert):
        client.request("note_set", topic=_TOPIC, key=letter.key, value=letter._asdict())


def letters(engine: Engine) -> list[Letter]:
    """Every letter, oldest first and without its body."""
    names = [name for name in Letter._fields if name not in ("body", "to")]
    columns = ", ".join(f"json_extract(value, '$.{name}')" for name in names)
    rows = engine.store.connection.execute(f"SELECT {columns} FROM note WHERE topic = ?", [_TOPIC]).fetchall()
    return sorted((Letter(body="", **dict(zip(names, row, strict=True))) for row in rows), key=lambda one: one.created)


def due_keys(engine: Engine) -> list[str]:
    """The letters to send now. One that is due later than any wait can make it was put off before a clock step."""
    query, now = "SELECT key FROM note WHERE topic = ? AND key {} ?", engine.clock()
    bounds = [_TOPIC, _stamp(now + 0.001), _TOPIC, _stamp(now + 2 * LONGEST_WAIT)]
    rows = engine.store.connection.execute(f"{query.format('<')} UNION ALL {query.format('>')}", bounds)
    return sorted(key for (key,) in rows.fetchall())


def fetch(engine: Engine, key: str) -> Letter | None:
    return next((Letter(**value) for value in engine.notes(_TOPIC, key).values()), None)


def settle(engine: Engine, letter: Letter, again: Letter | None = None) -> None:
    """Take a letter out, and put its next attempt in, unless it has been dropped meanwhile."""
    with engine.store.write():
        if engine.store.delete(NoteRecord, topic=_TOPIC, key=letter.key) and again:
            engine.set_note(_TOPIC, again.key, again._asdict())


def drop_undelivered(engine: Engine, before: float = math.inf) -> int:
    with engine.store.write():
        query = "DELETE FROM note WHERE topic = ? AND json_extract(value, '$.created') < ?"
        return engine.store.connection.execute(query, [_TOPIC, before]).rowcount


def make_due(engine: Engine) -> None:
    """End the wait of every letter that has been put off."""
    keys = engine.store.values(NoteRecord, "key", topic=_TOPIC)
    if waiting := [key for (key,) in keys if not key.startswith(_stamp(0))]:
        with engine.store.write():
            for letter in filter(None, (fetch(engine, key) for key in waiting)):
                settle(engine, letter, letter._replace(due=0))
