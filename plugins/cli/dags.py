"""`tinyflow dags`."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime
from typing import Any

import click
import peewee

from tinyflow import NOTSET, DagRecord, Engine, Run, RunState, Schedule, Scheduler, did_you_mean, from_timestamp
from tinyflow_plugins.cli.common import (
    Group,
    Session,
    conf_option,
    confirm,
    dag_argument,
    is_data,
    listing,
    matching,
    note,
    output_option,
    pass_session,
    printable,
    run_argument,
    show,
    show_one,
    yes_option,
)
from tinyflow_plugins.connections.sensitive import hidden

date_option = click.option(
    "-l", "-e", "--logical-date", "--exec-date", "logical_date", help="The run's logical date; now by default."
)
run_id_option = click.option("-r", "--run-id", help="The run's id; made from its date by default.")
_MOST_COUNTED = 1000


@click.group(cls=Group)
def dags() -> None:
    """List, run and manage DAGs."""


def _dag_rows(engine: Engine, dag_id: str | None = None) -> list[dict[str, Any]]:
    """Of all DAGs, or of one. SQLite picks out the few details, which is quicker than decoding them all."""
    query = """
        SELECT dag_id, paused, next_run_after, fileloc, json_extract(details, '$.schedule', '$.assets', '$.owners')
        FROM dag WHERE active AND dag_id = coalesce(?, dag_id) ORDER BY dag_id"""
    found = engine.store.connection.execute(query, [dag_id]).fetchall()
    details = json.loads(f"[{','.join(row[-1] for row in found)}]")
    return [
        {
            "dag_id": name,
            "schedule": "assets" if assets and schedule == "None" else schedule,
            "is_paused": bool(paused),
            "next_run": None if due is None else from_timestamp(due),
            "owners": owners,
            "fileloc": fileloc,
        }
        for (name, paused, due, fileloc, _), (schedule, assets, owners) in zip(found, details, strict=True)
    ]


def run_row(run: Run) -> dict[str, Any]:
    record = run.record
    names = "dag_id run_id state run_type logical_date run_after start_date end_date conf"
    names += " data_interval_start data_interval_end"
    return {name: getattr(record, name) for name in names.split()} | {
        "execution_date": record.logical_date,
        "conf": record.conf and hidden(record.conf, run.engine.settings),
    }


def _waiting(dag: DagRecord) -> str:
    count = Schedule(dag).backlog(datetime.now(UTC), _MOST_COUNTED + 1)
    return (
        f"over {_MOST_COUNTED:,} runs" if count > _MOST_COUNTED else f"{count} run{'s' * (count > 1)}" if count else ""
    )


def _note_backlog(dag: DagRecord) -> None:
    if dag.paused and dag.details["paused_at_creation"] is None and not dag.last_start and (waiting := _waiting(dag)):
        note(
            f"{dag.dag_id} is paused because {waiting} since its start_date would start at once. Run them with "
            f"`tinyflow dags unpause {dag.dag_id}`, or add --skip-missed to skip them."
        )


@dags.command("list")
@click.option("--columns", default="", help="Only these columns, with commas between.")
@output_option
@pass_session
def list_(session: Session, columns: str, output: str) -> None:
    """List the DAGs."""
    engine = session.discovered
    rows = _dag_rows(engine)
    if rows and (names := columns.replace(",", " ").split()):
        details = {dag.dag_id: dag.details for dag in engine.dags()}
        rows = [details[row["dag_id"]] | row for row in rows if row["dag_id"] in details]
        for name in (name for name in names if name not in rows[0]):
            raise click.BadParameter(f"There is no column {name!r}.{did_you_mean(name, rows[0])}")
        rows = [{name: row[name] for name in names} for row in rows]
    show(rows, output, f"There are no DAGs in {engine.settings.folder('dags_folder')}.")
    held_back = peewee.fn.json_extract(DagRecord.details, "$.paused_at_creation").is_null()
    for dag in engine.select(
        DagRecord.select().where(DagRecord.active, DagRecord.paused, held_back).order_by(DagRecord.dag_id)
    ):
        _note_backlog(dag)
    if errors := engine.import_errors():
        note(f"{len(errors)} file(s) failed to import. See: tinyflow dags list-import-errors")


@dags.command()
@dag_argument
@output_option
@pass_session
def details(session: Session, dag_id: str, output: str) -> None:
    """Show a DAG's settings, its dialect among them."""
    dag = session.discovered.dag(dag_id)
    hidden = ("timetable", "borrowed", "paused_at_creation", "doc_md")
    row = {name: value for name, value in dag.details.items() if name not in hidden}
    row |= _dag_rows(session.engine, dag_id)[0]
    row |= {name: row[name] and datetime.fromtimestamp(row[name], UTC) for name in ("start_date", "end_date")}
    row = {"dag_id": dag_id} | row | {"tasks": len(session.engine.graph(dag).nodes)}
    show_one(row, output)
    _note_backlog(dag)


@dags.command("list-import-errors")
@output_option
@pass_session
def list_import_errors(session: Session, output: str) -> int:
    """List the files that fail to import, and exit with 1 if there are any."""
    errors = session.discovered.import_errors()
    if is_data(output) or not errors:
        show([{"filepath": path, "error": error} for path, error in errors.items()], output, "Every file imports.")
    else:
        click.echo(printable("\n\n".join(f"{path}\n{error.rstrip()}" for path, error in errors.items())))
    return int(bool(errors))


@dags.command()
@pass_session
def reserialize(session: Session) -> None:
    """Import every DAG file again, changed or not."""
    session.engine.discover(max_age=0)
    note(f"Found {len(session.engine.dags())} DAG(s) and {len(session.engine.import_errors())} import error(s).")


def _matching(engine: Engine, dag_id: str, as_regexp: bool, yes: bool) -> list[str]:
    chosen = matching(dag_id, (dag.dag_id for dag in engine.dags())) if as_regexp else [dag_id]
    if len(chosen) > 1:
        confirm(f"{len(chosen)} DAGs match:{listing(chosen)}", yes)
    return chosen


regexp_option = click.option(
    "--treat-dag-id-as-regex", "as_regexp", is_flag=True, help="Act on every DAG whose id matches."
)


@dags.command()
@dag_argument
@regexp_option
@yes_option
@output_option
@pass_session
def pause(session: Session, dag_id: str, as_regexp: bool, yes: bool, output: str) -> None:
    """Start no more runs or tasks of a DAG."""
    chosen = _matching(session.discovered, dag_id, as_regexp, yes)
    for name in chosen:
        session.engine.pause(name)
    show([{"dag_id": name, "is_paused": True} for name in chosen], output, "No DAG matches.")


@dags.command()
@dag_argument
@click.option("--skip-missed", is_flag=True, help="Pass over the slots that are already due.")
@regexp_option
@yes_option
@output_option
@pass_session
def unpause(session: Session, dag_id: str, skip_missed: bool, as_regexp: bool, yes: bool, output: str) -> None:
    """Let a DAG run, and say what that starts at once."""
    chosen = _matching(session.discovered, dag_id, as_regexp, yes)
    for name in chosen:
        waiting = _waiting(session.engine.dag(name, active=False))
        session.engine.pause(name, paused=False, skip_missed=skip_missed)
        if waiting:
            note(
                f"{name}: skipped {waiting}."
                if skip_missed
                else f"{name}: {waiting} due now. --skip-missed passes over them."
            )
    show([{"dag_id": name, "is_paused": False} for name in chosen], output, "No DAG matches.")


@dags.command()
@dag_argument
@conf_option
@date_option
@run_id_option
@click.option("--no-replace-microseconds", is_flag=True, hidden=True)
@output_option
@pass_session
def trigger(
    session: Session, dag_id: str, conf: Any, logical_date: str | None, run_id: str | None, output: str, **_: bool
) -> None:
    """Queue a run for the scheduler."""
    queued = session.discovered_for(dag_id).trigger(
        dag_id, conf=conf, run_id=run_id, logical_date=logical_date or NOTSET
    )
    show_triggered(session, queued, output)


def show_triggered(session: Session, run: Run, output: str) -> None:
    show([run_row(run) | {"dag_run_id": run.run_id}], output, columns=("dag_id", "run_id", "state", "logical_date"))
    session.note_if_stuck(run.dag_id)


@dags.command()
@dag_argument
@conf_option
@date_option
@run_id_option
@click.option("--executor", help="Use this executor instead of [core] executor.")
@pass_session
def run(session: Session, dag_id: str, **options: Any) -> None:
    """Run a DAG now, paused or not, and show its progress. Exits with 1 if it fails."""
    session.engine.run(session.dag or dag_id, **options)


@dags.command()
@dag_argument
@click.argument("logical_date", required=False)
@conf_option
@pass_session
def test(session: Session, dag_id: str, logical_date: str | None, conf: Any) -> None:
    """Run a DAG in this process, where a debugger works. It replaces an earlier test at the same date."""
    session.engine.run(session.dag or dag_id, conf=conf, logical_date=logical_date, test=True)


@dags.command("list-runs")
@click.argument("dag_id", required=False)
@click.option("-d", "--dag-id", "named", help="The DAG, as Airflow 2 takes it.")
@click.option("--state", type=click.Choice([state.value for state in RunState], case_sensitive=False))
@click.option("-s", "--start-date", help="Only runs with this logical date or a later one.")
@click.option("-e", "--end-date", help="Only runs with this logical date or an earlier one.")
@click.option("--no-backfill", is_flag=True, help="Leave backfill runs out.")
@click.option("--limit", type=click.IntRange(1), help="Only the latest runs.")
@output_option
@pass_session
def list_runs(session: Session, dag_id: str | None, named: str | None, output: str, **only: Any) -> None:
    """List the runs of a DAG, or of all, latest first."""
    since, until = (session.date(only[name], dag_id or named) for name in ("start_date", "end_date"))
    states = [only["state"]] if only["state"] else []
    runs = session.engine.runs(dag_id := dag_id or named, states=states, since=since, until=until, limit=only["limit"])
    if dag_id and not runs:
        session.discovered.dag(dag_id, active=False)
    rows = [run_row(run) for run in runs if not (only["no_backfill"] and run.record.run_type == "backfill")]
    show(
        rows, output, "There are no such runs.", ("dag_id", "run_id", "state", "logical_date", "start_date", "end_date")
    )


@dags.command("next-execution")
@dag_argument
@click.option("-n", "--num-executions", "count", type=click.IntRange(1), default=1, help="How many runs to show.")
@output_option
@pass_session
def next_execution(session: Session, dag_id: str, count: int, output: str) -> None:
    """Show a DAG's next scheduled runs."""
    rows = [
        {"logical_date": start, "data_interval_start": start, "data_interval_end": end, "run_after": run_after}
        for run_after, (start, end) in session.discovered.slots(dag_id, count)
    ]
    show(rows, output, f"{dag_id} has no further scheduled runs.")
    if rows and session.engine.dag(dag_id).paused:
        note(f"{dag_id} is paused.")


@dags.command()
@dag_argument
@run_argument
@pass_session
def state(session: Session, dag_id: str, run: str | None) -> None:
    """Print the state of a run. RUN is its id or logical date; by default, the latest run."""
    click.echo(session.engine.get_run(dag_id, run).state)


@dags.command()
@output_option
@pass_session
def report(session: Session, output: str) -> None:
    """Import each DAG file, and list how many seconds that takes and what it holds, slowest first."""
    engine, files = session.discovered, dict[str, list[DagRecord]]()
    for dag in engine.dags():
        files.setdefault(dag.file, []).append(dag) if dag.file else None
    files |= {path: [] for path in engine.import_errors()}
    seconds = {}
    with Scheduler(engine, "local") as scheduler:
        for path in [*list(files)[:1], *files]:  # The first goes twice, so that it is not charged for starting up.
            began = time.perf_counter()
            scheduler.loop.post(scheduler.imports.request, [path])
            while scheduler.loop.inbox or scheduler.imports.pending:
                scheduler.step()
            seconds[path] = time.perf_counter() - began
    rows = [
        {"file": path, "duration": round(seconds[path], 3), "dag_num": len(found)}
        | {"task_num": sum(len(engine.graph(engine.dag(dag.dag_id, active=False)).nodes) for dag in found)}
        | {"dags": [dag.dag_id for dag in found]}
        for path, found in sorted(files.items(), key=lambda item: -seconds[item[0]])
    ]
    show(rows, output, "There are no DAG files.")
