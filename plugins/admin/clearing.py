"""Which tasks a clear would run again."""

from __future__ import annotations

from collections.abc import Collection

from tinyflow import Run, TaskRecord, TaskState


def tasks_to_clear(
    run: Run,
    task_ids: Collection[str] | None = None,
    *,
    map_index: int | None = None,
    downstream: bool = False,
    upstream: bool = False,
    only_failed: bool = False,
    only_running: bool = False,
) -> list[TaskRecord]:
    """Of these tasks or of all, the instances to pass to `Engine.clear`. Nothing else will run because of it.

    They come with the setups and teardowns that they need, and with the tasks that today's code adds. `map_index`
    picks one instance of the named tasks, and of those in the same mapped group.
    """
    graph = run.engine.graph_for_rerun(run)
    named = set(graph.nodes) if task_ids is None else graph.nodes.keys() & task_ids
    sides = ["downstream"] * downstream + ["upstream"] * upstream
    chosen = named.union(*(graph.relatives(named, side) for side in sides))
    groups = {graph.nodes[task_id].mapped_group for task_id in named} - {None}
    states = [TaskState.FAILED, TaskState.UPSTREAM_FAILED] * only_failed + [TaskState.RUNNING] * only_running

    def has_index(task: TaskRecord) -> bool:
        indexed = task.task_id in named or graph.nodes[task.task_id].mapped_group in groups
        return map_index is None or not indexed or task.map_index in (-1, map_index)

    def is_wanted(task: TaskRecord) -> bool:
        return task.task_id in chosen and (not states or task.state in states)

    tasks = [one for one in run.tasks() if one.task_id in graph.nodes and one.state != TaskState.REMOVED]
    wanted = [task for task in tasks if has_index(task) and is_wanted(task)]
    wants_new = not states and not chosen.isdisjoint(graph.new_since(run.graph))
    return run.engine.with_setups(run, wanted) if wanted or wants_new else []
