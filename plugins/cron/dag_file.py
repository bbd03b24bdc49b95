"""Writes a crontab's jobs as a DAG file that a person can read and edit."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping

from tinyflow_plugins.cron.crontab import Job
from tinyflow_plugins.cron.job import printable
from tinyflow_plugins.cron.programs import main_program

_HEAD = '''"""Cron jobs. Edit them here: changes to the crontab are not followed, and % has no special meaning."""

from tinyflow import cron_dag'''


def name_jobs(jobs: Iterable[Job], taken: Collection[str]) -> dict[str, Job]:
    """The jobs by DAG id, each named after its program."""
    named: dict[str, Job] = {}
    suffixes: dict[str, Iterable[str]] = {}
    for job in jobs:
        stem = to_name(os.path.splitext(os.path.basename(main_program(job.command)))[0]) or "job"
        unused = suffixes.setdefault(stem, itertools.chain([""], (f"_{number}" for number in itertools.count(2))))
        named[next(name for end in unused if (name := stem + end) not in named and name not in taken)] = job
    return named


def to_name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")[:60]


def render(jobs: Mapping[str, Job], source: str) -> str:
    blocks, env = [f"{_HEAD}\n\n# Imported from {printable(source)}."], dict[str, str]()
    for dag_id, job in jobs.items():
        if changed := [(name, value) for name, value in job.env.items() if env.get(name) != value]:
            pairs = "".join(f"    {_literal(name)}: {_literal(value)},\n" for name, value in changed)
            blocks.append(f"env = {'env | ' * bool(env)}{{\n{pairs}}}")
        env = job.env
        arguments = [_literal(text) for text in (dag_id, job.schedule, job.command)]
        arguments += [f"{name}={_literal(text)}" for name, text in (("stdin", job.stdin), ("user", job.user)) if text]
        arguments += ["env=env"] if env else []
        blocks.append("\n".join([*map(printable, job.comments), f"cron_dag({', '.join(arguments)})"]))
    return "\n\n".join(blocks) + "\n"


def _literal(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'
