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

MAILED_CHARACTERS = 100_000
_LARGEST_PIPE = 1 << 20


def run_as_cron(command: str, stdin: str, env: Mapping[str, str], account: pwd.struct_passwd) -> tuple[int, str]:
    """Run a command, and give its exit status and the last `MAILED_CHARACTERS` of its output."""
    # Of a try's variables, only the one by which a timeout finds all that the command has started.
    marker = {name: value for name, value in try_environment().items() if name.startswith("TINYFLOW_")}
    with ExitStack() as stack:
        folder = stack.enter_context(_working_folder(env["HOME"], account))
        input_file = stack.enter_context(_file_holding(stdin)) if stdin else subprocess.DEVNULL
        identity = _identity_options(account)
        try:
            process = subprocess.Popen(
                [env["SHELL"], "-c", command],
                env={**env, **marker},
                cwd=folder,
                umask=0o022,
                process_group=0,
                stdin=input_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=False,
                **identity,
            )
        except OSError as error:
            raise AirflowException(f"Cannot start the job's shell: {error}. Check SHELL and HOME.") from None
        stack.enter_context(process)
        try:
            tail = _copy_output_to_log(process)
            return process.wait(), tail
        except BaseException:
            stop_command(process)
            raise


def _identity_options(account: pwd.struct_passwd) -> dict[str, Any]:
    """The options that make `Popen` run a command as this account."""
    if account.pw_uid == os.getuid():
        return {}
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}


@contextmanager
def _working_folder(home: str, account: pwd.struct_passwd) -> Iterator[str]:
    if os.path.isdir(home):
        yield home
        return
    # Many system users have none, and cron runs their jobs all the same.
    print(f"The home folder {home} does not exist, so the command runs in an empty one.")
    with tempfile.TemporaryDirectory(prefix="tinyflow-") as folder:
        os.chown(folder, account.pw_uid, -1)
        yield folder


@contextmanager
def _file_holding(text: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(os.fsencode(text))
        file.seek(0)
        yield file


def _copy_output_to_log(process: subprocess.Popen[bytes]) -> str:
    """Print the command's output as it comes, and give its last `MAILED_CHARACTERS`."""
    tail = ""
    for text in codecs.iterdecode(_output(process), "utf-8", "backslashreplace"):
        sys.stdout.write(text)
        sys.stdout.flush()
        tail = (tail + text)[-MAILED_CHARACTERS:]
    return tail


def _output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """What the command writes until its main process ends."""
    assert process.stdout
    pipe = process.stdout.fileno()
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    ended = False
    while not ended:
        ended = process.poll() is not None
        if poll.poll(0 if ended else 100):
            data = os.read(pipe, _LARGEST_PIPE)
            if not data:
                return
            yield data
    is_closed = any(events & select.POLLHUP for _, events in poll.poll(0))
    if not is_closed:
        print("The command has left a process running. Its further output is not kept.")
        _drain_in_background(pipe)


def _drain_in_background(pipe: int) -> None:
    """Leave a reader on the pipe. Without one, a daemon that the command has started would die at its next write."""
    command = ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"]
    subprocess.run(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/", check=True)
