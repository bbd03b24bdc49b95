"""A task sees what a fresh import of its file would give it, and its process ends as a Python program does."""

import gzip
import os
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow


def run_job(home):
    home.cli("dags", "run", "job")
    return home.engine().get_run("job")


def seen_by_two_tasks(home, top_level, change="pass"):
    """What two tasks of a run find in VALUE, when the first of them makes a change."""
    home.write_dag(
        f"{top_level}\n"
        "with DAG('job'):\n"
        "    @task\n"
        "    def first():\n"
        f"        {change}\n"
        "        return str(VALUE)\n"
        "    first() >> task(lambda: str(VALUE), task_id='second')()\n"
    )
    run = run_job(home)
    return run.result("first"), run.result("second")


UNIQUE = {
    "a temporary folder": "import tempfile; VALUE = tempfile.mkdtemp(dir=OUTSIDE)",
    "uuid4": "from uuid import uuid4; VALUE = uuid4()",
    "uuid1": "import uuid; VALUE = uuid.uuid1()",
    "a token": "import secrets; VALUE = secrets.token_hex()",
    "random": "import random; VALUE = random.random()",
    "a generator that is dropped": "import random; VALUE = random.Random().random()",
    "the process id": "VALUE = os.getpid()",
    "a command": "import subprocess; VALUE = subprocess.check_output(['sh', '-c', 'echo $$'])",
    "a device": "with open('/dev/urandom', 'rb') as file: VALUE = file.read(8)",
    "numpy's generator": "import numpy; VALUE = numpy.random.rand()",
    "a generator of numpy": "import numpy; VALUE = numpy.random.default_rng().random()",
}


@pytest.mark.parametrize("top_level", UNIQUE.values(), ids=UNIQUE)
def test_what_each_import_makes_anew_is_not_shared(home, top_level):
    first, second = seen_by_two_tasks(home, top_level)
    assert first != second


WRITE = "open(f'{OUTSIDE}/data/new', 'w').write('new')"
CHANGED = {
    "a Variable": ("VALUE = Variable.get('v', 'old')", "Variable.set('v', 'new')"),
    "a file": ("VALUE = open(f'{OUTSIDE}/data/old').read()", "open(f'{OUTSIDE}/data/old', 'w').write('new')"),
    "whether a file exists": ("VALUE = os.path.exists(f'{OUTSIDE}/data/new')", WRITE),
    "a listing": ("import glob; VALUE = sorted(glob.glob(f'{OUTSIDE}/data/*'))", WRITE),
    "a folder": ("VALUE = os.path.isdir(f'{OUTSIDE}/data')", "import shutil; shutil.rmtree(f'{OUTSIDE}/data')"),
    "a local module": ("from helper import VALUE", "import helper; open(helper.__file__, 'w').write('VALUE = 2')"),
    "a package's data": (
        "import pkgutil; VALUE = pkgutil.get_data('helper', '../../data/old')",
        "open(f'{OUTSIDE}/data/old', 'w').write('new')",
    ),
    "the sizes in a listing": (
        "VALUE = [entry.stat().st_size for entry in os.scandir(f'{OUTSIDE}/data')]",
        "open(f'{OUTSIDE}/data/old', 'a').write('more')",
    ),
    "a database": (
        "import sqlite3; VALUE = sqlite3.connect(f'{OUTSIDE}/db').execute('PRAGMA user_version').fetchone()",
        "sqlite3.connect(f'{OUTSIDE}/db').execute('PRAGMA user_version = 7')",
    ),
    "a file that compiled code reads": (
        "import pyarrow; VALUE = pyarrow.OSFile(f'{OUTSIDE}/data/old').read()",
        "open(f'{OUTSIDE}/data/old', 'w').write('new')",
    ),
}


@pytest.mark.parametrize(("top_level", "change"), CHANGED.values(), ids=CHANGED)
def test_what_the_import_read_is_read_again_once_it_has_changed(home, top_level, change):
    home.write("../data/old", "old")
    home.write("dags/helper.py", "VALUE = 1")
    first, second = seen_by_two_tasks(home, top_level, change)
    assert first != second


def test_a_plugin_that_gives_a_variable_is_asked_again(home):
    home.write("../value", "old")
    plugin = f"""
        from tinyflow import hookimpl
        @hookimpl
        def tinyflow_variable(key):
            with open({str(home.path.parent / "value")!r}) as file:
                return file.read()
    """
    home.write("plugins/source.py", plugin)
    change = "open(f'{OUTSIDE}/value', 'w').write('new')"
    assert seen_by_two_tasks(home, "VALUE = Variable.get('v')", change) == ("old", "new")


SEEDED = {
    "random": "import random; random.seed(7); draw = random.random",
    "numpy": "import numpy; numpy.random.seed(7); draw = numpy.random.rand",
    "a generator": "import random; draw = random.Random(7).random",
}


@pytest.mark.parametrize("top_level", SEEDED.values(), ids=SEEDED)
def test_a_seed_gives_each_task_the_same_numbers(home, top_level):
    home.write_dag(f"{top_level}\nwith DAG('job'): task(lambda n: draw(), task_id='draw').expand(n=[1, 2, 3])")
    assert len(set(run_job(home).result("draw"))) == 1


ORDINARY = {
    "nothing": "",
    "Airflow's names": "from airflow.operators.bash import BashOperator; import pendulum; pendulum.now('Asia/Tokyo')",
    "a Variable": "Variable.get('v', 'none')",
    "a file beside it": "from pathlib import Path; (Path(__file__).resolve().parent / 'helper.py').read_text()",
    "a local module": "import helper",
    "logging": "import logging; logging.getLogger(__name__).info('Imported at %s', datetime.now())",
    "the environment": "os.environ['GREETING'] = os.environ.get('USER', '')",
    "libraries": "import pandas, requests, yaml; pandas.DataFrame(yaml.safe_load('a: [1]'))",
}


@pytest.mark.parametrize("top_level", ORDINARY.values(), ids=ORDINARY)
def test_the_tasks_of_an_ordinary_file_share_one_import(home, top_level):
    home.write("dags/helper.py", "VALUE = 1")
    first, second = seen_by_two_tasks(home, f"{top_level}\nVALUE = time.monotonic_ns()")
    assert first == second


def test_no_import_serves_two_runs_or_a_retry(home):
    home.write_dag("""
        IMPORT = time.monotonic_ns()
        dates = {"start_date": datetime(2024, 1, 1), "end_date": datetime(2024, 1, 3)}
        with DAG("job", schedule="@daily", catchup=True, **dates):
            @task(retries=2, retry_delay=0)
            def work(ti=None):
                note(IMPORT)
                assert ti.try_number == 3
            work() >> task(lambda: None, task_id="after")()
    """)
    home.cli("scheduler", "--until-idle")
    assert len(set(home.notes())) == len(home.notes()) == 9


def install(home, name, source):
    home.write(f"../site-packages/{name}.py", f"import os, time\nIMPORTED = time.monotonic_ns()\n{source}")
    home.env["PYTHONPATH"] = str(home.path.parent / "site-packages")


def test_a_library_stays_imported_while_each_task_imports_the_file(home):
    install(home, "heavy", "")
    first, second = seen_by_two_tasks(home, "import heavy, uuid; VALUE = f'{heavy.IMPORTED} {uuid.uuid4()}'")
    assert first != second and first.split()[0] == second.split()[0]


UNSAFE = {
    "a thread": "import threading; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    "a generator": "import random; generator = random.Random()",
    "a unique value": "import uuid; BATCH = uuid.uuid4()",
    "a token": "import secrets; KEY = secrets.token_hex()",
    "a socket": "import socket; pair = socket.socketpair()",
}


@pytest.mark.parametrize("source", UNSAFE.values(), ids=UNSAFE)
def test_a_library_that_is_unsafe_to_fork_is_imported_by_each_task(home, source):
    install(home, "safe", "")
    install(home, "unsafe", source)
    first, second = seen_by_two_tasks(home, "import unsafe, safe; VALUE = f'{safe.IMPORTED} {unsafe.IMPORTED}'")
    assert first != second and first.split()[0] == second.split()[0]


def test_a_library_sees_the_environment_that_the_file_sets_before_importing_it(home):
    install(home, "tuned", "THREADS = os.environ.get('THREADS')")
    top_level = "os.environ['THREADS'] = '1'\nimport tuned; VALUE = tuned.THREADS"
    assert seen_by_two_tasks(home, top_level) == ("1", "1")


def test_a_library_reads_its_settings_again_once_they_have_changed(home):
    settings = str(home.write("../company.cfg", "old"))
    install(home, "company", f"with open({settings!r}) as file: VALUE = file.read()")
    change = f"open({settings!r}, 'w').write('new')"
    assert seen_by_two_tasks(home, "from company import VALUE", change) == ("old", "new")


REDIRECTS = {
    "sys.path": "sys.path.insert(0, f'{OUTSIDE}/other/site-packages')",
    "sys.modules": "sys.modules['engine'] = __import__('spare')",
}


@pytest.mark.parametrize("redirect", REDIRECTS.values(), ids=REDIRECTS)
def test_a_library_gets_the_modules_that_the_file_has_chosen_for_it(home, redirect):
    install(home, "engine", "VALUE = 'installed'")
    install(home, "spare", "VALUE = 'chosen'")
    install(home, "client", "from engine import VALUE")
    home.write("../other/site-packages/engine.py", "VALUE = 'chosen'")
    assert seen_by_two_tasks(home, f"import sys; {redirect}\nfrom client import VALUE") == ("chosen", "chosen")


def test_a_retry_does_not_wait_for_a_thread_that_the_failure_left_running(home):
    home.env["TINYFLOW__CORE__KILLED_TASK_CLEANUP_TIME"] = "0.2"
    home.write_dag("""
        import threading
        with DAG("job"):
            @task(retries=1, retry_delay=0)
            def work(ti=None):
                if ti.try_number == 1:
                    threading.Thread(target=time.sleep, args=[600]).start()
                    raise ValueError
            work()
    """)
    assert run_job(home).task("work").try_number == 2


def test_wrapped_files_are_whole_before_the_next_task_begins_also_with_a_callback(home):
    home.write_dag("""
        import gzip, io, zipfile
        KEPT = []
        with DAG("job"):
            @task(on_success_callback=lambda context: wait_for("ledger"))
            def work():
                KEPT.append(io.BufferedWriter(gzip.open(f"{OUTSIDE}/rows.gz", "wb")))
                KEPT.append(zipfile.ZipFile(f"{OUTSIDE}/rows.zip", "w").open("member", "w"))
                for file in KEPT:
                    file.write(b"row")

            @task
            def read():
                try:
                    return gzip.open(f"{OUTSIDE}/rows.gz").read(), zipfile.ZipFile(f"{OUTSIDE}/rows.zip").read("member")
                finally:
                    note("read")

            work() >> read()
    """)
    assert run_job(home).result("read") == (b"row", b"row")


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_a_thread_of_compiled_code_is_not_left_behind_by_a_fork(home):
    start = "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)"  # As OpenMP does.
    install(home, "pool", f"import ctypes; libc = ctypes.CDLL(None); {start}")
    home.write_dag("""
        import pool
        with DAG("job"):
            task(lambda n: len(os.listdir("/proc/self/task")), task_id="count").expand(n=[1, 2])
    """)
    assert run_job(home).result("count") == [2, 2]


def test_a_slow_import_does_not_use_up_the_time_limit(home):
    home.env["TINYFLOW__CORE__KILLED_TASK_CLEANUP_TIME"] = "0.2"
    home.write_dag("""
        time.sleep(1.5)
        with DAG("job"):
            task(lambda: 1, task_id="quick", execution_timeout=1)()
    """)
    assert run_job(home).result("quick") == 1


@pytest.mark.parametrize("callback", ["None", "lambda context: POOL.submit(note, 'called back').result()"])
def test_what_a_task_leaves_to_buffers_and_threads_is_done_before_the_next_begins(home, callback):
    home.write_dag(f"""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        ROWS, POOL = open(f"{{OUTSIDE}}/rows", "a"), ThreadPoolExecutor()

        def later(word):
            time.sleep(0.3)
            note(word)

        with DAG("job"):
            @task(on_success_callback={callback})
            def work():
                ROWS.write("row")
                threading.Thread(target=later, args=["thread"]).start()
                threading.Thread(target=time.sleep, args=[600], daemon=True).start()
                POOL.submit(later, "pool")

            @task
            def read():
                return open(f"{{OUTSIDE}}/rows").read(), sorted(open(f"{{OUTSIDE}}/ledger").read().split()[:2])

            work() >> read()
    """)
    assert run_job(home).result("read") == ("row", ["pool", "thread"])
    assert ("called back" in home.notes()) == (callback != "None")


@pytest.mark.parametrize("fails", [False, True])
def test_files_are_closed_and_exit_handlers_run(home, fails):
    home.write_dag(f"""
        import atexit, gzip, tempfile, zipfile
        KEPT = []
        with DAG("job"):
            @task
            def work():
                KEPT.append(gzip.open(f"{{OUTSIDE}}/rows.gz", "wt"))
                KEPT[0].write("row")
                KEPT.append(zipfile.ZipFile(f"{{OUTSIDE}}/rows.zip", "w"))
                KEPT[1].writestr("member", "row")
                KEPT.append(tempfile.TemporaryDirectory(dir=OUTSIDE, prefix="scratch"))
                atexit.register(note, "at exit")
                assert not {fails}
            work()
    """)
    home.cli("dags", "run", "job", status=int(fails))
    outside = home.path.parent
    assert gzip.decompress((outside / "rows.gz").read_bytes()) == b"row"
    with zipfile.ZipFile(outside / "rows.zip") as archive:
        assert archive.read("member") == b"row"
    assert home.notes() == ["at exit"] and not list(outside.glob("scratch*"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs /dev/full.")
@pytest.mark.parametrize("opener", ["open", "gzip.open"])
def test_data_that_cannot_be_flushed_fails_the_task(home, opener):
    home.write_dag(f"""
        import gzip
        KEPT = []
        with DAG("job"):
            task(lambda: KEPT.append({opener}("/dev/full", "wt")) or KEPT[0].write("row"), task_id="work")()
    """)
    home.cli("dags", "run", "job", status=1)
    assert "No space left" in home.engine().get_run("job").task("work").error
