"""Runs a job's command until its main process ends, with its output in the task's log."""

from __future__ import annotations

import codecs
import os
import pwd
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from tinyflow import AirflowException
from tinyflow_plugins.operators.shell import stop_command, try_environment

KEPT_CHARACTERS = 100_000
_LARGEST_PIPE = 1 << 20


def run_as_cron(command: str, stdin: str, env: Mapping[str, str], account: pwd.struct_passwd) -> tuple[int, str]:
    """The exit status, and the last `KEPT_CHARACTERS` of the output."""
    # Of a try's variables, only the one by which a timeout finds all that the command has started.
    marker = {name: value for name, value in try_environment().items() if name.startswith("TINYFLOW_")}
    with ExitStack() as stack:
        options: dict[str, Any] = {"env": {**env, **marker}, "cwd": env["HOME"], "umask": 0o022, "process_group": 0}
        if account.pw_uid != os.getuid():
            groups = os.getgrouplist(account.pw_name, account.pw_gid)
            options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
        if not os.path.isdir(env["HOME"]):  # As for many system users, whose jobs cron runs all the same.
            print(f"The home folder {env['HOME']} does not exist, so the command runs in an empty one.")
            options["cwd"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="tinyflow-"))
            os.chown(options["cwd"], account.pw_uid, -1)
        options["stdin"] = stack.enter_context(_file_holding(stdin)) if stdin else subprocess.DEVNULL
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            process = stack.enter_context(subprocess.Popen([env["SHELL"], "-c", command], text=False, **options))
        except OSError as error:
            raise AirflowException(f"Cannot start the job's shell: {error}. Check SHELL and HOME.") from None
        try:
            tail = ""
            for text in codecs.iterdecode(_output(process), "utf-8", "backslashreplace"):
                sys.stdout.write(text)
                sys.stdout.flush()
                tail = (tail + text)[-KEPT_CHARACTERS:]
            return process.wait(), tail
        except BaseException:
            stop_command(process)
            raise


@contextmanager
def _file_holding(text: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode(text))
        file.seek(0)
        yield file


def _output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    assert process.stdout
    pipe, poll, ended = process.stdout.fileno(), select.poll(), False
    poll.register(pipe, select.POLLIN)
    while not ended:
        ended = process.poll() is not None
        if poll.poll(0 if ended else 100):
            if not (data := os.read(pipe, _LARGEST_PIPE)):
                return
            yield data
    if not any(events & select.POLLHUP for _, events in poll.poll(0)):
        # Something lives on in the background, such as a daemon. With no reader, its next write would kill it.
        print("The command has left a process running. Its further output is not kept.")
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["/bin/sh", "-c", "exec 3<&0; cat <&3 &"], stdin=pipe, cwd="/", check=True, **quiet)
