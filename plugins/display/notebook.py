"""DAGs and runs as HTML for Jupyter. There is no script or widget in it, so it also shows in a saved notebook."""

from __future__ import annotations

import html
import importlib
import sys
import time
import weakref
from collections.abc import Mapping, Sequence

from tinyflow import DAG, Attempt, Change, Graph, Run, TaskRecord, TaskState, current_settings, describe
from tinyflow_plugins.display import kernel_shell
from tinyflow_plugins.display.progress import Progress
from tinyflow_plugins.display.summary import Summary, duration
from tinyflow_plugins.display.svg import State, draw, escape, status

_MOST_UNFOLDED, _MOST_DRAWN, _MOST_ROWS = 60, 2000, 30
_STYLE = (
    "<style>"
    ".tf-view .tf-scroll{overflow:auto;max-height:480px}"
    ".tf-view svg.tf-graph{max-width:none}"
    ".tf-view table.tf-table{border-collapse:collapse;margin:4px 0 8px;table-layout:auto}"
    ".tf-view table.tf-table :is(td,th){text-align:left;padding:3px 12px}"
    ".tf-view td.tf-state{border-left:4px solid var(--tf-colour);white-space:nowrap}"
    "</style>"
)

# The cell in which each run has shown itself live, so that as that cell's value it is not drawn a second time.
_shown_in: weakref.WeakKeyDictionary[Run, int] = weakref.WeakKeyDictionary()


def _view(name: str, text: str, graph: Graph, states: Mapping[str, State] | None = None, rest: str = "") -> str:
    folded = [group["id"] for group in graph.groups if len(graph.nodes) > _MOST_UNFOLDED]
    too_big = f"{len(graph.nodes):,} tasks are too many to draw here. Use: tinyflow dags show --save"
    picture = too_big if len(graph.nodes) > _MOST_DRAWN else draw(graph, states, folded=folded, title=name)
    return (
        f'<div class="tf-view tex2jax_ignore mathjax_ignore">{_STYLE}<div><b>{escape(name)}</b> {escape(text)}</div>'
        f'<div class="tf-scroll">{picture}</div>{rest}</div>'
    )


def of_dag(dag: DAG) -> dict[str, str]:
    graph = Graph(describe(dag, current_settings())["graph"])
    return {"text/html": _view(dag.dag_id, dag.description or "", graph)}


def of_run(run: Run) -> dict[str, str]:
    if (shell := kernel_shell()) and _shown_in.get(run) == shell.execution_count:
        return {}
    return {"text/html": _run_view(Summary(run))}


def _row(task: TaskRecord, summary: Summary) -> str:
    shown, words = status(task.state)
    took = duration((task.end_date - task.start_date).total_seconds()) if task.start_date and task.end_date else ""
    cells = "".join(f"<td>{escape(text)}</td>" for text in (task.try_number or "", took, summary.why(task)))
    return f'<tr><td class="tf-state tf-{shown}">{words}</td><td>{escape(task.label)}</td>{cells}</tr>'


def _table(summary: Summary) -> str:
    """In a long run, the rows that need attention."""
    tasks, urgent = summary.tasks, (TaskState.FAILED, TaskState.RUNNING, TaskState.UP_FOR_RETRY)
    if len(tasks) > _MOST_ROWS:
        tasks = sorted(tasks, key=lambda task: (task.state not in urgent, task.state == TaskState.SUCCESS))
    rows = [_row(task, summary) for task in tasks[:_MOST_ROWS]]
    rows += [f'<tr><td colspan="5">and {len(tasks) - _MOST_ROWS:,} more</td></tr>'] * (len(tasks) > _MOST_ROWS)
    head = "".join(f"<th>{name}</th>" for name in ("State", "Task", "Try", "Time", "Why"))
    return f'<table class="tf-table"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'


def _run_view(summary: Summary, told: Sequence[tuple[str, int]] = ()) -> str:
    record, parts = summary.record, [_table(summary)]
    for task in summary.tracebacks(told):
        parts.append(f"<div>Task <b>{escape(task.label)}</b> failed:</div><pre>{html.escape(task.error or '')}</pre>")
    if record.end_date:
        parts += [f"<div>{name}: <code>{escape(text)}</code></div>" for name, text in summary.advice().items()]
    text = f"{status(record.state)[1]} ({summary.counts}) · {record.run_id}"
    return _view(record.dag_id, text, summary.run.graph, summary.states, "".join(parts))


class NotebookProgress(Progress):
    """One output that is replaced as the run goes on. What tasks print comes below it."""

    def __init__(self, run: Run) -> None:
        self._stale, self._next_draw = False, 0.0
        self._handle = importlib.import_module("IPython.display").DisplayHandle()
        self._handle.display({"text/html": _run_view(Summary(run)), "text/plain": repr(run)}, raw=True)
        _shown_in[run] = kernel_shell().execution_count
        super().__init__(run)

    def changed(self, changes: Sequence[Change]) -> None:
        self._stale = True

    def output(self, attempt: Attempt, text: str) -> None:
        sys.stdout.write(text)  # With no flush: the kernel sends it shortly, and a flood of messages would be cut off.
        self.echoed.add(attempt.key)

    def refresh(self) -> None:
        if self._stale and (began := time.monotonic()) > self._next_draw:
            self._stale = False
            self._draw()
            self._next_draw = began + max(0.2, 20 * (time.monotonic() - began))  # A big graph must not slow its run.

    def _draw(self) -> None:
        summary = Summary(self.run)
        view = _run_view(summary, list(self.echoed))
        self._handle.update({"text/html": view, "text/plain": self.headline(summary)}, raw=True)

    def close(self) -> None:
        super().close()
        self._draw()
