"""The process that sees tries through on a worker, one at a time.

It claims the ticket, starts the engine's own task process, and stands in for the scheduler at the other end of that
process's socket. Beside that it renews the lease, sends the log, and stops the try when it must. It loads none of the
user's code, so that each task process that it forks starts as clean as the first.
"""

from __future__ import annotations

import copy
import json
import logging
import os
import secrets
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, chdir, closing, nullcontext, suppress
from pathlib import Path

import tinyflow
from tinyflow import (
    FORK_IS_SAFE,
    Channel,
    DagCode,
    Json,
    Role,
    Settings,
    Spool,
    StorageError,
    TaskRequest,
    TaskState,
    TinyflowError,
    cause_of_death,
    fork_child,
    format_error,
    task_label,
)
from tinyflow_plugins.remote.home_copy import home_for_try
from tinyflow_plugins.remote.lease_renewal import Keeper, now
from tinyflow_plugins.remote.options import Terms
from tinyflow_plugins.remote.output import Output
from tinyflow_plugins.remote.reporter import Reporter, spool_name
from tinyflow_plugins.remote.sentry import Sentry, Watched
from tinyflow_plugins.remote.wire import HOLD_SECONDS, Gone, Line, NoReply, Token

_CLAIM_SECONDS = 10  # For so long a worker tries to reach the scheduler, which will offer the ticket again.
_FAILURES = (TaskState.FAILED, TaskState.UP_FOR_RETRY)
_PARTING_SECONDS = 0.5  # For a try's threads to end. One that takes longer waits for the network.

# OpenSSL sets itself up on first use. This has the fork server pay for that, and not each relay.
Token("", "").seal(None)


def _without_users_plugins(settings: Settings) -> Settings:
    """What they want masked reaches the spool from the task's process."""
    bare = copy.copy(settings)
    bare.plugins = settings.bundled
    return bare


def _restore_environment(earlier: Mapping[bytes, bytes]) -> None:
    for name, _ in os.environb.items() - earlier.items():
        if name in earlier:
            os.environb[name] = earlier[name]
        else:
            del os.environb[name]


def _fill_in(settings: Settings, defaults: Json) -> None:
    for section, key, value in defaults:
        if not settings.lookup(section, key):
            os.environ[f"TINYFLOW__{section}__{key}".replace(".", "_").upper()] = value


def _local_code(code: DagCode, remote: Json, settings: Settings) -> DagCode:
    """The run's stored source, as if it lay in this machine's DAG folder, beside its templates and modules."""
    if not code.path:
        ours = sys.implementation.cache_tag
        if remote["python"] != ours:
            advice = "Use one version of Python, or put the DAG in the DAG folder."
            raise TinyflowError(f"A DAG object from {remote['python']} cannot run on {ours}. {advice}")
        return code._replace(sys_path=[*sys.path, *settings.module_path])
    path = Path(code.path)
    their_folder = remote["dags_folder"]
    folder = settings.folder("dags_folder")
    if folder and their_folder and path.is_relative_to(their_folder):
        return code._replace(path=str(folder / path.relative_to(their_folder)))
    return code


class RelayedTry:
    """Made with its task process ready, which gets its request in `run`."""

    def __init__(
        self,
        reporter: Reporter,
        worker: Channel,
        sentry: Sentry,
        settings: Settings,
        request: TaskRequest,
        remote: Json,
    ) -> None:
        self.reporter = reporter
        self.worker = worker
        self.settings = settings  # Those of the try's home, which may be a copy of the scheduler's.
        self.state: str | None = None  # That of its outcome, once it has one.
        self.over = False
        self.waits = False
        self._sentry = sentry
        self._has_copy = settings is not reporter.settings
        self._is_watched: bool = remote["is_watched"]
        self._is_shut_down = False
        self._verdict = threading.Lock()  # Held while an outcome is reported, which may end the try's lease.
        os.environ.update(remote["settings"])
        if self._has_copy:
            _fill_in(settings, remote["defaults"])
        assert request.code
        self.request = request._replace(code=_local_code(request.code, remote, settings), is_remote=True)
        self.terms = Terms(*remote["terms"])
        self.spool = Spool(_without_users_plugins(settings), spool_name(reporter.claimant))
        self.output = Output(self.spool, remote["scheduler"])
        settings.run_folder.mkdir(0o700, parents=True, exist_ok=True)
        self.spool.append(f"Running on the worker {socket.gethostname()}.\n")
        os.mkfifo(f"{self.spool.path}.wake", 0o600)
        self._task, pid = self._start_task(in_copy=self._has_copy and remote["works_in_home"])
        self.keeper = Keeper(self.spool, pid, self.terms, reporter.sent_at)
        max_log_bytes = settings.getint("core", "max_log_bytes")
        sentry.watch(Watched(reporter.ticket, reporter.claimant, pid, self.terms, max_log_bytes))

    def run(self) -> str:
        """See the try through, and say how it ended."""
        ended, ending = socket.socketpair()  # Closing the one wakes the threads that wait for the other.
        duties = (self._guard, self._renew, self._answer_letters)
        threads = [threading.Thread(target=self._on_duty, args=(duty, ended), daemon=True) for duty in duties]
        for thread in threads:
            thread.start()
        self._converse(self._task)
        self._conclude(os.waitstatus_to_exitcode(os.waitpid(self.keeper.pid, 0)[1]))
        self.over = True
        self._sentry.stand_down()
        self.reporter.remove_spool()
        ending.close()
        for thread in threads:
            thread.join(_PARTING_SECONDS)
        ended.close()
        return self.keeper.why_stopped or f"It ended as {self.state or TaskState.FAILED}."

    def _conclude(self, status: int) -> None:
        """The task's process has ended with this status."""
        left = self._explain(self.spool.left_result())
        if left and self._is_executors_to_explain(left.get("state")):
            left = None
        self.state = self.state or (left or {}).get("state")
        if not self.has_succeeded or self.keeper.why_stopped is not None:
            self.keeper.clear()
        if not self.over:
            cause = self.keeper.why_stopped or f"The task's process {cause_of_death(status)}."
            with suppress(Gone):
                self._report("end", cause=cause, left=left, was_killed=self._is_shut_down or status == -signal.SIGKILL)

    @property
    def has_succeeded(self) -> bool:
        """Or has paused, or been skipped."""
        return self.state not in (None, *_FAILURES)

    def _is_executors_to_explain(self, state: str | None) -> bool:
        """Whether this failure comes of the worker's being taken away, for a reason that the executor sees."""
        return self._is_watched and self._is_shut_down and state in _FAILURES

    def _start_task(self, in_copy: bool) -> tuple[Channel, int]:
        ours, theirs = socket.socketpair()
        role = Role(kind="worker", name=self.spool.name, exec=not FORK_IS_SAFE)
        closed = (ours.fileno(), self.worker.socket.fileno(), self._sentry.post(), *self.reporter.line.descriptors())
        fds = [theirs.detach(), *(file.detach() for file in self.spool.open())]
        with chdir(self.settings.home) if in_copy else nullcontext():  # Relative paths lead where they would at home.
            return Channel(ours), fork_child(role, fds, self.settings, None, closed)

    def _converse(self, task: Channel) -> None:
        # If user code spoils the socket, the task process goes on through files, as it does without a scheduler.
        with task.socket, suppress(OSError, ValueError, TypeError, AttributeError, LookupError):
            while message := task.receive():
                task.send(getattr(self, f"on_{message[0]}")(*message[1:]))

    def on_started(self, pid: int) -> Json:
        return self.request

    def on_ask(self, question: str, arguments: Json) -> Json:
        return self._ask(question, arguments)

    def on_finish(self, outcome: Json) -> bool:
        self.state = outcome["state"]
        if self._is_executors_to_explain(self.state):
            return False
        with suppress(Gone):
            return bool(self._report("finish", outcome=self._explain(outcome))["call_back"])
        return False

    def on_called_back(self) -> bool:
        with suppress(Gone):
            self._report("called_back")
        return True

    def _report(self, verb: str, **arguments: Json) -> Json:
        with self._verdict:
            try:
                reply = self.reporter.finish(self.output, verb, **arguments)
            except Gone as error:
                self.keeper.stop(f"The scheduler refused the result. {error}")
                raise
            if verb == "end" or (verb == "finish" and reply["over"]):
                self.over = True
                self.keeper.release()
            return reply

    def _ask(self, question: str, arguments: Json) -> Json:
        try:
            answer = self.reporter.call("ask", {"question": question, "arguments": arguments})
        except Gone as error:
            return {"error": "StorageError", "message": str(error)}
        if question == "wait" and answer.get("value") and not self.waits:
            self.waits = True
            with suppress(OSError):
                self.worker.send("waiting")
        return answer

    def _explain(self, outcome: Json) -> Json:
        """Add to a failure what only this side knows."""
        error = outcome.get("error") if outcome else None
        if not error:
            return outcome
        if self.keeper.why_stopped:
            return outcome | {"error": f"{error}{self.keeper.why_stopped}\n"}
        hint = self._hint(error)
        if not hint:
            return outcome
        self.spool.append(hint)
        return outcome | {"error": error + hint}

    def _hint(self, error: str) -> str:
        """What to do about something that is missing on this machine."""
        worker = f"The worker {socket.gethostname()}"
        if not self._has_copy:
            if "ModuleNotFoundError" in error or "TemplateNotFound" in error:
                folder = self.settings.folder("dags_folder")
                return f"{worker} uses its own home. Install what is missing there, or copy it into {folder}.\n"
        elif "ModuleNotFoundError" in error:
            return f"{worker} gets the home's modules from the scheduler, but no packages. Install them there.\n"
        elif "TemplateNotFound" in error or "FileNotFoundError" in error:
            return f"{worker} gets only some of the home's files. [remote] also_send names more, up to 20 MB each.\n"
        return ""

    def _on_duty(self, duty: Callable[[socket.socket], None], ended: socket.socket) -> None:
        try:
            duty(ended)
        except BaseException as error:
            if not self.over:  # A try must not run unwatched, so leave it to the sentry.
                self.reporter.tell(logging.ERROR, format_error(error))
                os._exit(1)

    def _guard(self, ended: socket.socket) -> None:
        """It never waits for the network, so it is always in time."""
        watched = [ended, self.worker.socket]
        while not self.over:
            if self.worker.socket in select.select(watched, [], [], 0.1)[0]:
                watched = [ended]
                self._is_shut_down = True
                self.keeper.stop(f"The worker {socket.gethostname()} was killed or shut down, which stopped the task.")
            if not self.over:
                self.keeper.enforce()

    def _renew(self, ended: socket.socket) -> None:
        pause = min(1, self.terms.lease / 4)
        if select.select([ended], [], [], pause)[0]:  # A short try needs no second line.
            return
        timeout = min(2 * HOLD_SECONDS, 2 * pause + 3)
        with closing(Line(self.settings, self.reporter.ticket, self.reporter.claimant, timeout)) as line:
            while not self.over:
                has_more = False
                try:
                    has_more = self.output.send_piece(lambda piece: self._beat(line, piece))
                except NoReply as error:
                    if error.away:
                        self.keeper.seen_away = now()
                except Gone as error:
                    with self._verdict:
                        return None if self.over else self.keeper.stop(str(error))
                select.select([ended], [], [], 0 if has_more else pause)

    def _beat(self, line: Line, piece: Json) -> Json:
        sent_at = now()
        reply = line.request("beat", piece)
        if reply["stop"]:
            self.keeper.stop("")
        self.keeper.renewed = max(self.keeper.renewed, sent_at)
        return reply

    def _answer_letters(self, ended: socket.socket) -> None:
        """Forks of the task process ask through files beside the spool, and then ring."""
        with open(f"{self.spool.path}.wake", "r+b", buffering=0) as bell:
            while True:
                for letter in [path for path in self.reporter.spool_files() if path.suffix == ".ask"]:
                    draft = letter.with_suffix(".draft")
                    draft.touch(0o600)
                    draft.write_text(json.dumps(self._ask(*json.loads(letter.read_bytes()))))
                    letter.unlink()
                    draft.replace(letter.with_suffix(".answer"))
                if ended.fileno() in select.select([ended.fileno(), bell.fileno()], [], [])[0]:
                    return
                bell.read(4096)


def _fetch_home(reporter: Reporter, patience: float, during: ExitStack) -> Settings | Exception:
    """The settings of the home that the try is to run in, or else the error that it is to fail with."""

    def ask(verb: str, arguments: Json) -> Json:
        answer = reporter.call(verb, arguments, patience)
        if "error" in answer:
            raise StorageError(answer["message"])
        return answer["value"]

    try:
        return home_for_try(reporter.settings, reporter.ticket, ask, during)
    except (OSError, StorageError) as error:
        return error


class _Relay:
    """`worker` gives it tickets, takes lines for the worker's log, and closes if the worker dies."""

    def __init__(self, worker: Channel, settings: Settings) -> None:
        self._worker = worker
        self._settings = settings
        self._sentry = Sentry(settings)
        self._subject = ""

    def serve(self) -> None:
        environment = dict(os.environb)
        while message := self._worker.receive():
            (ticket,) = message
            self._subject = f"Ticket {ticket}"
            try:
                with ExitStack() as during:
                    self._take(ticket, during)
            except Gone as error:
                self._tell(logging.INFO, f"Not run. {error}")
            except Exception as error:  # If it had started a task, the sentry ends that.
                return self._tell(
                    logging.ERROR, str(error) if isinstance(error, TinyflowError) else format_error(error)
                )
            if threading.active_count() > 1:  # It could not fork safely.
                return
            _restore_environment(environment)
            self._say("idle")

    def _say(self, *message: Json) -> None:
        with suppress(OSError):
            self._worker.send(*message)

    def _tell(self, level: int, text: str) -> None:
        self._say(level, f"{self._subject}: {text}")

    def _take(self, ticket: str, during: ExitStack) -> None:
        settings = self._settings
        reporter = Reporter(settings, ticket, secrets.token_hex(16), self._tell)
        during.callback(reporter.line.close)
        is_only_worker = settings.get("remote", "ticket_token")  # Then no other will be offered the ticket.
        patience = Terms.of(settings).lease if is_only_worker else _CLAIM_SECONDS
        home = _fetch_home(reporter, patience, during)
        claim = reporter.call("claim", {"host": socket.gethostname(), "version": tinyflow.__version__}, patience)
        request = TaskRequest.from_json(claim["request"])
        self._subject = f"{request.run.dag_id}.{task_label(request.task_id, request.map_index)} of {request.run.run_id}"
        self._tell(logging.INFO, f"Try {request.try_number} starts.")
        try:
            if isinstance(home, Exception):
                raise home
            ready = RelayedTry(reporter, self._worker, self._sentry, home, request, claim["remote"])
        except (OSError, TinyflowError) as error:
            cause = f"The worker {socket.gethostname()} could not start the task: {error}"
            reporter.call("end", {"cause": cause, "left": None})
            reporter.remove_spool()
            raise
        self._tell(logging.INFO, ready.run())
        if ready.has_succeeded:
            self._say("succeeded")


def relay(worker: Channel, settings: Settings, role: Json) -> None:
    """The fork server's child."""
    _Relay(worker, settings).serve()
