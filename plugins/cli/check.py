"""`tinyflow check`: what tinyflow makes of a folder of Airflow DAGs, in a throwaway database."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import click

from tinyflow import Engine, Settings, list_files
from tinyflow_plugins.cli.common import note, output_option, show

_ADVICE = {
    r"No module named '(airflow[\w.]*)'|cannot import name .* from 'airflow": "tinyflow has no such Airflow name. "
    "See docs/airflow.md for what it has instead.",
    r"No module named '(\w+)": "Install the package that has the module {0} beside tinyflow, or put the module in the "
    "DAG folder.",
    r"There is no Variable": "Set the Variable, or give Variable.get a default.",
}


def _advice(error: str) -> str:
    cause = error.strip().rpartition("\n")[2]
    found = ((re.search(pattern, cause), advice) for pattern, advice in _ADVICE.items())
    return next((advice.format(*match.groups()) for match, advice in found if match), "")


def _home_and_folder(path: Path | None) -> tuple[Path, Path]:
    """The home that a path belongs to, and its DAG folder."""
    if path is None or (path / "dags").is_dir():
        settings = Settings(path)
        return settings.home, settings.folder("dags_folder") or settings.home
    folder = next((one for one in (path, *path.parents) if one.name == "dags"), None)
    return (folder.parent, folder) if folder else (path if path.is_dir() else path.parent,) * 2


def _report(engine: Engine, files: list[str], folder: Path) -> list[dict[str, Any]]:
    errors, rows, pools = engine.import_errors(), [], {pool.name for pool in engine.pools()}
    dags: dict[str | None, list[Any]] = {}
    for dag in engine.dags():
        dags.setdefault(dag.file, []).append(dag)
    for file in (file for file in files if file in errors or file in dags):
        found, error = dags.get(file, []), errors.get(file, "")
        missing = {node.pool for dag in found for node in engine.graph(dag).nodes.values()} - pools
        advice = _advice(error) or " ".join(
            f"Make its pool: tinyflow pools set {name} SLOTS" for name in sorted(missing)
        )
        row = {"file": os.path.relpath(file, folder), "loads": not error, "dags": [dag.dag_id for dag in found]}
        rows.append(
            row | {"dialects": sorted({dag.details["dialect"] for dag in found}), "error": error, "advice": advice}
        )
    return rows


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path, resolve_path=True), required=False)
@output_option
def check(path: Path | None, output: str) -> int:
    """Say which DAG files under PATH load, in which dialect, and what the others need. It changes nothing.

    PATH is an Airflow home, a DAG folder or one file; by default, this home. Exits with 1 if a file cannot run.
    """
    home, folder = _home_and_folder(path)
    os.environ |= {"TINYFLOW__CORE__DAGS_FOLDER": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="tinyflow-check-") as scratch,
        Engine(Settings(home, state=scratch)) as engine,
    ):
        if Settings(home).database.exists():
            _copy_settings(Settings(home), engine)
        inside = str(path if path and path != home else folder)
        files = [file for file in list_files(folder, engine.settings) if f"{file}/".startswith(f"{inside}/")]
        engine.discover(only=files)
        rows = _report(engine, files, folder)
    if output in ("json", "yaml"):
        show(rows, output)
    for row in rows if output not in ("json", "yaml") else ():
        loaded = f"{', '.join(row['dags'])} ({', '.join(row['dialects'])})"
        click.echo(f"ok    {row['file']}: {loaded}" if row["loads"] else f"FAIL  {row['file']}")
        click.echo("".join(f"      {line}\n" for line in (row["error"] + row["advice"]).splitlines()), nl=False)
    failed = sum(not row["loads"] for row in rows)
    note(f"{len(rows) - failed} of {len(rows)} DAG files load; {len(files) - len(rows)} other files define no DAG.")
    return int(bool(failed))


def _copy_settings(real: Settings, scratch: Engine) -> None:
    """Let files see the home's Variables, Connections and pools, without being able to change them."""
    with Engine(real) as engine:
        for kind in ("variable", "connection"):
            for key in engine.secret_keys(kind):
                scratch.set_secret(kind, key, engine.get_secret(kind, key))
        for pool in engine.pools():
            scratch.set_pool(pool.name, pool.slots)
