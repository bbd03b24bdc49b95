"""What commands share: the engine, options, and the forms of output."""

from __future__ import annotations

import functools
import json
import re
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

import click

from tinyflow import DAG, DagRecord, Engine, Settings, T, TinyflowError, did_you_mean, to_aware, to_zone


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
        if self.dag:
            self.engine.register(self.dag)
        return self.engine

    def discovered_for(self, dag_id: str) -> Engine:
        """As `discovered`, but the other files are left alone while this DAG is still where it was."""
        for (file,) in self.engine.store.values(
            DagRecord, "file", dag_id=dag_id, active=True, origin_kind="file", is_test=False
        ):
            self.engine.discover(only=[file])
            if self.engine.store.values(DagRecord, "file", dag_id=dag_id, active=True):
                return self.engine
        return self.discovered

    def date(self, text: str | None, dag_id: str | None = None) -> datetime | None:
        """A date as the user typed it. One with no zone is in that of the DAG, if there is one, or else the home's."""
        dag = self.engine.store.get(DagRecord, dag_id=dag_id) if text and dag_id else None
        zone = dag.details["timezone"] if dag else self.engine.settings.get("core", "default_timezone")
        return to_aware(text, to_zone(zone)) if text else None

    def note_if_stuck(self, dag_id: str) -> None:
        """After queueing a run: say what it waits for, if that is the user."""
        if self.engine.dag(dag_id, active=False).paused:
            note(f"The DAG is paused, so the run waits for: tinyflow dags unpause {dag_id}")
        elif not self.engine.scheduler_is_alive():
            note("No scheduler is running, so the run waits for: tinyflow scheduler")

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


pass_session: Callable[[Callable[..., Any]], Callable[..., Any]] = click.make_pass_decorator(Session)


class Group(click.Group):
    """Commands, of which those in `lazy` are imported only when they are used. A mistyped one gets a suggestion."""

    @functools.cached_property
    def lazy(self) -> dict[str, Callable[[], click.Command]]:
        return {}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self.lazy})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.lazy[cmd_name]() if cmd_name in self.lazy else self.commands.get(cmd_name)
        if not command and not ctx.resilient_parsing:
            hint = did_you_mean(cmd_name, self.list_commands(ctx))
            raise click.UsageError(f"There is no command '{self.name} {cmd_name}'.{hint}")
        if command and not any({"-v", "--verbose"} & {*param.opts} for param in command.params):
            # Every command of Airflow's takes it.
            command.params.append(click.Option(["-v", "--verbose"], is_flag=True, hidden=True, expose_value=False))
        return command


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


def _complete_dag_id(context: click.Context, param: click.Parameter, start: str) -> list[str]:
    """From the database alone, which is only read: completion runs no code from a home."""
    address = Settings(context.find_root().params.get("home")).database.as_uri()
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{address}?mode=ro", uri=True)) as connection:
        return [name for (name,) in connection.execute("SELECT dag_id FROM dag WHERE active") if name.startswith(start)]
    return []


dag_argument = click.argument("dag_id", shell_complete=_complete_dag_id)
run_argument = click.argument("run", required=False)
map_index_option = click.option("--map-index", type=int, default=-1, help="Which instance of a mapped task.")
dry_run_option = click.option("-n", "--dry-run", is_flag=True, help="Only say what would be done.")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    try:
        return list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise click.BadParameter(f"{pattern!r} is not a regular expression: {error}.") from None


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def listing(lines: Sequence[str], most: int = 30) -> str:
    """Indented lines to follow a sentence, cut short if there are many."""
    shown = [*lines[:most], *[f"... and {len(lines) - most:,} more"] * (len(lines) > most)]
    return "".join(f"\n  {line}" for line in shown)


def confirm(what: str, yes: bool) -> None:
    """Say what is about to be touched, and go on only if the user agrees."""
    note(what)
    if not yes:
        with suppress(click.Abort):  # There is no input to read.
            if click.confirm("Go on?", err=True):
                return
        raise TinyflowError("Nothing was changed. To go on without being asked, pass --yes.")


def printable(text: str) -> str:
    """Text from a DAG or a conf must not be able to steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _data(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = ", ".join(value)
    elif isinstance(value, (dict, list)):
        value = json.dumps(value, default=_data)
    return "" if value is None else printable(str(value)).strip()


def table(names: Sequence[str], cells: Sequence[Sequence[str]], ruled: bool) -> str:
    """tabulate measures wide characters and cells of several lines. Without those, padding is all that it takes."""
    if not (text := "".join(map("".join, cells))).isascii() or "\n" in text:
        from tabulate import tabulate

        return tabulate(cells, names, "simple" if ruled else "plain", disable_numparse=True)
    widths = [max(len(name) + 2, *map(len, column)) for name, *column in zip(names, *cells, strict=True)]
    rows = [names, *[["-" * width for width in widths]] * ruled, *cells]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def is_data(output: str) -> bool:
    return output in ("json", "yaml")


def dump(data: Any, output: str) -> None:
    """Print a value as JSON or YAML."""
    if output == "json":
        click.echo(json.dumps(data, default=_data, indent=1))
    else:
        import yaml

        plain = json.loads(json.dumps(data, default=_data))
        click.echo(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), nl=False)


def show(rows: Sequence[Mapping[str, Any]], output: str, empty: str = "", columns: Sequence[str] = ()) -> None:
    """Print rows. A table has only `columns`, if they are given; with no rows, `empty` goes to stderr."""
    if is_data(output):
        dump(rows, output)
    elif rows:
        names = list(columns or rows[0])
        click.echo(table(names, [[_cell(row[name]) for name in names] for row in rows], output == "table"))
    if not rows and empty:
        note(empty)


def show_one(row: Mapping[str, Any], output: str) -> None:
    """Print one thing's properties, which a table has one to a line."""
    show([row] if is_data(output) else [{"property": name, "value": value} for name, value in row.items()], output)
