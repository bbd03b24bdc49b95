"""Writes a crontab's jobs as a DAG file that a person can read and edit."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from tinyflow_plugins.cron.crontab import Job
from tinyflow_plugins.cron.job import printable
from tinyflow_plugins.cron.programs import main_program

_HEAD = '''"""Cron jobs. Edit them here: changes to the crontab are not followed, and % has no special meaning."""

from tinyflow import cron_dag'''


def name_jobs(jobs: Iterable[Job], taken: Collection[str]) -> dict[str, Job]:
    """The jobs by DAG id, each named after its program."""
    named: dict[str, Job] = {}
    candidates: dict[str, Iterator[str]] = {}  # By stem, so that many jobs of one program do not each count from 1.
    for job in jobs:
        program = os.path.basename(main_program(job.command))
        stem = to_name(os.path.splitext(program)[0]) or "job"
        for name in candidates.setdefault(stem, _numbered(stem)):
            if name not in named and name not in taken:
                named[name] = job
                break
    return named


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    for number in itertools.count(2):
        yield f"{stem}_{number}"


def to_name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")[:60]


def render(jobs: Mapping[str, Job], source: str) -> str:
    """The text of the DAG file for these jobs, which are given by DAG id."""
    blocks = [_HEAD, f"# Imported from {printable(source)}."]
    env: dict[str, str] = {}
    for dag_id, job in jobs.items():
        changed = {name: value for name, value in job.env.items() if env.get(name) != value}
        if changed:
            blocks.append(_env_assignment(changed, is_first=not env))
        env = job.env
        blocks.append(_cron_dag_call(dag_id, job))
    return "\n\n".join(blocks) + "\n"


def _env_assignment(changed: Mapping[str, str], is_first: bool) -> str:
    opening = "env = {" if is_first else "env = env | {"
    entries = [f"    {_literal(name)}: {_literal(value)}," for name, value in changed.items()]
    return "\n".join([opening, *entries, "}"])


def _cron_dag_call(dag_id: str, job: Job) -> str:
    arguments = [_literal(dag_id), _literal(job.schedule), _literal(job.command)]
    if job.stdin:
        arguments.append(f"stdin={_literal(job.stdin)}")
    if job.user:
        arguments.append(f"user={_literal(job.user)}")
    if job.env:
        arguments.append("env=env")
    comments = [printable(comment) for comment in job.comments]
    return "\n".join([*comments, f"cron_dag({', '.join(arguments)})"])


def _literal(text: str) -> str:
    """Text as a Python literal, in double quotes unless it holds one."""
    if '"' in text:
        return repr(text)
    escaped = repr(text)[1:-1]
    return f'"{escaped}"'
