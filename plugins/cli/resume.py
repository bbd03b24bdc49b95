"""`tinyflow dags resume`."""

from __future__ import annotations

import json
import os
import signal
from typing import NamedTuple

import click

from tinyflow import Engine, OriginKind, Run, RunState, TinyflowError
from tinyflow_plugins.admin.queries import find_dag
from tinyflow_plugins.cli.common import Session, note, pass_session
from tinyflow_plugins.display.summary import Summary


@click.command()
@click.argument("dag_id")
@click.argument("run", required=False)
@click.option("--executor", help="For a DAG file: use this executor instead of [core] executor.")
@pass_session
def resume(session: Session, dag_id: str, run: str | None, executor: str | None) -> int:
    """Run again what did not succeed in a run, the latest by default, with today's code and the stored results.

    A run that a script made is resumed by starting that script as it was started then. Exits with 1 if it fails again.
    """
    engine = session.engine
    found = _find_run(engine, dag_id, run)
    kind = found.record.origin.kind
    program = found.record.origin.program
    if found.state == RunState.SUCCESS and not Summary(found).failed:
        note(f"Run {found.run_id} of DAG {found.dag_id} has succeeded, so there is nothing to resume.")
        return 0
    if kind == OriginKind.FILE or session.dag:
        engine.run(session.dag or found.dag_id, resume=found, executor=executor)
        return 0
    if kind == OriginKind.KERNEL:
        raise TinyflowError(f"This run's code is in a notebook or prompt, {program}. There, call dag.run(resume=True).")
    if executor:
        raise click.UsageError(f"--executor is for DAG files. This run's executor is chosen by {program}.")
    if kind == OriginKind.APP:
        engine.clear(found, engine.unsuccessful(found))
        note(f"Queued run {found.run_id} again. It goes on while {program} is running.")
        return 0
    return _start_script(found, program)


def _find_run(engine: Engine, name: str, run: str | None) -> Run:
    """The run that the arguments name. A run's id will do in place of the DAG's, if only one DAG has such a run."""
    if not run and not find_dag(engine, name):
        runs = engine.runs(run_id=name)
        if len(runs) == 1:
            return runs[0]
    return engine.get_run(name, run)


class _Launch(NamedTuple):
    """How a script was started."""

    id: str
    command: list[str]
    folder: str


def _launch_of(run: Run, script: str) -> _Launch:
    cause = run.record.cause or {}
    if "launch" not in cause:
        raise TinyflowError(f"A task of {script} started this run. Resume the run that that task is part of.")
    command = cause["command"]
    if isinstance(command, str):  # It is stored encrypted.
        command = json.loads(run.engine.decrypt(command))
    return _Launch(cause["launch"], command, cause["folder"])


def _start_script(run: Run, script: str) -> int:
    """Start a run's script as it was started then, and give the exit status."""
    import subprocess

    launch = _launch_of(run, script)
    for path in (script, launch.folder, launch.command[0]):
        if not os.path.exists(path):
            raise TinyflowError(f"Run {run.run_id} needs {path}, which is gone. Put it back, or start a new run.")
    note(f"Starting {script} again, in {launch.folder}, with the arguments that it had.")
    revision = run.record.revision
    environment = os.environ | {"TINYFLOW_HOME": str(run.engine.settings.database), "TINYFLOW_RESUME": launch.id}
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends Ctrl-C to the script too, which deals with it.
    status = subprocess.call(launch.command, cwd=launch.folder, env=environment)
    if status < 0:
        return 128 - status  # As a shell reports a death by a signal.
    if status > 0:
        return status
    if run.refresh().revision == revision:
        raise TinyflowError(f"{script} ended without running DAG {run.dag_id!r}, so nothing was resumed.")
    return 1 if run.state == RunState.FAILED else 0
