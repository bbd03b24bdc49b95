"""Reads a crontab as Debian's cron does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tinyflow import AirflowException, to_zone
from tinyflow_plugins.cron.environment import account_of
from tinyflow_plugins.cron.timetable import timetable_for

_SETTING = re.compile(r"""(?P<name>"[^"=]+"|'[^'=]+'|[^\s="']+)[ \t]*=[ \t]*(?P<value>.*?)[ \t]*""")
_SCHEDULE = r"(?P<schedule>@[^ \t]*|[^ \t]+(?:[ \t]+[^ \t]+){4})[ \t]+"
_JOB = re.compile(_SCHEDULE + r"(?P<user>)(?P<rest>[^ \t].*)")
_SYSTEM_JOB = re.compile(_SCHEDULE + r"(?P<user>[^ \t]+)[ \t](?P<rest>[ \t]*[^ \t].*)")


class Job(NamedTuple):
    """A line of a crontab that runs a command."""

    line: int
    schedule: str
    command: str
    stdin: str | None  # None if the line has no bare %.
    env: dict[str, str]  # What the lines above it have set.
    user: str | None
    comments: list[str]  # Those directly above it.

    @property
    def timezone(self) -> str:
        return self.env.get("CRON_TZ") or "system"


class Refusal(NamedTuple):
    """A line of a crontab that cannot be imported."""

    line: int
    text: str
    reason: str


def read_crontab(text: str, system: bool = False) -> Iterator[Job | Refusal]:
    """Each job, and each line that cannot be taken. In the `system` format a user stands before the command."""
    env: dict[str, str] = {}
    comments: list[str] = []
    for number, indented in enumerate(text.split("\n"), 1):
        line = indented.lstrip(" \t")
        if line.startswith("#"):
            comments.append(line.rstrip())
            continue
        setting = _SETTING.fullmatch(line)
        try:
            if setting:
                # A new dict, because the jobs above keep the old one.
                env = env | {_setting_name(setting["name"]): _unquote(setting["value"])}
            elif line.strip():
                yield _job(number, line, env, comments, system)
        except AirflowException as error:
            yield Refusal(number, line, str(error))
        comments = []


def _setting_name(text: str) -> str:
    return text[1:-1] if text.startswith(("'", '"')) else text


def _unquote(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    inside, closed, rest = value[1:].partition(value[0])
    if rest or not closed:
        raise AirflowException("A quoted value must end at its closing quote. Put any comment on a line of its own.")
    return inside.rstrip(" \t")  # Cron keeps only the leading blanks, whatever its manual says.


def _job(number: int, line: str, env: dict[str, str], comments: list[str], system: bool) -> Job:
    pattern = _SYSTEM_JOB if system else _JOB
    parts = pattern.fullmatch(line)
    if not parts:
        fields = "five time fields, a user" if system else "five time fields"
        raise AirflowException(f"Expected NAME=value, or {fields} and a command.")
    schedule = " ".join(parts["schedule"].split())
    command, stdin = split_command(parts["rest"])
    job = Job(number, schedule, command, stdin, env, parts["user"] or None, comments)
    _check(job)
    return job


def _check(job: Job) -> None:
    """Raise if the job's time zone, schedule, user or command is one that could not work."""
    to_zone(job.timezone)
    timetable_for(job.schedule, job.timezone).validate()
    account_of(job.user)
    if job.command.startswith("*"):
        raise AirflowException("The command starts with *. A crontab has five time fields, and none for seconds.")


def _command_length(text: str) -> int:
    for found in re.finditer(r"\\.|%", text):  # An escape is matched so that its second character is passed over.
        if found[0] == "%":
            return found.start()
    return len(text)


def split_command(text: str) -> tuple[str, str | None]:
    """The command, which ends at the first bare %, and its input, in which each further % ends a line."""
    end = _command_length(text)
    command = re.sub(r"\\([%\\])", r"\1", text[:end])
    if end == len(text):
        return command, None
    stdin = re.sub(r"\\?%", lambda found: "\n" if found[0] == "%" else "%", text[end + 1 :])
    if stdin and not stdin.endswith("\n"):
        stdin += "\n"
    return command, stdin
