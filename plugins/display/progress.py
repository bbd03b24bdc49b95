"""Progress as text: a line for each task that ends, and on a terminal a live line below them."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence

from tinyflow import FINISHED, Change, Job, Run, TaskState, Watcher, log, task_label

_COLOURS = {"success": 32, "failed": 31, "upstream_failed": 33, "up_for_retry": 33, "skipped": 2}


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"


class SchedulerLog(Watcher):
    """A log line for each run that starts or ends, and each task that fails."""

    def changed(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if not change.task_id:
                log.info("%s %s: %s", change.run.dag_id, change.run.run_id, change.state)
            elif change.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
                label, cause = (
                    task_label(change.task_id, change.map_index),
                    (change.error or "").strip().rpartition("\n")[2],
                )
                log.warning(
                    "%s %s: task %s is %s. %s", change.run.dag_id, change.run.run_id, label, change.state, cause
                )


class RunProgress(Watcher):
    def __init__(self, run: Run) -> None:
        self.run, self.began, self.live = (
            run,
            time.monotonic(),
            sys.stderr.isatty() and os.environ.get("TERM") != "dumb",
        )
        self.running: dict[str, float] = {}
        self.done, self.status_shown, self.mid_line = 0, False, False
        self.echoed: set[str] = set()
        self._say([f"Running {run.dag_id} ({run.run_id})"])

    def _state(self, state: str) -> str:
        text = f"{state:<15}"
        return f"\033[{_COLOURS.get(state, 0)}m{text}\033[0m" if self.live and "NO_COLOR" not in os.environ else text

    def _say(self, lines: Sequence[str], status: bool = True) -> None:
        text = (
            "\r\033[K" * self.status_shown
            + "\n" * (self.mid_line and bool(lines))
            + "".join(f"{line}\n" for line in lines)
        )
        self.mid_line &= not lines
        self.status_shown = self.live and status and bool(self.running) and not self.mid_line
        if self.status_shown:
            line = f"  {self.done} done, {duration(time.monotonic() - self.began)}; running {', '.join(self.running)}"
            text += line[: (os.get_terminal_size(2).columns or 80) - 1] if os.isatty(2) else line[:79]
        sys.stderr.write(text)
        sys.stderr.flush()

    def changed(self, changes: Sequence[Change]) -> None:
        lines = []
        for change in (change for change in changes if change.task_id):
            label = task_label(change.task_id, change.map_index)
            label = label if change.run.id == self.run.record.id else f"{change.run.dag_id}.{label}"
            if change.state == TaskState.RUNNING:
                self.running[label] = change.at
                continue
            began = self.running.pop(label, None)
            if change.state in FINISHED or change.state in (TaskState.UP_FOR_RETRY, TaskState.DEFERRED):
                self.done += change.state in FINISHED
                lines.append(
                    f"  {self._state(change.state or '')} {label}"
                    + (f"  {duration(change.at - began)}" if began else "")
                )
        if lines or self.live:
            self._say(lines)

    def output(self, job: Job, text: str) -> None:
        if self.status_shown:
            self._say([], status=False)
        sys.stdout.write(text)
        sys.stdout.flush()
        self.mid_line = not text.endswith("\n") if text else self.mid_line
        self.echoed.add(task_label(*job.key))

    def tick(self) -> None:
        if self.live:
            self._say([])

    def close(self) -> None:
        record, tasks = self.run.refresh(), self.run.tasks()
        counts = ", ".join(
            f"{count} {state or 'not run'}" for state, count in Counter(task.state for task in tasks).items()
        )
        lines = []
        failed = [task for task in tasks if task.state == TaskState.FAILED]
        for task in (task for task in failed[:5] if task.error and task.label not in self.echoed):
            lines += ["", f"Task {task.label} failed:", str(task.error).rstrip(), ""]
        lines.append(f"{record.dag_id}: {record.state} in {duration(time.monotonic() - self.began)} ({counts})")
        if record.state == "failed" and record.reason != "task_failure":
            lines.append(f"  Reason: {record.reason}")
        if failed:
            lines.append(
                f"  Logs:   tinyflow tasks logs {record.dag_id} {failed[0].task_id} {shlex.quote(record.run_id)}"
            )
        self._say(lines, status=False)
