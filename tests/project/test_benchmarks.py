"""The benchmark command still works, and gives no figure for work that was not done."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read /proc.")
def test_the_command_prints_a_table():
    command = [sys.executable, BENCHMARKS / "run.py", "--quick", "--only", "inline", "scheduler", "--peers"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "is in memory" in done.stderr:
        pytest.skip("There is no real disk to measure on.")
    assert done.returncode == 0, done.stderr
    assert "| fan of 20" in done.stdout and "| chain of 3" in done.stdout


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("4, lambda: 5", "The answer is 5, not 4."), ("5, lambda: 4", "4 of 5 tasks are on record as done.")],
)
def test_undone_work_gets_no_figure(outcome, message):
    command = [sys.executable, "-c", f"import job; job.main(lambda *_: ({outcome}))", "chain", "5", "inline"]
    done = subprocess.run(command, cwd=BENCHMARKS / "work", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.strip()) == (1, "", message)
