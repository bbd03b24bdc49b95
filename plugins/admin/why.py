"""Why a DAG or a task has or has not run, in sentences, from the rules that the scheduler decides with."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from datetime import datetime

from tinyflow import (
    FINISHED,
    AirflowNotFoundException,
    AssetEventRecord,
    DagRecord,
    Engine,
    Json,
    MissedRecord,
    Run,
    RunRecord,
    RunState,
    Schedule,
    TaskRecord,
    TaskState,
    asset_leaves,
    did_you_mean,
    from_timestamp,
    to_zone,
)
from tinyflow_plugins.admin.health import scheduler_health
from tinyflow_plugins.display.summary import cause

_MOST = 10


def when(engine: Engine, moment: datetime) -> str:
    """A time in the home's zone, and how far off it is."""
    seconds = moment.timestamp() - engine.clock()
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "s"))
    size, unit = next((one for one in units if abs(seconds) >= 2 * one[0]), units[-1])
    span = f"{abs(seconds) / size:.0f} {unit}"
    local = moment.astimezone(to_zone(engine.settings.get("core", "default_timezone")))
    return f"{local:%Y-%m-%d %H:%M:%S %Z} ({f'in {span}' if seconds > 0 else f'{span} ago'})"


def why_dag(engine: Engine, dag_id: str) -> list[str]:
    """What keeps a DAG from running, when it runs next, and how its current or last runs are doing."""
    try:
        dag = engine.dag(dag_id, active=False)
    except AirflowNotFoundException as error:
        if not (errors := engine.import_errors()):
            raise
        return [str(error), *(f"{path} fails to import: {cause(text)}" for path, text in errors.items())]
    lines = list(_obstacles(engine, dag))
    if dag.active and dag.origin.is_served:
        lines += _schedule(engine, dag)
    runs = engine.runs(dag_id, states=[RunState.RUNNING], limit=3)
    runs += engine.runs(dag_id, states=[RunState.QUEUED], limit=2)
    for run in runs or engine.runs(dag_id, limit=1):
        lines += why_run(run)
    return lines


def _obstacles(engine: Engine, dag: DagRecord) -> Iterator[str]:
    if not dag.origin.is_served:
        yield f"{dag.dag_id} is not in the DAG folder, so only {dag.origin.program} runs it."
        return
    if not dag.active:
        error = engine.import_errors().get(dag.file or "")
        fault = f"fails to import: {cause(error)}" if error else "is gone, or no longer defines it."
        yield f"{dag.dag_id} cannot run, because {dag.file} {fault}"
    if dag.paused:
        yield f"{dag.dag_id} is paused. Let it run with: tinyflow dags unpause {dag.dag_id}"
    if not (health := scheduler_health(engine)).ok:
        yield f"The scheduler is {health}"


def _at_limit(engine: Engine, dag: DagRecord) -> str:
    running = len(
        engine.store.values(RunRecord, "id", state=RunState.RUNNING, dag_id=dag.dag_id, **dag.origin.columns())
    )
    limit = int(dag.details["max_active_runs"])
    return f" It waits for a run to end: {running} running, and max_active_runs is {limit}." * (running >= limit)


def _schedule(engine: Engine, dag: DagRecord) -> Iterator[str]:
    schedule, now, details = Schedule(dag), from_timestamp(engine.clock()), dag.details
    if details["assets"]:
        leaves = asset_leaves(details["assets"])
        missing = ", ".join(_name(leaf) for leaf in leaves if not _updated(engine, leaf, dag.asset_cursor or 0))
        state = f"No update has come yet for {missing}." if missing else "All have been."
        yield f"It runs when these assets are updated: {_condition(details['assets'])}. {state}{_at_limit(engine, dag)}"
    if not (slot := schedule.next(now)):
        if details["schedule"] != "None":
            ended = details["end_date"] and f": its end_date is {when(engine, from_timestamp(details['end_date']))}"
            yield f"Its schedule, {details['schedule']}, has no further slot{ended or ''}."
        elif not details["assets"]:
            yield f"It has no schedule, so it runs only when asked: tinyflow dags trigger {dag.dag_id}"
    elif slot.run_after <= now:
        count = schedule.backlog(now, 1000)
        more = f" {count:,}{' or more' * (count == 1000)} slots are due in all." * (count > 1)
        yield f"Its next run has been due since {when(engine, slot.run_after)}.{more}{_at_limit(engine, dag)}"
    elif slot.logical_date < slot.run_after:
        yield (
            f"Its next run is at {when(engine, slot.run_after)}, when its data interval is over. That interval, and "
            f"so its logical date, starts at {when(engine, slot.logical_date)}."
        )
    else:
        yield f"Its next run is at {when(engine, slot.run_after)}."
    latest = MissedRecord.select().where(MissedRecord.dag_id == dag.dag_id).order_by(MissedRecord.until.desc())
    for missed in engine.select(latest.limit(1)):
        yield f"It passed over the slots due from {when(engine, missed.first)} until {when(engine, missed.until)}."


def _name(leaf: dict[str, str]) -> str:
    return leaf.get("name") or leaf.get("uri") or leaf["alias"]


def _condition(condition: Json, outermost: bool = True) -> str:
    for key, word in (("all", " and "), ("any", " or ")):
        if len(condition.get(key, ())) == 1:
            return _condition(condition[key][0], outermost)
        if key in condition:
            text = word.join(_condition(part, False) for part in condition[key])
            return text if outermost else f"({text})"
    return _name(condition)


def _updated(engine: Engine, leaf: dict[str, str], cursor: int) -> bool:
    column, field = next(one for one in (("uri", "uri"), ("name", "name"), ("through", "alias")) if one[1] in leaf)
    return any(key > cursor for (key,) in engine.store.values(AssetEventRecord, "id", **{column: leaf[field]}))


def _run_state(run: Run) -> str:
    engine, record = run.engine, run.refresh()
    if record.reason and not record.end_date:
        return (
            f"Run {run.run_id} was stopped ({record.reason.replace('_', ' ')}), and ends once its teardowns have run."
        )
    if record.state == RunState.QUEUED:
        if record.run_after.timestamp() > engine.clock():
            return f"Run {run.run_id} is queued until {when(engine, record.run_after)}."
        return f"Run {run.run_id} is queued.{_at_limit(engine, engine.dag(run.dag_id, active=False))}"
    if record.state == RunState.RUNNING:
        return f"Run {run.run_id} has been running since {when(engine, record.start_date)}."
    reason = f": {str(record.reason).replace('_', ' ')}" if record.reason not in ("success", "task_failure") else ""
    ended = "succeeded" if record.state == RunState.SUCCESS else "failed"
    return f"Run {run.run_id} {ended} at {when(engine, record.end_date)}{reason}."


def why_run(run: Run) -> list[str]:
    """A run's state, and the tasks that hold it up or made it fail."""
    lines = [_run_state(run)]
    if run.record.state in (RunState.RUNNING, RunState.FAILED):
        tasks = [task for task in run.tasks() if task.state == TaskState.FAILED]
        tasks += [task for task in run.tasks() if task.state not in FINISHED and run.record.state == RunState.RUNNING]
        lines += [f"  {line}" for line in _explain(run, sorted(tasks, key=lambda task: task.state is None))]
    return lines


def why_task(run: Run, task_id: str, map_index: int | None = None) -> list[str]:
    """What became of a task in a run, or what it waits for."""
    if task_id not in run.graph.nodes:
        hint = did_you_mean(task_id, run.graph.nodes)
        raise AirflowNotFoundException(f"Run {run.run_id} of DAG {run.dag_id} has no task {task_id!r}.{hint}")
    lines = [_run_state(run)]
    if run.record.state in (RunState.QUEUED, RunState.RUNNING):
        lines += _obstacles(run.engine, run.engine.dag(run.dag_id, active=False))
    if not run.engine.store.values(TaskRecord, "state", run=run.record.id, task_id=task_id):
        return [*lines, f"{task_id} is left out: the run's logical date is outside its start_date and end_date."]
    return lines + _explain(run, run.tasks(task_id) if map_index is None else [run.task(task_id, map_index)])


def _explain(run: Run, tasks: list[TaskRecord]) -> list[str]:
    waiting = run.waiting() if run.record.state == RunState.RUNNING else {}
    lines = [f"{task.label} {_fate(run, task, waiting.get(task.label))}" for task in tasks[:_MOST]]
    return lines + [f"... and {len(tasks) - _MOST:,} more."] * (len(tasks) > _MOST)


def _fate(run: Run, task: TaskRecord, waiting: str | None) -> str:
    engine, error = run.engine, cause(task.error)
    if waiting:
        return f"is not running: {waiting}." + f" Try {task.try_number} failed with: {error}" * bool(error)
    if task.state == TaskState.RUNNING:
        return f"has been running since {when(engine, task.start_date)}, on try {task.try_number}."
    if task.state not in FINISHED:
        if run.record.state == RunState.QUEUED and not task.end_date:
            return "has not run, because its run is queued."
        return "has not run, because its run was stopped."
    if task.state == TaskState.SUCCESS:
        return f"succeeded at {when(engine, task.end_date)}."
    if task.state == TaskState.FAILED:
        logs = f"tinyflow tasks logs {run.dag_id} {task.task_id} {shlex.quote(run.run_id)}"
        return f"failed: {error} (see: {logs}{f' --map-index {task.map_index}' * (task.map_index >= 0)})"
    if task.state == TaskState.REMOVED:
        return "is no longer part of the DAG, or is past the end of its mapping."
    return f"did not run: {error or _passed_over(run, task)}" if error or not task.start_date else "chose to skip."


def _passed_over(run: Run, task: TaskRecord) -> str:
    node, tasks = run.graph.nodes[task.task_id], run.tasks()
    if chooser := next((one for one in tasks if task.task_id in (one.skips or ())), None):
        return f"{chooser.label} chose to skip it."
    above = [one for one in tasks if one.task_id in (*node.upstream, *node.setups) and one.state in FINISHED]
    odd = [one for one in above if one.state != TaskState.SUCCESS]
    if node.size is not None and task.map_index < 0 and not odd:
        return "the list that it expands over is empty."
    states = ", ".join(f"{one.label} is {one.state}" for one in (odd or above)[:5])
    return f"its trigger rule is {node.trigger_rule}, and {states}."
