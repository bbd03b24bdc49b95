"""`tinyflow dags show` and `tinyflow dags resume`."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping
from pathlib import Path

import click

from tinyflow import DagRecord, Engine, Graph, Run, RunState, TinyflowError
from tinyflow_plugins.cli.common import Session, note, pass_session
from tinyflow_plugins.display.summary import Summary
from tinyflow_plugins.display.svg import State, draw, status


def _dot(dag_id: str, graph: Graph, states: Mapping[str, State] | None) -> str:
    """Graphviz's language, which is what Airflow's `dags show` prints."""

    def quote(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def contents(parent: str | None, indent: str) -> list[str]:
        lines = []
        for name in (name for name, node in graph.nodes.items() if node.group == parent):
            label = name if states is None else f"{name}\n{status(states.get(name))[1]}"
            lines.append(f"{indent}{quote(name)} [label={quote(label)}]")
        for group in (group for group in graph.groups if group["parent"] == parent):
            opening = f"{indent}subgraph {quote('cluster_' + group['id'])} {{ label={quote(group['label'])}"
            lines += [opening, *contents(group["id"], indent + "  "), f"{indent}}}"]
        return lines

    lines = [f"digraph {quote(dag_id)} {{", "  rankdir=LR", "  node [shape=box style=rounded]", *contents(None, "  ")]
    for edge in ((upstream, name) for name, node in graph.nodes.items() for upstream in node.upstream):
        label = f" [label={quote(graph.labels[edge])}]" if edge in graph.labels else ""
        lines.append(f"  {quote(edge[0])} -> {quote(edge[1])}{label}")
    return "\n".join([*lines, "}"])


@click.command()
@click.argument("dag_id")
@click.argument("run", required=False)
@click.option("-s", "--save", type=click.Path(dir_okay=False, path_type=Path), help="Write an .svg or .dot file.")
@click.option("--fold", multiple=True, metavar="GROUP", help="In an SVG, draw this task group as one box.")
@pass_session
def show(session: Session, dag_id: str, run: str | None, save: Path | None, fold: tuple[str, ...]) -> None:
    """Print a DAG's graph as DOT, or save a picture of it. RUN, an id, a date or `latest`, adds that run's states."""
    form = save.suffix.lower() if save else ".dot"
    if form not in (".svg", ".dot", ".gv") or (fold and form != ".svg"):
        raise click.UsageError("Give --save a name that ends in .svg, or without --fold in .dot.")
    if run:
        found = session.engine.get_run(dag_id, None if run == "latest" else run)
        graph, states = found.graph, Summary(found).states
    else:
        graph, states = session.discovered.graph(session.engine.dag(dag_id)), None
    if unknown := set(fold) - {group["id"] for group in graph.groups}:
        raise TinyflowError(f"DAG {dag_id!r} has no task group {min(unknown)!r}. See: tinyflow dags show {dag_id}")
    text = draw(graph, states, folded=fold, title=dag_id) if form == ".svg" else _dot(dag_id, graph, states)
    if not save:
        return click.echo(text)
    try:
        save.write_text(text + "\n", "utf-8")
    except OSError as error:
        raise TinyflowError(f"Cannot write {save}: {error.strerror}. Choose another place.") from None
    note(f"Saved {save}")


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
    found = _find(engine, dag_id, run)
    kind, place, _ = found.record.origin
    if found.state == RunState.SUCCESS and not Summary(found).failed:
        note(f"Run {found.run_id} of DAG {found.dag_id} has succeeded, so there is nothing to resume.")
    elif kind == "file" or session.dag:
        engine.run(session.dag or found.dag_id, resume=found, executor=executor)
    elif kind == "kernel":
        raise TinyflowError(f"This run's code is in a notebook or prompt, {place}. There, call dag.run(resume=True).")
    elif executor:
        raise click.UsageError(f"--executor is for DAG files. This run's executor is chosen by {place}.")
    elif kind == "app":
        engine.clear(found, engine.unsuccessful(found))
        note(f"Queued run {found.run_id} again. It goes on while {place} is running.")
    else:
        return _start_script(found, place)
    return 0


def _find(engine: Engine, name: str, run: str | None) -> Run:
    """A run's id alone will do, if only one DAG has such a run."""
    if not run and not engine.store.get(DagRecord, dag_id=name) and len(runs := engine.runs(run_id=name)) == 1:
        return runs[0]
    return engine.get_run(name, run)


def _start_script(run: Run, script: str) -> int:
    import subprocess

    cause, revision = run.record.cause or {}, run.record.revision
    if "launch" not in cause:
        raise TinyflowError(f"A task of {script} started this run. Resume the run that that task is part of.")
    stored = cause["command"]
    command = json.loads(run.engine.store.decrypt(stored)) if isinstance(stored, str) else stored
    if gone := [path for path in (script, cause["folder"], command[0]) if not os.path.exists(path)]:
        raise TinyflowError(f"Run {run.run_id} needs {gone[0]}, which is gone. Put it back, or start a new run.")
    note(f"Starting {script} again, in {cause['folder']}, with the arguments that it had.")
    variables = {"TINYFLOW_HOME": str(run.engine.settings.database), "TINYFLOW_RESUME": cause["launch"]}
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends Ctrl-C to the script too, which deals with it.
    ended = subprocess.call(command, cwd=cause["folder"], env=os.environ | variables)
    if not ended and run.refresh().revision == revision:
        raise TinyflowError(f"{script} ended without running DAG {run.dag_id!r}, so nothing was resumed.")
    return 128 - ended if ended < 0 else ended or int(run.state == RunState.FAILED)
