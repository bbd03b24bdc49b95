"""Kill the scheduler, fork server, hosts, trigger process and tasks at random, while commands change the runs.

python tests/crashes/soak.py [RUNS_OF_100_TASKS [KILLS [SEED [GUARD]]]]
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))

import ledger
from sweep import faulty, leftovers, make_home, wait_until

TASKS = {f"t{lane}_{depth}" for lane in range(10) for depth in range(10)}


def role(pid, home):
    """What a process is, from its command, its parent and its files. None if it is no part of the engine."""
    with suppress(OSError):
        command, parent = (
            Path(f"/proc/{pid}/cmdline").read_bytes(),
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1],
        )
        if b"faulty.py" in command:
            return "scheduler"
        if b"_interpreter_main" in command:
            if str(home.path) in os.readlink(f"/proc/{pid}/fd/1"):
                return "task"
            if b"faulty.py" in Path(f"/proc/{parent}/cmdline").read_bytes():
                return "fork server"
            return "trigger process" if len(os.listdir(f"/proc/{pid}/task")) > 1 else "host"
    return None


class Soak:
    def __init__(self, home, runs, seed, guard):
        self.home, self.runs, self.guard, self.random = home, runs, guard, random.Random(seed)
        self.engine, self.kills, self.recoveries = home.engine(), Counter(), []
        self.scheduler, self.meddling, self.commands = None, True, Counter()

    def ledger_size(self):
        return (self.home.path / "ledger").stat().st_size if (self.home.path / "ledger").exists() else 0

    def has_work(self):
        if not self.scheduler or self.scheduler.poll() is not None:
            assert not self.scheduler or self.scheduler.returncode == -9, (self.home.path / "output.txt").read_text()
            self.scheduler = self.home.start(*faulty(0, self.guard, "scheduler"))
        return bool(self.engine.runs(states=["queued", "running"]))

    def trigger(self):
        self.commands["trigger"] += 1
        self.home.cli("dags", "trigger", "soak", "-r", f"r{self.commands['trigger']}")

    def meddle(self, seed):
        """Keep runs coming, and now and then clear one, or cancel one and clear what did not succeed."""
        choices, engine = random.Random(seed), self.home.engine()
        while self.meddling or self.commands["trigger"] < self.runs:
            if len(active := engine.runs(states=["queued", "running"])) < 3:
                self.trigger()
            elif choices.random() < 0.05:
                run, verb = choices.choice(active), choices.choice(["clear", "cancel"])
                self.commands[verb] += 1
                if verb == "clear":
                    lane = choices.randrange(10)
                    ledger.note("clearing", f"soak/{run.run_id}", lane, folder=self.home.path)
                    self.home.cli("tasks", "clear", "soak", "--run-id", run.run_id, "-t", f"^t{lane}_", "--yes")
                    ledger.note("cleared", f"soak/{run.run_id}", lane, folder=self.home.path)
                else:
                    self.home.cli("dags", "cancel", "soak", run.run_id, "--yes", status=None)
                    engine.clear(run, engine.unsuccessful(run))
            time.sleep(0.1)

    def kill_one(self):
        """Kill a process of a random kind, and time how long it takes until a task starts again."""
        by_role = defaultdict(list)
        for pid in self.home.processes():
            by_role[role(pid, self.home)].append(pid)
        kind = self.random.choice(["task"] * 4 + ["scheduler", "fork server", "host", "trigger process"])
        with suppress(IndexError, ProcessLookupError):
            os.kill(self.random.choice(by_role[kind]), signal.SIGKILL)
            self.kills[kind] += 1
            began, size = time.monotonic(), self.ledger_size()
            wait_until(lambda: not self.has_work() or b" start " in self.read_from(size), 60)
            self.recoveries.append(time.monotonic() - began)

    def read_from(self, position):
        with suppress(FileNotFoundError), open(self.home.path / "ledger", "rb") as file:
            file.seek(position)
            return file.read()
        return b""

    def run(self, kills):
        (meddler := threading.Thread(target=self.meddle, args=[self.random.random()])).start()
        try:
            while self.kills.total() < kills:
                self.kill_one() if self.has_work() else None
                time.sleep(self.random.uniform(0, 0.1))
        finally:
            self.meddling = False
        wait_until(lambda: not self.has_work() and not meddler.is_alive(), 120 + 10 * self.runs)
        self.scheduler.terminate()
        self.scheduler.wait()

    def violations(self):
        ended, proven, clearing = defaultdict(set), defaultdict(set), Counter()
        for _, event, run, task in ledger.read(self.home.path):
            if event in ("clearing", "cleared"):
                clearing[run, task] += 1 if event == "clearing" else -1
                proven[run] = {one for one in proven[run] if not one.startswith(f"t{task}_")}
            elif event == "overlap":
                yield f"two live tries of {task} in {run}"
            elif event == "end":
                ended[run].add(task)
            else:
                lane, depth = task[1:].split("_")
                if task in proven[run] and not clearing[run, lane]:
                    yield f"{task} in {run} ran again after its success had let the next task start"
                if int(depth) and (before := f"t{lane}_{int(depth) - 1}") not in ended[run]:
                    yield f"{task} in {run} started before {before} had ended"
                if int(depth) and not clearing[run, lane]:
                    proven[run].add(before)
        for run in self.engine.runs():
            if run.state != "success" or ended[f"soak/{run.run_id}"] != TASKS:
                yield f"{run} lost {sorted(TASKS - ended[f'soak/{run.run_id}'])}"
        yield from leftovers(self.home)


def soak(runs=100, kills=1000, seed=1, guard="-"):
    with tempfile.TemporaryDirectory() as folder, closing(make_home(folder, "soak_dags.py")) as home:
        (made := Soak(home, runs, seed, guard)).run(kills)
        return list(made.violations()), made


if __name__ == "__main__":
    found, done = soak(*(int(word) if word.isdigit() else word for word in sys.argv[1:]))
    print(*found[:20], f"{len(found)} violations in {done.commands['trigger'] * 100:,} tasks", sep="\n")
    print(f"kills: {dict(done.kills)}; commands: {dict(done.commands)}")
    print(f"kill to next start: median {statistics.median(done.recoveries):.2f} s, most {max(done.recoveries):.2f} s")
    sys.exit(bool(found))
