"""tinyflow's scheduler beside Airflow's, on the same DAG files."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from harness import TINYFLOW, Failure, expect, megabytes, number, processor_seconds, table
from libraries import HEADERS, comparison
from peers import title

from tinyflow import Engine

ON_POSTGRES = "tinyflow on PostgreSQL"
AIRFLOWS = ("airflow3", "airflow2")
XCOMS = {
    "airflow3": "value FROM xcom_v2 JOIN task_instance ON task_instance.id = task_instance_id",
    "airflow2": "convert_from(value, 'UTF8') FROM xcom",
}
IMPORTS = """
from datetime import datetime
try:
    from airflow.sdk import DAG, task
except ImportError:
    from airflow import DAG
    from airflow.decorators import task

@task
def add(*values):
    return sum(values) + 1
"""
WORK = """
last = add.override(task_id="last")
with DAG("warm", schedule=None, is_paused_upon_creation=False):
    last()
with DAG("chain", schedule=None, is_paused_upon_creation=False):
    value = add()
    for _ in range({chain} - 2):
        value = add(value)
    last(value)
with DAG("fan", schedule=None, is_paused_upon_creation=False):
    value = add()
    last(*[add(value) for _ in range({fan} - 2)])
"""
IDLE = """
with DAG("idle_{index}", schedule="@daily", start_date=datetime(2100, 1, 1), is_paused_upon_creation=False):
    add(add(add()))
"""


class Tinyflow:
    def __init__(self, home, stack):
        self.home, self.engine = home, stack.enter_context(Engine(home.path))
        self.processes = [stack.enter_context(home.service(TINYFLOW, "scheduler"))]

    def wait_for_dags(self, count):
        self.home.wait_for(lambda: len(self.engine.dags()) == count, "the DAGs", 0.2)

    def finish(self, run):
        self.home.wait_for(lambda: run.state in ("success", "failed"), "the run", 0.1)
        expect(run.state, "success", f"the run of {run.dag_id}")
        return run

    def run(self, dag_id):
        """The seconds from a run's being queued to its end, its successful tasks and its answer."""
        run = self.finish(self.engine.trigger(dag_id))
        seconds = (run.record.end_date - run.record.queued_at).total_seconds()
        return seconds, sum(one.state == "success" for one in run.tasks()), run.result("last")


def find_postgres():
    """The places of PostgreSQL's `initdb`, the newest last."""
    return [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), *filter(None, [shutil.which("initdb")])]


@contextmanager
def postgres(bench, home):
    """A new cluster with default settings, which listens only in the folder that is yielded."""
    found = find_postgres()
    if not found:
        raise Failure("Airflow needs PostgreSQL's server programs. Install them, or leave it out with --peers.")
    programs, user = Path(found[-1]).resolve().parent, None if os.geteuid() else "nobody"  # It refuses root.
    with tempfile.TemporaryDirectory(dir=bench.folder.parent) as folder:
        if user:
            shutil.chown(folder, user)
        create = [programs / "initdb", "-D", "data", "-A", "trust", "-E", "UTF8", "-U", "postgres", "--no-sync"]
        subprocess.run(create, cwd=folder, user=user, env=home.env, check=True, stdout=subprocess.DEVNULL)
        serve = [programs / "postgres", "-D", f"{folder}/data", "-k", folder, "-c", "listen_addresses="]
        with home.service(*serve, user=user, stop=signal.SIGINT):
            home.wait_for(
                lambda: "accepting" in home.run(programs / "pg_isready", "-h", folder, codes=(0, 1, 2))[1],
                "PostgreSQL",
                0.3,
            )
            yield folder, [programs / "psql", "-h", folder, "-U", "postgres", "-AtXc"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Airflow:
    """Airflow with the LocalExecutor, and only the services that these DAGs need."""

    def __init__(self, bench, name, home, stack):
        self.home, self.name, self.program = home, name, bench.pythons[name].with_name("airflow")
        folder, self.psql = stack.enter_context(postgres(bench, home))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        home.env |= {
            "PATH": f"{self.program.parent}:{home.env['PATH']}",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://postgres@/postgres?host={folder}",
            "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__FERNET_KEY": "",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
        }
        home.run(self.program, "db", "migrate")
        services = [["scheduler", "--skip-serve-logs"]]
        if name == "airflow3":
            services += [["dag-processor"], ["api-server", "--host", "127.0.0.1", "--port", port]]
        self.processes = [stack.enter_context(home.service(self.program, *words)) for words in services]
        if name == "airflow3":
            home.wait_for(partial(listens, port), "the API server", 0.5)

    def ask(self, query):
        return self.home.run(*self.psql, query)[1].strip()

    def wait_for_dags(self, count):
        self.home.wait_for(lambda: self.ask("SELECT count(*) FROM serialized_dag") == str(count), "the DAGs", 1)

    def run(self, dag_id):
        self.home.run(self.program, "dags", "trigger", dag_id)
        ours = f"WHERE dag_id = '{dag_id}' AND"
        ended = f"SELECT extract(epoch FROM end_date - queued_at) FROM dag_run {ours} state IN ('success', 'failed')"
        seconds = self.home.wait_for(partial(self.ask, ended), "the run", 2)
        done = self.ask(f"SELECT count(*) FROM task_instance {ours} state = 'success'")
        return float(seconds), int(done), int(self.ask(f"SELECT {XCOMS[self.name]} {ours} task_id = 'last'") or 0)


@contextmanager
def started(bench, name, files, dags, home=None):
    """A system's scheduler in a new home, once it knows the DAGs of these {name: source} files."""
    with ExitStack() as stack:
        home = home or stack.enter_context(bench.home())
        for file, source in files.items():
            home.add_dag(file, source)
        if name == ON_POSTGRES:
            folder, _ = stack.enter_context(postgres(bench, home))
            (home.path / "tinyflow.cfg").write_text(f"[database]\nurl = postgresql://postgres@/postgres?host={folder}")
        system = Airflow(bench, name, home, stack) if name in AIRFLOWS else Tinyflow(home, stack)
        system.wait_for_dags(dags)
        yield system


def in_turn(bench, repeats, measure):
    """One system at a time, since an idle Airflow would slow the others."""
    plans = {name: (1, partial(measure, name)) for name in AIRFLOWS if name in bench.pythons}
    return bench.medians({"tinyflow": (repeats, partial(measure, "tinyflow")), **plans})


def scheduler(bench):
    sizes = {"chain": bench.size(40, 3), "fan": bench.size(100, 4)}
    answers = {"warm": (1, 1), "chain": (sizes["chain"],) * 2, "fan": (sizes["fan"], 2 * sizes["fan"] - 3)}

    def measure(name):
        figures = {}
        with started(bench, name, {"work": IMPORTS + WORK.format(**sizes)}, len(answers)) as system:
            for dag_id, answer in answers.items():
                seconds, *outcome = system.run(dag_id)
                expect(tuple(outcome), answer, f"the successful tasks and the answer of {dag_id}")
                figures[dag_id] = seconds / answer[0]
        return figures

    found = in_turn(bench, 5, measure)
    targets = {"chain": 250, "fan": 40}
    rows = [comparison(bench, f"{shape} of {size}", found, targets[shape], shape) for shape, size in sizes.items()]
    if find_postgres():
        found["tinyflow"] = bench.medians({ON_POSTGRES: (5, partial(measure, ON_POSTGRES))})[ON_POSTGRES]
        for shape, size in sizes.items():
            rows.append(comparison(bench, f"{shape} of {size}, on PostgreSQL", found, targets[shape] * 0.4, shape))
    note = (
        "Time a task, from the run's being queued to its end as each system records them, after a one-task run. "
        "Airflow is measured once, on PostgreSQL with the LocalExecutor."
    )
    table("One Airflow DAG file under the scheduler", HEADERS, rows, note)


def idle(bench):
    count, settle, window = bench.size((100, 10, 30), (3, 1, 2))
    files = {f"idle_{index}": IMPORTS + IDLE.format(index=index) for index in range(count)}

    def measure(name):
        with started(bench, name, files, count) as system:
            time.sleep(settle)
            while_warm = megabytes(*system.processes)
            began, used = time.monotonic(), processor_seconds(*system.processes)
            time.sleep(window)
            share = (processor_seconds(*system.processes) - used) / (time.monotonic() - began)
            system.wait_for_dags(count)  # Which fails if a service has ended.
            return {"warm": while_warm, "idle": megabytes(*system.processes), "cpu": 100 * share}

    found, rows = in_turn(bench, 1, measure), []
    for key, work, unit, limit in (
        ("warm", f"memory (PSS) {settle} s after its last work", " MB", None),
        ("idle", f"memory (PSS) after {settle + window} s", " MB", 50),
        ("cpu", "share of a core", "%", 0.3),
    ):
        shown = {name: number(figures[key], unit) if figures else "failed" for name, figures in found.items()}
        ours = shown.pop("tinyflow")
        met = bench.verdict(found["tinyflow"][key] <= limit) if found["tinyflow"] and limit else "-"
        theirs = ", ".join(f"{title(name)} {one}" for name, one in shown.items())
        rows.append([work, ours, theirs or "-", f"{limit}{unit}" if limit else "-", met])
    note = f"All processes over {window} s. Airflow's figures leave out PostgreSQL, a triggerer and 2.11's web server."
    table(f"Idle with {count} DAG files", ["Work", "tinyflow", "Peers", "Target", "Met"], rows, note)
