"""`tinyflow plugins`."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import click

import tinyflow
from tinyflow import Settings
from tinyflow_plugins.cli.common import is_data, note, output_option, show
from tinyflow_plugins.loader.examine import HOOKS
from tinyflow_plugins.loader.registration import Plugin, ProblemReporter, find_plugins
from tinyflow_plugins.loader.sources import find_sources


class _Row(NamedTuple):
    name: str
    source: str
    status: str
    gives: Mapping[str, Collection[str]]  # The names of each kind.
    problems: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def for_output(self, output: str) -> dict[str, Any]:
        gives = {kind: list(names) for kind, names in self.gives.items() if names}
        row = self._asdict()
        row["gives"] = gives if is_data(output) else _as_text(gives)
        row["problems"] = list(self.problems)
        row["ignored"] = list(self.ignored)
        return row


def _as_text(gives: Mapping[str, Sequence[str]]) -> str:
    lines = [f"{kind}: {', '.join(names)}" for kind, names in gives.items()]
    return "\n".join(textwrap.fill(line, 60, subsequent_indent="  ") for line in lines)


def _status(plugin: Plugin) -> str:
    if plugin.verdict.error:
        return "broken"
    return "faulty" if plugin.problems else "ok"


def _third_party_row(plugin: Plugin) -> _Row:
    origin = plugin.source.package or "the home"
    return _Row(plugin.source.name, origin, _status(plugin), plugin.gives, plugin.problems, plugin.verdict.ignored)


def _bundled_row(module: ModuleType) -> _Row:
    gives = {
        "names": " ".join(getattr(module, "NAMES", {}).values()).split(),
        "commands": getattr(module, "COMMANDS", ()),
        "plugin hooks": [hook for hook in HOOKS if hasattr(module, hook)],
    }
    return _Row(module.__name__, f"tinyflow {tinyflow.__version__}", "ok", gives)


def _is_worth_listing(plugin: Plugin) -> bool:
    """False for a file that is only a module for DAGs to import."""
    return bool(plugin.source.package or plugin.gives or plugin.problems or plugin.verdict.ignored)


@click.command()
@click.option("-a", "--all", "with_bundled", is_flag=True, help="List the bundled plugins too.")
@output_option
def plugins(with_bundled: bool, output: str) -> int:
    """List the plugins and what each gives. The exit status is 1 if any has a problem."""
    settings = Settings()
    tried = find_plugins(find_sources(settings, every_file=True), settings, retry_failed=True)
    found = [plugin for plugin in tried if _is_worth_listing(plugin)]
    rows = [_third_party_row(plugin) for plugin in found]
    if with_bundled:
        rows += [_bundled_row(module) for module in tinyflow.bundled_modules()]
    empty = "Only the bundled plugins are installed. List them with --all."
    show([row.for_output(output) for row in rows], output, empty, ("name", "source", "status", "gives"))
    for plugin in found:
        if plugin.verdict.ignored:
            note(f"Plugin {plugin.source}: tinyflow has no use for its {', '.join(plugin.verdict.ignored)}.")
        for line in ProblemReporter([plugin]).lines():
            note(f"{line}\n{plugin.verdict.traceback}".strip())
    return 1 if ProblemReporter(found).lines() else 0
