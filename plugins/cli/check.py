"""`tinyflow check`: what tinyflow makes of a folder of Airflow DAGs, in a throwaway database."""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tinyflow import (
    DagRecord,
    Engine,
    EngineClient,
    PoolRecord,
    Schedule,
    SecretRecord,
    Settings,
    StorageError,
    TaskService,
    extend_module_path,
    from_timestamp,
    list_files,
)
from tinyflow_plugins.airflow_compat.requirements import Need, import_problem, needs_of
from tinyflow_plugins.cli.common import note, output_option, show

_LARGEST_BACKLOG = 1000
_HOW_TO_SET = {
    "variable": "tinyflow variables set {} VALUE",
    "connection": "tinyflow connections add {} --conn-uri URI",
}


def _home_and_folder(path: Path | None) -> tuple[Path, Path]:
    """The home that a path belongs to, and its DAG folder."""
    if path is None or (path / "dags").is_dir() or any(path.glob("*flow.cfg")):
        settings = Settings(path)
        home, folder = settings.home, settings.folder("dags_folder") or settings.home
        if folder.is_dir():
            return home, folder
        if settings.lookup("core", "dags_folder"):  # Often a path inside Airflow's container.
            note(f"[core] dags_folder is {folder}, which does not exist. Set it in tinyflow.cfg before you run DAGs.")
        return home, home / "dags" if path is None or (home / "dags").is_dir() else home
    if folder := next((one for one in (path, *path.parents) if one.name == "dags"), None):  # type: ignore[assignment]
        return folder.parent, folder
    return (path if path.is_dir() else path.parent,) * 2


def _borrow(real: Settings, scratch: Engine) -> None:
    """Copy the home's Variables, Connections and pools. An `Engine` on the home would write to it."""
    # A plain reader would leave -wal and -shm files behind, if nobody has the database open.
    mode = "mode=ro" if Path(f"{real.database}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{real.database.as_uri()}?{mode}", uri=True)) as database, scratch.store.write():
            database.row_factory = sqlite3.Row
            for table in (SecretRecord, PoolRecord):
                for row in database.execute(f"SELECT * FROM {table._meta.table_name}"):
                    scratch.store.replace(table, **row)
    except sqlite3.Error as error:
        raise StorageError(f"Cannot read {real.database}: {error}. Check a copy of the DAG folder instead.") from None
    if real.key_file.exists():
        shutil.copy(real.key_file, scratch.settings.key_file)


class _Checker:
    def __init__(self, engine: Engine, folder: Path, is_new: bool) -> None:
        self.engine, self.folder, self.is_new = engine, folder, is_new
        self.errors, self.pools = engine.import_errors(), {pool.name for pool in engine.pools()}
        self.dags: dict[str | None, list[DagRecord]] = {}
        for dag in engine.dags():
            self.dags.setdefault(dag.file, []).append(dag)

    def row(self, file: str) -> dict[str, Any]:
        dags, error = self.dags.get(file, []), self.errors.get(file, "")
        advice = [*self._unmet(file, error), *(line for dag in dags for line in self._before_running(dag))]
        return {
            "file": os.path.relpath(file, self.folder),
            "loads": not error,
            "dags": [dag.dag_id for dag in dags],
            "dialects": sorted({dag.details["dialect"] for dag in dags}),
            "error": error.strip(),
            "advice": list(dict.fromkeys(advice)),
        }

    def _unmet(self, file: str, error: str) -> Iterator[str]:
        """What the file lacks, besides what its error has said. Names with the same remedy get one line."""
        remedies = set()
        for need in needs_of(Path(file).read_bytes()) if file.endswith(".py") and os.access(file, os.R_OK) else ():
            proven = not error and need.kind == "import" and not need.in_function
            if not proven and (problem := self._problem(need)):
                remedy = problem.partition(". ")[2] if "does not support" in problem else problem
                if remedy not in remedies and remedy not in error:
                    remedies.add(remedy)
                    yield f"line {need.line}: {problem}"

    def _problem(self, need: Need) -> str | None:
        if need.kind == "import":
            return import_problem(need.name)
        if need.name in self.engine.secret_keys(need.kind):
            return None
        hooks = self.engine.settings.plugins.hook
        if need.kind == "variable":
            found = hooks.tinyflow_variable(key=need.name)
        else:
            found = hooks.tinyflow_connection(conn_id=need.name)
        command = _HOW_TO_SET[need.kind].format(need.name)
        return f"There is no {need.kind.title()} {need.name!r}. Set it with: {command}" if found is None else None

    def _before_running(self, dag: DagRecord) -> Iterator[str]:
        for pool in sorted({node.pool for node in self.engine.graph(dag).nodes.values()} - self.pools):
            yield f"There is no pool {pool!r}. Make it with: tinyflow pools set {pool} SLOTS"
        count = Schedule(dag).backlog(from_timestamp(self.engine.clock()), _LARGEST_BACKLOG) if self.is_new else 0
        if count > 1:
            yield (
                f"{dag.dag_id} would catch up on {count:,}{' or more' * (count == _LARGEST_BACKLOG)} runs, "
                "whatever Airflow has run. If it should not, set catchup=False."
            )


def _print(row: dict[str, Any]) -> None:
    if row["loads"]:
        label = click.style("note", "yellow") if row["advice"] else click.style("ok  ", "green")
        names = ", ".join(row["dags"][:5]) + f" and {len(row['dags']) - 5} more" * (len(row["dags"]) > 5)
        click.echo(f"{label}  {row['file']}: {names} ({', '.join(row['dialects'])})")
    else:
        click.echo(f"{click.style('FAIL', 'red')}  {row['file']}")
    error = row["error"].removeprefix("Traceback (most recent call last):\n").splitlines()
    for line in [line for line in error if line.strip(" ^~")] + [f"- {line}" for line in row["advice"]]:
        click.echo("      " + "".join(char if char.isprintable() else repr(char)[1:-1] for char in line))


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path, resolve_path=True), required=False)
@output_option
def check(path: Path | None, output: str) -> int:
    """Say which DAG files under PATH load, in which dialect, and what they still need. It changes nothing.

    PATH is an Airflow home, a DAG folder or one file; by default, this home. Exits with 1 if a file does not load.
    """
    home, folder = _home_and_folder(path)
    inside = str(folder if path in (None, home) else path)
    os.environ |= {"TINYFLOW__CORE__DAGS_FOLDER": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory(prefix="tinyflow-check-") as scratch, Engine(Settings(home, scratch)) as engine:
        if is_in_use := (real := Settings(home)).database.exists():
            _borrow(real, engine)
        files = [file for file in list_files(folder, engine.settings) if f"{file}/".startswith(f"{inside}/")]
        engine.discover(only=files)
        extend_module_path(engine.settings)
        checker = _Checker(engine, folder, is_new=not is_in_use)
        with EngineClient(engine.settings, TaskService(engine).answer).current():
            rows = [checker.row(file) for file in files if file in checker.errors or file in checker.dags]
    if output in ("json", "yaml"):
        show(rows, output)
    else:
        for row in rows:
            _print(row)
    loaded, others = sum(row["loads"] for row in rows), len(files) - len(rows)
    for file in (file for file in files if file.endswith(".py") and file not in {*checker.errors, *checker.dags}):
        if re.search(rb"^@dag\b", Path(file).read_bytes(), re.MULTILINE):
            note(f"{os.path.relpath(file, folder)} has a @dag function but makes no DAG. Call it at the top level.")
    if rows:
        note(f"{loaded} of {len(rows)} DAG files load." + f" Files that define no DAG: {others}." * bool(others))
    else:
        note(f"Found no DAG in {inside}. A DAG file mentions airflow or tinyflow, and no .airflowignore names it.")
    return int(loaded < len(rows))
