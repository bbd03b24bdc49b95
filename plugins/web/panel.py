"""What the side panel says of the selected run or task. Its templates are in templates/panels/."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import ClassVar

from tinyflow import FINISHED, LogRecord, Run, RunState, TaskRecord, TaskSpec, TaskState, TryRecord
from tinyflow_plugins.admin.why import why_run, why_task
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.queries import Expression, Query, StateCounts
from tinyflow_plugins.web.redaction import redact
from tinyflow_plugins.web.request_args import engine, int_arg
from tinyflow_plugins.web.run_notes import get_note
from tinyflow_plugins.web.url_state import UrlState

_INSTANCES_PER_PAGE = 100
_MAX_NOTABLE_TASKS = 8
_MAX_SHOWN_CHARACTERS = 20_000
_MAX_PARSED_CHARACTERS = 1_000_000
_TABS = ("log", "templates", "xcoms", "details")
_NOTABLE_STATES = (
    TaskState.FAILED,
    TaskState.RUNNING,
    TaskState.UP_FOR_RETRY,
    TaskState.DEFERRED,
    TaskState.UP_FOR_RESCHEDULE,
)


@dataclass
class RunPanel:
    kind: ClassVar[str] = "run"
    counts: StateCounts
    notable: list[TaskRecord]
    why: list[str]  # Why it is still queued.
    conf: str | None
    note: str | None
    has_log: bool  # The DAG's callbacks have printed something.


@dataclass
class TaskPanel:
    """The panel of one task instance."""

    kind: ClassVar[str] = "task"
    node: TaskSpec | None
    task: TaskRecord
    tries: list[TryRecord | TaskRecord]
    shown: TryRecord | TaskRecord  # The selected try.
    tab: str
    why: list[str]  # Why it has not run.
    xcoms: dict[str, str]


@dataclass
class MappedTaskPanel:
    """The panel of a mapped task, with a page of its instances."""

    kind: ClassVar[str] = "mapped"
    node: TaskSpec | None
    counts: StateCounts
    instances: list[TaskRecord]
    offset: int
    size: int


@dataclass
class AbsentTaskPanel:
    """The panel of a task instance that the run does not have."""

    kind: ClassVar[str] = "absent"
    node: TaskSpec | None


Panel = RunPanel | TaskPanel | MappedTaskPanel | AbsentTaskPanel


def _tasks_of(run: Run, *conditions: Expression) -> Query:
    return TaskRecord.select().where(TaskRecord.run == run.record.id, *conditions)


def run_panel(run: Run) -> RunPanel:
    record = run.record
    notable = _tasks_of(run, TaskRecord.state.in_(_NOTABLE_STATES)).order_by(TaskRecord.state)
    callback_log = LogRecord.select(LogRecord.size).where(LogRecord.run == record.id, LogRecord.task_id == "")
    conf = None
    if record.conf:  # Never `run.conf`, which has the secrets in it.
        conf = _pretty_json(json.dumps(redact(record.conf)))
    return RunPanel(
        counts=queries.sum_counts(queries.state_counts(record).values()),
        notable=engine.select(notable.limit(_MAX_NOTABLE_TASKS)),
        why=why_run(run) if record.state == RunState.QUEUED else [],
        conf=conf,
        note=get_note(record),
        has_log=queries.first(callback_log) is not None,
    )


def task_panel(run: Run, task_id: str, url_state: UrlState) -> Panel:
    map_index = -1 if url_state.map_index is None else url_state.map_index
    node = run.graph.nodes.get(task_id)
    instances = _tasks_of(run, TaskRecord.task_id == task_id).order_by(TaskRecord.map_index)
    task = queries.first(instances.where(TaskRecord.map_index == map_index))
    if task:
        return _instance_panel(run, node, task, url_state.tab)
    offset = int_arg("instances")
    if map_index >= 0 or not queries.count(instances):
        return AbsentTaskPanel(node)
    return MappedTaskPanel(
        node=node,
        counts=queries.state_counts(run.record)[task_id],
        instances=engine.select(instances.offset(offset).limit(_INSTANCES_PER_PAGE)),
        offset=offset,
        size=_INSTANCES_PER_PAGE,
    )


def _instance_panel(run: Run, node: TaskSpec | None, task: TaskRecord, tab: str | None) -> TaskPanel:
    if tab is None or tab not in _TABS:
        tab = "log"
    tries = run.tries(task.task_id, task.map_index)
    latest = tries[-1] if tries else task
    by_number = {one.try_number: one for one in tries}
    shown = by_number.get(int_arg("try"), latest)
    why = []
    if node and _needs_explaining(task):
        why = why_task(run, task.task_id, task.map_index)[1:]  # The first line gives the state, which is in the header.
    xcoms = {}
    if tab == "xcoms":
        xcoms = {key: _pretty_json(text, key) for key, text in run.xcoms(task.task_id, task.map_index).items()}
    return TaskPanel(node, task, tries, shown, tab, why, xcoms)


def _needs_explaining(task: TaskRecord) -> bool:
    """Whether a task is waiting, or was passed over."""
    if task.state in (TaskState.SKIPPED, TaskState.UPSTREAM_FAILED):
        return not task.start_date
    return task.state not in FINISHED and task.state != TaskState.RUNNING


def _pretty_json(text: str, name: str = "") -> str:
    """JSON text laid out to be read, without its secrets, and cut short if it is long."""
    if len(text) > _MAX_PARSED_CHARACTERS:
        return f"{len(text):,} characters of JSON: too long to show here. The REST API has it."
    text = json.dumps(redact(json.loads(text), name), indent=2, ensure_ascii=False)
    excess = len(text) - _MAX_SHOWN_CHARACTERS
    if excess > 0:
        return f"{text[:_MAX_SHOWN_CHARACTERS]}\n… and {excess:,} more characters"
    return text
