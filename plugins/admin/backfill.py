"""Runs for a range of past slots: plan what each needs, then queue them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from tinyflow import DagRunInfo, Engine, Json, Run, RunState, TinyflowError, from_timestamp, to_aware, to_zone
from tinyflow_plugins.admin.retention import pruned_between

MOST_SLOTS = 50_000
# For each reprocessing behaviour, the states of the runs that it runs again.
REPROCESS = {"none": (), "failed": (RunState.FAILED,), "completed": (RunState.FAILED, RunState.SUCCESS)}


class Step(NamedTuple):
    """What a backfill does about one slot."""

    slot: DagRunInfo
    action: str  # "create", "rerun", "resume", "wait" for a run that is under way, or "skip".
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
    zone = to_zone((dag := engine.dag(dag_id)).details["timezone"])
    if dag.details["schedule"] in ("None", "@once", "@continuous"):
        raise TinyflowError(f"DAG {dag_id!r} has no repeating schedule to fill. Use: tinyflow dags run {dag_id}")
    if backwards and any(node.depends_on_past for node in engine.graph(dag).nodes.values()):
        raise TinyflowError(f"DAG {dag_id!r} has tasks with depends_on_past, so it cannot be filled backwards.")
    first, last, now = to_aware(start, zone), to_aware(end, zone), from_timestamp(engine.clock())
    if first > last:
        raise TinyflowError(f"The start, {first}, is after the end, {last}. Swap them.")
    slots = engine.slots(dag_id, MOST_SLOTS + 1, between=(first, min(last, now)))
    if len(slots) > MOST_SLOTS:
        raise TinyflowError(f"A backfill takes at most {MOST_SLOTS:,} slots. End this one at {slots[-2].logical_date}.")
    since = min(first, slots[0].logical_date) if slots else first
    runs = {run.record.logical_date: run for run in engine.runs(dag_id, since=since, until=last)}
    pruned = pruned_between(engine, dag_id) if reprocess != "completed" else None

    def step(slot: DagRunInfo) -> Step:
        if run := runs.get(slot.logical_date):
            return Step(slot, _action(run, reprocess, keep_successes), f"its run is {run.record.state}", run)
        if slot.run_after > now:
            return Step(slot, "skip", "it is not due yet")
        if pruned and pruned[0] <= slot.logical_date.timestamp() <= pruned[1]:
            return Step(slot, "skip", "its history was pruned, so it may have run")
        return Step(slot, "create")

    return list(map(step, reversed(slots) if backwards else slots))


def _action(run: Run, reprocess: str, keep_successes: bool) -> str:
    record = run.record
    if record.state in (RunState.QUEUED, RunState.RUNNING):
        return "wait"
    if record.state in REPROCESS[reprocess]:
        return "resume" if keep_successes and record.state == RunState.FAILED else "rerun"
    return "resume" if (record.run_type, record.reason) == ("backfill", "interrupted") else "skip"


def create_backfill(
    engine: Engine, dag_id: str, steps: Iterable[Step], conf: Mapping[str, Json] | None = None
) -> list[Run]:
    """Queue the runs of these steps, all or none, for a scheduler or for `Engine.finish`."""
    runs = []
    with engine.store.edit():
        for slot, action, _, run in (step for step in steps if step.action != "skip"):
            if not run and (made := engine.runs(dag_id, logical_dates=[slot.logical_date])):
                run = made[0]  # The scheduler has got there since the plan was made.
            elif not run:
                run = engine.trigger(dag_id, slot=slot, run_type="backfill", conf=conf)
            elif action != "wait":
                if conf is not None and conf != run.conf:
                    raise TinyflowError(f"Run {run.run_id} has another conf. Leave the conf out, or delete that run.")
                engine.clear(run, engine.unsuccessful(run) if action == "resume" else None)
            runs.append(run)
    return runs
