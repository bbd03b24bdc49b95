"""The commands of `dags` and `tasks` that change runs: clear, mark, cancel, run and delete."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import click

from tinyflow import FINISHED, Run, RunRecord, RunState, TaskRecord, TaskState, TinyflowError, did_you_mean
from tinyflow_plugins.admin.clearing import tasks_to_clear
from tinyflow_plugins.admin.health import live_schedulers
from tinyflow_plugins.cli.common import (
    Session,
    confirm,
    dag_argument,
    dry_run_option,
    listing,
    map_index_option,
    matching,
    note,
    pass_session,
    run_argument,
    yes_option,
)

only_failed_option = click.option("-f", "--only-failed", is_flag=True, help="Only failed and upstream_failed tasks.")
only_running_option = click.option("-r", "--only-running", is_flag=True, help="Only running tasks.")


def _lines(tasks: Iterable[TaskRecord]) -> list[str]:
    return [f"{task.label} ({task.state or 'not started'})" for task in tasks]


def _unfinished(run: Run) -> list[TaskRecord]:
    return [task for task in run.tasks() if task.state not in FINISHED]


def _can_be_scheduled(run: Run) -> bool:
    return run.record.origin.is_served or run.record.origin.kind == "file"


def _need_scheduled(run: Run) -> Run:
    if not _can_be_scheduled(run):
        program = run.record.origin.program
        raise TinyflowError(f"Only {program} can run the tasks of {run.run_id}. Resume it from there.")
    return run


def _clear(session: Session, runs: list[Run], yes: bool, dry_run: bool, task_regex: str = "", **how: bool) -> None:
    def choose(run: Run) -> list[TaskRecord]:
        return tasks_to_clear(run, matching(task_regex, run.graph.nodes) if task_regex else None, **how)

    if others := [run.run_id for run in runs if not _can_be_scheduled(run)]:
        note(f"Leaving out {len(others)} run(s) that only their own script can run again.")
    chosen = [(run, tasks) for run in filter(_can_be_scheduled, runs) if (tasks := choose(run))]
    if not chosen:
        return note("Nothing to clear.")
    lines = [f"{run.dag_id} {run.run_id} {line}" for run, tasks in chosen for line in _lines(tasks)]
    if dry_run:
        return click.echo("\n".join(lines))
    confirm(f"This runs {len(lines)} task(s) of {len(chosen)} run(s) again, with today's code:{listing(lines)}", yes)
    with session.engine.store.edit():
        for run, tasks in reversed(chosen):
            session.engine.clear(run, tasks if task_regex or any(how.values()) else None)
    note(f"Cleared {len(lines)} task(s).")
    for dag_id in {run.dag_id for run, _ in chosen}:
        session.note_if_stuck(dag_id)


@click.command()
@dag_argument
@click.option("-t", "--task-regex", default="", help="Only the tasks whose ids match.")
@click.option("-s", "--start-date", help="Only runs with this logical date or a later one.")
@click.option("-e", "--end-date", help="Only runs with this logical date or an earlier one.")
@click.option("--run-id", help="Only the run with this id or logical date.")
@click.option("-u", "--upstream", is_flag=True, help="Also the tasks upstream of them.")
@click.option("-d", "--downstream", is_flag=True, help="Also the tasks downstream of them.")
@only_failed_option
@only_running_option
@click.option("-R", "--dag-regex", is_flag=True, help="Act on every DAG whose id matches.")
@click.option("-x", "-X", "--exclude-subdags", "--exclude-parentdag", is_flag=True, hidden=True, expose_value=False)
@dry_run_option
@yes_option
@pass_session
def clear_tasks(session: Session, dag_id: str, dag_regex: bool, run_id: str | None, **options: Any) -> None:
    """Have the scheduler run tasks again, with their setups and teardowns. By default: every task of every run."""
    engine, pattern = session.discovered, options["task_regex"]
    dags = matching(dag_id, (dag.dag_id for dag in engine.dags())) if dag_regex else [engine.dag(dag_id).dag_id]
    since, until = (session.date(options.pop(name), dag_id) for name in ("start_date", "end_date"))
    only = run_id if dag_regex or not run_id else engine.get_run(dag_id, run_id).run_id
    runs = [run for name in dags for run in engine.runs(name, run_id=only, since=since, until=until)]
    known = {task_id for run in runs for task_id in run.graph.nodes}
    if pattern and runs and not matching(pattern, known):
        raise TinyflowError(f"No task matches {pattern!r}.{did_you_mean(pattern, known)}")
    _clear(session, runs, **options)


@click.command()
@dag_argument
@run_argument
@click.option("--run-id", help="RUN, as Airflow 3 takes it.")
@only_failed_option
@only_running_option
@dry_run_option
@yes_option
@pass_session
def clear_runs(session: Session, dag_id: str, run: str | None, run_id: str | None, **options: Any) -> None:
    """Have the scheduler run a run again. RUN is its id or logical date; by default, the latest run."""
    _clear(session, [session.discovered.get_run(dag_id, run or run_id)], **options)


def _mark(session: Session, run: Run, state: str, tasks: list[TaskRecord]) -> None:
    has_ended = run.state in (RunState.SUCCESS, RunState.FAILED)
    if has_ended:  # A scheduler has to take it on, and work out its end anew.
        session.engine.dag(_need_scheduled(run).dag_id)
    session.engine.mark(run, state, tasks)
    if has_ended:
        session.note_if_stuck(run.dag_id)


def _state_option(*states: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    choice = click.Choice(states, case_sensitive=False)
    return click.option("--state", type=choice, required=True, help="The state to give it.")


@click.command()
@dag_argument
@click.argument("task_id")
@run_argument
@_state_option("success", "failed", "skipped")
@click.option("--map-index", type=int, help="Only this instance of a mapped task.")
@yes_option
@pass_session
def mark_task(session: Session, dag_id: str, task_id: str, run: str | None, **options: Any) -> None:
    """Set a task's state, stopping it if it runs. The tasks that its failure held back then get their turn."""
    found, state, index = session.discovered.get_run(dag_id, run), options["state"], options["map_index"]
    tasks = found.tasks(task_id) if index is None else [found.task(task_id, index)]
    tasks = [task for task in tasks if task.state != TaskState.REMOVED]
    preview = f"This marks as {state}, in {found.run_id}:{listing(_lines(tasks))}"
    if released := session.engine.released_by(found, state, tasks):
        preview += f"\nThese tasks then get another turn:{listing(_lines(released))}"
    confirm(preview, options["yes"])
    _mark(session, found, state, tasks)


@click.command()
@dag_argument
@run_argument
@_state_option("success", "failed")
@yes_option
@pass_session
def mark_run(session: Session, dag_id: str, run: str | None, state: str, yes: bool) -> None:
    """Set the state of a run and of its unfinished tasks, stopping those that run. By default: the latest run."""
    found = session.engine.get_run(dag_id, run)
    teardowns = _lines(session.engine.owed_teardowns(found))
    ended = [line for line in _lines(_unfinished(found)) if line not in teardowns]
    preview = f"This marks {found.run_id}, which is {found.state}, as {state}"
    preview += f", and ends:{listing(ended)}" if ended else "."
    confirm(preview + _about_teardowns([found]), yes)
    session.engine.mark(found, state)
    _note_teardowns(session, [found])


def _about_teardowns(runs: list[Run]) -> str:
    """The end of a preview: what becomes of the teardowns of runs that are about to be stopped."""
    text = ""
    for run in runs:
        if teardowns := run.engine.owed_teardowns(run):
            text += f"\nThese teardowns of {run.run_id} still run:{listing(_lines(teardowns))}"
        elif run.record.reason and not run.record.end_date:
            text += f"\n{run.run_id} has been stopped already, so this stops its teardowns too."
    return text


def _note_teardowns(session: Session, runs: list[Run]) -> None:
    for run in runs:
        if not run.refresh().end_date:
            note(f"{run.run_id} ends once its teardowns have run.")
            if not live_schedulers(session.engine.settings):
                note("No scheduler is running, so they wait for: tinyflow scheduler")


@click.command()
@dag_argument
@run_argument
@yes_option
@pass_session
def cancel(session: Session, dag_id: str, run: str | None, yes: bool) -> None:
    """Stop a run and its tasks; by default, every running or queued run of the DAG. It can be resumed."""
    engine, live = session.engine, [RunState.QUEUED, RunState.RUNNING]
    runs = [engine.get_run(dag_id, run)] if run else engine.runs(dag_id, states=live)
    if not runs:
        session.discovered.dag(dag_id, active=False)
        return note(f"{dag_id} has no running or queued run.")
    lines = [f"{one.run_id} ({one.record.state})" for one in runs]
    confirm(f"This stops:{listing(lines)}{_about_teardowns(runs)}", yes)
    with engine.store.edit():
        for one in (one for one in runs if run or one.state in live):
            engine.cancel(one)
    _note_teardowns(session, runs)


@click.command()
@dag_argument
@click.argument("task_id")
@run_argument
@click.option("-f", "--force", is_flag=True, help="Run it even if it has succeeded.")
@click.option("-m", "--mark-success", is_flag=True, help="Record a success without running it.")
@click.option("-l", "--local", is_flag=True, hidden=True, expose_value=False)
@map_index_option
@yes_option
@pass_session
def run_task(session: Session, dag_id: str, task_id: str, run: str | None, map_index: int, **options: bool) -> int:
    """Run one task of a run now, on record, and print its log. Exits with 1 unless it succeeds or skips.

    Its upstream tasks must allow it to run; `tasks test` runs a task whatever they did.
    """
    from tinyflow_plugins.admin.why import why_task

    engine = session.discovered
    task = (found := _need_scheduled(engine.get_run(dag_id, run))).task(task_id, map_index)
    if task.state == TaskState.SUCCESS and not options["force"]:
        note(f"{task.label} has already succeeded in {found.run_id}. --force runs it again.")
        return 0
    if found.state == RunState.RUNNING:
        raise TinyflowError(f"Run {found.run_id} is in progress. See: tinyflow why {dag_id} {task_id}")
    if options["mark_success"]:
        tasks = engine.released_by(found, TaskState.SUCCESS, [task])
    else:
        tasks = tasks_to_clear(found, [task_id], map_index=map_index)
    waiting = [one for one in _unfinished(found) if not found.record.end_date and not one.end_date]
    if others := [one for one in dict.fromkeys(_lines(tasks + waiting)) if one not in _lines([task])]:
        confirm(f"These tasks of {found.run_id} run with it:{listing(others)}", options["yes"])
    if options["mark_success"]:
        _mark(session, found, TaskState.SUCCESS, [task])
        return 0
    engine.clear(found, tasks)
    engine.finish([found])
    if (after := found.task(task_id, map_index)).try_number > task.try_number:
        click.echo(found.log(task_id, map_index=map_index), nl=False)
    note(why_task(found, task_id, map_index)[-1])
    return int(after.state not in (TaskState.SUCCESS, TaskState.SKIPPED))


@click.command()
@dag_argument
@yes_option
@pass_session
def delete(session: Session, dag_id: str, yes: bool) -> None:
    """Delete a DAG's runs, logs and XComs. Its file is left alone."""
    dag = session.discovered.dag(dag_id, active=False)
    count = len(session.engine.store.values(RunRecord, "id", dag_id=dag_id))
    back = f" While {dag.file} defines it, it comes back as a new DAG, and may run its past slots again."
    confirm(
        f"This deletes {dag_id} and its {count} run(s), with their logs.{back * bool(dag.active and dag.file)}", yes
    )
    session.engine.delete(dag_id)
    note(f"Deleted {dag_id}.")
