import os
import re
import signal

import nbformat
import pytest
from nbclient import NotebookClient

FIRST_CELL = """
import asyncio, os, sqlite3, threading, time
import pandas as pd
from tinyflow import DAG, task

lock, connection, calls = threading.Lock(), sqlite3.connect(":memory:"), []

@task
def extract():
    calls.append("extract")
    with lock:
        return pd.read_sql("SELECT 1 AS n UNION SELECT 2", connection)

@task
def transform(frame):
    calls.append("transform")
    print("looking for <b>m</b>")
    return frame["<b>m</b>"]

@task
async def load(column):
    calls.append("load")
    return await asyncio.sleep(0, int(column.sum()))
"""
DAG_CELL = """
with DAG("etl") as dag:
    load(transform(extract()))
dag
"""
FIX_CELL = """
@task
def transform(frame):
    calls.append("fixed")
    return asyncio.run(asyncio.sleep(0, frame["n"]))
"""


class Kernel(NotebookClient):
    """Keeps each update of a display, and presses the stop button when a cell prints that it waits."""

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"]["data"]["text/html"])
        if "waiting" in message["content"].get("text", ""):
            self.waiting = True
        if self.waiting and "tf-task tf-running" in "".join(self.updates[-1:]):
            self.waiting = False
            os.kill(self.km.provisioner.pid, signal.SIGINT)
        return super().process_message(message, cell, index)

    def cell(self, source, error=None):
        self.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        self.updates, self.waiting = [], False
        self.execute_cell(cell, len(self.nb.cells) - 1)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        assert [one.ename for one in errors] == [error] * bool(error), "\n".join(errors[0].traceback if errors else "")
        return cell.outputs


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    variables = {"TINYFLOW_HOME": str(folder), "IPYTHONDIR": str(folder / "ipython")}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "TINYFLOW"))}
    client = Kernel(nbformat.v4.new_notebook(), allow_errors=True, timeout=120)
    client.reset_execution_trackers()
    with client.setup_kernel(env=inherited | variables, cwd=str(folder)):
        yield client


def pages(outputs):
    return [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]


def states(page):
    return {name: state for state, name in re.findall(r'class="tf-task tf-(\w+)" data-task="(\w+)"', page)}


@pytest.mark.parametrize(
    ("cells", "resume"),
    [([FIX_CELL], "run.resume()"), ([FIX_CELL, DAG_CELL], "run.resume()"), ([FIX_CELL], "dag.run(resume=True)")],
    ids=["function redefined", "DAG rebuilt", "resume=True"],
)
def test_fail_redefine_and_resume(kernel, cells, resume):
    kernel.cell(FIRST_CELL)
    (graph,) = pages(kernel.cell(DAG_CELL))
    assert re.findall(r'data-task="(\w+)"', graph) == ["extract", "transform", "load"]
    outputs = kernel.cell("dag.run()", error="RunFailed")
    (page,) = pages(outputs)
    assert states(page) == {"extract": "success", "transform": "failed", "load": "upstream_failed"}
    assert "dag.run(resume=True)" in page and "&lt;b&gt;m" in page and "<b>m" not in page
    printed = "".join(output.get("text", "") for output in outputs)
    assert printed.count("looking for") == 1 and 'return frame["<b>m</b>"]' in printed
    assert "tinyflow.py" not in printed and len(outputs[-1].traceback) == 1
    for source in ["import sys; run = sys.last_value.run", *cells]:
        kernel.cell(source)
    (page,) = pages(kernel.cell(resume))
    assert set(states(page).values()) == {"success"}
    kernel.cell("assert (calls, run.result('load')) == (['extract', 'transform', 'fixed', 'load'], 3), calls")
    assert len(pages(kernel.cell("run"))) == 1


def test_a_name_that_another_dag_has_taken_is_not_a_fix(kernel):
    for source in (
        FIRST_CELL,
        DAG_CELL,
        "run = (first := dag).run(check=False)",
        FIX_CELL,
        DAG_CELL.replace("etl", "other"),
    ):
        kernel.cell(source)
    assert "first.run(resume=True)" in pages(kernel.cell("run.resume()", error="RunFailed"))[0]


@pytest.mark.parametrize("executor", ["sequential", "local"])
def test_it_updates_live_and_an_interrupt_leaves_the_run_resumable(kernel, executor):
    kernel.cell(FIRST_CELL)
    kernel.cell("""with DAG("slow") as dag: task(lambda: 1, task_id="one")() >> task(lambda: time.sleep(100))()""")
    kernel.cell(f"print('waiting'); dag.run(executor={executor!r})", error="KeyboardInterrupt")
    assert "running" in states(kernel.updates[-2]).values() and "interrupted" in kernel.updates[-1]
    kernel.cell("""with DAG("slow") as dag: task(lambda: 1, task_id="one")() >> task(lambda: os.getpid())()""")
    kernel.cell(f"pid = dag.run(resume=True, executor={executor!r}).result('lambda')")
    kernel.cell(f"assert (pid == os.getpid()) == {executor == 'sequential'}")


def test_no_scheduler_takes_a_kernels_dag(kernel):
    for source in (FIRST_CELL, DAG_CELL, "run = dag.run(check=False)"):
        kernel.cell(source)
    assert "No scheduler can run" in kernel.cell("run.engine.trigger('etl')", error="TinyflowError")[-1].evalue
    assert "'lock'" in kernel.cell("dag.run(executor='local')", error="TinyflowError")[-1].evalue
