"""`tinyflow providers`."""

from __future__ import annotations

import click

from tinyflow_plugins.airflow_compat.provider_catalog import PREFIX
from tinyflow_plugins.cli.common import note, output_option, show


@click.group()
def providers() -> None:
    """Install and list Airflow's provider packages."""


@providers.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("-U", "--upgrade", is_flag=True, help="Take the newest release of one that is installed.")
@click.option("--without", multiple=True, metavar="PACKAGE", help="A dependency to leave out. May be repeated.")
@click.option(
    "--installer", type=click.Choice(["pip", "uv"]), help="By default pip if the environment has it, else uv."
)
def install(names: tuple[str, ...], upgrade: bool, without: tuple[str, ...], installer: str | None) -> None:
    """Install providers into tinyflow's environment, without Airflow.

    A NAME is written like postgres, common-sql, http==6.5.0 or 'amazon[aiobotocore]'.
    """
    from tinyflow_plugins.providers.installer import install

    install(names, without, upgrade, installer)
    note(f"Installed {', '.join(names)}.")


@providers.command("list")
@output_option
def list_providers(output: str) -> None:
    """List the installed providers, and the types of connection that each has a hook for."""
    from tinyflow_plugins.airflow_compat.installed_providers import installed

    rows = [
        {
            "name": package.removeprefix(PREFIX),
            "package_name": package,
            "version": info.version,
            "connection_types": [entry["connection-type"] for entry in info.data.get("connection-types", ())],
            "problem": info.problem,
        }
        for package, info in sorted(installed().items())
    ]
    columns = ["name", "version", "connection_types"]
    if any(row["problem"] for row in rows):
        columns.append("problem")
    show(rows, output, "No provider is installed. Add one with: tinyflow providers install NAME", columns)
