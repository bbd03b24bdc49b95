"""Deletes old history, except what a later decision of the scheduler rests on."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from tinyflow import (
    AssetEventRecord,
    DagRecord,
    Engine,
    Lock,
    MissedRecord,
    Run,
    RunRecord,
    RunState,
    Settings,
    asset_leaves,
)
from tinyflow_plugins.admin.options import Options, count
from tinyflow_plugins.alerts.outbox import drop_undelivered

_BATCH = 200  # Runs to a transaction, so that the scheduler never waits long for its turn.


class Policy(NamedTuple):
    """A run goes once it ended `before` a time and is not among the `keep_runs` newest of its DAG."""

    before: float = math.inf
    keep_runs: int = 1


def configured(settings: Settings, now: float) -> tuple[Policy | None, list[str]]:
    """The [retention] settings, and the mistakes in them. With a mistake, nothing is deleted."""
    options = Options(settings, "retention")
    days, keep_runs = options.get("days", count), options.get("keep_runs", count)
    options.allow_only(("days", "keep_runs"))
    policy = Policy(now - days * 86400 if days else math.inf, keep_runs or 1)
    return policy if (days or keep_runs) and not options.problems else None, options.problems


class Past(NamedTuple):
    """As much of a run as decides whether it stays."""

    id: int
    state: str
    run_type: str
    logical_date: float | None
    end_date: float | None
    owner: str | None


def expired(runs: Sequence[Past], policy: Policy, ahead_from: float, depends_on_past: bool) -> list[Past]:
    """Which of one DAG's runs can go. The schedule has yet to reach the logical dates from `ahead_from` on."""
    runs = sorted(runs)
    kept = {run.id for run in runs[-policy.keep_runs :]}
    for run in runs:
        in_use = run.owner or run.end_date is None or run.end_date >= policy.before
        if in_use or (run.logical_date is not None and run.logical_date >= ahead_from):
            kept.add(run.id)
    dated = sorted((run for run in runs if run.logical_date is not None), key=lambda run: run.logical_date or 0)
    # What depends_on_past looks back along, with and without catch-up.
    chains = (dated, [run for run in dated if run.run_type != "manual"])
    looked_at = {
        before.id
        for chain in (chains if depends_on_past else ())
        for before, run in itertools.pairwise(chain)
        if run.id in kept
    }
    # The prev_..._success context values come from the last success.
    successes = ([run for run in among if run.state == RunState.SUCCESS] for among in (runs, dated))
    kept |= looked_at | {chain[-1].id for chain in (*chains, *successes) if chain}
    return [run for run in runs if run.id not in kept]


def _ahead_from(dag: DagRecord) -> float:
    """A run that was made by hand for a slot still to come is all that keeps that slot from being run again."""
    if dag.details["timetable"]:
        return dag.next_start.timestamp() if dag.next_start else math.inf
    return dag.last_start.timestamp() if dag.last_start else -math.inf


def prunable(
    engine: Engine, policy: Policy, dag_ids: Collection[str] | None = None
) -> Iterator[tuple[str, list[Past]]]:
    """Each DAG that has runs to prune, with those runs."""
    for (dag_id,) in sorted(engine.store.values(DagRecord, "dag_id")):
        if (dag_ids is None or dag_id in dag_ids) and (dag := engine.store.get(DagRecord, dag_id=dag_id)):
            runs = list(map(Past._make, engine.store.values(RunRecord, " ".join(Past._fields), dag_id=dag_id)))
            if expired(runs, policy, ahead := _ahead_from(dag), False):
                graphs = {dag.graph, *(row[0] for row in engine.store.values(RunRecord, "graph", dag_id=dag_id))}
                nodes = (node for graph in graphs for node in engine.store.graph(graph).nodes.values())
                if old := expired(runs, policy, ahead, any(node.depends_on_past for node in nodes)):
                    yield dag_id, old


def pruned_between(engine: Engine, dag_id: str) -> list[float] | None:
    """The first and the last logical date of a DAG's pruned scheduled and backfill runs."""
    note, dag = engine.notes("pruned", dag_id).get(dag_id), engine.dag(dag_id, active=False)
    return note["between"] if note and note["first_seen"] == dag.first_seen.timestamp() else None


def prune(
    engine: Engine, policy: Policy, dag_ids: Collection[str] | None = None, go_on: Callable[[], bool] = lambda: True
) -> int:
    """Delete old runs and what only they needed, and give the space back. Gives the number of runs."""
    deleted = 0
    for dag_id, runs in prunable(engine, policy, dag_ids):
        for start in range(0, len(runs), _BATCH):
            if not go_on():
                return deleted
            deleted += _delete(engine, dag_id, runs[start : start + _BATCH])
    with engine.store.write():
        _prune_missed(engine, policy, dag_ids)
        _prune_events(engine, policy)
        engine.store.connection.execute(
            "DELETE FROM blob WHERE digest NOT IN (SELECT graph FROM run UNION SELECT graph FROM dag "
            "UNION SELECT coalesce(source, '') FROM run UNION SELECT coalesce(source, '') FROM dag)"
        )
        engine.store.connection.execute(
            "DELETE FROM note WHERE topic = 'run-note' "
            "AND key NOT IN (SELECT dag_id || ' ' || run_id || ' ' || id FROM run)"
        )
        if policy.before < math.inf and dag_ids is None:
            drop_undelivered(engine, policy.before)
    give_space_back(engine)
    return deleted


def _delete(engine: Engine, dag_id: str, batch: Sequence[Past]) -> int:
    with engine.store.edit():
        # One may have been cleared since it was chosen.
        same = [run for run in batch if engine.store.values(RunRecord, "id", **run._asdict())]
        engine.delete_runs(Run(engine, RunRecord(id=run.id, dag_id=dag_id)) for run in same)
        if dates := [
            run.logical_date for run in same if run.logical_date and run.run_type in ("scheduled", "backfill")
        ]:
            dates += pruned_between(engine, dag_id) or ()
            first_seen = engine.dag(dag_id, active=False).first_seen.timestamp()  # A deleted DAG comes back as new.
            engine.set_note("pruned", dag_id, {"between": [min(dates), max(dates)], "first_seen": first_seen})
    return len(same)


def _prune_missed(engine: Engine, policy: Policy, dag_ids: Collection[str] | None) -> None:
    """Each DAG keeps as many records of missed slots as it keeps runs, and any that are recent."""
    rows = sorted(engine.store.values(MissedRecord, "dag_id id until"))
    for dag_id, records in itertools.groupby(rows, lambda row: row[0]):
        for _, key, until in list(records)[: -policy.keep_runs] if dag_ids is None or dag_id in dag_ids else ():
            if until < policy.before:
                engine.store.delete(MissedRecord, id=key)


def _prune_events(engine: Engine, policy: Policy) -> None:
    """An asset event stays while it is its asset's latest, a run that made or used it stays, or a DAG waits on it."""
    connection, cursors = engine.store.connection, dict[tuple[str, str], int]()
    orphans = connection.execute(
        "SELECT id, uri, name, through FROM assetevent WHERE timestamp < ? AND run NOT IN (SELECT id FROM run) "
        "AND id NOT IN (SELECT max(id) FROM assetevent GROUP BY uri, name, through) "
        "AND id NOT IN (SELECT value FROM run, json_each(cause, '$.events') WHERE cause IS NOT NULL)",
        [policy.before],
    ).fetchall()
    # A paused DAG starts afresh when it is unpaused.
    for details, cursor in engine.store.values(DagRecord, "details asset_cursor", paused=False) if orphans else ():
        for leaf in asset_leaves(json.loads(details)["assets"]) if cursor is not None else ():
            for trait in leaf.items():
                cursors[trait] = min(cursor, cursors.get(trait, cursor))
    for key, *values in orphans:
        if all(key <= cursors.get(trait, key) for trait in zip(("uri", "name", "alias"), values, strict=True)):
            engine.store.delete(AssetEventRecord, id=key)


def give_space_back(engine: Engine) -> None:
    connection = engine.store.connection
    while free := connection.execute("PRAGMA freelist_count").fetchone()[0]:
        with engine.store.write():
            for _ in range(min(free, 2000)):  # The sqlite3 module may take only one step, and a step frees one page.
                connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
        if connection.execute("PRAGMA freelist_count").fetchone()[0] >= free:
            break
    lock = Lock(engine.settings.run_folder / "write")  # The file shrinks at a checkpoint, which no write may race.
    try:
        lock.acquire(wait=True)
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    finally:
        lock.close()
