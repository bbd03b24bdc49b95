"""How long after its tick a task's first statement runs, under a real scheduler on the real clock.

    python tests/benchmarks/tick_latency.py [--minutes 3] [--idle-jobs 50]

The cron job ticks once a minute. The Python task ticks every ten seconds, so that each run starts from cold.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tinyflow import Engine

PYTHON = """
import time
from tinyflow import DAG, CronTriggerTimetable, PythonOperator

with DAG("python", schedule=CronTriggerTimetable("* * * * * 5/10", timezone="UTC"), missed_runs="none"):
    PythonOperator(task_id="stamp", python_callable=lambda: print(time.time()))
"""
CRON = """
from tinyflow import cron_dag

stamp = "perl -MTime::HiRes=time -e 'print time'" if {mac} else "date +%s.%N"
cron_dag("cron", "* * * * *", stamp, env={{"MAILTO": ""}})
for number in range({idle_jobs}):
    cron_dag(f"idle_{{number}}", "0 0 29 2 *", "true")
"""


def delays(engine, dag_id, task_id):
    runs = reversed(engine.runs(dag_id, states=["success"]))
    return [1000 * (float(run.log(task_id).split()[0]) - run.record.run_after.timestamp()) for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--idle-jobs", type=int, default=50, help="further jobs in the cron job's file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.mkdir(dags := Path(home, "dags"))
        (dags / "python.py").write_text(PYTHON)
        (dags / "jobs.py").write_text(CRON.format(idle_jobs=options.idle_jobs, mac=sys.platform == "darwin"))
        command = [Path(sys.executable).with_name("tinyflow"), "--home", home]
        # With the files imported already, the scheduler starts as it does after a restart.
        subprocess.run([*command, "dags", "reserialize"], check=True, capture_output=True)
        with subprocess.Popen([*command, "scheduler", "--on-term", "drain"], stderr=subprocess.DEVNULL) as scheduler:
            try:
                time.sleep(60 * options.minutes)
            finally:
                scheduler.terminate()
        with Engine(home) as engine:
            for dag_id, task_id in (("python", "stamp"), ("cron", "command")):
                found = delays(engine, dag_id, task_id)
                each = " ".join(f"{delay:.0f}" for delay in found)
                print(f"{dag_id}: median {statistics.median(found):.0f} ms, worst {max(found):.0f} ms ({each})")


if __name__ == "__main__":
    main()
