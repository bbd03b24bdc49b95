"""How this tinyflow is set up: `config`, `info` and `completion`."""

from __future__ import annotations

import itertools
import re
import sqlite3
import sys

import click

import tinyflow
from tinyflow import DEFAULTS, Settings, TinyflowError, did_you_mean
from tinyflow_plugins.cli.common import Group, Session, output_option, pass_session, printable, show_one

# Beside the names that mark any secret: settings that are or may hold a key, or an address with one in it.
_SECRET_OPTION = re.compile(r"(_key|_conn|_kwargs|_url|_dsn|result_backend|webhook|^command)$")


@click.group(cls=Group)
def config() -> None:
    """Show the settings in force."""


def _lookup(settings: Settings, section: str, key: str) -> tuple[str, str] | None:
    default = (DEFAULTS[section, key], "default") if (section, key) in DEFAULTS else None
    given = settings.lookup(section, key)
    return given if given and (given[0].strip() or not default) else default


@config.command("list")
@click.option("--section", help="Only this section.")
@click.option("-s", "--include-sources", is_flag=True, help="Say where each value comes from.")
@click.option("--show-values", is_flag=True, help="Show secrets too.")
@click.option("-p", "--exclude-providers", "--hide-sensitive", is_flag=True, hidden=True, expose_value=False)
def list_(section: str | None, include_sources: bool, show_values: bool) -> None:
    """Print the engine's settings and all that you have set, as a config file, with secrets hidden."""
    from tinyflow_plugins.connections.sensitive import is_sensitive

    options = (settings := Settings()).options()
    if section and section.lower() not in (known := {name for name, _ in options}):
        raise TinyflowError(f"Nothing is set in [{section}].{did_you_mean(section, known)}")
    for name, keys in itertools.groupby(options, lambda option: option[0]):
        lines = [f"[{name}]"]
        for _, key in keys:
            if found := _lookup(settings, name, key):
                value, source = found
                hidden = is_sensitive(key, settings) or _SECRET_OPTION.search(key) or re.search(r"://[^/\s]*@", value)
                lines += [f"# from {source}"] * include_sources
                lines.append(
                    f"{key} = {'***' if value and hidden and not show_values else value}".replace("\n", "\n  ")
                )
        if lines[1:] and (section or name).lower() == name:
            click.echo(printable("\n".join(lines)) + "\n")


@config.command("get-value")
@click.argument("section")
@click.argument("option")
def get_value(section: str, option: str) -> None:
    """Print one setting, even if it is a secret. A folder is printed as a full path."""
    settings, section, option = Settings(), section.lower(), option.lower()
    if not (found := _lookup(settings, section, option)):
        hint = did_you_mean(f"{section} {option}", map(" ".join, settings.options()))
        raise TinyflowError(f"[{section}] {option} is not set.{hint}")
    click.echo(
        settings.folder(option) if section == "core" and option in ("dags_folder", "plugins_folder") else found[0]
    )


@click.command()
@output_option
@pass_session
def info(session: Session, output: str) -> None:
    """Show the versions, paths and main settings, as a bug report needs them."""
    import platform

    from tinyflow_plugins.admin.health import scheduler_health

    settings = session.engine.settings
    row = {"tinyflow": tinyflow.__version__, "python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    row |= {"system": platform.platform(), "interpreter": sys.executable, "home": str(settings.home)}
    row |= {"database": str(settings.database), "database_bytes": str(settings.database.stat().st_size)}
    row |= {key: str(settings.folder(key)) for key in ("dags_folder", "plugins_folder")}
    row |= {key: settings.get("core", key) for key in ("executor", "parallelism", "default_timezone")}
    show_one(row | {"scheduler": scheduler_health(session.engine).state}, output)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and DAG ids in a shell.

    In ~/.bashrc: eval "$(tinyflow completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "tinyflow", "_TINYFLOW_COMPLETE", f"{shell}_source")
