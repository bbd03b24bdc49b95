"""What is done to make forks cheap must change nothing that a task or a plugin sees."""

import errno
import gc
import itertools
import json
import os
import socket
import sys
import warnings

import pytest

import tinyflow
from tinyflow import DAG, BaseOperator, Settings, Spool, StorageError, task


def test_the_rehearsal_leaves_no_trace(home):
    home.write(
        "plugins/spy.py",
        """
        from tinyflow import hookimpl
        @hookimpl
        def tinyflow_before_execute(task):
            with open("heard", "a") as file:
                print(task.task_id, file=file)
        @hookimpl
        def tinyflow_before_fork(dags):
            with open("heard", "a") as file:
                print(*dags, file=file)
        """,
    )
    home.write(
        "dags/job.py",
        """
        import os
        from tinyflow import DAG, task
        AT_IMPORT = {name: value for name, value in os.environ.items() if "_CTX_" in name or name == "TINYFLOW_TRY"}
        with DAG("job"):
            task(lambda: AT_IMPORT, task_id="own")() >> task(lambda: 1, task_id="next")()
        """,
    )
    home.env["AIRFLOW_CTX_DAG_ID"] = "outer"
    home.cli("dags", "run", "job")
    assert home.engine().get_run("job").result("own") == {"AIRFLOW_CTX_DAG_ID": "outer"}
    assert (home.path / "heard").read_text() == "<DAG: job>\nown\nnext\n"
    assert not list(home.path.rglob("*rehearsal*"))


@pytest.mark.parametrize("libraries", [False, True])
def test_the_rehearsal_takes_the_path_of_a_try_that_succeeds(home, libraries):
    script = f"""
        import json, tinyflow
        send, said = tinyflow.Channel.send, []
        tinyflow.Channel.send = lambda channel, *message: (said.append(message), send(channel, *message))
        tinyflow._warm_up(tinyflow.Settings(), {libraries})
        print(json.dumps(said[-1]))
    """
    kind, outcome = json.loads(home.run(sys.executable, home.write("script.py", script)).stdout)
    assert (kind, outcome["state"], outcome["xcoms"]) == ("finish", "success", {"return_value": ["2", None]})


def test_tasks_forked_from_a_large_import_do_not_see_each_others_changes(home):
    home.write(
        "dags/job.py",
        """
        from tinyflow import DAG, task
        TABLE = bytearray(b"x" * 80_000_000)

        @task
        def scribble(before):
            found = TABLE.count(b"x")
            TABLE[::1_000_000] = bytes(80)
            return before + [found]

        with DAG("job"):
            scribble(scribble([]))
        """,
    )
    home.cli("dags", "run", "job")
    assert home.engine().get_run("job").result("scribble__1") == [80_000_000] * 2


def test_operators_with_their_own_way_of_pickling_keep_it(home):
    class Reconnects(BaseOperator):
        def __getstate__(self):
            return vars(self) | {"link": "made anew"}

        def execute(self, context):
            return self.link

    class Slotted(BaseOperator):
        __slots__ = ("kept",)

        def execute(self, context):
            return self.kept

    with DAG("job") as dag, socket.socket() as unsendable:
        Reconnects(task_id="reconnects").link = unsendable
        Slotted(task_id="slotted").kept = 7
        run = dag.run(executor="local")
    assert (run.result("reconnects"), run.result("slotted")) == ("made anew", 7)


def test_more_tries_than_fit_in_one_request_all_start(home, monkeypatch):
    monkeypatch.setenv("TINYFLOW__CORE__PARALLELISM", "40")
    with DAG("job", max_active_tasks=40) as dag:
        task(lambda value: value, task_id="each").expand(value=list(range(40)))
    assert dag.run(executor="local").result("each") == list(range(40))


def test_a_plugin_that_is_registered_late_is_called(home):
    class Late:
        @tinyflow.hookimpl
        def tinyflow_secrets(self):
            return ["late secret"]

    settings = Settings()
    secrets = lambda: settings.gather("tinyflow_secrets", settings=settings)  # noqa: E731
    assert "late secret" not in secrets()
    settings.plugins.register(late := Late())
    assert "late secret" in secrets()
    settings.plugins.unregister(late)
    assert "late secret" not in secrets()


def test_a_request_that_fails_half_way_leaks_no_descriptor(home, monkeypatch):
    def fill_up(spool, opened=itertools.count(1), real=Spool.open):  # noqa: B008
        if next(opened) % 4 == 0:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(spool)

    monkeypatch.setattr(Spool, "open", fill_up)
    with DAG("job") as dag:
        task(lambda value: value, task_id="each").expand(value=list(range(8)))
    counts = []
    for _ in range(3):
        with pytest.raises(StorageError, match="ulimit -n"), warnings.catch_warnings(action="ignore"):
            dag.run(executor="local")
        gc.collect()
        counts.append(len(os.listdir("/dev/fd")))
    assert counts[0] >= counts[-1]
