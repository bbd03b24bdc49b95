"""`tinyflow assets`."""

from __future__ import annotations

from typing import Any

import click

from tinyflow import AirflowNotFoundException, AssetEventRecord, Engine, TinyflowError, asset_leaves, did_you_mean
from tinyflow_plugins.cli.common import Group, Session, output_option, pass_session, show, show_one
from tinyflow_plugins.cli.dags import show_triggered


@click.group(cls=Group)
def assets() -> None:
    """Look at the assets (datasets) that DAGs update and wait for."""


def _rows(engine: Engine, aliases: bool = False) -> list[dict[str, Any]]:
    uses = []
    for dag in engine.dags():
        uses += [(leaf, "consumers", dag.dag_id) for leaf in asset_leaves(dag.details["assets"] or {"any": []})]
        for node in engine.graph(dag).nodes.values():
            uses += [(leaf, "producers", dag.dag_id) for leaf in node.outlets]
            uses += [(leaf, "readers", dag.dag_id) for leaf in node.inlets]
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    # Whole assets come first, so that a reference by name or URI alone finds its row.
    for leaf, role, dag_id in sorted(uses, key=lambda use: -len(use[0])):
        if ("alias" in leaf) == aliases:
            traits = [(field, leaf[field]) for field in ("uri", "name", "alias") if field in leaf]
            new = {"name": leaf.get("name", leaf.get("alias")), "uri": leaf.get("uri")}
            row: dict[str, Any] = rows.get(traits[0]) or new | {"producers": [], "consumers": [], "readers": []}
            row[role] = sorted({*row[role], dag_id})
            rows |= dict.fromkeys(traits, row)
    found = sorted({id(row): row for row in rows.values()}.values(), key=lambda row: row["name"] or row["uri"])
    for row in found:
        column, field = ("through", "name") if aliases else ("uri", "uri") if row["uri"] else ("name", "name")
        events = AssetEventRecord.select().where(getattr(AssetEventRecord, column) == row[field])
        last = engine.select(events.order_by(AssetEventRecord.id.desc()).limit(1))
        row["updated_at"] = last[0].timestamp if last else None
    return found


def _one(engine: Engine, name: str | None, uri: str | None, alias: bool = False) -> dict[str, Any]:
    if not (name or uri):
        raise click.UsageError("Give --name or --uri.")
    rows = _rows(engine, alias)
    found = [row for row in rows if name in (None, row["name"]) and uri in (None, row["uri"])]
    if len(found) > 1:
        raise TinyflowError(f"{len(found)} assets have the name {name!r}. Give --uri.")
    if not found:
        hint = did_you_mean(name or uri or "", filter(None, (row["name" if name else "uri"] for row in rows)))
        raise AirflowNotFoundException(f"No DAG uses an asset {name or uri!r}.{hint}")
    return found[0]


name_option = click.option("--name", help="The asset's name.")
uri_option = click.option("--uri", help="The asset's URI.")
alias_option = click.option("--alias", is_flag=True, help="Aliases instead of assets.")


@assets.command("list")
@alias_option
@output_option
@pass_session
def list_(session: Session, alias: bool, output: str) -> None:
    """List the assets, with the DAGs that update them and those that they start."""
    columns = ("name", "uri", "producers", "consumers", "updated_at")
    show(_rows(session.discovered, alias), output, "No DAG uses any.", columns)


@assets.command()
@name_option
@uri_option
@alias_option
@output_option
@pass_session
def details(session: Session, output: str, **which: Any) -> None:
    """Show one asset."""
    show_one(_one(session.discovered, **which), output)


@assets.command()
@name_option
@uri_option
@output_option
@pass_session
def materialize(session: Session, output: str, **which: Any) -> None:
    """Queue a run of the DAG that updates an asset."""
    asset = _one(session.discovered, **which)
    if len(dags := asset["producers"]) != 1:
        who = f"{', '.join(dags)} all update it. Trigger one of them" if dags else "no DAG has it among its outlets"
        raise TinyflowError(f"Cannot materialize {asset['name'] or asset['uri']}: {who}.")
    show_triggered(session, session.engine.trigger(dags[0]), output)
