"""`tinyflow plugins`."""

from __future__ import annotations

import textwrap
from typing import Any

import click

import tinyflow
from tinyflow import Settings
from tinyflow_plugins.cli.common import is_data, note, output_option, show
from tinyflow_plugins.loader.examine import HOOKS
from tinyflow_plugins.loader.registration import Plugin, Troubles, find_plugins
from tinyflow_plugins.loader.sources import find_sources


def _row(name: str, source: str, status: str, gives: dict[str, Any], output: str, **more: Any) -> dict[str, Any]:
    lists = {kind: list(names) for kind, names in gives.items() if names}
    lines = (f"{kind}: {', '.join(names)}" for kind, names in lists.items())
    text = "\n".join(textwrap.fill(line, 60, subsequent_indent="  ") for line in lines)
    row = {"name": name, "source": source, "status": status, "gives": lists if is_data(output) else text}
    return row | {"problems": [], "ignored": []} | more


def _installed(plugin: Plugin, output: str) -> dict[str, Any]:
    source, verdict = plugin.source, plugin.verdict
    status = "broken" if verdict.error else "faulty" if plugin.problems else "ok"
    more = {"problems": plugin.problems, "ignored": list(verdict.ignored)}
    return _row(source.name, source.package or "the home", status, plugin.gives, output, **more)


def _bundled(module: Any, output: str) -> dict[str, Any]:
    gives = {
        "names": " ".join(getattr(module, "NAMES", {}).values()).split(),
        "commands": getattr(module, "COMMANDS", ()),
        "plugin hooks": [hook for hook in HOOKS if hasattr(module, hook)],
    }
    return _row(module.__name__, f"tinyflow {tinyflow.__version__}", "ok", gives, output)


@click.command()
@click.option("-a", "--all", "with_bundled", is_flag=True, help="List the bundled plugins too.")
@output_option
def plugins(with_bundled: bool, output: str) -> int:
    """List the plugins and what each gives. The exit status is 1 if any has a problem."""
    settings = Settings()
    found = find_plugins(find_sources(settings, every_file=True), settings, afresh=True)
    found = [
        plugin for plugin in found if plugin.gives or plugin.problems or plugin.verdict.ignored or plugin.source.package
    ]
    rows = [_installed(plugin, output) for plugin in found]
    rows += [_bundled(module, output) for module in tinyflow.bundled_modules() if with_bundled]
    empty = "Only the bundled plugins are installed. List them with --all."
    show(rows, output, empty, ("name", "source", "status", "gives"))
    for plugin in found:
        if plugin.verdict.ignored:
            note(f"Plugin {plugin.source}: tinyflow has no use for its {', '.join(plugin.verdict.ignored)}.")
        for line in Troubles([plugin]).lines():
            note(f"{line}\n{plugin.verdict.traceback}".strip())
    return int(bool(Troubles(found).lines()))
