"""One bad file, plugin or limit does not stop the rest."""

import os
import subprocess
import sys
import threading
import zipfile

import pytest
from conftest import TINYFLOW, settle, wait_until

import tinyflow
from tinyflow import Settings, is_local

pytestmark = pytest.mark.slow

GOOD = "from tinyflow import DAG, EmptyOperator\nwith DAG({!r}): EmptyOperator(task_id='only')\n"
BAD_DAGS = {
    "an id from another file": (GOOD.format("taken"), "already used by"),
    "an id used twice": (GOOD.format("twice") * 2, "two DAGs with the id"),
    "a cycle": (
        GOOD.format("ring").replace("EmptyOperator(task_id='only')", "(a := EmptyOperator(task_id='a')) >> a"),
        "cycle",
    ),
}


@pytest.mark.parametrize(("bad", "message"), BAD_DAGS.values(), ids=BAD_DAGS)
def test_a_bad_dag_leaves_the_others_of_its_file(home, bad, message):
    engine = home.engine()
    home.write("dags/first.py", GOOD.format("taken"))
    engine.discover()
    home.write("dags/second.py", bad + GOOD.format("innocent"))
    engine.discover()
    assert [dag.dag_id for dag in engine.dags()] == ["innocent", "taken"]
    assert message in engine.import_errors()[str(home.path / "dags/second.py")]
    assert engine.run("innocent").state == "success"


def test_a_broken_member_leaves_the_rest_of_its_zip(home):
    with zipfile.ZipFile(path := home.path / "dags/all.zip", "w") as archive:
        archive.writestr("a_raises.py", GOOD.format("lost") + "1 / 0")
        archive.writestr("b_damaged.py", GOOD.format("damaged") + "# intact")
        archive.writestr("c_good.py", GOOD.format("good"))
        archive.writestr("d_again.py", GOOD.format("good"))
    path.write_bytes(path.read_bytes().replace(b"# intact", b"# broken"))
    (engine := home.engine()).discover()
    assert [dag.dag_id for dag in engine.dags()] == ["good"]
    error = engine.import_errors()[str(path)]
    assert "ZeroDivisionError" in error and "b_damaged.py" in error and "already used by" in error


@pytest.mark.parametrize("how", ["a module", "a .pth file"])
def test_an_install_mends_an_import_error_while_the_scheduler_runs(home, tmp_path, how):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    ours = next(folder for folder in sys.path if folder.endswith("-packages"))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    home.write("dags/job.py", "import late\n" + GOOD.format("job"))
    home.start(tmp_path / "env/bin/python", "-P", tinyflow.__file__, "scheduler")
    engine = home.engine()
    wait_until(engine.import_errors)
    if how == "a module":
        (packages / "late.py").touch()
    else:
        (packages / "late.pth").write_text(str(home.write("../project/late.py", "").parent))
    wait_until(engine.dags)
    assert not engine.import_errors()


@pytest.mark.parametrize("prefix", ["..", ".", ".venv"])
def test_a_homes_modules_are_its_own_wherever_the_environment_lies(home, monkeypatch, prefix):
    monkeypatch.setattr(sys, "prefix", os.path.normpath(home.path / prefix))
    assert is_local(str(home.path / "dags/helper.py"), Settings())
    assert not is_local(f"{sys.prefix}/lib/python3/site-packages/library.py", Settings())


def test_commands_work_after_the_plugin_of_a_running_tasks_executor_is_removed(home):
    plugin = """
        from tinyflow import Executor, Worker, hookimpl

        class Elsewhere(Executor):
            def submit(self, job):
                worker = Worker()
                worker.spool, worker.handle = self.context.new_spool(), "job 12"
                job.start(worker)

        @hookimpl
        def tinyflow_executors():
            return {"elsewhere": Elsewhere}
    """
    file = home.write("plugins/elsewhere.py", plugin)
    home.write_dag("with DAG('job'): task(lambda: 1, task_id='far', executor='elsewhere', retries=1)()")
    home.write("dags/other.py", GOOD.format("other"))
    home.cli("dags", "trigger", "job")
    scheduler, run = home.start_cli("scheduler"), home.engine().get_run("job")
    wait_until(lambda: run.task("far").state == "running")
    scheduler.kill()
    scheduler.wait()
    file.unlink()
    assert "job" in home.cli("status", status=2).stdout
    assert run.task("far").state == "running"
    home.cli("dags", "trigger", "other")
    home.cli("scheduler", "--until-idle")
    assert home.engine().get_run("other").state == "success"
    assert run.task("far").state == "failed" and "no executor called 'elsewhere'" in run.task("far").error


@pytest.mark.parametrize("limit", [60, 100])
def test_a_low_limit_on_open_files_only_slows_things_down(home, limit):
    each = "task(lambda n: note(n), task_id='each').expand(n=list(range(8)))"
    for number in range(12):
        home.write_dag(f"with DAG('job{number}', schedule='@once'): {each}", f"job{number}.py")
    done = home.run("sh", "-c", f'ulimit -n {limit} && exec "$0" scheduler --until-idle', TINYFLOW)
    assert len(home.notes()) == 96 and "Too many" not in done.stderr


def test_waiting_for_another_of_our_processes_is_not_reported(home, caplog):
    engine, is_writing, may_end = home.engine(), threading.Event(), threading.Event()

    def write():
        with engine.store.write():
            is_writing.set()
            may_end.wait()

    with engine.scheduler() as scheduler:
        (thread := threading.Thread(target=write)).start()
        is_writing.wait()
        scheduler.step(0)
        may_end.set()
        thread.join()
        settle(scheduler)
    assert not caplog.records


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the blocks of a sparse file.")
@pytest.mark.parametrize("writer", ["BashOperator(task_id='flood', bash_command=FLOOD)", "task(flood)()"])
def test_a_flood_of_output_takes_little_more_disk_than_the_cap(home, writer):
    home.env["TINYFLOW__CORE__MAX_LOG_BYTES"] = "4000000"
    home.write_dag(f"""
        FLOOD = f"yes $(printf %0999d 0) | head -c 80000000; echo > {{OUTSIDE}}/ledger; sleep 60"
        def flood():
            os.system(FLOOD)
        with DAG("job"): {writer}
    """)
    home.start_cli("dags", "run", "job")
    wait_until(home.notes)
    wait_until(lambda: sum(file.stat().st_blocks * 512 for file in (home.path / ".run").iterdir()) < 8e6, seconds=5)
