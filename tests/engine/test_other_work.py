"""A run costs nothing for work that has nothing to do with it, and yet the scheduler overlooks no change."""

import random
import sqlite3
from contextlib import closing

import pytest
from conftest import settle, wait_until

import tinyflow
from tinyflow import DAG, BaseOperator, DagRecord, Engine, Executor, Signal, TaskResult, Worker, hookimpl


class Work(BaseOperator):
    def execute(self, context):
        pass


class Wait(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Signal("an answer"), method_name="execute")


def add(engine, dag_id, operator=Work, pool="default_pool", **options):
    with DAG(dag_id, **options) as dag:
        operator(task_id="only", pool=pool)
    engine.add(dag)


OTHERS = {
    "paused": {"is_paused_upon_creation": True},
    "waiting, with a run behind": {"operator": Wait, "max_active_runs": 1},
    "waiting, with a slot due": {"operator": Wait, "max_active_runs": 1, "schedule": "* * * * *"},
    "held by a pool": {"pool": "closed"},
}


@pytest.mark.parametrize("kind", OTHERS)
def test_a_run_costs_no_statement_and_no_decision_for_other_dags(tmp_path, clock, monkeypatch, kind):
    seen = []
    turn_of = tinyflow._turn_of
    monkeypatch.setattr(tinyflow, "_turn_of", lambda *arguments: seen.append("turn") or turn_of(*arguments))

    def count(others):
        with Engine(tmp_path / f"{others}.db", clock=clock) as engine, engine.scheduler("sequential") as scheduler:
            engine.set_pool("closed", 0)
            add(engine, "work")
            for index in range(others):
                add(engine, f"other_{index}", **OTHERS[kind])
                for name in ("first", "second"):
                    engine.trigger(f"other_{index}", run_id=name, logical_date=None)
            clock.advance(minutes=5)
            engine.store.database.connection.set_trace_callback(seen.append)
            for name in ("first", "second", "counted"):
                seen.clear()
                run = engine.trigger("work", run_id=name, logical_date=None)
                settle(scheduler)
                assert run.state == "success"
            return len(seen)

    assert count(60) < count(1) + 20


CHANGES = {
    "by its method": lambda engine: engine.pause("held", paused=False),
    "by a plugin's query": lambda engine: engine.execute(DagRecord.update(paused=False)),
}


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("later_changes", [0, 50])
def test_a_change_is_noticed_however_far_the_scheduler_falls_behind(home, how, later_changes):
    engine = home.engine()
    add(engine, "held", is_paused_upon_creation=True)
    add(engine, "other")
    with engine.scheduler("sequential") as scheduler:
        run = engine.trigger("held")
        settle(scheduler)
        assert run.state == "queued"
        elsewhere = home.engine()
        CHANGES[how](elsewhere)
        for index in range(later_changes):
            elsewhere.pause("other", paused=bool(index % 2))
        settle(scheduler)
        assert run.state == "success"


def test_a_row_that_another_program_writes_is_found_by_a_look_at_everything(tmp_path):
    with Engine(tmp_path / "state.db") as engine, engine.scheduler("sequential") as scheduler:
        scheduler.WHOLE_LOOK_SECONDS = 0
        add(engine, "held", is_paused_upon_creation=True)
        run = engine.trigger("held")
        settle(scheduler)
        with closing(sqlite3.connect(tmp_path / "state.db")) as outside, outside:
            outside.execute("UPDATE dag SET paused = 0")
        wait_until(lambda: scheduler.step(0.01) or run.state == "success")
        assert not engine.dag("held").paused


class Holding(Executor):
    """Its tries run until the test ends them."""

    def submit(self, attempt):
        worker = Worker()
        worker.spool = self.context.new_spool()
        attempt.start(worker)


class HoldingPlugin:
    @hookimpl
    def tinyflow_executors(self):
        return {"holding": Holding}


def first_of_all(board, now):
    """Which lane should get the next slot, worked out afresh."""
    lanes = [(run, lane) for run in board.runs.values() if not run.is_paused for lane in run.lanes]
    turns = [tinyflow._turn_of(*lane, board.slots.ours, now) for lane in lanes if not board.slots.obstacle(lane[1])]
    return min(turns, default=None)


@pytest.mark.parametrize("seed", range(8))
def test_the_line_for_slots_keeps_the_order_that_sorting_it_afresh_would_give(tmp_path, clock, monkeypatch, seed):
    monkeypatch.setenv("TINYFLOW__CORE__PARALLELISM", "5")
    pick = random.Random(seed)
    with Engine(tmp_path / "state.db", clock=clock) as engine:
        engine.settings.plugins.register(HoldingPlugin())
        for name in "abcd":
            with DAG(name, max_active_tasks=pick.randint(1, 4)) as dag:
                for index in range(6):
                    pool = pick.choice(["default_pool", "default_pool", "narrow"])
                    made = Work(task_id=f"t{index}", pool=pool, priority_weight=pick.randint(1, 5))
                    if index and pick.random() < 0.4:
                        pick.choice(dag.tasks[:-1]) >> made
            engine.add(dag)
        with engine.scheduler("holding") as scheduler:
            board = scheduler.board
            take_first = board.line.take_first

            def checked(now):
                wanted = first_of_all(board, now)
                turn = take_first(now)
                assert (turn and turn[2:]) == (wanted and wanted[2:])
                return turn

            def finish(most):
                for attempt in pick.sample(board.attempts(), min(most, board.attempt_count)):
                    board.loop.post(attempt.finish, TaskResult("success"))

            board.line.take_first = checked
            actions = [
                lambda: finish(1),
                lambda: finish(1),
                lambda: finish(3),
                lambda: engine.trigger(pick.choice("abcd"), run_id=f"r{len(engine.runs())}", logical_date=None),
                lambda: engine.pause(pick.choice("abcd"), paused=pick.random() < 0.3),
                lambda: engine.set_pool("narrow", pick.randint(0, 3)),
                lambda: clock.advance(seconds=pick.choice([1, 40])),
            ]
            for _ in range(200):
                pick.choice(actions)()
                scheduler.step(0)
            engine.set_pool("narrow", 2)
            for name in "abcd":
                engine.pause(name, paused=False)
            scheduler.step(0)
            while board.attempt_count:
                finish(5)
                scheduler.step(0)
            assert {run.state for run in engine.runs()} == {"success"}


def test_a_task_that_ends_has_only_its_own_successor_in_the_next_run_decided_again(tmp_path):
    def statements(width):
        with DAG("wide") as dag:
            for index in range(width):
                Work(task_id=f"t{index}", depends_on_past=True)
        with Engine(tmp_path / f"{width}.db") as engine, engine.scheduler("sequential") as scheduler:
            engine.add(dag)
            runs = [engine.trigger("wide", logical_date=f"2024-01-0{day}") for day in (1, 2, 3)]
            seen = []
            engine.store.database.connection.set_trace_callback(seen.append)
            settle(scheduler)
            assert [run.state for run in runs] == ["success"] * 3
            return len(seen)

    assert statements(100) < 11 * statements(10)
