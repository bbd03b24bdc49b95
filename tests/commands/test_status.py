"""`status` and `why`."""

import os
import signal
import socket
from datetime import UTC, datetime

import pytest
from conftest import settle, wait_until

from tinyflow import DAG, Asset, BranchPythonOperator, EmptyOperator, PythonOperator
from tinyflow_plugins.admin.health import scheduler_health
from tinyflow_plugins.admin.why import why_dag, why_task
from tinyflow_plugins.cli.home_status import summarise

JOBS = """
    from tinyflow import DAG, BashOperator

    with DAG("backup", schedule="@yearly"):
        BashOperator(task_id="dump", bash_command="test -e $TINYFLOW_HOME/fixed")
"""


def test_the_exit_code_follows_the_scheduler_and_the_last_runs(home):
    home.write("dags/a.py", JOBS)
    assert "Scheduler: not running" in home.cli("status", status=2).stdout
    assert "has had no run" in home.cli("why", "backup", "dump").stdout
    home.cli("jobs", "check", status=1)
    scheduler, engine = home.start_cli("scheduler"), home.engine()
    wait_until(lambda: scheduler_health(engine).pid == scheduler.pid)
    assert "Next\n  backup  " in home.cli("status").stdout
    home.cli("dags", "run", "backup", status=1)
    assert [run["dag_id"] for run in home.rows("status", status=1)["failing"]] == ["backup"]
    assert "dump failed" in home.cli("tasks", "failed-deps", "backup", "dump").stdout
    home.cli("jobs", "check", "--job-type", "SchedulerJob", "--local")
    home.write("fixed", "")
    home.cli("dags", "run", "backup")
    assert summarise(engine).exit_code == 0


def test_systemd_hears_of_a_live_loop_and_status_of_a_frozen_one(home):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := f"/tmp/tinyflow-notify-{os.getpid()}")
        try:
            systemd.settimeout(60)
            home.env |= {"NOTIFY_SOCKET": path}
            scheduler = home.start_cli("scheduler")
            assert [systemd.recv(99) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
        finally:
            os.unlink(path)
    home.write("tinyflow.cfg", "[scheduler]\nscheduler_health_check_threshold = 1.2")
    engine = home.engine()
    wait_until(lambda: scheduler_health(engine).pid)
    scheduler.send_signal(signal.SIGSTOP)
    wait_until(lambda: not scheduler_health(engine).ok)
    assert f"frozen: process {scheduler.pid}" in home.cli("status", status=2).stdout
    scheduler.send_signal(signal.SIGCONT)
    wait_until(lambda: scheduler_health(engine).ok)
    scheduler.kill()
    wait_until(lambda: scheduler_health(engine).state == "stopped")


def test_an_idle_scheduler_writes_nothing_to_the_database(home):
    home.write("tinyflow.cfg", "[alerts]\ncommand = true\nlate_after = 1m")
    home.start_cli("scheduler")
    engine, pulses = home.engine(), set()
    wait_until(lambda: scheduler_health(engine).pid)
    before, (pulse,) = engine.store.epoch(), engine.settings.run_folder.glob("*.pulse")
    wait_until(lambda: pulses.add(pulse.read_text()) or len(pulses) > 2)
    assert engine.store.epoch() == before


@pytest.fixture
def engine(home, clock):
    return home.engine(clock=clock)


def explain(engine, dag, trigger=0):
    engine.add(dag)
    for number in range(trigger):
        engine.trigger(dag.dag_id, logical_date=f"2024-01-0{number + 1}")
    with engine.scheduler("sequential") as scheduler:
        settle(scheduler)
    return "\n".join(why_dag(engine, dag.dag_id))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "runs only when asked"),
        ({"is_paused_upon_creation": True}, "is paused. Let it run with: tinyflow dags unpause job"),
        ({"schedule": "@daily"}, "2024-06-13 00:00:00 UTC (in 14 hours), when its data interval is over"),
        ({"schedule": "@daily", "start_date": datetime(2024, 6, 1)}, "11 slots are due in all"),
        ({"schedule": "@daily", "start_date": datetime(2024, 6, 1), "end_date": datetime(2024, 6, 1)}, "its end_date"),
        ({"schedule": Asset("a") & (Asset("b") | Asset("c"))}, "a and (b or c). No update has come yet for a, b, c."),
    ],
)
def test_why_a_dag_does_not_run(engine, arguments, words):
    assert words in explain(engine, DAG("job", **arguments))


def test_a_dag_that_was_paused_for_failing_still_shows(engine):
    with DAG("job", max_consecutive_failed_dag_runs=1) as dag:
        PythonOperator(task_id="t", python_callable=lambda: 1 / 0)
    assert "is paused" in explain(engine, dag, trigger=1) and summarise(engine).counts.failing == 1


def test_why_tasks_wait(engine):
    engine.set_pool("db", 0)
    with DAG("job", max_active_runs=2) as dag:
        PythonOperator(task_id="flaky", python_callable=lambda: 1 / 0, retries=1) >> EmptyOperator(task_id="after")
        PythonOperator(task_id="query", python_callable=print, pool="db", depends_on_past=True)
    text = explain(engine, dag, trigger=3)
    for words in (
        "flaky is not running: its next try is at 2024-06-12 10:22:00+00:00. Try 1 failed with: ZeroDivisionError",
        "after is not running: it waits for flaky",
        "slots of pool db",
        "it depends on query of the earlier manual__2024-01-01",
        "is queued. It waits for a run to end: 2 running, and max_active_runs is 2.",
    ):
        assert words in text


def test_why_tasks_were_passed_over(engine):
    with DAG("job", start_date=datetime(2023, 1, 1)) as dag:
        broken = PythonOperator(task_id="broken", python_callable=lambda: 1 / 0)
        choose = BranchPythonOperator(task_id="choose", python_callable=lambda: "broken")
        choose >> [broken, EmptyOperator(task_id="other")]
        broken >> EmptyOperator(task_id="last")
        EmptyOperator(task_id="later", start_date=datetime(2030, 1, 1, tzinfo=UTC))
    explain(engine, dag, trigger=1)
    said = {task_id: why_task(engine.get_run("job"), task_id)[-1] for task_id in dag.task_dict}
    assert said["other"] == "other did not run: choose chose to skip it."
    assert said["last"] == "last did not run: its trigger rule is all_success, and broken is failed."
    assert "tinyflow tasks logs job broken" in said["broken"] and "outside its start_date" in said["later"]


def test_why_names_an_import_error(home):
    home.write("dags/a.py", JOBS)
    home.cli("dags", "list")
    home.write("dags/a.py", JOBS + "    import gone")
    for dag_id in ("backup", "never_seen"):
        assert "a.py fails to import: ModuleNotFoundError" in home.cli("why", dag_id).stdout
