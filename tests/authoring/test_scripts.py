import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conftest import wait_until

PIPELINE = """
    import os, sys, time
    from tinyflow import DAG, task

    def ran(name):
        with open("ran.txt", "a") as file:
            print(name, file=file)

    @task
    def extract():
        ran("extract")
        print("read 3 rows")
        return [1, 2, 3]

    @task
    def transform(rows):
        ran("transform")
        return sum(rows) / 0

    @task
    def load(total):
        ran("load")

    with DAG("etl") as dag:
        load(transform(extract()))

    if __name__ == "__main__":
        dag.run(executor=(sys.argv[1:] or [None])[0])
"""


def fix(file):
    file.write_text(file.read_text().replace(" / 0", ""))


def ran(home):
    return (home.path / "ran.txt").read_text().split() if (home.path / "ran.txt").exists() else []


def states(home, dag_id="etl"):
    return [row["state"] for row in home.rows("dags", "list-runs", dag_id)]


def advice(text, name):
    return shlex.split(re.search(rf"{name}: +tinyflow (.*)", text)[1])


@pytest.mark.parametrize("executor", ["sequential", "local"])
def test_fail_read_fix_and_resume_with_no_set_up(home, tmp_path, executor):
    del home.env["TINYFLOW_HOME"]
    (home.path / "dags").rmdir()
    home.env["HOME"] = str(tmp_path / "user")
    script = home.write("my pipeline.py", PIPELINE)
    said = home.run(sys.executable, script.name, executor, status=1).stderr
    assert set(re.findall(r'File "(.*)", line', said)) == {str(script)}
    assert "transform: ZeroDivisionError: division by zero" in said and "load: because transform failed" in said
    assert "sum(rows) / 0" in said and "\033" not in said and "\r" not in said
    assert "sum(rows) / 0" in home.cli(*advice(said, "Logs")).stdout
    home.cli(*advice(said, "Resume"), status=1)
    fix(script)
    assert "1 kept from before" in home.cli(*advice(said, "Resume")).stderr
    assert ran(home) == ["extract", "transform", "transform", "transform", "load"]
    assert states(home) == ["success"]
    assert "nothing to resume" in home.cli("dags", "resume", "etl").stderr
    assert sorted(os.listdir(home.path)) == ["my pipeline.py", "ran.txt"]


def test_resume_true_takes_only_the_same_scripts_run(home):
    source = PIPELINE.replace("dag.run(", "dag.run(resume=True, ")
    first, second = home.write("first.py", source), home.write("second.py", source.replace(" / 0", ""))
    home.run(sys.executable, first, status=1)
    home.run(sys.executable, second)
    fix(first)
    home.run(sys.executable, first)
    assert ran(home) == ["extract", "transform", "extract", "transform", "load", "transform", "load"]
    assert states(home) == ["success", "success"]


def test_resuming_a_script_with_several_runs_repeats_no_success(home):
    source = """
        import os
        from tinyflow import DAG, BashOperator
        os.chdir("dags")
        with DAG("etl") as dag:
            BashOperator(task_id="t", bash_command="echo {{ ds }} >>ran.txt; test {{ ds }} != $BAD", cwd="..")
        for day in "123":
            dag.run(logical_date=f"2024-01-0{day}")
    """
    home.env["BAD"] = "2024-01-02"
    home.run(sys.executable, home.write("days.py", source).name, status=1)
    home.env["BAD"] = "2024-01-03"
    home.cli("dags", "resume", "manual__2024-01-02T00:00:00+00:00", status=1)
    home.env["BAD"] = "none"
    home.cli("dags", "resume", "etl")
    assert "".join(day[-1] for day in ran(home)) == "12233"


def test_the_advice_names_a_database_of_the_scripts_own(home):
    source = PIPELINE.replace("import DAG", "import DAG, Engine").replace("dag.run(", "Engine('my state.db').run(dag, ")
    said = home.run(sys.executable, script := home.write("own.py", source), status=1).stderr
    script.write_text("")
    assert "nothing was resumed" in home.cli(*advice(said, "Resume"), status=1).stderr
    script.unlink()
    assert "which is gone" in home.cli(*advice(said, "Resume"), status=1).stderr


def test_a_dag_file_resumes_and_is_drawn(home):
    file = home.write("dags/etl.py", PIPELINE)
    said = home.cli("dags", "run", "etl", status=1).stderr
    assert '"extract" -> "transform"' in home.cli("dags", "show", "etl").stdout
    home.cli("dags", "show", "etl", "latest", "--save", "etl.SVG")
    assert (
        ElementTree.parse(home.path / "etl.SVG").find(".//*[@class='tf-task tf-failed']").get("data-task")
        == "transform"
    )
    assert ".svg" in home.cli("dags", "show", "etl", "--save", "etl.png", status=2).stderr
    fix(file)
    home.cli(*advice(said, "Resume"))
    assert ran(home) == ["extract", "transform", "transform", "load"]


@pytest.mark.parametrize(
    ("executor", "number"), [("sequential", signal.SIGINT), ("local", signal.SIGINT), ("sequential", signal.SIGKILL)]
)
def test_an_interrupted_run_can_be_resumed(home, executor, number):
    waiting = "ran(os.getpid()) or time.sleep(100)"
    script = home.write("pipeline.py", PIPELINE.replace("sum(rows) / 0", waiting))
    process = home.start(sys.executable, script, executor)
    wait_until(lambda: len(ran(home)) == 3)
    process.send_signal(number)
    assert process.wait(30) == -number
    wait_until(lambda: home.run("ps", "-o", "stat=", "-p", ran(home)[2], status=None).stdout.strip()[:1] in "Z")
    said = (home.path / "output.txt").read_text()
    assert "tinyflow.py" not in said and (number == signal.SIGKILL or "load: the run was stopped: interrupted" in said)
    assert states(home) == ["failed"]
    script.write_text(script.read_text().replace(waiting, "1"))
    home.cli("dags", "resume", "etl")
    assert ran(home)[3:] == ["transform", "load"]


class Terminal:
    def __init__(self, home, *command):
        self.fd, theirs = pty.openpty()
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(command, env=home.env | {"TERM": "xterm"}, cwd=home.path, **ends)
        self.theirs, self.text = theirs, ""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)
        os.close(self.theirs)

    def answer(self, expected, reply=""):
        while expected not in self.text:
            assert select.select([self.fd], [], [], 30)[0], self.text
            self.text += os.read(self.fd, 4096).decode()
        before, _, self.text = self.text.partition(expected)
        os.write(self.fd, reply.encode())
        return before


def test_a_terminal_shows_output_live_and_a_debugger_works(home):
    body = "os.system('echo from a child; read line'); breakpoint(); return 1"
    script = home.write("pipeline.py", PIPELINE.replace("return sum(rows) / 0", body))
    with Terminal(home, sys.executable, script) as terminal:
        terminal.answer("running         transform")
        terminal.answer("from a child", "\n")
        terminal.answer("(Pdb) ", "p sum(rows) * 7\n")
        terminal.answer("42")
        terminal.answer("(Pdb) ", "c\n")
        assert "\033[32msuccess" in terminal.answer("etl: success")
        assert terminal.process.wait(30) == 0


def test_one_stream_gets_the_traceback_once_and_a_closed_pipe_harms_nothing(home):
    command = f"{sys.executable} {home.write('pipeline.py', PIPELINE)}"
    assert home.run("sh", "-c", f"{command} 2>&1", status=1).stdout.count("sum(rows) / 0") == 1
    fix(home.path / "pipeline.py")
    home.run("sh", "-c", f"{command} 2>&1 | true; {command} >&- 2>&-")
    assert states(home) == ["success", "success", "failed"]


@pytest.mark.parametrize("call", ["dag.run()", "dag.test()", "dag.cli()", "__import__('tinyflow').Engine().run(dag)"])
def test_an_unguarded_call_is_an_import_error(home, call):
    home.write("dags/etl.py", PIPELINE + f"    {call}\n")
    (error,) = home.rows("dags", "list-import-errors", status=1)
    assert 'if __name__ == "__main__":' in error["error"] and not ran(home)


def test_dag_cli_leaves_the_id_out(home):
    script = home.write("pipeline.py", PIPELINE.replace("dag.run(executor=(sys.argv[1:] or [None])[0])", "dag.cli()"))

    def cli(*arguments, status=0):
        return home.run(sys.executable, script, *arguments, status=status).stdout

    assert cli("tasks", "list", "-o", "plain").split()[3] == "extract"
    assert "read 3 rows" in cli("--home", str(home.path), "tasks", "test", "extract", "2024-01-01")
    cli("dags", "test", "2024-01-01", status=1)
    fix(script)
    cli("dags", "resume")
    assert "success" in cli("dags", "list-runs")
    assert "Usage" in cli("dags", "test", "--help")


def test_classes_and_closures_of_a_script_reach_task_processes(home):
    source = """
        import dataclasses, os
        from tinyflow import DAG, task

        @dataclasses.dataclass
        class Point:
            x: int

        def build(factor):
            with DAG("etl") as dag:
                made = task(lambda: Point(2), task_id="make")()
                task(lambda point: (Point(point.x * factor), os.getpid()), task_id="scale")(made)
            return dag

        point, pid = build(21).run(executor="local").result("scale")
        assert point == Point(42) and pid != os.getpid()
    """
    home.run(sys.executable, home.write("points.py", source))


def test_the_fixture_gives_users_a_throwaway_engine(home):
    home.write("dags/etl.py", PIPELINE.replace(" / 0", ""))
    source = """
        import pytest
        from tinyflow import Variable

        @pytest.mark.parametrize("again", [1, 2])
        def test_etl(tinyflow_engine, again):
            assert Variable.get("seen", None) is None and not tinyflow_engine.runs()
            Variable.set("seen", "yes")
            run = tinyflow_engine.run("etl", test=True)
            assert run.result("transform") == 6
            tinyflow_engine.load("etl").run()
            assert len(tinyflow_engine.runs()) == 2
    """
    home.run(sys.executable, "-m", "pytest", "-p", "no:xdist", home.write("test_etl.py", source))
    assert not (home.path / "tinyflow.db").exists()
