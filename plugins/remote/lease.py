"""A remote try as the scheduler sees it: a ticket until a worker claims it, and then a lease that the worker renews."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import tinyflow
from tinyflow import Attempt, Json, Spool, TaskService, TaskState, Worker
from tinyflow_plugins.connections import from_environment
from tinyflow_plugins.remote.options import Terms, shared_settings

_MARGIN = 2  # Seconds for a worker to notice that its lease is over, and for KILL to land.
TAKEN = {"gone": "The try has ended, or belongs to another worker."}


class _Service(TaskService):
    def ask_secret_get(self, kind: str, key: str) -> str | None:
        """A local task inherits the scheduler's environment, so a remote one must find what is set there as well."""
        inherited = from_environment({"variable": "VAR", "connection": "CONN"}.get(kind, kind), key)
        return super().ask_secret_get(kind, key) if inherited is None else inherited


class Lease(Worker):
    """`hear` runs in the gateway's threads, and all else in the scheduler's loop."""

    def __init__(
        self, attempt: Attempt, spool: Spool, terms: Terms, claimant: str | None = None, host: str = ""
    ) -> None:
        self.attempt, self.spool, self.terms, self.claimant, self.host = attempt, spool, terms, claimant, host
        self.scheduler, self.loop = attempt.scheduler, attempt.scheduler.loop
        self._lock = threading.Lock()
        self._stopping = self._revoked = False
        self._silence, self._counted_until = 0.0, time.monotonic()
        self._serial, self._reply = -1, Future[Json]()

    @classmethod
    def adopt(cls, attempt: Attempt, spool: Spool, handle: str) -> Lease:
        """It keeps the terms that its worker was given, and starts with a whole lease."""
        claimant, host, *terms = json.loads(handle)
        return cls(attempt, spool, Terms(*terms), claimant, host)

    def hear(self, claimant: str, serial: int, verb: str, arguments: Json) -> Json | Future[Json]:
        """The reply to a worker's request. The first to claim the ticket has it."""
        with self._lock:
            if verb == "claim" and not self.claimant:
                if arguments["version"] != tinyflow.__version__:
                    return {"gone": f"The scheduler runs tinyflow {tinyflow.__version__}. Install that version here."}
                self.claimant = claimant
            if claimant != self.claimant:
                return TAKEN
            self._silence, self._counted_until = 0, time.monotonic()
            if verb != "beat" and serial == self._serial:
                return self._reply
            if self._revoked or self.attempt.over:
                return TAKEN
            if verb == "beat":  # It needs no transaction, so a locked database costs no worker its lease.
                self._store_output(**arguments)
                return {"value": {"stop": self._stopping}}
            if serial < self._serial:
                return TAKEN
            self._serial, self._reply = serial, Future()
            self.loop.post(self._act, verb, arguments)
            self.scheduler.wake_up()
            return self._reply

    def _store_output(self, secrets: list[str], offset: int, data: str) -> None:
        """Secrets go first, so that no reader sees output that it cannot mask yet."""
        if secrets:
            self.spool.append("".join(json.dumps(secret) + "\n" for secret in secrets), ".secrets")
        with open(os.open(self.spool.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data.encode("latin-1"))
        os.utime(self.spool.path)

    def _act(self, verb: str, arguments: Json) -> None:
        if self._revoked or self.attempt.over:
            self.loop.after_commit(self._send, TAKEN)
        else:
            getattr(self, f"on_{verb}")(**arguments)

    def _send(self, reply: Json) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    def on_claim(self, host: str, version: str) -> None:
        attempt, settings = self.attempt, self.scheduler.settings
        if attempt.worker:  # Its order was lost with the scheduler before us, so it never began.
            self.loop.after_commit(self._send, TAKEN)
            if not self.spool.size():  # Or else this is an old request, played again.
                attempt.finish({"state": TaskState.SCHEDULED})
                attempt.end("")
            return
        self.host, self.handle = host, json.dumps([self.claimant, host, *self.terms])
        folder = settings.folder("dags_folder")
        remote = {"terms": self.terms, "settings": shared_settings(settings), "dags_folder": folder and str(folder)}
        remote["python"] = sys.implementation.cache_tag
        attempt.start(self, {"code": self.scheduler.code_of(attempt.active_run), "remote": remote})
        if attempt.finished:  # No order could be made for it.
            self._send(TAKEN)
            attempt.end("")

    def on_ask(self, question: str, arguments: Json) -> None:
        answer = _Service(self.scheduler.engine, self.attempt).answer(question, arguments)
        self.loop.after_commit(self._send, {"value": answer})

    def on_finish(self, outcome: Json) -> None:
        self.attempt.finish(outcome)

    def on_called_back(self) -> None:
        self.attempt.called_back()
        self.loop.after_commit(self._send, {"value": True})

    def on_end(self, cause: str, left: Json) -> None:
        self.loop.after_commit(self._send, {"value": True})
        if left:
            self.attempt.take_left(left)
        self.attempt.end(cause)

    def begin(self, order: Json) -> None:
        self._send({"value": order})

    def acknowledge(self, call_back: bool) -> None:
        self._send({"value": {"call_back": call_back, "over": self.attempt.over}})

    def stop(self) -> None:
        self._stopping = True

    def check(self) -> None:
        """Give the try up once its worker must have stopped it."""
        with self._lock:
            now = time.monotonic()
            # Time in which the scheduler stood still does not count: a result may be waiting to be heard.
            self._silence += min(now - self._counted_until, 2)
            self._counted_until = now
            silence = self._abandoned_for() if self.scheduler.passive else self._silence
            if self._revoked or silence <= sum(self.terms) + _MARGIN:
                return
            self._revoked = True
        self.attempt.end(
            f"The worker {self.host} was not heard from for {silence:.0f} s, and lost its lease on the task."
        )

    def _abandoned_for(self) -> float:
        """For a scheduler that only tidies up. No scheduler will ever listen for the tries of a script that died."""
        if self.attempt.active_run.run.origin.is_served:
            return 0
        with suppress(FileNotFoundError):
            return time.time() - os.stat(self.spool.path).st_mtime
        self.spool.append("")
        return 0

    def discard(self) -> None:
        """Remove what a request may have written while the job was closing."""
        with self._lock:
            self.spool.remove()
