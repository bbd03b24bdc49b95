"""Prints docs/cli.md, from the commands themselves."""

from __future__ import annotations

from collections.abc import Iterator

import click

from tinyflow_plugins.cli import cli

REGENERATE = "uv run python -m tinyflow_plugins.cli.reference > docs/cli.md"
_INTRODUCTION = f"""\
# Command line

The verbs and flags are Airflow's, in its 2 and 3 spellings, plus tinyflow's own. A flag of Airflow's that has no
meaning here is refused by name, unless it is harmless. [Operations](operations.md) shows the commands at work.

- Data goes to stdout and all else to stderr. `-o json` and `-o yaml` are for scripts.
- A date is written as `2024-03-05` or `2024-03-05T06:07`. Without a zone, it is in `[core] default_timezone`.
- A command that deletes or reruns something says what it will touch and asks. `--yes` answers for you.
- The exit status is 0 for success, 1 for a failure, 2 for a mistake in the command and 130 after Ctrl-C.

This page is generated: `{REGENERATE}`
"""


def _sections(command: click.Command, name: str, parent: click.Context | None = None) -> Iterator[str]:
    context = click.Context(command, parent, name, terminal_width=110, help_option_names=[])
    heading = "##" if context.command_path.count(" ") < 2 else "###"
    yield f"{heading} {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child_name in command.list_commands(context):
            if (child := command.get_command(context, child_name)) and not child.hidden:
                yield from _sections(child, child_name, context)


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_sections(cli, "tinyflow")])


if __name__ == "__main__":
    click.echo(reference(), nl=False)
