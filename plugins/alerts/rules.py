"""The [alerts] settings: what to tell of, and where. A section [alerts.DAG_ID] overrides them for one DAG."""

from __future__ import annotations

import re

from tinyflow import DagRecord, Engine, Settings, did_you_mean
from tinyflow_plugins.admin.options import Options, count, seconds

EVENTS = ("failure", "recovery", "late", "slow")
CHANNELS = ("email", "webhook", "command")
_KEYS = (*CHANNELS, "on", "failures_in_a_row", "quiet_for", "late_after", "slow_after", "log_lines")
_HOME_KEYS = ("heartbeat_url", "heartbeat_every", "timeout")
HEARTBEAT_TOPIC = "heartbeat"


def _events(text: str) -> set[str]:
    if (words := set(text.lower().replace(",", " ").split()) - {"none"}).difference(EVENTS):
        raise ValueError(f"some of {', '.join(EVENTS)}, or to none")
    return words


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://\S+", text, re.IGNORECASE):
        raise ValueError("a URL that starts with https:// or http://")
    return text


class Rules(Options):
    def __init__(self, settings: Settings, dag_id: str = "") -> None:
        super().__init__(settings, *[f"alerts.{dag_id.lower()}"] * bool(dag_id), "alerts")
        self.email: str = self.get("email", default="")
        self.webhook: str = self.get("webhook", _url, "")
        self.command: str = self.get("command", default="")
        # A channel with a mistake in it counts, so that its alerts wait for the correction.
        self.channels = [channel for channel in CHANNELS if self.get(channel)]
        self.on: set[str] = self.get("on", _events, set(EVENTS))
        self.failures_in_a_row: int = self.get("failures_in_a_row", count, 1)
        self.quiet_for: float = self.get("quiet_for", seconds, 0)
        self.late_after: float | None = self.get("late_after", seconds)
        self.slow_after: float | None = self.get("slow_after", seconds)
        self.log_lines: int = self.get("log_lines", lambda text: 0 if text == "0" else count(text), 30)
        self.heartbeat_url: str = self.get("heartbeat_url", _url, "")
        self.heartbeat_every: float = self.get("heartbeat_every", seconds, 60)
        self.timeout: float = self.get("timeout", seconds) or 30


def problems(engine: Engine) -> list[str]:
    """Mistakes in the settings, and what went wrong with the last heartbeat."""
    settings, rules = engine.settings, Rules(engine.settings)
    rules.allow_only(_KEYS + _HOME_KEYS)
    found = rules.problems
    for section in sorted({section for section, _ in settings.options() if section.startswith("alerts.")}):
        dag_id, known = section.removeprefix("alerts."), engine.store.values(DagRecord, "dag_id")
        (own := Options(settings, section)).allow_only(_KEYS)
        found += own.problems + Rules(settings, dag_id).problems
        if known and dag_id not in (names := [name.lower() for (name,) in known]):
            found.append(f"[{section}] names no DAG.{did_you_mean(dag_id, names)}")
    return [*dict.fromkeys(found), *(engine.notes(HEARTBEAT_TOPIC).values() if rules.heartbeat_url else ())]
