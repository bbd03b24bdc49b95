"""Progress as text: a line for each task that ends, and on a terminal a live line below them."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from tinyflow import FINISHED, Attempt, Change, Run, TaskState, Watcher, log, task_label
from tinyflow_plugins.display.summary import Summary, cause, duration, some
from tinyflow_plugins.runtime.capture import Capture

_COLOURS = {"success": 32, "failed": 31, "upstream_failed": 33, "up_for_retry": 33, "skipped": 2}
_MOST_EXPLAINED = 12
_PAUSE = 0.02  # Lines that come faster than this go to a file or a pipe in batches.


class SchedulerLog(Watcher):
    """A log line for each run that starts or ends, and each task that fails."""

    def changed(self, changes: Sequence[Change]) -> None:
        for change in changes:
            whose = f"{change.run.dag_id} {change.run.run_id}"
            if not change.task_id:
                log.info("%s: %s", whose, change.state)
            elif change.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
                label = task_label(change.task_id, change.map_index)
                log.warning("%s: task %s is %s. %s", whose, label, change.state, cause(change.error))


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has gone away, as `head` does, or a narrow encoding is no reason to disturb the run."""
    with suppress(AttributeError, OSError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))  # type: ignore[union-attr]
        stream.flush()  # type: ignore[union-attr]


class Progress(Watcher):
    """Shows one run to its caller. A task may hold the caller's thread for long, so a second thread keeps up."""

    def __init__(self, run: Run) -> None:
        self.run, self.began = run, time.monotonic()
        self.echoed: set[tuple[str, int]] = set()  # The tasks whose output, traceback included, has been shown.
        self.kept = sum(task.state == TaskState.SUCCESS for task in run.tasks()) if run.record.revision else 0
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="tinyflow-progress", daemon=True)
        self._thread.start()

    def _keep_up(self) -> None:
        try:
            while not self._over.wait(0.05):
                with Capture.lock:
                    for capture in Capture.active:
                        capture.pass_on()
                self.refresh()
        finally:
            self.run.engine.store.close()

    def refresh(self) -> None:
        """Called often, from the second thread."""

    def output(self, attempt: Attempt, text: str) -> None:
        _write(sys.stdout, text)
        self.echoed.add(attempt.key)

    def close(self) -> None:
        self._over.set()
        self._thread.join()

    def headline(self, summary: Summary) -> str:
        kept = f"; {self.kept} kept from before" * bool(self.kept)
        took = duration(time.monotonic() - self.began)
        return f"{summary.record.dag_id}: {summary.record.state} in {took} ({summary.counts}{kept})"


class TextProgress(Progress):
    """Progress goes to stderr, and what tasks print to stdout."""

    def __init__(self, run: Run) -> None:
        self.live = bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        self.one_place = False  # Whether stdout and stderr are the same terminal or file.
        with suppress(AttributeError, OSError, ValueError):
            self.one_place = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        self.running: dict[str, float] = {}
        self.done, self.status, self.mid_line = 0, "", False
        self._unsaid: list[Change] = []
        self._said_at = 0.0
        super().__init__(run)
        verb = "Resuming, with today's code," if run.record.revision and run.record.start_date else "Running"
        self._say([f"{verb} {run.dag_id} ({run.run_id})"])

    def _state(self, state: str) -> str:
        text = f"{state:<15}"
        return f"\033[{_COLOURS.get(state, 0)}m{text}\033[0m" if self.live and "NO_COLOR" not in os.environ else text

    def _status(self) -> str:
        if not self.live or not self.running:
            return ""
        columns = 0
        with suppress(OSError):
            columns = os.get_terminal_size(Capture.host_fd(2)).columns
        return f"  {'running':<15} {some(self.running)}  ({self.done} done)"[: (columns or 80) - 1]

    def _say(self, lines: Sequence[str], live_line: bool = True) -> None:
        """The live line is drawn again only when it changes, so that it wipes out no prompt."""
        with Capture.lock:
            changes, self._unsaid = self._unsaid, []
            lines = [*(line for change in changes if change.task_id and (line := self._note(change))), *lines]
            if changes and lines:
                self._said_at = time.monotonic()
            text = "\n" * (self.mid_line and bool(lines)) + "".join(f"{line}\n" for line in lines)
            self.mid_line &= not lines
            status = self._status() if live_line and not self.mid_line else ""
            if text or status != self.status:
                _write(sys.stderr, "\r\033[K" * bool(self.status) + text + status)
            self.status = status

    def changed(self, changes: Sequence[Change]) -> None:
        with Capture.lock:
            self._unsaid += changes
            # On a terminal, a line that came late could wipe out a task's prompt.
            if self.live or time.monotonic() > self._said_at + _PAUSE:
                self._say([])

    def _note(self, change: Change) -> str:
        label, ours = task_label(change.task_id, change.map_index), change.run.id == self.run.record.id
        label = label if ours else f"{change.run.dag_id}.{label}"
        if change.state == TaskState.RUNNING:
            self.running[label] = change.at
            return ""
        took = f"  {duration(change.at - began)}" if (began := self.running.pop(label, None)) else ""
        if change.state == TaskState.UP_FOR_RETRY and ours:
            wait = self.run.graph.nodes[change.task_id].retry_after(change.try_number)
            took += f"; next try in {duration(wait)}. {cause(change.error)}"
        self.done += change.state in FINISHED
        worth_a_line = change.state in FINISHED or change.state in (TaskState.UP_FOR_RETRY, TaskState.DEFERRED)
        return f"  {self._state(change.state or '')} {label}{took}" * worth_a_line

    def output(self, attempt: Attempt, text: str) -> None:
        self._say([], live_line=False)
        super().output(attempt, text)
        self.mid_line = self.one_place and not text.endswith("\n") if text else self.mid_line

    def refresh(self) -> None:
        self._say([])

    def close(self) -> None:
        super().close()
        summary, lines = Summary(self.run), []
        for task in summary.tracebacks(self.echoed if self.one_place else ()):
            lines += ["", f"Task {task.label} failed:", str(task.error).rstrip()]
        advice = summary.advice()
        lines += [*[""] * bool(advice), self.headline(summary)]
        explanations = summary.explanations()[:_MOST_EXPLAINED] if advice else []
        lines += [f"  {self._state(state)} {tasks}: {why}" for state, tasks, why in explanations]
        self._say(lines + [f"  {f'{name}:':<7} {text}" for name, text in advice.items()], live_line=False)
