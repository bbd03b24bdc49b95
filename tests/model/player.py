"""One game for each seed: a random DAG, random moves against it, and then a clean finish."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from model import actions
from model.generate import chance, random_dag, random_edit
from model.history import Violation, require
from model.oracle import Oracle
from model.snapshot import keys_of, names
from model.specs import DAG_ID, RETRY_DELAY, RUN_TIMEOUT, Kind, day
from model.themes import theme_of
from model.world import NoStandstill, World
from tinyflow_plugins.admin.backfill import create_backfill, plan_backfill
from tinyflow_plugins.admin.clearing import tasks_to_clear

MOVES = 30
MOST_MOVES_TO_FINISH = 500
MOVE_WEIGHTS = {  # By the name of the method of `Player`.
    "succeed": 30,
    "fail": 5,
    "skip": 1,
    "kill": 2,
    "kill_every_try": 3,
    "kill_callback": 4,
    "let_go": 8,
    "wait_for_retries": 5,
    "time_out": 1,
    "clear": 6,
    "resume": 2,
    "mark_task": 3,
    "cancel": 2,
    "mark_run": 1,
    "backfill": 1,
    "edit": 3,
    "replace_scheduler": 3,
}


@dataclass
class Game:
    seed: int
    violation: str | None = None
    story: list = field(default_factory=list)
    moves: Counter = field(default_factory=Counter)

    def __str__(self):
        return "\n".join([*self.story, f"Seed {self.seed}: {self.violation or 'no violation'}"])


def play(seed):
    game = Game(seed)
    with tempfile.TemporaryDirectory(prefix="model-", ignore_cleanup_errors=True) as folder:
        world = World(Path(folder).resolve())
        try:
            Player(game, world).play()
        except (Violation, NoStandstill) as violation:
            game.violation = str(violation)
        except Exception as error:
            error.add_note(str(game))
            raise
        finally:
            world.close()
    return game


class Player:
    """Each move gives True if it could be made."""

    def __init__(self, game, world):
        self.game = game
        self.world = world
        self.engine = world.engine
        self.random = Random(game.seed)
        self.theme = theme_of(game.seed)
        self.oracle = Oracle()
        self.callback_kills = Counter()
        self.runs = {}  # The record as the oracle last accepted it.
        self.may_replace_scheduler = chance(self.random, 0.3)  # It takes as long as all other moves together.

    def play(self):
        self.write_dag(random_dag(self.random, self.theme))
        self.world.start_scheduler()
        self.settle()
        weights = MOVE_WEIGHTS | self.theme.moves
        while self.game.moves.total() < MOVES:
            (move,) = self.random.choices(list(weights), list(weights.values()))
            if getattr(self, move)():
                self.game.moves[move] += 1
                self.settle()
        self.finish()

    def finish(self):
        """Let everything succeed. Then resume what failed, after which no run has anything left to wait for."""
        self.tell("From here on, every try succeeds.")
        self.drain()
        for run_day in list(self.runs):
            if self.runs[run_day].has_ended and self.resume(self.runs[run_day]):
                self.settle()
                self.drain()

    def drain(self):
        for _ in range(MOST_MOVES_TO_FINISH):
            if not (self.let_go() or self.succeed() or self.wait_for_retries()):
                return
            self.settle()
        raise Violation("the runs never finish")

    def tell(self, text):
        self.game.story.append(text)

    def settle(self):
        if not self.world.has_scheduler:
            return
        entries = self.world.settle()
        before = self.runs
        for entry in entries:
            self.tell(f"    {entry}")
        self.look()
        self.oracle.check_progress(before, entries, self.runs, self.world.now)
        if not self.world.waiting and not self.has_retries_to_come():
            self.oracle.check_nothing_is_stuck(self.runs)
        self.world.now += 0.001  # As on a real clock, no two moves are made at the same time.

    def look(self):
        runs = self.world.snapshot()
        for run_day, run in runs.items():
            if run != self.runs.get(run_day):
                self.tell(f"    = {run}")
        self.runs = runs

    def pick(self, options):
        options = list(options)
        return self.random.choice(options) if options else None

    # Processes

    def at_gates(self, event="begin"):
        """In an order that does not depend on which process was quicker."""
        entries = [entry for entry in self.world.waiting.values() if entry.event == event]
        return sorted(entries, key=lambda entry: (entry.day, entry.key))

    def succeed(self):
        return self.end_a_try("success")

    def fail(self):
        return self.end_a_try("failed")

    def skip(self):
        return self.end_a_try("skipped")

    def end_a_try(self, outcome):
        begin = self.pick(self.at_gates())
        if not begin:
            return False
        self.tell(f"End {begin.signature} of {begin.day} as {outcome}.")
        self.world.release(begin, outcome, self.result_for(begin) if outcome == "success" else None)
        return True

    def result_for(self, begin):
        spec = self.runs[begin.day].spec
        kind = spec[begin.task_id].kind
        if kind == Kind.LIST:
            return [begin.signature] * self.random.choice([0, 1, 2, 2, 3])
        if kind == Kind.BRANCH:
            return self.pick([None, *spec.children(begin.task_id)])
        if kind == Kind.SHORT_CIRCUIT:
            return chance(self.random, 0.6)
        return begin.signature

    def let_go(self):
        """Let a stopped try or a slow callback end."""
        entry = self.pick(self.at_gates("linger") + self.at_gates("calling"))
        if not entry:
            return False
        self.tell(f"Let {entry.signature} of {entry.day} go.")
        self.world.release(entry, "stopped")
        return True

    def kill(self, entry=None):
        entry = entry or self.pick(self.at_gates() + self.at_gates("linger"))
        if not entry:
            return False
        self.tell(f"Kill {entry.signature} of {entry.day}.")
        self.world.kill(entry)
        return True

    def kill_callback(self):
        """At most twice, as the engine gives up on a callback whose process keeps dying."""
        entries = self.at_gates("calling")
        entry = self.pick(entry for entry in entries if self.callback_kills[entry.day, entry.signature] < 2)
        if not entry:
            return False
        self.callback_kills[entry.day, entry.signature] += 1
        return self.kill(entry)

    def kill_every_try(self):
        victim = self.pick(begin for begin in self.at_gates() if self.runs[begin.day].spec[begin.task_id].retries >= 3)
        if not victim:
            return False
        while victim:
            self.kill(victim)
            self.settle()
            while self.let_go():
                self.settle()
            if self.wait_for_retries():
                self.settle()
            victim = self.pick(begin for begin in self.at_gates() if (begin.day, begin.key) == (victim.day, victim.key))
        return True

    def replace_scheduler(self):
        if not (self.may_replace_scheduler and self.world.has_only_tries):
            return False
        self.may_replace_scheduler = False
        self.tell("Drop the scheduler.")
        self.world.stop_scheduler()
        meanwhile = self.pick(
            [self.succeed, self.fail, self.kill, self.let_go, self.clear, self.mark_task, self.cancel]
        )
        meanwhile()
        self.tell("Start a new scheduler.")
        self.world.start_scheduler()
        return True

    # Time

    def has_retries_to_come(self):
        return any("up_for_retry" in run.states.values() for run in self.runs.values() if run.state == "running")

    def wait_for_retries(self):
        if not self.has_retries_to_come():
            return False
        self.tell("Wait for the retries.")
        self.world.now += RETRY_DELAY
        return True

    def time_out(self):
        if not self.world.spec.timeout or all(run.has_ended for run in self.runs.values()):
            return False
        self.tell("Wait for the runs to time out.")
        self.world.now += RUN_TIMEOUT
        return True

    # The user

    def judge(self, check, before, *arguments):
        self.look()
        check(self.oracle.histories[before.day], before, self.runs[before.day], *arguments)
        return True

    def pick_instance(self, run):
        return self.pick(sorted(key for key, state in run.states.items() if state != "removed"))

    def clear(self):
        before = self.pick(self.runs.values())
        key = self.pick_instance(before)
        task_ids = None if chance(self.random, 0.15) else [key.task_id]
        odds = {"downstream": 0.4, "upstream": 0.1, "only_failed": 0.1}
        options = {name: True for name, probability in odds.items() if chance(self.random, probability)}
        if task_ids and key.index >= 0 and chance(self.random, 0.5):
            options["map_index"] = key.index
        tasks = tasks_to_clear(self.world.run(before.day), task_ids, **options)
        return self.clear_tasks(before, tasks, f"Clear {task_ids or 'all'} of {before.day} with {options}")

    def resume(self, before=None):
        before = before or self.pick(run for run in self.runs.values() if run.state == "failed")
        if not before:
            return False
        return self.clear_tasks(before, self.engine.unsuccessful(self.world.run(before.day)), f"Resume {before.day}")

    def clear_tasks(self, before, tasks, words):
        if not tasks:
            return False
        self.tell(f"{words}. Preview: {names(keys_of(tasks))}.")
        self.engine.clear(self.world.run(before.day), tasks)
        return self.judge(actions.check_clear, before, keys_of(tasks))

    def mark_task(self):
        before = self.pick(self.runs.values())
        key = self.pick_instance(before)
        state = self.pick(["success", "success", "failed", "skipped"])
        run = self.world.run(before.day)
        tasks = [run.task(key.task_id, key.index)]
        preview = keys_of(self.engine.released_by(run, state, tasks))
        self.tell(f"Mark {key} of {before.day} as {state}. Preview: {names(preview)}.")
        self.engine.mark(run, state, tasks)
        return self.judge(actions.check_mark, before, key, state, preview)

    def cancel(self):
        return self.stop_a_run("Cancel", "failed", self.engine.cancel)

    def mark_run(self):
        state = self.pick(["success", "failed"])
        return self.stop_a_run(f"Mark as {state} the run", state, lambda run: self.engine.mark(run, state))

    def stop_a_run(self, words, state, stop):
        before = self.pick(run for run in self.runs.values() if not run.has_ended)
        if not before:
            return False
        run = self.world.run(before.day)
        preview = keys_of(self.engine.owed_teardowns(run))
        self.tell(f"{words} {before.day}. Preview: {names(preview)}.")
        stop(run)
        return self.judge(actions.check_stop, before, state, preview)

    def backfill(self):
        first = self.random.randint(-1, 1)
        last = first + self.random.randint(0, 1)
        options = {"reprocess": self.pick(["none", "failed", "completed"]), "keep_successes": chance(self.random, 0.5)}
        steps = plan_backfill(self.engine, DAG_ID, day(first), day(last), **options)
        plan = {step.slot.logical_date.date().isoformat(): step for step in steps}
        previews = {run_day: self.preview_of(step) for run_day, step in plan.items()}
        self.tell(f"Backfill with {options}. Plan: {[f'{run_day} {step.action}' for run_day, step in plan.items()]}.")
        before = self.runs
        create_backfill(self.engine, DAG_ID, steps)
        self.look()
        created = {run_day for run_day, step in plan.items() if step.action == "create"}
        require(self.runs.keys() - before.keys() == created, "the backfill did not make the runs of its plan")
        for run_day, run in before.items():
            if previews.get(run_day) is None:
                require(self.runs[run_day] == run, f"the backfill changed {run_day}, which was not in its plan")
            else:
                self.judge(actions.check_clear, run, previews[run_day])
        return True

    def preview_of(self, step):
        """The tasks that a step of a backfill runs again, or None if it reopens no run."""
        if step.action == "rerun":
            return keys_of(tasks_to_clear(step.run))
        if step.action == "resume":
            return keys_of(self.engine.unsuccessful(step.run))
        return None

    def edit(self):
        spec = random_edit(self.random, self.theme, self.world.spec)
        if not spec:
            return False
        self.write_dag(spec)
        return True

    def write_dag(self, spec):
        self.tell(f"Write version {spec.version}:\n{spec.as_code()}")
        self.world.write_dag(spec)
