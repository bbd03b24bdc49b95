"""The counts that speed rests on. The times themselves are in tests/benchmarks."""

import gc
import json
import math
import sys
import weakref
from collections import Counter
from datetime import timedelta

import psutil
import pytest
from conftest import settle, wait_until

from tinyflow import DAG, Asset, BaseOperator, EmptyOperator, Engine, TimeDeltaTrigger, task

HEAVY = {
    "jinja2",
    "pendulum",
    "croniter",
    "jsonschema",
    "cryptography",
    "flask",
    "requests",
    "fsspec",
    "asyncio",
    "yaml",
}
HEAVY |= {"cloudpickle", "numpy", "pandas", "celery", "distributed", "importlib.metadata"}


def statements(path, size, shape, executor):
    """How often each verb of SQL is run for a DAG of this size."""
    with DAG("counted") as dag:
        step = task(lambda value: value + 1, task_id="t")
        value = first = step(0)
        for _ in range(size - 1):
            value = step(value if shape == "chain" else first)
    seen, changes = Counter(), [0]

    def trace(sql):
        seen[sql.split()[0]] += 1
        if sql == "COMMIT" and changes[-1] != connection.total_changes:
            changes.append(connection.total_changes)

    with Engine(path / f"{size}.db") as engine:
        (connection := engine.store.database.connection).set_trace_callback(trace)
        engine.run(dag, executor=executor)
    return seen + Counter(synced=len(changes))


@pytest.mark.parametrize("executor", ["sequential", "local"])
@pytest.mark.parametrize("shape", ["chain", "fan"])
def test_a_task_costs_one_commit_and_a_few_statements(tmp_path, shape, executor):
    each = statements(tmp_path, 240, shape, executor) - statements(tmp_path, 40, shape, executor)
    each = {verb: round(count / 200) for verb, count in each.items()}
    assert each["synced"] <= 1 and each["INSERT"] == 2 and not each.get("SELECT") and not each.get("DELETE")
    # One that cannot start at once is written as scheduled, and as queued if it waits for its process.
    assert each["UPDATE"] <= 2 + (shape == "fan") + (executor == "local")


def imported_by(home, code):
    report = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
    return set(json.loads(home.run(sys.executable, home.write("counted.py", report + code)).stdout.splitlines()[-1]))


def test_importing_tinyflow_loads_no_plugin_and_no_heavy_library(home):
    modules = imported_by(home, "import tinyflow")
    assert not modules & (HEAVY | {"click", "tinyflow_plugins", "subprocess"})


@pytest.mark.sqlite
def test_a_plain_script_loads_no_heavy_library(home):
    script = "from tinyflow import DAG, task\nwith DAG('s') as dag:\n    task(lambda: 1, task_id='t')()\ndag.run()"
    assert not imported_by(home, script) & (HEAVY | {"click", "tabulate"})


@pytest.mark.parametrize("command", ["--help", "dags list -o json", "dags trigger job -o json", "status"])
@pytest.mark.sqlite
def test_the_quick_commands_load_no_heavy_library_and_start_no_process(home, command):
    home.write("dags/job.py", "from tinyflow import DAG\ndag = DAG('job')")
    home.cli("dags", "reserialize")
    code = f"import tinyflow\nsys.argv[1:] = {command.split()!r}\ntinyflow.main()"
    assert not imported_by(home, code) & (HEAVY | {"subprocess"})


def test_an_asset_event_costs_no_statement_for_the_dags_of_other_assets(tmp_path):
    def count(others):
        with Engine(tmp_path / f"{others}.db") as engine, engine.scheduler("sequential") as scheduler:
            for name in ("used", *(f"other_{index}" for index in range(others))):
                with DAG(name, schedule=[Asset(name)]) as dag:
                    EmptyOperator(task_id="only")
                engine.add(dag)
            settle(scheduler)
            seen = []
            engine.store.database.connection.set_trace_callback(seen.append)
            engine.update_asset("used")
            settle(scheduler)
            assert [run.dag_id for run in engine.runs()] == ["used"]
            return len(seen)

    assert count(100) < count(1) + 20


def test_a_run_that_has_ended_is_not_kept_in_memory_by_its_time_limits(tmp_path):
    class Wait(BaseOperator):
        def execute(self, context):
            self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="done", timeout=timedelta(7))

        def done(self, context, event=None):
            pass

    with DAG("waits", dagrun_timeout=timedelta(7)) as dag:
        Wait(task_id="wait", execution_timeout=timedelta(7))
    with Engine(tmp_path / "state.db") as engine:
        engine.add(dag)
        with engine.scheduler("sequential") as scheduler:
            run = engine.trigger("waits")
            wait_until(lambda: scheduler.step(0.01) or run.state == "success")
            assert scheduler.board.loop.next_alarm == math.inf


def test_a_run_that_has_ended_is_not_kept_in_memory_by_the_time_limit_of_its_import(home, monkeypatch):
    monkeypatch.setenv("TINYFLOW__CORE__DAGBAG_IMPORT_TIMEOUT", "600")
    home.write_dag("""
        with DAG("pair"):
            task(lambda: 1, task_id="first")() >> task(lambda: 2, task_id="second")()
    """)
    engine = home.engine()
    with engine.scheduler() as scheduler:
        scheduler.serve()
        wait_until(lambda: scheduler.step(0.01) or engine.dags())
        run = engine.trigger("pair")
        wait_until(lambda: scheduler.step(0.01) or scheduler.board.runs)
        (remembered,) = map(weakref.ref, scheduler.board.runs.values())

        def is_freed():
            scheduler.step(0.01)
            gc.collect()
            return remembered() is None

        wait_until(is_freed)
        assert run.state == "success"


def fork_servers(scheduler):
    commands = [child.as_dict(["cmdline"])["cmdline"] or () for child in psutil.Process().children()]
    return [words for words in commands if {"-c", str(scheduler.settings.database)} <= set(words)]


def test_the_fork_server_ends_in_a_lull_and_is_back_before_work_is_due(home, clock, monkeypatch):
    monkeypatch.setenv("TINYFLOW__SCHEDULER__KEEP_WARM_TIME", "0")
    home.write_dag("""
        with DAG("hourly", schedule="0 * * * *"):
            task(lambda: 1, task_id="only")()
    """)
    engine = home.engine(clock=clock)
    with engine.scheduler() as scheduler:
        scheduler.serve()
        wait_until(lambda: scheduler.step(0.01) or engine.dags())
        wait_until(lambda: scheduler.step(0.01) or not fork_servers(scheduler))
        home.write("tinyflow.cfg", "[core\nA typo, which only the next scheduler is to read.")
        asked_for = engine.trigger("hourly")
        wait_until(lambda: scheduler.step(0.01) or asked_for.state == "success")
        wait_until(lambda: scheduler.step(0.01) or not fork_servers(scheduler))

        monkeypatch.setenv("TINYFLOW__SCHEDULER__MIN_FILE_PROCESS_INTERVAL", "86400")  # No import is to start it.
        clock.advance(minutes=42, seconds=58)
        wait_until(lambda: scheduler.step(0.01) or fork_servers(scheduler))
        assert len(engine.runs()) == 1
        clock.advance(seconds=2)
        wait_until(lambda: scheduler.step(0.01) or len(engine.runs(states=["success"])) == 2)


def test_the_fork_server_stays_for_as_long_as_one_of_its_tasks_runs(home, monkeypatch):
    monkeypatch.setenv("TINYFLOW__SCHEDULER__KEEP_WARM_TIME", "0")
    home.write_dag("""
        with DAG("job"):
            task(lambda: wait_for("go") or os._exit(7), task_id="only")()
    """)
    engine = home.engine()
    with engine.scheduler() as scheduler:
        scheduler.serve()
        wait_until(lambda: scheduler.step(0.01) or engine.dags())
        run = engine.trigger("job")
        wait_until(lambda: scheduler.step(0.01) or run.task("only").state == "running")
        scheduler.board.processes.expect_work_in(math.inf)
        home.raise_flag("go")
        wait_until(lambda: scheduler.step(0.01) or run.state == "failed")
        assert "exited with status 7" in run.task("only").error


@pytest.mark.sqlite
def test_the_xcoms_of_one_mapped_instance_cost_nothing_for_the_other_instances(tmp_path):
    def steps(width):
        with DAG("wide") as dag:
            task(lambda number, ti=None: ti.xcom_push("", 1) or number, task_id="each").expand(number=range(width))
        with Engine(tmp_path / f"{width}.db") as engine:
            run = engine.run(dag)
            seen = []
            engine.store.database.connection.set_progress_handler(lambda: seen.append(1), 1)
            assert run.xcoms("each", 2) == {"": "1", "return_value": "2"} and run.result("each", map_index=2) == 2
            with engine.transaction():
                engine.store.xcoms.remove(run.record.id, ("each", 2))
            assert not run.xcoms("each", 2) and run.xcoms("each", 1)
            return len(seen)

    assert steps(300) < 1.2 * steps(3)


def test_instances_with_keys_of_their_own_each_keep_theirs(home):
    with DAG("wide") as dag:
        task(lambda number, ti=None: ti.xcom_push(f"k{number}", number), task_id="each").expand(number=range(40))
    run = home.engine().run(dag)
    assert [run.xcoms("each", number) for number in range(40)] == [{f"k{n}": str(n)} for n in range(40)]
