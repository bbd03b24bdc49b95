"""`tinyflow backfill create` and `dags backfill`: one command in the spellings of Airflow 3 and 2."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from tinyflow import Change, Engine, Run, RunState, Watcher, hookimpl, log
from tinyflow_plugins.cli.common import (
    Group,
    JsonObject,
    Session,
    confirm,
    dag_argument,
    dry_run_option,
    listing,
    note,
    output_option,
    pass_session,
    show,
    yes_option,
)

if TYPE_CHECKING:
    from tinyflow_plugins.admin.backfill import Step

_WAVE = 256  # Runs are queued this many at a time, so that a long backfill does not weigh on every turn of a scheduler.


class _Progress(Watcher):
    """A bar on a terminal, and elsewhere a line for each tenth of the way. It counts other schedulers' work too."""

    def __init__(self, total: int) -> None:
        self.total, self.pending, self.ended = total, list[Run](), Counter[str]()
        self.failed: list[Run] = []
        self._shown: object = None

    @hookimpl
    def tinyflow_watcher(self) -> Watcher:
        return self

    def changed(self, changes: Sequence[Change]) -> None:
        ours = {change.run.id for change in changes if not change.task_id}
        self._count([run for run in self.pending if run.record.id in ours])

    def tick(self) -> None:
        self._count(list(self.pending))

    close = tick

    def _count(self, runs: list[Run]) -> None:
        for run in runs:
            if (state := run.state) in (RunState.SUCCESS, RunState.FAILED):
                self.pending.remove(run)
                self.ended[state] += 1
                self.failed += [run] * (state == RunState.FAILED)
        done, live = self.ended.total(), sys.stderr.isatty()
        if self._shown != (step := done if live else 10 * done // self.total):
            self._shown, bar = step, "#" * (30 * done // self.total)
            line = f"[{bar:-<30}] {done}/{self.total} runs, {len(self.failed)} failed"
            click.echo("\r" * live + line, err=True, nl=not live or done == self.total)


def _see_through(engine: Engine, dag_id: str, steps: list[Step], conf: Any, at_once: int) -> list[Run]:
    """Run the steps, here or on a scheduler, and give the runs that failed."""
    from tinyflow_plugins.admin.backfill import create_backfill

    engine.settings.plugins.register(progress := _Progress(len(steps)))
    log.setLevel(logging.ERROR)  # The bar takes the place of a line for each run.
    for start in range(0, len(steps), at_once):
        progress.pending = create_backfill(engine, dag_id, steps[start : start + at_once], conf)
        engine.finish(list(progress.pending))
    return progress.failed


def _fill(session: Session, dag_id: str, start: str, end: str, **options: Any) -> int:
    from tinyflow_plugins.admin.backfill import create_backfill, plan_backfill

    engine, conf = session.discovered, options["conf"]
    if options["no_wait"] and options["max_active_runs"]:
        raise click.UsageError("--max-active-runs cannot be kept to with --no-wait. Set it on the DAG instead.")
    how = {name: options[name] for name in ("reprocess", "backwards", "keep_successes")}
    planned = plan_backfill(engine, dag_id, start, end, **how)
    if options["dry_run"]:
        rows = [{"logical_date": one.slot.logical_date, "action": one.action, "why": one.why} for one in planned]
        show(rows, options["output"], "The schedule has no slot between those dates.")
        return 0
    steps = [step for step in planned if step.action != "skip"]
    for why, count in Counter(step.why for step in planned if step.action == "skip").items():
        note(f"Skipping {count} slot(s): {why}.")
    if not steps:
        note(f"Nothing to run. {options['advice'] if planned else 'The schedule has no slot between those dates.'}")
        return 0
    if again := [step.run.run_id for step in steps if step.run and step.action == "rerun"]:
        confirm(f"This clears {len(again)} run(s) of {dag_id}, and runs them again:{listing(again)}", options["yes"])
    if options["no_wait"]:
        note(f"Queued {len(create_backfill(engine, dag_id, steps, conf))} run(s).")
        session.note_if_stuck(dag_id)
        return 0
    failed = _see_through(engine, dag_id, steps, conf, options["max_active_runs"] or _WAVE)
    note(f"{dag_id}: {len(steps) - len(failed)} succeeded, {len(failed)} failed.")
    if failed:
        note(f"Failed:{listing([f'{run.run_id} ({run.record.reason})' for run in failed])}")
    return int(bool(failed))


def _shared_options(command: Any) -> Any:
    options = (
        click.option("-B", "--run-backwards", "backwards", is_flag=True, help="Start with the latest date."),
        click.option("-c", "--conf", "--dag-run-conf", "conf", type=JsonObject(), help="Each run's conf, as JSON."),
        click.option("--max-active-runs", type=click.IntRange(1), help="Fewer runs at a time than the DAG allows."),
        click.option("--no-wait", is_flag=True, help="Only queue the runs for the scheduler."),
        dry_run_option,
        yes_option,
        output_option,
        pass_session,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=Group)
def backfill() -> None:
    """Run a DAG for past dates."""


@backfill.command()
@click.option("--dag-id", required=True, help="The DAG to fill.")
@click.option("--from-date", "start", required=True, help="The first logical date.")
@click.option("--to-date", "end", required=True, help="The last logical date, which is included.")
@click.option(
    "--reprocess-behavior",
    "reprocess",
    type=click.Choice(["none", "failed", "completed"], case_sensitive=False),
    default="none",
    help="Which runs that exist to run again.",
)
@click.option("--run-on-latest-version", is_flag=True, hidden=True, expose_value=False)  # Reruns always do.
@_shared_options
def create(session: Session, **options: Any) -> int:
    """Run each slot between two dates, whatever `catchup` says, with or without a scheduler.

    Exits with 1 if a run fails. If it is interrupted, the same command goes on from there.
    """
    advice = "--reprocess-behavior failed or completed runs slots again."
    return _fill(session, keep_successes=False, advice=advice, **options)


@click.command()
@dag_argument
@click.option("-s", "--start-date", "start", help="The first logical date.")
@click.option(
    "-e", "--end-date", "end", help="The last logical date, which is included. Either date alone is one slot."
)
@click.option("--reset-dagruns", "reset", is_flag=True, help="Run again the runs that exist.")
@click.option("--rerun-failed-tasks", "retry", is_flag=True, help="In failed runs, run again what did not succeed.")
@click.option("-l", "-x", "--local", "--donot-pickle", "--continue-on-failures", is_flag=True, hidden=True)
@_shared_options
def dags_backfill(
    session: Session, start: str | None, end: str | None, reset: bool, retry: bool, **options: Any
) -> int:
    """Run each slot between two dates: `backfill create` as Airflow 2 spells it."""
    if not (either := start or end):
        raise click.UsageError("Give --start-date, --end-date or both.")
    options["reprocess"] = "completed" if reset else "failed" if retry else "none"
    options["advice"] = "--rerun-failed-tasks or --reset-dagruns runs slots again."
    return _fill(session, start=start or either, end=end or either, keep_successes=not reset, **options)
