"""Notices what people should hear of, and writes the alerts. All text comes from what is stored, and so is masked."""

from __future__ import annotations

import functools
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from tinyflow import (
    DagRecord,
    Engine,
    Json,
    Run,
    RunRecord,
    RunState,
    TaskRecord,
    TaskState,
    TinyflowError,
    from_timestamp,
    log,
)
from tinyflow_plugins.admin.why import why_dag, why_run
from tinyflow_plugins.alerts.outbox import post
from tinyflow_plugins.alerts.rules import Rules
from tinyflow_plugins.display.summary import duration

_BY_A_PERSON = ("cancelled", "interrupted", "marked as failed")


def _is_watched(run: RunRecord) -> bool:
    """Someone is looking at it, and needs no alert."""
    return run.origin.is_test or run.origin.kind == "kernel"


_TAIL_BYTES = 8000
_IMPORT_GRACE = 60  # For a file that is broken only while it is being edited.


class Lookout:
    """Decides on one DAG's alerts, inside a transaction. `memory` keeps it from repeating itself across restarts."""

    def __init__(self, engine: Engine, dag_id: str, rules: Rules) -> None:
        self.engine, self.dag_id, self.rules, self.now = engine, dag_id, rules, engine.clock()
        self.memory: dict[str, Json] = {}

    @contextmanager
    def remembering(self) -> Iterator[None]:
        with self.engine.store.write():
            before = self.engine.notes("alerts", self.dag_id).get(self.dag_id, {})
            self.memory = dict(before)
            yield
            if (after := {name: value for name, value in self.memory.items() if value}) != before:
                self.engine.set_note("alerts", self.dag_id, after or None)

    def _tell(self, event: str, what: str, run: Run | None, lines: list[str]) -> None:
        if event in self.rules.on:
            place = f"Home: {self.engine.settings.home} on {socket.gethostname()}"
            subject, run_id = f"[tinyflow] {self.dag_id} {what}", run.run_id if run else ""
            post(self.engine, event, self.dag_id, run_id, subject, "\n".join([*lines, "", place, ""]))

    def _report(self, run: Run, state: TaskState) -> list[str]:
        """A run's state, and the end of the log of its first few tasks in this state."""
        lines = why_run(run)
        for task in [task for task in run.tasks() if task.state == state][:3] if self.rules.log_lines else ():
            text = run.read_log(task.task_id, map_index=task.map_index, position=-_TAIL_BYTES).text
            if tail := text.splitlines()[-self.rules.log_lines :]:
                lines += ["", f"The end of the log of {task.label}:", *tail]
        return lines

    def ended(self, run: Run) -> None:
        record, memory = run.record, self.memory
        if record.reason not in _BY_A_PERSON:
            self.check(run)
            if self._could_be_late(record) and not self._lateness(record):
                memory["late"] = False
        memory["told"] = [one for one in memory.get("told", ()) if one[0] != run.run_id]
        if record.run_type == "backfill":  # An old date says nothing about how the DAG is doing now.
            failed = record.state == RunState.FAILED and record.reason not in _BY_A_PERSON
            if failed and not memory.get("backfill_failing"):
                self._tell("failure", "failed in a backfill", run, self._report(run, TaskState.FAILED))
            memory["backfill_failing"] = failed
        elif record.state == RunState.SUCCESS:
            if (failures := memory.get("failures", 0)) >= self.rules.failures_in_a_row:
                self._tell("recovery", f"recovered after {failures} failure{'s' * (failures > 1)}", run, why_run(run))
            memory["failures"] = memory["failure_told_at"] = 0
        elif record.reason not in _BY_A_PERSON:
            memory["failures"] = failures = memory.get("failures", 0) + 1
            is_quiet = 0 <= self.now - memory.get("failure_told_at", 0) < self.rules.quiet_for
            if failures >= self.rules.failures_in_a_row and not is_quiet:
                memory["failure_told_at"] = self.now
                lines = self._report(run, TaskState.FAILED)
                lines += ["", f"Run it again with: tinyflow dags resume {self.dag_id} {shlex.quote(run.run_id)}"]
                self._tell("failure", "failed" + f" {failures} times in a row" * (failures > 1), run, lines)

    @staticmethod
    def _could_be_late(run: RunRecord) -> bool:
        return run.run_type != "backfill"

    def _lateness(self, run: RunRecord) -> float:
        """How long a run waited to start, if that is too long. One that was cleared has waited since then."""
        is_first_go = run.run_type == "scheduled" and not run.revision
        due = (run.run_after if is_first_go else max(run.run_after, run.queued_at)).timestamp()
        waited = (run.start_date.timestamp() if run.start_date and run.state != RunState.QUEUED else self.now) - due
        return waited if self.rules.late_after is not None and waited > self.rules.late_after else 0

    def _missed_slas(self, run: Run) -> Iterator[tuple[str, float]]:
        """As in Airflow 2, an sla counts from the end of a scheduled run's data interval."""
        record = run.record
        for node in run.graph.nodes.values() if record.run_type == "scheduled" and not record.revision else ():
            if node.sla is not None and self.now > (deadline := record.data_interval_end.timestamp() + node.sla):
                ends = self.engine.store.values(TaskRecord, "end_date state", run=record.id, task_id=node.task_id)
                if any(not end or end > deadline or state == TaskState.UP_FOR_RETRY for end, state in ends):
                    yield node.task_id, node.sla

    def findings(self, run: Run) -> dict[str, str]:
        """What is overdue about a run and has not been told yet: the words for it, by a name for it."""
        record, found = run.record, {}
        if self._could_be_late(record) and (waited := self._lateness(record)) and not self.memory.get("late"):
            found["late"] = f"is late by {duration(waited)}"
        limit = self.rules.slow_after
        took = self.now - record.start_date.timestamp() if record.start_date and record.state != RunState.QUEUED else 0
        if limit is not None and took > limit:
            found["slow"] = f"is slow: it has taken over {duration(limit)}"
        found |= {f"sla {task}": f"missed the sla of {task}, {duration(sla)}" for task, sla in self._missed_slas(run)}
        return {name: words for name, words in found.items() if [run.run_id, name] not in self.memory.get("told", ())}

    def check(self, run: Run) -> None:
        found = self.findings(run)
        if late := found.pop("late", None):
            self.late(late, run)
        if found:
            self.memory["told"] = [*self.memory.get("told", ()), *([run.run_id, name] for name in found)]
            first, *others = found.values()
            self._tell(
                "slow", first, run, [*(f"It also {one}." for one in others), *self._report(run, TaskState.RUNNING)]
            )

    def late(self, words: str, run: Run | None = None) -> None:
        """Told once, until a run starts on time again: a backlog is one alert."""
        if not self.memory.get("late"):
            self.memory["late"] = True
            self._tell("late", words, run, why_dag(self.engine, self.dag_id))


def run_ended(engine: Engine, record: RunRecord) -> None:
    if not _is_watched(record) and (rules := Rules(engine.settings, record.dag_id)).channels:
        try:
            with (lookout := Lookout(engine, record.dag_id, rules)).remembering():
                lookout.ended(Run(engine, record))
        except TinyflowError:  # The run's end must be recorded all the same.
            log.exception("Could not write the alert for %s %s.", record.dag_id, record.run_id)


def look_for_overdue(engine: Engine) -> None:
    """Alert on the runs that are late or slow by now, and on the slots that have not become runs."""

    @functools.cache
    def lookout(dag_id: str) -> Lookout | None:
        if not (rules := Rules(engine.settings, dag_id)).channels:
            return None
        (made := Lookout(engine, dag_id, rules)).memory = engine.notes("alerts", dag_id).get(dag_id, {})
        return made

    unpaused = DagRecord.select().where(~DagRecord.paused)
    live = RunRecord.select().where(RunRecord.state.in_([RunState.QUEUED, RunState.RUNNING]))
    is_unpaused = RunRecord.dag_id.in_(unpaused.select(DagRecord.dag_id)) | RunRecord.owner.is_null(False)
    is_waiting_backfill = (RunRecord.run_type == "backfill") & (RunRecord.state == RunState.QUEUED)
    for record in engine.select(live.where(is_unpaused, ~is_waiting_backfill)):
        one = None if _is_watched(record) else lookout(record.dag_id)
        if one and one.findings(Run(engine, record)):
            with one.remembering():
                for run in engine.runs(record.dag_id, run_id=record.run_id, states=[RunState.QUEUED, RunState.RUNNING]):
                    one.check(run)
    now = engine.clock()
    for dag in engine.select(unpaused.where(DagRecord.next_run_after < from_timestamp(now - 1))):
        if (one := lookout(dag.dag_id)) and not one.memory.get("late") and (words := _unmade_slot(one, dag, now)):
            with one.remembering():
                one.late(words)


def _unmade_slot(lookout: Lookout, dag: DagRecord, now: float) -> str | None:
    waited, limit = now - dag.next_run_after.timestamp(), lookout.rules.late_after
    if not dag.active:  # A broken file makes no run that could fail, so this is told even with no late_after.
        error = lookout.engine.import_errors().get(dag.file or "")
        return "cannot run: its file fails to import" if error and waited > _IMPORT_GRACE else None
    is_scheduled = dag.origin.is_served
    return f"is late by {duration(waited)}" if is_scheduled and limit is not None and waited > limit else None
