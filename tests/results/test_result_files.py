"""Large results are files: stored once, synced in time, backed up, checked, and removed when nothing needs them."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import wait_until

from tinyflow import DAG, AirflowException, Engine, ObjectStoragePath, task
from tinyflow_plugins.results.reader import whole_json
from tinyflow_plugins.results.sweep import damage, sweep

pytestmark = pytest.mark.slow


def files(home):
    return sorted(path.name for path in home.path.glob("tinyflow.db-results/*"))


def run_with(value, executor=None):
    with DAG("big") as dag:
        task(lambda array: array.sum(), task_id="total")(task(lambda: np.full(20_000, value), task_id="make")())
    return dag.run(executor=executor)


def test_equal_values_and_the_parts_of_a_result_are_stored_once(home):
    @task
    def pair() -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(20_000), np.ones(20_000)

    @task
    def named() -> dict:
        return {"zeros": np.zeros(20_000), "ones": np.ones(20_000)}

    with DAG("parts") as dag:
        _, ones = pair()
        task(lambda *arrays: sum(map(np.sum, arrays)), task_id="total")(ones, named()["ones"])
    for _ in range(2):
        run = dag.run()
    assert len(files(home)) == 2 and run.result("total") == 40_000
    assert type(run.result("pair")) is tuple and list(run.result("named")) == ["zeros", "ones"]


def test_cleaning_and_resetting_remove_only_unused_files(home):
    runs = [run_with(value) for value in (1, 2, 2, 3, 2)]
    assert len(files(home)) == 3
    home.cli("db", "clean", "--keep-runs", "2", "--yes")
    assert len(files(home)) == 2 and [run.result("make")[0] for run in runs[-2:]] == [3, 2]
    home.cli("db", "reset", "--yes")
    assert files(home) == []


def test_a_backup_holds_the_files_and_a_restore_gets_them_back(home, tmp_path):
    run_with(1)
    run_with(2)
    home.cli("db", "backup", tmp_path / "copy.db")
    for path in home.path.glob("tinyflow.db*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copy(tmp_path / "copy.db", home.path / "tinyflow.db")
    home.cli("db", "check")
    home.cli("db", "backup", tmp_path / "second.db")
    assert home.engine().get_run("big").result("make")[0] == 2 and len(files(home)) == 1
    home.cli("scheduler", "--until-idle")
    assert len(files(home)) == 2
    shutil.copy(home.path / "tinyflow.key", tmp_path / "second.key")
    with Engine(tmp_path / "second.db") as engine:
        assert [run.result("make")[0] for run in engine.runs()] == [2, 1]
        assert engine.store.database.connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_lost_or_damaged_file_is_named_and_a_rerun_mends_it(home, tmp_path):
    run = run_with(1)
    (file,) = home.path.glob("tinyflow.db-results/*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert f"big {run.run_id} make: the file {file.name} is damaged" in home.cli("db", "check", status=1).stderr
    file.unlink()
    assert "is missing" in home.cli("db", "check", status=1).stderr
    assert "lacks 1 result file" in home.cli("db", "backup", tmp_path / "copy.db").stderr
    with pytest.raises(AirflowException, match=r"is missing\. Run its task again"):
        run.result("make")
    run_with(1)
    home.cli("db", "check")


HOLDS = """
    from tinyflow import BaseOperator

    class Holds(BaseOperator):
        def execute(self, context):
            return b"x" * 100_000

        def post_execute(self, context, result):
            note(os.getpid())
            wait_for("go")

    with DAG("holds"):
        Holds(task_id="make")
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_file_that_is_not_on_record_stays_for_as_long_as_its_try(home, is_killed):
    home.write_dag(HOLDS)
    process = home.start_cli("dags", "run", "holds")
    (pid,) = wait_until(home.notes)
    sweep(home.engine())
    assert len(files(home)) == 1
    os.kill(int(pid), 9) if is_killed else home.raise_flag("go")
    process.wait(60)
    (home.path / "tinyflow.db-results" / "1-abc.0+0123.draft").touch()
    home.cli("scheduler", "--until-idle")
    assert len(files(home)) == (0 if is_killed else 1)
    home.cli("db", "check")


def test_a_script_removes_unused_files_now_and_then(home):
    run = run_with(1)
    run.engine.delete_runs([run])
    run_with(2)
    assert len(files(home)) == 2
    os.utime(home.path / ".run/results", (0, 0))
    run_with(2)
    assert len(files(home)) == 1


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed; see .ci/setup/results.sh")
@pytest.mark.parametrize("executor", ["sequential", "local"])
def test_a_file_and_its_commit_are_synced_before_the_task_below_starts(home, executor):
    script = f"""
        import os
        from tinyflow import DAG, task

        def step(name, before=None):
            os.access(f"/starts/{{name}}", os.F_OK)
            return name.encode() * 100_000

        with DAG("traced") as dag:
            task(step)("c", task(step)("b", task(step)("a")))
        dag.run(executor={executor!r})
    """
    trace = home.path / "trace"
    calls = "trace=access,faccessat,faccessat2,fsync,fdatasync,rename,renameat,renameat2"
    home.run("strace", "-f", "-y", "-e", calls, "-o", trace, sys.executable, home.write("script.py", script))
    letters = {r"/starts/": "S", r"sync\(\d+<.*\.draft>": "f", r"rename.*\.draft": "r"}
    letters |= {r"sync\(\d+<.*db-results>": "d", r"sync\(\d+<.*db-wal>": "c"}
    lines = trace.read_text().splitlines()
    events = "".join(letter for line in lines for pattern, letter in letters.items() if re.search(pattern, line))
    assert re.fullmatch("c*(Sc*fc*rc*dc+){3}", events), events


@pytest.mark.parametrize(("protocol", "executor"), [("", "local"), ("memory://", "sequential")])
def test_a_store_at_a_url_is_used_and_tidied_by_one_home_only(home, tmp_path, protocol, executor):
    before = run_with(1)
    shared = ObjectStoragePath(f"{protocol}{tmp_path}/shared")
    settings = f"[results]\nurl = {shared}"
    home.write("tinyflow.cfg", settings)
    with DAG("big") as dag:
        task(lambda array: array.sum(), task_id="total")(task(lambda: np.full(20_000, 2), task_id="make")())
    engine = home.engine()
    run = engine.run(dag, executor=executor)
    assert run.result("total") == 40_000 and engine.get_run("big", before.run_id).result("make")[0] == 1
    assert len(files(home)) == 1 and len(list(shared.glob("?" * 64))) == 1
    assert not list(damage(engine))
    sweep(engine)
    with Engine(home.write("../other/tinyflow.cfg", settings).parent) as other:
        sweep(other)
    assert run.result("make")[0] == 2
    engine.delete_runs([run])
    sweep(engine)
    assert not list(shared.glob("?" * 64))


@pytest.fixture
def small_disk(home):
    """The folder of result files is a disk of 1 MB."""
    (folder := home.path / "tinyflow.db-results").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("It needs the right to mount a tmpfs.")
    yield folder
    home.close()
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("user", [None, "nobody"])  # Another user's file is relayed, as a remote worker's is.
def test_a_result_waits_for_room_on_a_full_disk(home, small_disk, user):
    (small_disk / "filler").write_bytes(bytes(800_000))
    home.write_dag(f"with DAG('job'): task(lambda: b'x' * 500_000, task_id='make', run_as_user={user!r})()")
    engine = home.engine()
    process = home.start_cli("dags", "run", "job")
    (run,) = wait_until(engine.runs)
    wait_until(lambda: run.task("make").start_date and "The disk is full" in run.log("make"))
    assert files(home) == ["filler"]
    (small_disk / "filler").unlink()
    assert process.wait(60) == 0
    assert run.result("make") == b"x" * 500_000 and run.log("make").count("The disk is full") == 1


@pytest.mark.parametrize(("executor", "size"), [("local", 2_000_000), ("sequential", 500_000)])
def test_a_result_that_cannot_wait_for_room_fails_at_once(home, small_disk, executor, size):
    (small_disk / "filler").write_bytes(bytes(800_000))
    with DAG("job") as dag:
        task(lambda: b"x" * size, task_id="make")()
    assert "No space left on device. Check the free space" in dag.run(executor=executor, check=False).task("make").error
    assert files(home) == ["filler"]


@pytest.mark.parametrize("executor", [None, "local"])
@pytest.mark.parametrize("piece", ['{"__type__": "set"}\r\n', "é漢😀\0", "\ud800 \ud83d\ude00"], ids=ascii)
def test_a_long_string_is_kept_as_it_is_in_a_file_of_text(home, piece, executor):
    with DAG("text") as dag:
        task(lambda text: text == piece * 70_000, task_id="same")(task(lambda: piece * 70_000, task_id="make")())
    run = dag.run(executor=executor)
    assert run.result("same") and run.result("make") == piece * 70_000
    (file,) = home.path.glob("tinyflow.db-results/*")
    assert file.read_bytes() == piece.encode(errors="surrogatepass") * 70_000


def test_a_long_string_that_holds_a_secret_is_encrypted_and_shown_masked(home, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", 'qu"ote-and-é')
    with DAG("text") as dag:
        task(lambda: "x" * 70_000 + os.environ["MY_PASSWORD"], task_id="make")()
    run = dag.run()
    assert run.result("make").endswith('xqu"ote-and-é')
    (file,) = home.path.glob("tinyflow.db-results/*")
    assert b"ote-and" not in file.read_bytes()
    assert whole_json(run, "make", -1, "return_value") == f'"{"x" * 70_000}***"'
