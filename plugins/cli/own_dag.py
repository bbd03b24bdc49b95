"""`dag.cli()`: the command line with one DAG as its subject, so that its id is left out."""

from __future__ import annotations

import sys
from typing import NoReturn

import click

from tinyflow import DAG
from tinyflow_plugins import cli


def _with_id(arguments: list[str], dag_id: str) -> list[str]:
    """Put the id after the command's name, if the command's first argument is a DAG."""
    command: click.Command | None = cli.cli
    context = click.Context(cli.cli, resilient_parsing=True)
    place = 2 if arguments[:1] == ["--home"] else int("".join(arguments[:1]).startswith("--home="))
    while isinstance(command, click.Group) and place < len(arguments):
        command, place = command.get_command(context, arguments[place]), place + 1
    names = [one.name for one in command.params if isinstance(one, click.Argument)] if command else []
    return [*arguments[:place], dag_id, *arguments[place:]] if names[:1] == ["dag_id"] else arguments


def main(dag: DAG) -> NoReturn:
    sys.exit(cli.main(_with_id(sys.argv[1:], dag.dag_id), dag))
