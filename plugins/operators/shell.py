"""Runs one command with its output in the task's log, in constant memory."""

from __future__ import annotations

import os
import select
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

from tinyflow import current_client

if TYPE_CHECKING:
    import subprocess

_LONGEST_LINE = 1 << 20
_GRACE_SECONDS = 2


class Finished(NamedTuple):
    exit_code: int
    output: str  # The last line.


def try_environment() -> dict[str, str]:
    """The variables that tell a child process which try it belongs to."""
    runner = current_client().runner
    return runner.environment() if runner else {}


def run_command(
    command: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None, encoding: str = "utf-8"
) -> Finished:
    """Run a command, by default in an empty folder. If this is interrupted, so is all that the command started."""
    import subprocess
    import tempfile

    with ExitStack() as stack:
        if not cwd:
            cwd = stack.enter_context(tempfile.TemporaryDirectory(prefix="tinyflow-", ignore_cleanup_errors=True))
        variables = dict(os.environ if env is None else env)
        variables.update(try_environment())
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=variables,
            process_group=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        stack.enter_context(process)
        try:
            last_line = _copy_output(process, encoding)
            return Finished(process.wait(), last_line)
        except BaseException:
            stop_command(process)
            raise


def _copy_output(process: subprocess.Popen[bytes], encoding: str) -> str:
    """Copy until every holder of the pipe has closed it, as Airflow does, and give the last line."""
    import codecs

    assert process.stdout
    fd = process.stdout.fileno()
    tail = ""
    explained = False
    decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    while True:
        if not poll.poll(None if explained else 1000):
            if process.poll() is not None:
                explained = True
                print("The command has ended, but a process that it left in the background holds its output open.")
                print("Waiting for that process. To leave it running, redirect it: cmd >/dev/null 2>&1 &", flush=True)
            continue
        data = os.read(fd, 1 << 16)
        text = decoder.decode(data, final=not data)
        sys.stdout.write(text)
        sys.stdout.flush()
        if not data:
            return tail.rstrip()
        tail += text
        last_line_start = tail.rfind("\n", 0, -1) + 1
        tail = tail[last_line_start:][-_LONGEST_LINE:]


def stop_command(process: subprocess.Popen[bytes]) -> None:
    """End a command that leads a process group, and all in that group."""
    import subprocess

    try:
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
