"""What commands share: the engine, options, and the forms of output."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click

from tinyflow import DAG, Engine, Settings, T


class Session:
    """One command's engine, opened on first use. `dag` is set under `dag.cli()`."""

    def __init__(self, dag: DAG | None = None) -> None:
        self.dag = dag

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(Settings())

    @functools.cached_property
    def discovered(self) -> Engine:
        """The engine, once it has imported the DAG files that have changed."""
        self.engine.discover()
        return self.engine

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


pass_session: Callable[[Callable[..., Any]], Callable[..., Any]] = click.make_pass_decorator(Session)


class JsonObject(click.ParamType):  # type: ignore[type-arg]
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            self.fail(f"""{error}. Write JSON, as in '{{"size": 7}}'.""", param, ctx)


def output_option(command: T) -> T:
    choice = click.Choice(["table", "json", "yaml", "plain"], case_sensitive=False)
    return click.option("-o", "--output", type=choice, default="table", help="The form of the output.")(command)  # type: ignore[type-var]


def conf_option(command: T) -> T:
    return click.option("-c", "--conf", type=JsonObject(), help="The run's conf, as a JSON object.")(command)  # type: ignore[type-var]


def yes_option(command: T) -> T:
    return click.option("-y", "--yes", is_flag=True, help="Do not ask first.")(command)  # type: ignore[type-var]


def note(text: str) -> None:
    click.echo(text, err=True)


def _data(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = ", ".join(value)
    text = "" if value is None else json.dumps(value, default=_data) if isinstance(value, dict | list) else str(value)
    # Text from a DAG or a conf must not be able to steer the terminal.
    return (
        "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
        if not text.isprintable()
        else text
    )


def show(rows: Sequence[Mapping[str, Any]], output: str, empty: str = "", columns: Sequence[str] = ()) -> None:
    """Print rows. A table has only `columns`, if they are given; with no rows, `empty` goes to stderr."""
    if output == "json":
        click.echo(json.dumps(rows, default=_data, indent=1))
    elif output == "yaml":
        import yaml

        click.echo(
            yaml.safe_dump(json.loads(json.dumps(rows, default=_data)), sort_keys=False, allow_unicode=True), nl=False
        )
    elif rows:
        from tabulate import tabulate

        names = list(columns or rows[0])
        cells = [[_cell(row[name]) for name in names] for row in rows]
        click.echo(tabulate(cells, names, "simple" if output == "table" else "plain", disable_numparse=True))
    if not rows and empty:
        note(empty)
