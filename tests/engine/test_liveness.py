"""Schedulers and tasks that die, freeze or are told to stop."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import wait_until

pytestmark = pytest.mark.slow

SOURCE = """
    import os
    from tinyflow import DAG, BashOperator, task

    def note(context):
        with open(os.environ["TINYFLOW_HOME"] + "/callbacks", "a") as file:
            print(os.getpid(), context["exception"], file=file)

    with DAG("job", max_active_runs=1):
        BashOperator(
            task_id="slow",
            bash_command="cd $TINYFLOW_HOME; echo $PPID $$ >> starts; until [ -e go ]; do sleep 0.02; done; echo said; exit $(cat go)",
            on_failure_callback=note,
            skip_on_exit_code=7,
        ) >> task(lambda: "first version", task_id="after", trigger_rule="all_done")()
"""  # noqa: E501


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def is_alive(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout[:1] not in (
        "",
        "Z",
    )


class Story:
    """A scheduler with one slow task in progress."""

    def __init__(self, home, *options):
        self.home = home
        home.write("dags/job.py", SOURCE)
        home.cli("dags", "trigger", "job")
        self.scheduler = home.start_cli("scheduler", *options)
        self.task, self.shell = map(int, wait_until(lambda: lines(home.path / "starts"))[0].split())
        self.run = home.engine().get_run("job")

    def signal_scheduler(self, number):
        self.scheduler.send_signal(number)
        return self.scheduler.wait(30)

    def let_go(self, status=0):
        self.home.write("go.part", str(status)).rename(self.home.path / "go")

    def files(self):
        return [path.name for path in (self.home.path / ".run").iterdir() if path.name[0].isdigit()]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("ends_alone", [True, False])
def test_a_task_outlives_its_scheduler_and_its_run_keeps_its_code(home, number, ends_alone):
    story = Story(home)
    assert story.signal_scheduler(number) == (0 if number == signal.SIGTERM else -9)
    home.write("dags/job.py", "tinyflow dag, broken")
    if ends_alone:
        story.let_go(7)
        wait_until(lambda: not is_alive(story.task))
    successor = home.start_cli("scheduler", "--until-idle")
    wait_until(lambda: str(story.run.refresh().owner).startswith(f"{successor.pid}-") or story.run.state == "success")
    story.let_go(7)
    assert successor.wait(30) == 0
    assert (story.run.task("slow").state, story.run.log("slow").split()[0]) == ("skipped", "said")
    assert story.run.result("after") == "first version" and len(lines(home.path / "starts")) == 1
    assert story.files() == []


def test_when_both_die_the_next_open_records_it_and_the_next_run_starts(home):
    story = Story(home)
    story.signal_scheduler(signal.SIGKILL)
    os.kill(story.task, signal.SIGKILL)
    wait_until(lambda: home.rows("tasks", "states-for-dag-run", "job")[0]["state"] == "failed")
    wait_until(lambda: not is_alive(story.shell))
    story.let_go()
    later = story.run.engine.trigger("job")
    home.cli("scheduler", "--until-idle")
    assert later.task("slow").state == "success" and "process is gone" in lines(home.path / "callbacks")[0]


def test_a_stranger_with_the_same_pid_is_neither_trusted_nor_signalled(home):
    story = Story(home)
    story.signal_scheduler(signal.SIGKILL)
    for pid in (story.task, story.shell):
        os.kill(pid, signal.SIGKILL)
    stranger, slow = home.start("sleep", "60"), story.run.task("slow")
    story.run.engine.store.tasks.update({"run": slow.run, "task_id": "slow"}, handle=str(stranger.pid))
    home.cli("scheduler", "--until-idle")
    assert story.run.task("slow").state == "failed" and stranger.poll() is None


def test_a_frozen_task_is_not_taken_for_dead_however_late_it_gets(home, clock):
    story = Story(home)
    story.signal_scheduler(signal.SIGTERM)
    os.kill(story.task, signal.SIGSTOP)
    home.write(
        "dags/other.py", "from tinyflow import DAG, task\nwith DAG('other'):\n    task(lambda: 1, task_id='t')()"
    )
    clock.now = story.run.task("slow").start_date.timestamp() + 8 * 3600
    (engine := home.engine(clock=clock)).discover()
    with engine.scheduler() as scheduler:
        scheduler.serve()
        other = engine.trigger("other")
        wait_until(lambda: scheduler.step(0.05) or other.state == "success")
        story.let_go()
        os.kill(story.task, signal.SIGCONT)
        wait_until(lambda: scheduler.step(0.05) or story.run.state == "success")
    assert [one.state for one in story.run.tries("slow")] == ["success"]


def test_a_killed_task_fails_with_the_signal_named_and_its_callback_runs_elsewhere(home):
    story = Story(home)
    os.kill(story.task, signal.SIGKILL)
    (callback,) = wait_until(lambda: lines(home.path / "callbacks"))
    assert "SIGKILL" in callback and int(callback.split()[0]) != story.task
    assert "killed by SIGKILL" in story.run.log("slow") and not is_alive(story.shell)


def test_clearing_a_running_task_ends_it_before_the_next_try_which_has_todays_code(home):
    story = Story(home)
    home.write("dags/job.py", SOURCE.replace("first version", "second version"))
    story.run.engine.discover()
    story.run.engine.clear(story.run)
    wait_until(lambda: len(lines(home.path / "starts")) == 2)
    assert not is_alive(story.task) and not is_alive(story.shell)
    story.let_go()
    wait_until(lambda: story.run.state == "success")
    assert [one.state for one in story.run.tries("slow")] == ["restarting", "success"]
    assert story.run.result("after") == "second version"


def test_the_result_of_a_superseded_try_is_refused(home):
    story = Story(home)
    story.signal_scheduler(signal.SIGTERM)
    story.run.engine.mark(story.run, "failed")
    story.let_go()
    wait_until(lambda: not is_alive(story.task))
    home.cli("scheduler", "--until-idle")
    assert (story.run.state, story.run.task("slow").state, story.run.xcoms("slow")) == ("failed", "failed", {})


@pytest.mark.parametrize(("number", "options"), [(signal.SIGINT, ()), (signal.SIGTERM, ("--on-term", "kill"))])
def test_stopping_with_the_tasks_leaves_nothing_behind(home, number, options):
    story = Story(home, *options)
    assert story.signal_scheduler(number) == 0
    assert not is_alive(story.task) and not is_alive(story.shell) and story.files() == []
    assert story.run.task("slow").state == "failed"


def test_draining_finishes_what_runs_and_starts_nothing(home):
    story = Story(home, "--on-term", "drain")
    story.scheduler.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        story.scheduler.wait(0.5)
    story.let_go()
    assert story.scheduler.wait(30) == 0
    assert [one.state for one in story.run.tasks()] == ["success", "scheduled"]


def test_a_second_scheduler_takes_over(home):
    story = Story(home)
    home.start_cli("scheduler")
    wait_until(lambda: "takes over" in (home.path / "output.txt").read_text())
    story.signal_scheduler(signal.SIGKILL)
    story.let_go()
    assert wait_until(lambda: story.run.state == "success") and len(lines(home.path / "starts")) == 1


def test_a_script_that_is_killed_leaves_a_failed_run(home):
    script = home.write(
        "script.py",
        "import os, tinyflow\nwith tinyflow.DAG('s') as dag:\n"
        "    tinyflow.task(lambda: print('last words') or os.kill(os.getpid(), 9), task_id='t')()\ndag.run()",
    )
    home.run(sys.executable, script, status=-9)
    run = home.engine().get_run("s")
    assert (run.state, run.task("t").state) == ("failed", "failed") and "last words" in run.log("t")
