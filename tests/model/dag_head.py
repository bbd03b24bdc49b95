"""The top of each generated DAG file: tasks that write the ledger, and wait at a gate to be told how to end."""

import json
import os
import select
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace

from tinyflow import DAG, AirflowSkipException, AirflowTaskTerminated, get_current_context, task

Config = SimpleNamespace
config = Config()  # The generated part of the file replaces it.


def note(event, context, **facts):
    entry = {"event": event, "day": context["ds"], "pid": os.getpid(), "version": config.version, **facts}
    with open(f"{config.folder}/ledger", "a") as ledger:
        ledger.write(json.dumps(entry) + "\n")


def note_try(event, context, **facts):
    ti = context["ti"]
    note(event, context, task_id=ti.task_id, index=ti.map_index, try_number=ti.try_number, **facts)


@contextmanager
def open_gate():
    """The gate is open before the ledger names it, so no order can be missed."""
    path = f"{config.folder}/gates/{os.getpid()}"
    os.mkfifo(path)
    try:
        with open(os.open(path, os.O_RDWR)) as gate:
            yield gate
    finally:
        os.unlink(path)


def read_order(gate):
    is_ready, _, _ = select.select([gate], [], [], 1800)
    if not is_ready:  # The player is dead, and a try would outlive it for ever.
        os._exit(1)
    return json.loads(gate.readline())


def task_callback(kind, is_slow):
    def callback(context):
        if is_slow:
            with open_gate() as gate:
                note_try("calling", context, outcome=kind)
                read_order(gate)
        note_try("callback", context, outcome=kind)

    return callback


def dag_callback(kind):
    return lambda context: note("dag_callback", context, outcome=kind)


def signatures(value):
    """The signed results in what `xcom_pull` gave, however they are nested."""
    if isinstance(value, str):
        return [value] if "#" in value else []
    if value is None or isinstance(value, bool):
        return []
    return [signature for part in value for signature in signatures(part)]


def pull_results(context):
    task_ids = [*context["task"].upstream_task_ids, *config.removed]
    return sorted(set(signatures([context["ti"].xcom_pull(task_ids=task_id) for task_id in task_ids])))


def wait_at_gate(context, lingers):
    with open_gate() as gate:
        try:
            note_try("begin", context, pulled=pull_results(context))
            return read_order(gate)
        except AirflowTaskTerminated:
            if lingers:
                note_try("linger", context)
                read_order(gate)
            note_try("end", context, outcome="stopped")
            raise


def work(lingers, item=None):
    context = get_current_context()
    order = wait_at_gate(context, lingers)
    note_try("end", context, outcome=order["outcome"], result=order["result"])
    if order["outcome"] == "failed":
        raise RuntimeError("It was told to fail.")
    if order["outcome"] == "skipped":
        raise AirflowSkipException("It was told to skip.")
    return order["result"]


def make_dag(days, timeout, **limits):
    start = datetime.fromisoformat(config.start)
    return DAG(
        config.dag_id,
        schedule="@daily",
        start_date=start,
        end_date=start + timedelta(days=days - 1),
        catchup=True,
        dagrun_timeout=timeout and timedelta(seconds=timeout),
        default_args={"retry_delay": timedelta(seconds=config.retry_delay)},
        on_success_callback=dag_callback("success"),
        on_failure_callback=dag_callback("failure"),
        **limits,
    )


def add_task(task_id, kind, after=(), over=None, lingers=False, slow_callbacks=False, **options):
    for outcome in ("success", "retry", "failure", "skipped"):
        options[f"on_{outcome}_callback"] = task_callback(outcome, slow_callbacks)
    decorators = {"branch": task.branch, "short_circuit": task.short_circuit}
    make = decorators.get(kind, task)(work, task_id=task_id, **options)
    added = make(lingers) if over is None else make.partial(lingers=lingers).expand(item=over)
    if kind == "setup":
        added.as_setup()
    if kind == "teardown":
        added.as_teardown()
    for parent in after:
        parent >> added
    return added
