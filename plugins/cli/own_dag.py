"""`dag.cli()`: the command line with one DAG as its subject, so that its id is left out."""

from __future__ import annotations

import sys
from typing import NoReturn

import click

from tinyflow import DAG
from tinyflow_plugins import cli


def _command_position(arguments: list[str]) -> int:
    """Where the command's name starts, which is after any --home."""
    first = arguments[0] if arguments else ""
    if first == "--home":
        return 2
    if first.startswith("--home="):
        return 1
    return 0


def _takes_dag_id_first(command: click.Command) -> bool:
    names = [param.name for param in command.params if isinstance(param, click.Argument)]
    return names[:1] == ["dag_id"]


def _with_id(arguments: list[str], dag_id: str) -> list[str]:
    """Put the id after the command's name, if the command's first argument is a DAG."""
    context = click.Context(cli.cli, resilient_parsing=True)
    command: click.Command | None = cli.cli
    position = _command_position(arguments)
    while isinstance(command, click.Group) and position < len(arguments):
        command = command.get_command(context, arguments[position])
        position += 1
    if command and _takes_dag_id_first(command):
        return [*arguments[:position], dag_id, *arguments[position:]]
    return arguments


def main(dag: DAG) -> NoReturn:
    sys.exit(cli.main(_with_id(sys.argv[1:], dag.dag_id), dag))
