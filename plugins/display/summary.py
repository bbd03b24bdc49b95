"""What there is to say about a run: what ran, why the rest did not, and what to do next."""

from __future__ import annotations

import functools
import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from tinyflow import DAG, FINISHED, Run, RunState, Settings, TaskRecord, TaskState

_MOST_NAMED = 5


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def cause(error: str | None) -> str:
    """The line of a traceback that names the exception, or else the first line."""
    frames = re.split(r"^  File .*\n(?:  .*\n)*", error or "", flags=re.MULTILINE)
    line = frames[-1].strip().partition("\n")[0]
    return "".join(char for char in line[:400] if char.isprintable())


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


class Summary:
    """A run as it is now."""

    def __init__(self, run: Run) -> None:
        self.run, self.record = run, run.refresh()
        self._states = Counter(state for (state,) in run.engine.store.values(TaskRecord, "state", run=self.record.id))

    @functools.cached_property
    def tasks(self) -> list[TaskRecord]:
        """Read only when needed: of a large run in which all went well, there is just a count to give."""
        return [task for task in self.run.tasks() if task.state != TaskState.REMOVED]

    @property
    def failed(self) -> list[TaskRecord]:
        return [task for task in self.tasks if task.state == TaskState.FAILED] if self._states[TaskState.FAILED] else []

    @property
    def states(self) -> dict[str, str | Counter[str | None] | None]:
        """By task id, as `draw` takes them."""
        counts: dict[str, Counter[str | None]] = defaultdict(Counter)
        for task in (task for task in self.tasks if task.map_index >= 0):
            counts[task.task_id][task.state] += 1
        return {task.task_id: counts.get(task.task_id, task.state) for task in self.tasks}

    @property
    def counts(self) -> str:
        all_well = self._states.keys() == {TaskState.SUCCESS}
        counts = self._states if all_well else Counter(task.state or "not run" for task in self.tasks)
        return ", ".join(f"{count} {state}" for state, count in counts.items()) or "no tasks"

    @functools.cached_property
    def _blockers(self) -> dict[str, list[str]]:
        """For each task, the failed ones that it needs: itself, or those behind the upstream tasks that never ran."""
        blocked = {task.task_id for task in self.tasks if task.state == TaskState.UPSTREAM_FAILED}
        found = {task.task_id: [task.task_id] for task in self.failed}
        for name, node in self.run.graph.nodes.items():
            if name in blocked and name not in found:
                roots = {root for above in (*node.upstream, *node.setups) for root in found.get(above, ())}
                found[name] = sorted(roots)
        return found

    @functools.cached_property
    def _skippers(self) -> dict[str, str]:
        return {name: task.task_id for task in self.tasks for name in task.skips or ()}

    def why(self, task: TaskRecord) -> str:
        """Why a task is in its state, if that needs saying."""
        if task.error:
            return cause(task.error)
        if task.state == TaskState.UPSTREAM_FAILED:
            return f"because {some(self._blockers.get(task.task_id, ())) or 'an upstream task'} failed"
        if task.state == TaskState.SKIPPED and task.start_date:
            return "it chose to skip"
        if task.state == TaskState.SKIPPED and task.task_id in self._skippers:
            return f"skipped by {self._skippers[task.task_id]}"
        if task.state == TaskState.SKIPPED:
            node = self.run.graph.nodes[task.task_id]
            return f"its trigger rule, {node.trigger_rule}, was not met" + " or it had nothing to map" * bool(node.size)
        if task.state not in FINISHED and self.record.state == RunState.FAILED:
            return f"the run was stopped: {self.record.reason}"
        return ""

    def explanations(self) -> list[tuple[str, str, str]]:
        """The (state, tasks, reason) of those that did not succeed, with like ones together."""
        alike = defaultdict(list)
        for task in (*self.failed, *self.tasks):
            if task.state != TaskState.SUCCESS:
                alike[task.state or "not run", self.why(task)].append(task.label)
        return [(state, some(dict.fromkeys(labels)), why) for (state, why), labels in alike.items()]

    def tracebacks(self, shown: Collection[tuple[str, int]] = ()) -> list[TaskRecord]:
        """The first few failed tasks that have more to tell than one line, and have not told it."""
        untold = (task for task in self.failed if (task.task_id, task.map_index) not in shown)
        return list({task.error: task for task in untold if "\n" in (task.error or "").strip()}.values())[:_MOST_NAMED]

    def advice(self) -> dict[str, str]:
        """How to read the log of the first failure, and how to resume."""
        record, advice = self.record, {}
        in_kernel = record.origin.kind == "kernel" or record.origin.program.endswith("<stdin>")
        if self.failed:
            task = self.failed[0]
            index = ["--map-index", str(task.map_index)] * (task.map_index >= 0)
            advice["Logs"] = self._command("tasks", "logs", record.dag_id, task.task_id, record.run_id, *index)
        if self.failed or record.state == RunState.FAILED:
            command = self._command("dags", "resume", record.dag_id, record.run_id)
            advice["Resume"] = self._call() if in_kernel else command
        return advice

    def _call(self) -> str:
        """The call that resumes it, with the names that the user's own cells gave things."""
        names = [item for item in vars(sys.modules["__main__"]).copy().items() if not item[0].startswith("_")]
        dags = (name for name, value in names if issubclass(type(value), DAG) and value.dag_id == self.record.dag_id)
        database = self.run.engine.settings.database
        unnamed = database != Settings().database and f"Engine({str(database)!r})"
        engine = next((name for name, value in names if value is self.run.engine), unnamed)
        dag = next(dags, "YOUR_DAG")
        return f"{engine}.run({dag}, resume=True)" if engine else f"{dag}.run(resume=True)"

    def _command(self, *arguments: str) -> str:
        database = self.run.engine.settings.database
        return shlex.join(["tinyflow", *["--home", str(database)] * (database != Settings().database), *arguments])
