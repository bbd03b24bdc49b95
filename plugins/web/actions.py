"""What can be done to a DAG, a run or a task. GET gives the form, with a preview; POST does it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from tinyflow import NOTSET, Run, Schedule, TaskRecord, TaskState, TinyflowError
from tinyflow_plugins.admin.backfill import Step, create_backfill, plan_backfill
from tinyflow_plugins.admin.clearing import tasks_to_clear
from tinyflow_plugins.web import params
from tinyflow_plugins.web.dag_page import read_place
from tinyflow_plugins.web.formatting import count
from tinyflow_plugins.web.request_args import done, engine, now

blueprint = Blueprint("actions", __name__, url_prefix="/dags/<dag_id>")
_FORM = ["GET", "POST"]
_MOST_BACKLOG = 1000


def _is_ticked(name: str) -> bool:
    return bool(request.values.get(name))


@blueprint.post("/pause")
def pause(dag_id: str) -> ResponseReturnValue:
    engine.pause(dag_id)
    return done(f"{dag_id} is paused.")


@blueprint.route("/unpause", methods=_FORM)
def unpause(dag_id: str) -> ResponseReturnValue:
    """A switch must not start hundreds of runs unannounced, so with a backlog this asks first."""
    dag = engine.dag(dag_id, active=False)
    backlog = Schedule(dag).backlog(now(), _MOST_BACKLOG)
    if request.method == "GET":
        return render_template("forms/unpause.html", dag=dag, backlog=backlog, most=_MOST_BACKLOG)
    if backlog > 1 and "backlog" not in request.form:
        return {"ask": request.script_root + request.path}
    engine.pause(dag_id, False, skip_missed=request.form.get("backlog") == "skip")
    return done(f"{dag_id} is active.")


@blueprint.route("/trigger", methods=_FORM)
def trigger(dag_id: str) -> ResponseReturnValue:
    dag = engine.dag(dag_id)
    if request.method == "GET":
        backlog = Schedule(dag).backlog(now(), _MOST_BACKLOG) if dag.paused else 0
        return render_template("forms/trigger.html", dag=dag, fields=params.fields(dag), backlog=backlog)
    with engine.store.edit():
        run = engine.trigger(
            dag_id,
            conf=params.read_conf(dag, request.form),
            run_id=request.form.get("run_id", "").strip() or None,
            logical_date=request.form.get("logical_date") or NOTSET,
        )
        if _is_ticked("unpause"):
            engine.pause(dag_id, False)
    return done("The run is queued.", read_place(dag_id).url(run_id=run.run_id, until=None, map_index=None))


def _plan(dag_id: str) -> list[Step]:
    start, end, reprocess = (request.values.get(name, "") for name in ("start", "end", "reprocess"))
    if not (start and end):
        raise TinyflowError("Choose the first and the last logical date.")
    return plan_backfill(engine, dag_id, start, end, reprocess=reprocess or "none", backwards=_is_ticked("backwards"))


@blueprint.route("/backfill", methods=_FORM)
def backfill(dag_id: str) -> ResponseReturnValue:
    dag = engine.dag(dag_id)
    if request.method == "POST":
        steps = [step for step in _plan(dag_id) if step.action != "wait"]
        if not (runs := create_backfill(engine, dag_id, steps, params.read_json_conf(request.form) or None)):
            raise TinyflowError("No slot in these dates needs a run.")
        return done(f"Queued {count(len(runs), 'run')}.", read_place(dag_id).url(run_id=runs[-1].run_id, until=None))
    try:
        steps = _plan(dag_id)
        preview: dict[str, Any] = {"steps": steps, "actions": Counter(step.action for step in steps)}
    except TinyflowError as error:
        preview = {"problem": error}
    dates = {"start": f"{now() - timedelta(days=7):%Y-%m-%d}T00:00", "end": f"{now():%Y-%m-%d}T00:00"}
    return render_template("forms/backfill.html", dag=dag, dates=dates, **preview)


def run_again(run: Run, tasks: Iterable[TaskRecord]) -> None:
    """Clear tasks, unless the run is a script's: it would lose their results and then wait for ever."""
    if not (run.record.origin.is_served or run.record.origin.kind == "file"):
        script = run.record.origin.program
        raise TinyflowError(f"No scheduler can run this: {script} runs it. Use: tinyflow dags resume {run.dag_id}")
    engine.clear(run, tasks)


def _again(run: Run, tasks: list[TaskRecord], verb: str, task_id: str | None = None, **shown: Any) -> Any:
    if request.method == "GET":
        dag = engine.dag(run.dag_id, active=False)
        return render_template("forms/clear.html", dag=dag, run=run, tasks=tasks, verb=verb, task_id=task_id, **shown)
    if not tasks:
        raise TinyflowError("No task matches, so nothing was changed.")
    run_again(run, tasks)
    return done(f"{count(len(tasks), 'task')} will run again.")


@blueprint.route("/runs/<run_id>/resume", methods=_FORM)
def resume(dag_id: str, run_id: str) -> Any:
    run = engine.get_run(dag_id, run_id)
    order = {task_id: position for position, task_id in enumerate(run.graph.nodes)}
    return _again(run, sorted(engine.unsuccessful(run), key=lambda task: order.get(task.task_id, 0)), "Resume")


@blueprint.route("/runs/<run_id>/clear", methods=_FORM)
@blueprint.route("/runs/<run_id>/tasks/<task_id>/clear", methods=_FORM)
def clear(dag_id: str, run_id: str, task_id: str | None = None) -> Any:
    run = engine.get_run(dag_id, run_id)
    options = {name: _is_ticked(name) for name in ("downstream", "upstream", "only_failed")}
    options["downstream"] |= "chosen" not in request.values  # Ticked when the form opens.
    tasks = tasks_to_clear(run, [task_id] if task_id else None, map_index=read_place(dag_id).map_index, **options)
    return _again(run, tasks, "Clear", task_id, options=options)


@blueprint.route("/runs/<run_id>/mark", methods=_FORM)
@blueprint.route("/runs/<run_id>/tasks/<task_id>/mark", methods=_FORM)
def mark(dag_id: str, run_id: str, task_id: str | None = None) -> ResponseReturnValue:
    run, index = engine.get_run(dag_id, run_id), read_place(dag_id).map_index
    tasks = None if not task_id else run.tasks(task_id) if index is None else [run.task(task_id, index)]
    if request.method == "GET":
        others = engine.released_by(run, TaskState.SUCCESS, tasks) if tasks else engine.owed_teardowns(run)
        return render_template("forms/mark.html", run=run, tasks=tasks, others=others)
    engine.mark(run, state := request.form.get("state", ""), tasks)
    return done(f"Marked as {state}.")


@blueprint.route("/runs/<run_id>/cancel", methods=_FORM)
def cancel(dag_id: str, run_id: str) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    if request.method == "GET":
        return render_template("forms/cancel.html", run=run, teardowns=engine.owed_teardowns(run))
    engine.cancel(run)
    return done("The run is cancelled.")
