"""`tinyflow backfill create` and `dags backfill`: one command in the spellings of Airflow 3 and 2."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tinyflow import Change, Engine, Json, Run, RunState, Watcher, hookimpl, log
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

# Runs are queued this many at a time, so that a long backfill does not weigh on every turn of a scheduler.
_BATCH_SIZE = 256
_BAR_WIDTH = 30
_NO_SLOTS = "The schedule has no slot between those dates."


class _Request(NamedTuple):
    """What a backfill is asked to do, in either spelling of the command."""

    dag_id: str
    start: str
    end: str
    reprocess: str
    keep_successes: bool
    reprocess_advice: str  # How this spelling asks for slots to be run again.
    backwards: bool
    conf: Json
    max_active_runs: int | None
    no_wait: bool
    dry_run: bool
    yes: bool
    output: str


class _Progress(Watcher):
    """A bar on a terminal, and elsewhere a line for each tenth of the way. It counts other schedulers' work too."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0
        self.pending: list[Run] = []
        self.failed: list[Run] = []
        self._last_shown: int | None = None

    @hookimpl
    def tinyflow_watcher(self) -> Watcher:
        return self

    def changed(self, changes: Sequence[Change]) -> None:
        changed_runs = {change.run.id for change in changes if not change.task_id}
        self._update([run for run in self.pending if run.record.id in changed_runs])

    def tick(self) -> None:
        self._update(list(self.pending))

    def close(self) -> None:
        self.tick()

    def _update(self, runs: list[Run]) -> None:
        for run in runs:
            state = run.state
            if state in (RunState.SUCCESS, RunState.FAILED):
                self.pending.remove(run)
                self.done += 1
            if state == RunState.FAILED:
                self.failed.append(run)
        self._show()

    def _show(self) -> None:
        is_terminal = sys.stderr.isatty()
        step = self.done if is_terminal else 10 * self.done // self.total
        if step == self._last_shown:
            return
        self._last_shown = step
        bar = "#" * (_BAR_WIDTH * self.done // self.total)
        line = f"[{bar.ljust(_BAR_WIDTH, '-')}] {self.done}/{self.total} runs, {len(self.failed)} failed"
        if is_terminal:
            click.echo(f"\r{line}", err=True, nl=self.done == self.total)
        else:
            click.echo(line, err=True)


def _fill(session: Session, request: _Request) -> int:
    """Carry out a request, and give the exit status."""
    from tinyflow_plugins.admin.backfill import Action, create_backfill

    engine = session.discovered
    plan = _plan(engine, request)
    if request.dry_run:
        rows = [{"logical_date": step.slot.logical_date, "action": step.action, "why": step.why} for step in plan]
        show(rows, request.output, _NO_SLOTS)
        return 0

    skipped = Counter(step.why for step in plan if step.action == Action.SKIP)
    for why, count in skipped.items():
        note(f"Skipping {count} slot(s): {why}.")
    steps = [step for step in plan if step.action != Action.SKIP]
    if not steps:
        note(f"Nothing to run. {request.reprocess_advice if plan else _NO_SLOTS}")
        return 0
    reruns = [step.run.run_id for step in steps if step.run and step.action == Action.RERUN]
    if reruns:
        preview = f"This clears {len(reruns)} run(s) of {request.dag_id}, and runs them again:{listing(reruns)}"
        confirm(preview, request.yes)

    if request.no_wait:
        queued = create_backfill(engine, request.dag_id, steps, request.conf)
        note(f"Queued {len(queued)} run(s).")
        session.note_if_stuck(request.dag_id)
        return 0
    failed = _run_steps(engine, request, steps)
    note(f"{request.dag_id}: {len(steps) - len(failed)} succeeded, {len(failed)} failed.")
    if failed:
        note("Failed:" + listing([f"{run.run_id} ({run.record.reason})" for run in failed]))
        return 1
    return 0


def _plan(engine: Engine, request: _Request) -> list[Step]:
    from tinyflow_plugins.admin.backfill import plan_backfill

    if request.no_wait and request.max_active_runs:
        raise click.UsageError("--max-active-runs cannot be kept to with --no-wait. Set it on the DAG instead.")
    return plan_backfill(
        engine,
        request.dag_id,
        request.start,
        request.end,
        reprocess=request.reprocess,
        backwards=request.backwards,
        keep_successes=request.keep_successes,
    )


def _run_steps(engine: Engine, request: _Request, steps: list[Step]) -> list[Run]:
    """Run the steps, here or on a scheduler, and give the runs that failed."""
    from tinyflow_plugins.admin.backfill import create_backfill

    progress = _Progress(len(steps))
    engine.settings.plugins.register(progress)
    log.setLevel(logging.ERROR)  # The bar takes the place of a line for each run.
    size = request.max_active_runs or _BATCH_SIZE
    for start in range(0, len(steps), size):
        runs = create_backfill(engine, request.dag_id, steps[start : start + size], request.conf)
        progress.pending = list(runs)
        engine.finish(runs)
    return progress.failed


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
    return _fill(session, _Request(keep_successes=False, reprocess_advice=advice, **options))


@click.command()
@dag_argument
@click.option("-s", "--start-date", "start", help="The first logical date.")
@click.option(
    "-e", "--end-date", "end", help="The last logical date, which is included. Either date alone is one slot."
)
@click.option("--reset-dagruns", "reset", is_flag=True, help="Run again the runs that exist.")
@click.option("--rerun-failed-tasks", "retry", is_flag=True, help="In failed runs, run again what did not succeed.")
@click.option(
    "-l", "-x", "--local", "--donot-pickle", "--continue-on-failures", is_flag=True, hidden=True, expose_value=False
)
@_shared_options
def dags_backfill(
    session: Session, start: str | None, end: str | None, reset: bool, retry: bool, **options: Any
) -> int:
    """Run each slot between two dates: `backfill create` as Airflow 2 spells it."""
    start = start or end
    if not start:
        raise click.UsageError("Give --start-date, --end-date or both.")
    if reset:
        reprocess = "completed"
    elif retry:
        reprocess = "failed"
    else:
        reprocess = "none"
    request = _Request(
        start=start,
        end=end or start,
        reprocess=reprocess,
        keep_successes=not reset,
        reprocess_advice="--rerun-failed-tasks or --reset-dagruns runs slots again.",
        **options,
    )
    return _fill(session, request)
