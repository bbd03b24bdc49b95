"""Which runs the scheduler makes and how many tasks it lets run, driven a turn at a time with a clock passed in."""

from collections import Counter

import pytest
from conftest import settle, wait_until

HEAD = "from datetime import datetime\nfrom tinyflow import DAG, BashOperator, EmptyOperator, task\n"


@pytest.fixture
def serve(home, clock):
    """Schedule a DAG file, and give the engine and its scheduler."""
    schedulers = []

    def start(source):
        home.write("dags/job.py", HEAD + source)
        engine = home.engine(clock=clock)
        schedulers.append(scheduler := engine.scheduler())
        scheduler.serve("file")
        settle(scheduler)
        assert engine.import_errors() == {}
        return engine, scheduler

    yield start
    for scheduler in schedulers:
        scheduler.stop("kill")
        wait_until(lambda: scheduler.step(0.01) or scheduler.has_stopped)  # noqa: B023
        scheduler.__exit__()


def days(engine):
    return sorted(run.record.logical_date.day for run in engine.runs("job"))


def test_each_slot_runs_once_as_time_passes_and_not_while_paused(serve, clock):
    engine, scheduler = serve("dag = DAG('job', schedule='@daily', start_date=datetime(2024, 6, 10), catchup=True)")
    assert days(engine) == [10, 11]
    engine.trigger("job", logical_date="2024-06-12")
    clock.advance(days=2)
    settle(scheduler)
    assert days(engine) == [10, 11, 12, 13]
    engine.pause("job")
    clock.advance(days=1)
    settle(scheduler)
    assert days(engine) == [10, 11, 12, 13]
    engine.pause("job", paused=False)
    settle(scheduler)
    assert days(engine) == [10, 11, 12, 13, 14]


def test_a_backlog_holds_a_new_dag_back_unless_catchup_was_given(serve):
    engine, scheduler = serve("dag = DAG('job', schedule='@daily', start_date=datetime(2024, 1, 1))")
    assert engine.dag("job").paused and days(engine) == []
    engine.pause("job", paused=False, skip_missed=True)
    settle(scheduler)
    assert days(engine) == [] and engine.slots("job", 1)[0].logical_date.day == 12


def test_a_dag_with_no_start_date_first_runs_at_the_next_tick(serve, clock):
    engine, scheduler = serve("dag = DAG('job', schedule='@daily')")
    assert days(engine) == []
    clock.advance(hours=14)
    settle(scheduler)
    assert days(engine) == [12]


def test_editing_the_file_during_catch_up_repeats_no_run(serve, home):
    source = "with DAG('job', schedule='@daily', start_date=datetime(2024, 1, 1), end_date=datetime(2024, 2, 19), catchup=True, max_active_runs=3, is_paused_upon_creation=True, description='{}'):\n    EmptyOperator(task_id='t')"  # noqa: E501
    engine, scheduler = serve(source.format(0))
    engine.pause("job", paused=False)
    for edit in range(1000):
        for _ in range(6):
            scheduler.step(0.01)
        if len(engine.runs("job", states=["success"])) == 50:
            break
        home.write("dags/job.py", HEAD + source.format(edit)) if not scheduler.imports.pending and edit % 2 else None
    settle(scheduler)
    assert len({run.record.logical_date for run in engine.runs("job")}) == len(engine.runs("job")) == 50


WAITING = "with DAG('{}', {}):\n    [BashOperator(task_id=f't{{n}}', bash_command='sleep 60') for n in range(4)]\n"


@pytest.mark.parametrize(
    ("parallelism", "options", "running"),
    [(3, "", 3), (32, "max_active_tasks=5", 5), (32, "max_active_runs=2", 8)],
    ids=["parallelism", "max_active_tasks", "max_active_runs"],
)
def test_limits_on_concurrency(serve, monkeypatch, parallelism, options, running):
    monkeypatch.setenv("TINYFLOW__CORE__PARALLELISM", str(parallelism))
    engine, scheduler = serve(WAITING.format("job", options))
    runs = [engine.trigger("job", logical_date=f"2024-01-0{day}") for day in (1, 2, 3)]

    def states():
        scheduler.step(0.01)
        return Counter(one.state for run in runs for one in run.tasks())

    wait_until(lambda: states()["running"] >= running)
    assert [states()["running"] + states()["queued"] for _ in range(5)] == [running] * 5


def test_a_busy_dag_cannot_starve_another(serve, monkeypatch):
    monkeypatch.setenv("TINYFLOW__CORE__PARALLELISM", "2")
    greedy = WAITING.format("job", "default_args={'priority_weight': 100}")
    engine, scheduler = serve(greedy + "with DAG('small'):\n    task(lambda: 1, task_id='t')()")
    engine.trigger("job")
    small = engine.trigger("small")
    assert wait_until(lambda: scheduler.step(0.01) or small.state == "success")


def test_a_retry_waits_for_its_delay(serve, clock):
    engine, scheduler = serve("with DAG('job'):\n    BashOperator(task_id='t', bash_command='false', retries=1)")
    run = engine.trigger("job")
    for seconds, state, tries in ((0, "up_for_retry", 1), (299, "up_for_retry", 1), (1, "failed", 2)):
        clock.advance(seconds=seconds)
        settle(scheduler)
        assert (run.task("t").state, run.task("t").try_number) == (state, tries)
