"""The web UI and the REST API."""

from __future__ import annotations

from collections.abc import Iterable

from tinyflow import Settings, hookimpl

COMMANDS = {"webserver": "web.commands:webserver", "standalone": "web.commands:standalone"}


@hookimpl
def tinyflow_secrets(settings: Settings) -> Iterable[str]:
    """A task that prints its environment must not put the token in a log."""
    return filter(None, [settings.get("webserver", "token")])
