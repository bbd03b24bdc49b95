"""Runs for a range of past slots: plan what each needs, then queue them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from tinyflow import (
    DagRecord,
    DagRunInfo,
    Engine,
    Json,
    Run,
    RunRecord,
    RunState,
    TinyflowError,
    from_timestamp,
    to_aware,
    to_zone,
)
from tinyflow_plugins.admin.retention import pruned_dates

MAX_SLOTS = 50_000
# For each reprocessing behaviour, the states of the runs that it runs again.
REPROCESS = {"none": (), "failed": (RunState.FAILED,), "completed": (RunState.FAILED, RunState.SUCCESS)}


class Action(StrEnum):
    CREATE = "create"  # Make a run for the slot.
    RERUN = "rerun"  # Run all the tasks of its run again.
    RESUME = "resume"  # Run again the tasks that did not succeed.
    WAIT = "wait"  # Its run is under way.
    SKIP = "skip"


class Step(NamedTuple):
    """What a backfill does about one slot."""

    slot: DagRunInfo
    action: Action
    why: str = ""
    run: Run | None = None


def plan_backfill(
    engine: Engine,
    dag_id: str,
    start: datetime | str,
    end: datetime | str,
    *,
    reprocess: str = "none",
    backwards: bool = False,
    keep_successes: bool = False,
) -> list[Step]:
    """A step for each slot with a logical date from `start` to `end`, in running order. It changes nothing.

    With `keep_successes`, a failed run that is reprocessed repeats only the tasks that did not succeed.
    """
    if reprocess not in REPROCESS:
        raise TinyflowError(f"Cannot reprocess {reprocess!r} runs. Use one of: {', '.join(REPROCESS)}.")
    dag = engine.dag(dag_id)
    _check_can_be_filled(engine, dag, backwards)
    zone = to_zone(dag.details["timezone"])
    first = to_aware(start, zone)
    last = to_aware(end, zone)
    now = from_timestamp(engine.clock())
    slots = _slots_between(engine, dag_id, first, last, now)
    since = min(first, slots[0].logical_date) if slots else first
    runs = {run.record.logical_date: run for run in engine.runs(dag_id, since=since, until=last)}
    pruned = None if reprocess == "completed" else pruned_dates(engine, dag_id)

    def plan(slot: DagRunInfo) -> Step:
        run = runs.get(slot.logical_date)
        if run:
            action = _action_for(run.record, reprocess, keep_successes)
            return Step(slot, action, f"its run is {run.record.state}", run)
        if slot.run_after > now:
            return Step(slot, Action.SKIP, "it is not due yet")
        if pruned and pruned.first <= slot.logical_date.timestamp() <= pruned.last:
            return Step(slot, Action.SKIP, "its history was pruned, so it may have run")
        return Step(slot, Action.CREATE)

    if backwards:
        slots.reverse()
    return [plan(slot) for slot in slots]


def _check_can_be_filled(engine: Engine, dag: DagRecord, backwards: bool) -> None:
    dag_id = dag.dag_id
    if dag.details["schedule"] in ("None", "@once", "@continuous"):
        raise TinyflowError(f"DAG {dag_id!r} has no repeating schedule to fill. Use: tinyflow dags run {dag_id}")
    if backwards and any(node.depends_on_past for node in engine.graph(dag).nodes.values()):
        raise TinyflowError(f"DAG {dag_id!r} has tasks with depends_on_past, so it cannot be filled backwards.")


def _slots_between(engine: Engine, dag_id: str, first: datetime, last: datetime, now: datetime) -> list[DagRunInfo]:
    if first > last:
        raise TinyflowError(f"The start, {first}, is after the end, {last}. Swap them.")
    slots = engine.slots(dag_id, MAX_SLOTS + 1, between=(first, min(last, now)))
    if len(slots) > MAX_SLOTS:
        raise TinyflowError(f"A backfill takes at most {MAX_SLOTS:,} slots. End this one at {slots[-2].logical_date}.")
    return slots


def _action_for(run: RunRecord, reprocess: str, keep_successes: bool) -> Action:
    if run.state in (RunState.QUEUED, RunState.RUNNING):
        return Action.WAIT
    if run.state in REPROCESS[reprocess]:
        if keep_successes and run.state == RunState.FAILED:
            return Action.RESUME
        return Action.RERUN
    if run.run_type == "backfill" and run.reason == "interrupted":
        return Action.RESUME
    return Action.SKIP


def create_backfill(
    engine: Engine, dag_id: str, steps: Iterable[Step], conf: Mapping[str, Json] | None = None
) -> list[Run]:
    """Queue the runs of these steps, all or none, for a scheduler or for `Engine.finish`."""
    with engine.transaction():
        return [_queue(engine, dag_id, step, conf) for step in steps if step.action != Action.SKIP]


def _queue(engine: Engine, dag_id: str, step: Step, conf: Mapping[str, Json] | None) -> Run:
    run = step.run
    if not run:
        made_since_the_plan = engine.runs(dag_id, logical_dates=[step.slot.logical_date])
        if made_since_the_plan:
            return made_since_the_plan[0]
        return engine.trigger(dag_id, slot=step.slot, run_type="backfill", conf=conf)
    if step.action == Action.WAIT:
        return run
    if conf is not None and conf != run.conf:
        raise TinyflowError(f"Run {run.run_id} has another conf. Leave the conf out, or delete that run.")
    if step.action == Action.RESUME:
        engine.clear(run, engine.unsuccessful(run))
    else:
        engine.clear(run)
    return run
