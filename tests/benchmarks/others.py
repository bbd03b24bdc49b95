"""The benchmarks that stand alone, run as they are, with their output quoted."""

import sys
from functools import partial
from typing import NamedTuple

from harness import HERE


class Script(NamedTuple):
    file: str
    title: str
    quick: str | None = None  # The arguments that make it small, if there are any.


USUAL = {
    "commands": Script("commands.py", "Quick commands with 1,000 DAGs (target: 150 ms)", "1"),
    "web": Script("web_pages.py", "Web pages"),
    "executors": Script("executors.py", "Executors", "local"),
}
ON_REQUEST = {
    "embedding": Script("embedding.py", "Capturing output and drawing"),
    "tick-latency": Script("tick_latency.py", "From a tick to its task"),
    "year": Script("year.py", "A year of a one-minute job", "1"),
}


def quote(script, bench):
    if bench.quick and script.quick is None:
        return print(f"## {script.title}\n\nLeft out: {script.file} has no small size.\n", flush=True)
    with bench.home() as home:
        home.env["TMPDIR"] = str(home.path)
        command = [sys.executable, HERE / script.file, *bench.size("", script.quick).split()]
        _, output = home.run(*command, codes=(0, 1))  # 1 may only mean that a target was missed.
    print(f"## {script.title}\n\nFrom {script.file}:\n\n```text\n{output}```\n", flush=True)


def sections(scripts):
    return {name: (partial(quote, script), ()) for name, script in scripts.items()}
