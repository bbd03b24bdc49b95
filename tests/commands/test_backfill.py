"""Backfills, in both spellings."""

import os
import pty
import signal
import subprocess

import pytest
from conftest import TINYFLOW, wait_until

from tinyflow import TinyflowError
from tinyflow_plugins.admin.backfill import plan_backfill

DAILY = """
    from datetime import datetime
    from tinyflow import DAG, BashOperator, CronTriggerTimetable, EmptyOperator

    with DAG("daily", schedule="@daily", start_date=datetime(2099, 1, 1), catchup=False, max_active_runs=1):
        note = BashOperator(task_id="note", bash_command="echo {{ ds[-2:] }} >> $TINYFLOW_HOME/order")
        check = "cd $TINYFLOW_HOME; while [ -e hold{{ ds[-2:] }} ]; do sleep 0.05; done; [ ! -e bad{{ ds[-2:] }} ]"
        note >> BashOperator(task_id="check", bash_command=check)

    with DAG("chained", schedule="@daily", start_date=datetime(2099, 1, 1), is_paused_upon_creation=True):
        EmptyOperator(task_id="t", depends_on_past=True)

    by_hand = DAG("by_hand")
"""
CREATE = ("backfill", "create", "--dag-id", "daily", "--from-date", "2024-01-01", "--to-date", "2024-01-03")
OLD = ("dags", "backfill", "daily", "-s", "2024-01-01", "-e", "2024-01-03")


@pytest.fixture(autouse=True)
def daily(home):
    home.write("dags/daily.py", DAILY)


def order(home):
    return " ".join((home.path / "order").read_text().split()) if (home.path / "order").exists() else ""


def test_reprocessing(home):
    assert [row["action"] for row in home.rows(*CREATE, "--dry-run")] == ["create"] * 3 and not order(home)
    bad = home.write("bad02", "")
    assert "3/3 runs, 1 failed" in home.cli(*CREATE, "--run-backwards", status=1).stderr
    assert "Nothing to run" in home.cli(*CREATE).stderr and order(home) == "03 02 01"
    assert "backfill__2024-01-02" in home.cli(*CREATE, "--reprocess-behavior", "failed", status=1).stderr
    home.cli(*CREATE, "--reprocess-behavior", "failed", stdin="y\n", status=1)
    bad.unlink()
    home.cli(*OLD, "--rerun-failed-tasks")
    assert order(home) == "03 02 01 02"
    home.cli(*OLD, "--reset-dagruns", "-y")
    assert order(home) == "03 02 01 02 01 02 03"
    assert {(row["run_type"], row["state"]) for row in home.rows("dags", "list-runs")} == {("backfill", "success")}


def test_beside_a_scheduler(home):
    home.start_cli("scheduler")
    wait_until((engine := home.engine()).scheduler_is_alive)
    home.cli(*OLD, "--conf", '{"a": 1}')
    assert order(home) == "01 02 03" and {run.record.conf["a"] for run in engine.runs("daily")} == {1}
    home.cli("dags", "backfill", "daily", "-s", "2024-01-09", "--no-wait")
    wait_until(lambda: order(home).endswith("09"))


def test_an_interrupted_backfill_goes_on(home):
    hold, command = home.write("hold02", ""), home.start_cli(*CREATE)
    engine = home.engine()
    wait_until(lambda: "02" in order(home) and engine.get_run("daily").task("check").state == "running")
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130
    hold.unlink()
    home.cli(*CREATE)
    assert order(home) == "01 02 03"


def test_a_paused_dag_fills_with_a_bar_on_a_terminal(home):
    ours, theirs = pty.openpty()
    command = [
        TINYFLOW,
        "dags",
        "backfill",
        "chained",
        "-s",
        "2024-01-01",
        "-e",
        "2024-01-05",
        "--max-active-runs",
        "2",
    ]
    subprocess.run(command, env=home.env, stderr=theirs, check=True, timeout=120)
    shown = os.read(ours, 9999)
    os.close(ours), os.close(theirs)
    assert b"\r[" + b"#" * 30 + b"] 5/5 runs, 0 failed" in shown


def test_what_is_refused_or_left_out(home, clock):
    (engine := home.engine(clock=clock)).discover()
    steps = plan_backfill(engine, "daily", "2024-06-11", "2030-01-01")
    assert [(step.action, step.why) for step in steps] == [("create", ""), ("skip", "it is not due yet")]
    for dag_id, start, how, words in (
        ("by_hand", "2024-01-01", {}, "no repeating schedule"),
        ("chained", "2024-01-01", {"backwards": True}, "depends_on_past"),
        ("daily", "2024-03-01", {}, "after the end"),
        ("daily", "March", {}, "not a date"),
    ):
        with pytest.raises(TinyflowError, match=words):
            plan_backfill(engine, dag_id, start, "2024-02-01", **how)
