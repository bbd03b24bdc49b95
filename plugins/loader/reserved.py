"""The names that tinyflow has itself, and that a third-party plugin therefore cannot give."""

from __future__ import annotations

import tinyflow
from tinyflow_plugins.runtime.macros import Macros

# The command line's own commands. It is a higher layer than the loader, so it cannot be asked.
COMMANDS = frozenset(
    "alerts assets backfill celery check completion config connections crontab dags db info init jobs plugins pools "
    "providers remote scheduler service status tasks variables version why".split()
)


def reserved_names(hook: str) -> set[str]:
    """The names that are taken where this plugin hook's would go."""
    if hook == "tinyflow_macros":
        return {*vars(Macros), "json", "time", "uuid", "yaml", "dateutil"}
    if hook == "tinyflow_commands":
        return _commands()
    if hook == "tinyflow_executors":
        return {"local", "sequential"} | _given_by_bundled_plugins(hook)
    if hook == "tinyflow_task_decorators":
        return {"run_if", "skip_if"} | _given_by_bundled_plugins(hook)
    return _importable_names()


def _commands() -> set[str]:
    names = set(COMMANDS)
    for module in tinyflow.bundled_modules():
        names.update(getattr(module, "COMMANDS", {}))
    return names


def _given_by_bundled_plugins(hook: str) -> set[str]:
    names: set[str] = set()
    for module in tinyflow.bundled_modules():
        implementation = getattr(module, hook, None)
        if implementation:
            names.update(implementation())
    return names


def _importable_names() -> set[str]:
    names = set(tinyflow.__all__)
    for module in tinyflow.bundled_modules():
        for listed in getattr(module, "NAMES", {}).values():
            names.update(listed.split())
    return names
