"""Measure tinyflow beside its peers, all with default settings, and print the figures as Markdown. Needs Linux and uv.

    uv run python tests/benchmarks/run.py [--only SECTION ...] [--peers [PEER ...]] [--quick]

Progress goes to standard error. The exit status is 1 if a system failed to do its work.
"""

import argparse
import compileall
import os
import platform
import signal
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import breadth
import caching
import growth
import libraries
import others
import peers
import psutil
import real_work
import schedulers
from harness import HERE, Bench

# Each section, with the peers that it can use.
USUAL = {
    "inline": (libraries.inline, libraries.INLINE),
    "process": (libraries.process, libraries.PROCESS),
    "script": (libraries.script, libraries.SCRIPT),
    "real-work": (real_work.real_work, ()),
    "scheduler": (schedulers.scheduler, schedulers.AIRFLOWS),
    "idle": (schedulers.idle, schedulers.AIRFLOWS),
    "growth": (growth.inline, ()),
    "growth-process": (growth.process, ()),
    "history": (growth.history, ()),
    "breadth": (breadth.breadth, ()),
    "frames": (caching.frames, caching.FRAMES),
    "elements": (caching.elements, caching.ELEMENTS),
    **others.sections(others.USUAL),
}
# These repeat a part of the above, or take many minutes.
ON_REQUEST = {
    "growth-process-full": (growth.process_in_full, ()),
    "frames-2gb": (caching.large_frames, ()),
    "growth-file": (growth.file_in_full, ()),
    **{name: (partial(real_work.real_work, names=[name]), ()) for name in real_work.MEASURES},
    **{name: (partial(breadth.breadth, names=[name]), ()) for name in breadth.FEATURES},
    **others.sections(others.ON_REQUEST),
}
SECTIONS = USUAL | ON_REQUEST


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tinyflow-benchmarks")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=[*USUAL], help=f"by default: {' '.join(USUAL)}")
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=[*peers.PEERS], help="with no name: none")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, once each: only shows that it all works")
    parser.add_argument("--cache", type=Path, default=cache, help="for the peers' environments (%(default)s)")
    parser.add_argument("--folder", type=Path, default="/var/tmp", help="a real disk to work on (%(default)s)")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def leave_the_network():
    """Start again in a network namespace that has only a loopback, if this user may make one."""
    unshare = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
        os.execvp("unshare", [*prefix, sys.executable, *sys.argv, "--isolated"])


def compile_bytecode():
    """The peers were compiled when they were installed."""
    root = HERE.parents[1]
    compileall.compile_file(root / "tinyflow.py", quiet=2)
    for folder in (root / "plugins", root / "hooks", HERE / "work", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)


def introduce(bench, isolated):
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = models[0].partition(": ")[2] if models else platform.machine()
    mounts = [one for one in psutil.disk_partitions(all=True) if bench.folder.is_relative_to(one.mountpoint)]
    disk = max(reversed(mounts), key=lambda one: len(one.mountpoint)).fstype
    if disk in ("tmpfs", "ramfs"):
        sys.exit(f"{bench.folder.parent} is in memory, where a sync costs nothing. Name a real disk with --folder.")
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True)
    print("# Benchmarks" + " (--quick: these figures mean nothing)" * bench.quick, end="\n\n")
    print(f"- {os.cpu_count()} cores of {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {disk}")
    print(f"- Linux {platform.release()}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    print(f"- {', '.join(peers.version(*one) for one in bench.pythons.items())}; commit {commit.stdout.strip()}")
    network = "no network" if isolated else "the network is reachable"
    print(f"- Load at the start {os.getloadavg()[0]:.1f}; telemetry off; {network}", end="\n\n", flush=True)


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what we started is stopped too.
    chosen = [name for name in options.peers if any(name in SECTIONS[section][1] for section in options.only)]
    pythons = {"tinyflow": Path(sys.executable)} | {
        name: peers.install(name, options.cache.resolve()) for name in chosen
    }
    if chosen and not options.quick:
        pythons["tinyflow"] = options.cache.resolve() / "tinyflow/bin/python"
    if not options.isolated:
        if not options.quick:
            compile_bytecode()
        if chosen and not options.quick:
            peers.install_tinyflow(HERE.parents[1], options.cache.resolve() / "tinyflow")
        leave_the_network()
    with tempfile.TemporaryDirectory(prefix="tinyflow-", dir=options.folder) as folder:
        bench, took = Bench(Path(folder).resolve(), pythons, options.quick), []
        introduce(bench, options.isolated)
        for name in options.only:
            began = time.monotonic()
            bench.attempt(f"[{name}]", lambda name=name: SECTIONS[name][0](bench))
            took.append(f"{name} {time.monotonic() - began:.0f} s")
    missed = "" if bench.quick else f"Targets missed: {bench.misses}. "
    print(f"{missed}Failures: {bench.failures}. Time taken: {', '.join(took)}.")
    return bool(bench.failures)


if __name__ == "__main__":
    sys.exit(main())
