"""A real home, engine and scheduler, taken from one standstill to the next."""

import json
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import psutil

from model.ledger import Ledger
from model.snapshot import Key, RunSnapshot
from model.specs import DAG_ID, day
from tinyflow import Engine

PATIENCE = 120  # Real seconds. Only a failing seed waits this long.

# No limit in real time may run out on a loaded machine, and a lingering process must not be killed for us.
SETTINGS = """
[core]
killed_task_cleanup_time = 3600
dagbag_import_timeout = 3600
[scheduler]
min_file_process_interval = 1000000000
"""


class NoStandstill(Exception):
    """The scheduler and the processes never came to rest."""


def exits_soon(pid):
    time.sleep(0.005)
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class World:
    def __init__(self, folder):
        self.folder = folder
        self.now = day(10).timestamp()
        self.ledger = Ledger(folder / "ledger")
        self.waiting = {}  # By pid, the last ledger entry of each process that waits at its gate.
        self.spec = None
        self._specs = {}  # By the text of their files.
        self._entries = []
        self._try_pids = set()

        home = folder / "home"
        (home / "dags").mkdir(parents=True)
        (home / "tinyflow.cfg").write_text(SETTINGS)
        (folder / "gates").mkdir()
        self._file = home / "dags" / "generated.py"
        self.engine = Engine(home, clock=lambda: self.now)  # The user's, with a connection of its own.
        self._scheduler = None
        self._scheduling = ExitStack()

    def close(self):
        self.stop_scheduler()
        self.engine.close()
        self._read_ledger()
        for pid in self.waiting:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    @property
    def has_scheduler(self):
        return self._scheduler is not None

    @property
    def has_only_tries(self):
        """False while a process that only delivers a callback is alive. A new scheduler would not adopt it."""
        return self._try_pids.issuperset(self.waiting)

    def start_scheduler(self):
        engine = self._scheduling.enter_context(Engine(self.folder / "home", clock=lambda: self.now))
        self._scheduler = self._scheduling.enter_context(engine.scheduler("local"))
        self._scheduler.serve()

    def stop_scheduler(self):
        """Its tries go on without it."""
        self._scheduling.close()
        self._scheduler = None

    def write_dag(self, spec):
        text = spec.as_file(self.folder)
        self.spec = spec
        self._specs[text] = spec
        self._file.write_text(text)
        if self._scheduler:  # By itself, it looks only once in a second of real time.
            self._scheduler.board.loop.post(self._scheduler.imports.request, [str(self._file)])

    def release(self, entry, outcome, result=None):
        """Tell a process at its gate how to end."""
        del self.waiting[entry.pid]
        gate = os.open(self.folder / "gates" / str(entry.pid), os.O_WRONLY | os.O_NONBLOCK)
        with open(gate, "w") as file:
            file.write(json.dumps({"outcome": outcome, "result": result}) + "\n")
        if not self._scheduler:
            self._wait_for(lambda: exits_soon(entry.pid) or self._is_at_gate(entry.pid))

    def kill(self, entry):
        del self.waiting[entry.pid]
        if entry.event == "calling":
            self.ledger.append(replace(entry, event="lost"))
        else:
            outcome = "stopped" if entry.event == "linger" else "killed"
            self.ledger.append(replace(entry, event="end", outcome=outcome, pulled=()))
        (self.folder / "gates" / str(entry.pid)).unlink()
        os.kill(entry.pid, signal.SIGKILL)
        self._wait_for(lambda: exits_soon(entry.pid))

    def settle(self):
        """Take turns until only the player can make anything happen. Gives the new entries of the ledger."""
        # One turn can set an alarm that is due at once, so it takes two quiet turns to be sure.
        self._wait_for(lambda: self._take_quiet_turn(0.01) and self._take_quiet_turn(0))
        if errors := self.engine.import_errors():
            raise NoStandstill(f"the DAG file fails to import: {errors}")
        entries = self._entries
        self._entries = []
        return entries

    def _wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise NoStandstill(f"nothing came to rest; at the gates: {list(map(str, self.waiting.values()))}")

    def _take_quiet_turn(self, patience):
        scheduler = self._scheduler
        scheduler.step(patience)
        self._read_ledger()
        if scheduler.board.loop.inbox or scheduler.board.touched or scheduler.is_behind:
            return False
        if scheduler.board.needs_planning or scheduler.imports.pending:
            return False
        if scheduler.board.attempt_count != len(self.waiting):
            return False
        # Where the record and a process disagree, a signal or the outcome of an adopted try is still on its way.
        runs = self.snapshot()
        return all(runs[entry.day].is_running(entry) == (entry.event == "begin") for entry in self.waiting.values())

    def _read_ledger(self):
        for entry in self.ledger.read_new():
            self._entries.append(entry)
            if entry.event in ("begin", "linger", "calling"):
                self.waiting[entry.pid] = entry
            else:
                self.waiting.pop(entry.pid, None)
            if entry.event == "begin":
                self._try_pids.add(entry.pid)

    def _is_at_gate(self, pid):
        self._read_ledger()
        return pid in self.waiting

    def run(self, day):
        return self.engine.get_run(DAG_ID, day)

    def snapshot(self):
        """The runs by their days, earliest first."""
        snapshots = map(self._snapshot_of, reversed(self.engine.runs(DAG_ID)))
        return {snapshot.day: snapshot for snapshot in snapshots}

    def _snapshot_of(self, run):
        record = run.record
        tasks = {Key(task.task_id, task.map_index): task for task in run.tasks()}
        return RunSnapshot(
            day=record.logical_date.date().isoformat(),
            state=record.state,
            reason=record.reason,
            started_at=record.start_date and record.start_date.timestamp(),
            spec=self._specs[self.engine.source(record)],
            states={key: task.state for key, task in tasks.items()},
            tries={key: task.try_number for key, task in tasks.items()},
        )
