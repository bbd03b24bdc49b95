"""`tinyflow status`, `why` and `jobs check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from tinyflow import AirflowNotFoundException, Engine, Run, did_you_mean
from tinyflow_plugins.cli.common import (
    Group,
    Session,
    dag_argument,
    dump,
    is_data,
    output_option,
    pass_session,
    printable,
    run_argument,
)

if TYPE_CHECKING:
    from tinyflow_plugins.admin.status import Status


def _as_data(found: Status) -> dict[str, Any]:
    def runs(among: list[Run]) -> list[dict[str, Any]]:
        names = ("dag_id", "run_id", "start_date", "end_date", "reason")
        return [{name: getattr(run.record, name) for name in names} for run in among]

    return found._asdict() | {
        "scheduler": found.scheduler._asdict(),
        "running": runs(found.running),
        "failing": runs(found.failing),
        "upcoming": [{"dag_id": dag_id, "run_after": at} for dag_id, at in found.upcoming],
        "undelivered": [
            {name: getattr(letter, name) for name in ("channel", "subject", "attempts", "error")}
            for letter in found.undelivered
        ],
    }


def _as_text(engine: Engine, found: Status) -> str:
    from tinyflow_plugins.admin.why import when
    from tinyflow_plugins.display.summary import cause, some

    def tasks(run: Run, state: str) -> str:
        return some(task.label for task in run.tasks() if task.state == state)

    counts = found.counts
    sections = {
        "Running": [
            (run.dag_id, f"since {when(engine, run.record.start_date)}  {tasks(run, 'running')}")
            for run in found.running
        ],
        "Failing": [
            (run.dag_id, f"at {when(engine, run.record.end_date)}  {tasks(run, 'failed') or run.record.reason}")
            for run in found.failing
        ],
        "Import errors": [(path, cause(error)) for path, error in found.import_errors.items()][:10],
        "Unsent alerts": [
            (one.subject, f"by {one.channel}: {one.error or 'waits for a scheduler'}") for one in found.undelivered
        ],
        "Problems": [("", problem) for problem in found.problems],
        "Next": [(dag_id, when(engine, at)) for dag_id, at in found.upcoming[:5]],
    }
    totals = {"Running": counts["running"], "Failing": counts["failing"], "Unsent alerts": counts["undelivered"]}
    totals["Import errors"] = len(found.import_errors)
    lines = [f"Scheduler: {found.scheduler}", f"Home: {engine.settings.home}"]
    lines.append("DAGs: {dags}, of which {paused} paused. Runs: {running} running, {queued} queued.".format(**counts))
    for title, rows in (section for section in sections.items() if section[1]):
        width, more = max(len(name) for name, _ in rows), totals.get(title, 0) - len(rows)
        lines += ["", title, *(f"  {f'{name:<{width}}  {text}'.strip()}" for name, text in rows)]
        lines += [f"  ... and {more:,} more"] * (more > 0)
    return printable("\n".join(lines))


@click.command()
@output_option
@pass_session
def status(session: Session, output: str) -> int:
    """Show whether the scheduler is alive, what runs, what failed and what is next.

    Exits with 0 if all is well, 1 if something needs a look, and 2 if the scheduler is stopped or frozen.
    """
    from tinyflow_plugins.admin.status import summarise

    # A scheduler keeps the DAGs up to date, and a monitor should not be kept waiting by a slow file.
    found = summarise(session.engine if session.engine.scheduler_is_alive() else session.discovered)
    if is_data(output):
        dump(_as_data(found), output)
    else:
        click.echo(_as_text(session.engine, found))
    return found.exit_code


@click.command()
@dag_argument
@click.argument("task_id", required=False)
@run_argument
@pass_session
def why(session: Session, dag_id: str, task_id: str | None, run: str | None) -> None:
    """Say in plain words why a DAG or a task has or has not run.

    RUN is a run's id or logical date; by default, the latest run.
    """
    from tinyflow_plugins.admin.why import why_dag, why_task

    engine = session.discovered
    if task_id and (run or engine.runs(dag_id, limit=1)):
        lines = why_task(engine.get_run(dag_id, run), task_id)
    elif task_id and task_id not in (nodes := engine.graph(engine.dag(dag_id, active=False)).nodes):
        raise AirflowNotFoundException(f"DAG {dag_id!r} has no task {task_id!r}.{did_you_mean(task_id, nodes)}")
    else:
        lines = [f"{task_id} has not run, because {dag_id} has had no run."] * bool(task_id) + why_dag(engine, dag_id)
    click.echo(printable("\n".join(lines)))


@click.group(cls=Group)
def jobs() -> None:
    """Check on the scheduler, as Airflow's health probes do."""


@jobs.command()
@click.option("--job-type", type=click.Choice(["SchedulerJob", "TriggererJob", "DagProcessorJob"]), hidden=True)
@click.option("--local", "--allow-multiple", is_flag=True, hidden=True)
@pass_session
def check(session: Session, **_: object) -> int:
    """Exit with 0 if the scheduler's loop is turning, whatever has failed, and else with 1."""
    from tinyflow_plugins.admin.health import scheduler_health

    click.echo(f"The scheduler is {(health := scheduler_health(session.engine))}")
    return int(not health.ok)
