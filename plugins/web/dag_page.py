"""The page of one DAG: a view on the left, and the selected run or task on the right."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flask import Blueprint, Response, abort, render_template, request, stream_with_context, url_for
from flask.typing import ResponseReturnValue
from markupsafe import Markup

from tinyflow import DagRecord, Graph, MissedRecord, Run, RunRecord
from tinyflow_plugins.display import svg
from tinyflow_plugins.web import history, panel, reads
from tinyflow_plugins.web.charts import Durations, Gantt
from tinyflow_plugins.web.grid import Grid, members, runs_in_sight
from tinyflow_plugins.web.request_args import engine, number
from tinyflow_plugins.web.url_state import Place

blueprint = Blueprint("dag", __name__, url_prefix="/dags/<dag_id>")
_LOG_PAGE = 1 << 18
_LANES = 250


def read_place(dag_id: str, run_id: str | None = None, task_id: str | None = None) -> Place:
    numbers = {name: number(name, 0, -1) if request.args.get(name) else None for name in ("map_index", "until")}
    toggled = frozenset(filter(None, request.args.get("toggled", "").split(",")))
    view, tab = request.args.get("view"), request.args.get("tab")
    return Place(dag_id, run_id, task_id, numbers["map_index"], view, numbers["until"], toggled, tab)


@dataclasses.dataclass
class Subject:
    """What a view shows. `run` is the one that was selected, or else the latest."""

    dag: DagRecord
    run: Run | None
    place: Place

    @property
    def version(self) -> DagRecord | RunRecord:
        """Whose graph and code to show."""
        return self.run.record if self.run else self.dag

    def window(self, size: int) -> history.Window:
        selected = self.run.record if self.run and self.place.run_id else None
        found = history.window(self.dag.dag_id, size, self.place.until, selected)
        self.place = dataclasses.replace(self.place, until=found.until or self.place.until)
        return found


def _grid(subject: Subject) -> dict[str, Any]:
    graph = engine.graph(subject.dag)
    window = subject.window(runs_in_sight(graph))
    longest = max((reads.seconds(run) or 0 for run in window.runs), default=0)
    return {"window": window, "rows": Grid(graph, window.runs, subject.place).rows(), "longest": longest}


def _graph(subject: Subject) -> dict[str, Any]:
    """The drawing is fetched once, and only these states with each refresh."""
    graph, states = engine.graph(subject.version), {}
    if subject.run:
        counts = reads.state_counts(subject.run.record)
        for name, node in graph.nodes.items():
            states[name] = _status(next(iter(counts[name]), None)) if node.size is None else svg.status(counts[name])
        for name, tasks in members(graph).items():
            states[name] = svg.status(reads.total(counts[task] for task in tasks))
    address = url_for(
        ".drawing",
        dag_id=subject.dag.dag_id,
        digest=subject.version.graph,
        toggled=",".join(sorted(subject.place.toggled)) or None,
        live=1 if subject.run else None,
    )
    return {"statuses": states, "drawing": address}


_status = functools.cache(svg.status)


def _gantt(subject: Subject) -> dict[str, Any]:
    return {"gantt": subject.run and Gantt(subject.run), "offset": number("lanes", 0), "size": _LANES}


def _durations(subject: Subject) -> dict[str, Any]:
    window = subject.window(2 * runs_in_sight(engine.graph(subject.dag)))
    return {"window": window, "chart": Durations(window.runs, request.args.get("only"))}


@functools.lru_cache(16)
def _highlighted(source: str) -> Markup:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers.python import PythonLexer

    return Markup(highlight(source, PythonLexer(stripnl=False), HtmlFormatter(linespans="L", cssclass="code")))


def _code(subject: Subject) -> dict[str, Any]:
    version = subject.version if subject.place.run_id else subject.dag
    source = engine.source(version)
    return {"code": source and _highlighted(source), "version": version}


def _details(subject: Subject) -> dict[str, Any]:
    missed = MissedRecord.select().where(MissedRecord.dag_id == subject.dag.dag_id)
    return {
        "docs": inspect.cleandoc(subject.dag.details["doc_md"] or ""),
        "task_count": len(engine.graph(subject.dag).nodes),
        "missed": engine.select(missed.order_by(MissedRecord.until.desc()).limit(5)),
    }


VIEWS: dict[str, Callable[[Subject], dict[str, Any]]] = {
    "grid": _grid,
    "graph": _graph,
    "gantt": _gantt,
    "durations": _durations,
    "code": _code,
    "details": _details,
}


@blueprint.get("")
@blueprint.get("/runs/<run_id>")
@blueprint.get("/runs/<run_id>/tasks/<task_id>")
def show(dag_id: str, run_id: str | None = None, task_id: str | None = None) -> ResponseReturnValue:
    dag, place = engine.dag(dag_id, active=False), read_place(dag_id, run_id, task_id)
    if (view := place.view or "grid") not in VIEWS:
        abort(404, f"There is no view {view!r}. The views are {', '.join(VIEWS)}.")
    run = engine.get_run(dag_id, run_id) if run_id else next(iter(reads.recent_runs(dag_id, 1)), None)
    subject = Subject(dag, run, place)
    shown = VIEWS[view](subject)
    side = panel.of_task(run, task_id, place) if run and task_id else panel.of_run(run) if run else None
    error = None if dag.active else engine.import_errors().get(dag.file or "")
    return render_template("dag.html", **vars(subject), **shown, views=VIEWS, view=view, side=side, error=error)


@functools.lru_cache(32)
def _draw(graph: Graph, folded: frozenset[str], live: bool) -> str:
    return svg.draw(graph, {} if live else None, folded=folded, link=lambda kind, name: "#", style=False)


@blueprint.get("/drawings/<digest>")
def drawing(dag_id: str, digest: str) -> ResponseReturnValue:
    used = RunRecord.select(RunRecord.id).where(RunRecord.dag_id == dag_id, RunRecord.graph == digest)
    if engine.dag(dag_id, active=False).graph != digest and not reads.tuples(used.limit(1)):
        abort(404, f"DAG {dag_id!r} has changed. Load the page again.")
    graph = engine.store.graph(digest)
    return Response(_draw(graph, read_place(dag_id).folded(graph), "live" in request.args), mimetype="image/svg+xml")


@blueprint.get("/runs/<run_id>/tasks/<task_id>/tail")
def tail(dag_id: str, run_id: str, task_id: str) -> ResponseReturnValue:
    """The log from `position` on, or at first its end."""
    position, which = number("position", -_LOG_PAGE, -_LOG_PAGE), _which_try()
    page = engine.get_run(dag_id, run_id).read_log(task_id, *which, position, _LOG_PAGE)
    return page._asdict() | {"cut": position < 0 and page.position > _LOG_PAGE}


def _which_try() -> tuple[int | None, int]:
    return number("try", 0) or None, number("map_index", -1, -1)


def whole_log(run: Run, task_id: str, try_number: int | None, map_index: int, position: int = 0) -> Response:
    """A log as plain text, sent a page at a time."""
    first = run.read_log(task_id, try_number, map_index, position)

    def pages() -> Iterator[str]:
        page = first
        while page.text:
            yield page.text
            page = run.read_log(task_id, try_number, map_index, page.position)

    return Response(stream_with_context(pages()), mimetype="text/plain")


@blueprint.get("/runs/<run_id>/log")
@blueprint.get("/runs/<run_id>/tasks/<task_id>/log")
def log(dag_id: str, run_id: str, task_id: str = "") -> ResponseReturnValue:
    return whole_log(engine.get_run(dag_id, run_id), task_id, *_which_try())
