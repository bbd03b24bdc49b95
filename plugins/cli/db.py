"""`tinyflow db`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tinyflow import DagRecord, Engine, TaskRecord, TinyflowError
from tinyflow_plugins.cli.common import Group, Session, confirm, dry_run_option, listing, note, pass_session, yes_option


@click.group(cls=Group)
def db() -> None:
    """Look after the database file."""


@db.command()
@pass_session
def migrate(session: Session) -> None:
    """Create or upgrade the database. Every other command does this too."""
    note(f"{session.engine.settings.database} is up to date.")


for _older_name in ("init", "upgrade", "check-migrations"):
    db.add_command(click.Command(_older_name, callback=migrate.callback, hidden=True))


def _size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.1f} MB"


@db.command()
@pass_session
def check(session: Session) -> None:
    """Check that the database is sound and can be written to. Exits with 1 if not."""
    store, path = session.engine.store, session.engine.settings.database
    with store.errors():
        faults = [text for (text,) in store.connection.execute("PRAGMA integrity_check(10)").fetchall() if text != "ok"]
    if faults:
        raise TinyflowError(f"{path} is damaged. Restore it from a backup.{listing(faults)}")
    with store.write(patience=10):
        note(f"{path} is sound ({_size(path)}).")


@db.command()
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace TARGET if it exists.")
@pass_session
def backup(session: Session, target: Path, overwrite: bool) -> None:
    """Copy the database to a file, or under a dated name into a folder. Safe while the scheduler runs."""
    import time

    from tinyflow_plugins.admin.backup import back_up

    if target.is_dir():
        target /= time.strftime("tinyflow-%Y%m%dT%H%M%SZ.db", time.gmtime())
    back_up(session.engine, target, overwrite)
    click.echo(target)
    if (key := session.engine.settings.key_file).exists():
        note(f"The copy's Variables and Connections can be read only with {key}. Keep a copy of that too.")


def _dag_ids(engine: Engine, only: str, excluded: str) -> set[str] | None:
    wanted, unwanted = (
        {engine.dag(name, active=False).dag_id for name in text.replace(",", " ").split()} for text in (only, excluded)
    )
    every = {dag_id for (dag_id,) in engine.store.values(DagRecord, "dag_id")}
    return (wanted or every) - unwanted if wanted or unwanted else None


@db.command()
@click.option("--clean-before-timestamp", "before", help="Delete the runs that ended before this time.")
@click.option("--keep-runs", type=click.IntRange(1), help="Keep this many of each DAG's newest runs.")
@click.option("--dag-ids", default="", help="Only these DAGs, with commas between.")
@click.option("--exclude-dag-ids", default="", help="Not these DAGs.")
@click.option("--skip-archive", is_flag=True, hidden=True, expose_value=False)  # There never is one.
@dry_run_option
@yes_option
@pass_session
def clean(session: Session, before: str | None, keep_runs: int | None, **options: Any) -> None:
    """Delete old runs with their logs, and give the space back. By default, as [retention] says.

    What the schedule or depends_on_past still rests on is kept.
    """
    from tinyflow_plugins.admin.retention import Policy, configured, prunable, prune

    engine, date = session.engine, session.date(before)
    policy, problems = configured(engine.settings, engine.clock())
    if date or keep_runs:
        policy = Policy(date.timestamp() if date else Policy().before, keep_runs or 1)
    if not policy:
        raise TinyflowError(" ".join(problems) or "Pass --clean-before-timestamp or --keep-runs, or set [retention].")
    dag_ids = _dag_ids(engine, options["dag_ids"], options["exclude_dag_ids"])
    lines = [f"{dag_id}: {len(runs):,} run(s)" for dag_id, runs in prunable(engine, policy, dag_ids)]
    if options["dry_run"]:
        return click.echo("\n".join(lines)) if lines else note("No run is old enough.")
    if lines:
        confirm(f"This deletes for good, with their logs and XComs:{listing(lines)}", options["yes"])
    note(f"Deleted {prune(engine, policy, dag_ids):,} run(s). The database takes {_size(engine.settings.database)}.")


@db.command()
@yes_option
@pass_session
def reset(session: Session, yes: bool) -> None:
    """Empty the database: runs, logs, pools, Variables and Connections. DAG files are left alone."""
    from tinyflow_plugins.admin.health import live_schedulers
    from tinyflow_plugins.admin.retention import give_space_back

    engine = session.engine
    sql, path = engine.store.connection.execute, engine.settings.database

    def check_unused() -> None:
        if live_schedulers(engine.settings) or engine.select(TaskRecord.select().where(TaskRecord.spool > "")):
            raise TinyflowError(f"A scheduler, a run or a task is using {path}. Stop it first.")

    check_unused()
    runs, secrets = sql("SELECT (SELECT count(*) FROM run), (SELECT count(*) FROM secret)").fetchone()
    what = f"This empties {path}: {runs:,} run(s) with their logs, the pools, and {secrets} Variables and Connections."
    confirm(f"{what} Every DAG comes back as new, and may run its past slots again.", yes)
    with engine.store.write():
        check_unused()
        for (table,) in sql("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            sql(f'DELETE FROM "{table}"')
    give_space_back(engine)
    note(f"{path} is empty.")
