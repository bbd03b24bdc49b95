"""`tinyflow dags show`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from tinyflow import Graph, TinyflowError
from tinyflow_plugins.cli.common import Session, note, pass_session
from tinyflow_plugins.display.summary import Summary
from tinyflow_plugins.display.svg import State, draw, status


def _dot(dag_id: str, graph: Graph, states: Mapping[str, State] | None) -> str:
    """A graph in Graphviz's language, which is what Airflow's `dags show` prints."""
    lines = [
        f"digraph {_quoted(dag_id)} {{",
        "  rankdir=LR",
        "  node [shape=box style=rounded]",
        *_dot_nodes(graph, states, group_id=None, indent="  "),
        *_dot_edges(graph),
        "}",
    ]
    return "\n".join(lines)


def _dot_nodes(graph: Graph, states: Mapping[str, State] | None, group_id: str | None, indent: str) -> Iterator[str]:
    """The tasks and the groups inside one group, or with None those at the top."""
    for task_id, node in graph.nodes.items():
        if node.group == group_id:
            label = task_id
            if states is not None:
                _, state_in_words = status(states.get(task_id))
                label += f"\n{state_in_words}"
            yield f"{indent}{_quoted(task_id)} [label={_quoted(label)}]"
    for group in graph.groups:
        if group["parent"] == group_id:
            yield f"{indent}subgraph {_quoted('cluster_' + group['id'])} {{ label={_quoted(group['label'])}"
            yield from _dot_nodes(graph, states, group["id"], indent + "  ")
            yield f"{indent}}}"


def _dot_edges(graph: Graph) -> Iterator[str]:
    for task_id, node in graph.nodes.items():
        for upstream in node.upstream:
            line = f"  {_quoted(upstream)} -> {_quoted(task_id)}"
            if (upstream, task_id) in graph.labels:
                line += f" [label={_quoted(graph.labels[upstream, task_id])}]"
            yield line


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@click.command()
@click.argument("dag_id")
@click.argument("run", required=False)
@click.option("-s", "--save", type=click.Path(dir_okay=False, path_type=Path), help="Write an .svg or .dot file.")
@click.option("--fold", multiple=True, metavar="GROUP", help="In an SVG, draw this task group as one box.")
@pass_session
def show(session: Session, dag_id: str, run: str | None, save: Path | None, fold: tuple[str, ...]) -> None:
    """Print a DAG's graph as DOT, or save a picture of it. RUN, an id, a date or `latest`, adds that run's states."""
    suffix = save.suffix.lower() if save else ".dot"
    if suffix not in (".svg", ".dot", ".gv") or (fold and suffix != ".svg"):
        raise click.UsageError("Give --save a name that ends in .svg, or without --fold in .dot.")
    if run:
        found = session.engine.get_run(dag_id, None if run == "latest" else run)
        graph = found.graph
        states = Summary(found).states
    else:
        engine = session.discovered
        graph = engine.graph(engine.dag(dag_id))
        states = None
    unknown = set(fold) - {group["id"] for group in graph.groups}
    if unknown:
        raise TinyflowError(f"DAG {dag_id!r} has no task group {min(unknown)!r}. See: tinyflow dags show {dag_id}")
    text = draw(graph, states, folded=fold, title=dag_id) if suffix == ".svg" else _dot(dag_id, graph, states)
    if save:
        _save(save, text)
    else:
        click.echo(text)


def _save(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", "utf-8")
    except OSError as error:
        raise TinyflowError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    note(f"Saved {path}")
