"""The model's own description of a DAG, and the file that it becomes."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path

DAG_ID = "model"
START = datetime(2024, 6, 10, tzinfo=UTC)
RETRY_DELAY = 60
RUN_TIMEOUT = 3600


def day(offset):
    return START + timedelta(days=offset)


class Kind(StrEnum):
    WORK = "work"
    LIST = "list"  # Returns a list to expand over.
    BRANCH = "branch"
    SHORT_CIRCUIT = "short_circuit"
    SETUP = "setup"
    TEARDOWN = "teardown"


@dataclass(frozen=True)
class TaskSpec:
    task_id: str
    kind: Kind
    upstream: tuple[str, ...] = ()
    rule: str = "all_success"
    retries: int = 0
    depends_on_past: bool = False
    width: int | None = None  # It expands over a literal list of this length.
    source: str | None = None  # It expands over the result of this task.
    lingers: bool = False  # When it is told to stop, its process stays until the player lets it go.
    slow_callbacks: bool = False  # They wait at a gate too.

    @property
    def is_mapped(self):
        return self.width is not None or self.source is not None

    def as_code(self):
        arguments = [repr(self.task_id), repr(str(self.kind))]
        if self.rule != "all_success":
            arguments.append(f"trigger_rule={self.rule!r}")
        if self.retries:
            arguments.append(f"retries={self.retries}")
        if self.depends_on_past:
            arguments.append("depends_on_past=True")
        if self.lingers:
            arguments.append("lingers=True")
        if self.slow_callbacks:
            arguments.append("slow_callbacks=True")
        if self.width is not None:
            arguments.append(f"over={list(range(self.width))}")
        if self.source:
            arguments.append(f"over={self.source}")
        if self.upstream:
            arguments.append(f"after=[{', '.join(self.upstream)}]")
        return f"{self.task_id} = add_task({', '.join(arguments)})"


@dataclass(frozen=True)
class DagSpec:
    tasks: tuple[TaskSpec, ...]  # Each comes after those upstream of it.
    days: int  # How many runs its schedule makes.
    max_active_runs: int
    max_active_tasks: int
    timeout: int | None
    version: int = 0
    removed: tuple[str, ...] = ()  # The ids that edits have taken out.

    def __contains__(self, task_id):
        return any(task.task_id == task_id for task in self.tasks)

    def __getitem__(self, task_id):
        return next(task for task in self.tasks if task.task_id == task_id)

    def edited(self, tasks, **changes):
        return replace(self, tasks=tuple(tasks), version=self.version + 1, **changes)

    def of_kind(self, kind):
        return [task.task_id for task in self.tasks if task.kind == kind]

    def children(self, task_id):
        return [task.task_id for task in self.tasks if task_id in task.upstream]

    def ancestors(self, task_id):
        found = set(self[task_id].upstream)
        for parent in self[task_id].upstream:
            found |= self.ancestors(parent)
        return found

    def descendants(self, task_id):
        return {task.task_id for task in self.tasks if task_id in self.ancestors(task.task_id)}

    def teardowns_of(self, setup):
        return [child for child in self.children(setup) if self[child].kind == Kind.TEARDOWN]

    def setups_of(self, teardown):
        return [parent for parent in self[teardown].upstream if self[parent].kind == Kind.SETUP]

    def scope(self, setup):
        """The tasks downstream of a setup and, if it has teardowns, upstream of one."""
        below = self.descendants(setup)
        teardowns = self.teardowns_of(setup)
        if not teardowns:
            return below
        return {task_id for task_id in below if self.descendants(task_id).intersection(teardowns)}

    def needed_setups(self, task_id):
        """The setups that must have succeeded before a task begins."""
        task = self[task_id]
        if task.kind == Kind.TEARDOWN or task.rule == "always":
            return []
        return [setup for setup in self.of_kind(Kind.SETUP) if task_id in self.scope(setup)]

    def guarded_by(self, teardown):
        """The tasks that must have ended before a teardown begins."""
        above = self.ancestors(teardown)
        found = set(self[teardown].upstream)
        for setup in self.setups_of(teardown):
            found |= self.scope(setup) & above
        return found

    def leaves(self):
        """The tasks that decide how a run ends."""
        counted = {task.task_id for task in self.tasks if task.kind != Kind.TEARDOWN}
        return [task_id for task_id in counted if counted.isdisjoint(self.children(task_id))]

    def as_code(self):
        limits = f"max_active_runs={self.max_active_runs}, max_active_tasks={self.max_active_tasks}"
        lines = [f"with make_dag(days={self.days}, timeout={self.timeout}, {limits}):"]
        lines += [f"    {task.as_code()}" for task in self.tasks]
        return "\n".join(lines)

    def as_file(self, folder):
        """The whole DAG file, for tasks that keep their ledger and gates in `folder`."""
        head = Path(__file__).with_name("dag_head.py").read_text()
        config = (
            f"config = Config(folder={str(folder)!r}, version={self.version}, removed={self.removed}, "
            f"dag_id={DAG_ID!r}, start={START.isoformat()!r}, retry_delay={RETRY_DELAY})"
        )
        return f"{head}\n{config}\n{self.as_code()}\n"
