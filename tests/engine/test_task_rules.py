"""The rules between tasks hold through kills, clears, marks, stops and edits, and an action does what it previews."""

import signal

import pytest
from conftest import wait_until

from tinyflow_plugins.admin.clearing import tasks_to_clear

STEP = """
    @task
    def step(ti=None):
        note(ti.task_id, "begins")
        if flag(f"hold {ti.task_id}"):
            wait_for(f"free {ti.task_id}")
        assert not flag(f"fail {ti.task_id}")
        note(ti.task_id, "ends")

    def make(name, **options):
        return step.override(task_id=name, **options)()
"""
SCOPE = """
    with DAG("job", {}):
        up = make("setup")
        up >> make("first") >> make("second") >> make("teardown").as_teardown(setups=up)
"""


class Driver:
    """A scheduler of the DAG folder that takes turns only while the test waits."""

    def __init__(self, home, clock):
        self.home, self.engine = home, home.engine(clock=clock)
        self.scheduler = self.engine.scheduler()
        self.scheduler.serve()

    def write(self, text):
        self.home.write_dag(STEP + text)
        self.engine.discover()

    def until(self, condition):
        wait_until(lambda: self.scheduler.step(0.01) or condition())

    def start(self, text, hold=None):
        self.write(text)
        run = self.engine.trigger("job")
        if hold:
            self.home.raise_flag(f"hold {hold}")
            self.until(lambda: f"{hold} begins" in self.home.notes())
        return run

    def finish(self, run):
        """The tasks that have begun since the notes were last forgotten."""
        self.until(lambda: run.state in ("success", "failed") and not self.scheduler.board.attempt_count)
        return [line.split()[0] for line in self.home.notes() if line.endswith("begins")]

    def lower(self, flag):
        (self.home.path.parent / flag).unlink()
        self.home.forget_notes()


@pytest.fixture
def driver(home, clock):
    made = Driver(home, clock)
    yield made
    made.scheduler.__exit__()


def labels(tasks):
    return [task.label for task in tasks]


def test_a_task_that_is_killed_on_each_of_many_tries_gets_every_callback(home):
    home.write_dag("""
        with DAG("job"):
            options = {"on_retry_callback": lambda _: note("retry"), "on_failure_callback": lambda _: note("failure")}
            task(lambda: os.kill(os.getpid(), 9), task_id="work", retries=5, retry_delay=0, **options)()
    """)
    home.cli("dags", "run", "job", status=1)
    assert home.notes() == ["retry"] * 5 + ["failure"]


@pytest.mark.parametrize("cleared", ["first", "second"])
def test_a_rerun_task_lies_between_its_setup_and_teardown(driver, cleared):
    driver.finish(run := driver.start(SCOPE.format("")))
    driver.home.forget_notes()
    driver.engine.clear(run, tasks_to_clear(run, [cleared]))
    driver.finish(run)
    assert driver.home.notes() == [
        f"{name} {what}" for name in ("setup", cleared, "teardown") for what in ("begins", "ends")
    ]


STOPS = {
    "cancel": (lambda engine, run, clock: engine.cancel(run), "failed", "cancelled"),
    "mark failed": (lambda engine, run, clock: engine.mark(run, "failed"), "failed", "marked as failed"),
    "mark success": (lambda engine, run, clock: engine.mark(run, "success"), "success", "marked as success"),
    "time out": (lambda engine, run, clock: clock.advance(hours=2), "failed", "timed_out"),
}


@pytest.mark.parametrize(("stop", "state", "reason"), STOPS.values(), ids=STOPS)
def test_a_stopped_run_still_tears_down_even_if_its_dag_is_paused(driver, clock, stop, state, reason):
    run = driver.start(SCOPE.format("dagrun_timeout=3600"), hold="first")
    assert labels(driver.engine.owed_teardowns(run)) == ["teardown"]
    driver.engine.pause("job")
    stop(driver.engine, run, clock)
    assert driver.finish(run) == ["setup", "first", "teardown"]
    assert (run.state, run.record.reason) == (state, reason)


def test_a_run_that_is_stopped_before_its_setup_has_ended_owes_no_teardown(driver):
    run = driver.start(SCOPE.format(""), hold="setup")
    driver.engine.cancel(run)
    assert run.state == "failed" and driver.finish(run) == ["setup"]


def test_a_clear_leaves_a_setup_that_still_stands_so_that_a_cancel_tears_it_down(driver):
    run = driver.start(SCOPE.format(""), hold="first")
    driver.engine.clear(run, preview := tasks_to_clear(run, ["first"]))
    driver.engine.cancel(run)
    assert labels(preview) == ["first"] and driver.finish(run) == ["setup", "first", "teardown"]


def test_a_second_cancel_stops_the_teardown(driver):
    driver.home.raise_flag("hold teardown")
    run = driver.start(SCOPE.format(""), hold="first")
    driver.engine.cancel(run)
    driver.until(lambda: "teardown begins" in driver.home.notes())
    assert run.state == "running"
    driver.engine.cancel(run)
    driver.finish(run)
    assert run.task("teardown").state == "failed" and "teardown ends" not in driver.home.notes()


def test_ctrl_c_runs_the_teardowns(home):
    home.write_dag(STEP + SCOPE.format(""))
    home.raise_flag("hold first")
    command = home.start_cli("dags", "run", "job")
    wait_until(lambda: "first begins" in home.notes())
    command.send_signal(signal.SIGINT)
    assert command.wait(30) != 0
    assert home.notes()[-2:] == ["teardown begins", "teardown ends"]
    assert home.engine().get_run("job").record.reason == "interrupted"


def test_a_time_limit_in_the_callers_process_leaves_time_for_the_teardown(home):
    home.write_dag(STEP + SCOPE.format("dagrun_timeout=1"))
    home.raise_flag("hold first")
    home.cli("dags", "test", "job", status=1)
    assert home.notes()[-2:] == ["teardown begins", "teardown ends"]


CHAIN = """
    with DAG("job"):
        make("first") >> make("second") >> [make("third"), make("aside", trigger_rule="all_done")]
"""


@pytest.mark.parametrize("action", ["clear", "mark"])
def test_an_action_on_a_cancelled_run_starts_only_what_it_previews(driver, action):
    run, engine = driver.start(CHAIN, hold="second"), driver.engine
    engine.cancel(run)
    driver.finish(run)
    driver.lower("hold second")
    if action == "clear":
        engine.clear(run, preview := tasks_to_clear(run, ["second"]))
    else:
        preview = engine.released_by(run, "success", run.tasks("second"))
        engine.mark(run, "success", run.tasks("second"))
    assert driver.finish(run) == labels(preview) == (["second"] if action == "clear" else [])
    assert (run.state, run.task("third").state) == ("failed", None)
    driver.home.forget_notes()
    engine.clear(run, engine.unsuccessful(run))
    assert sorted(driver.finish(run)) == ["aside", "third"] and run.state == "success"


def test_a_mark_sets_up_again_for_the_tasks_that_it_releases(driver):
    driver.home.raise_flag("fail first")
    driver.finish(run := driver.start(SCOPE.format("")))
    driver.home.forget_notes()
    preview = labels(driver.engine.released_by(run, "success", run.tasks("first")))
    driver.engine.mark(run, "success", run.tasks("first"))
    assert driver.finish(run) == preview == ["setup", "second", "teardown"]


def test_a_clear_previews_the_tasks_that_an_edit_has_added(driver):
    driver.finish(run := driver.start(CHAIN))
    driver.home.forget_notes()
    driver.write(CHAIN + "        make('new')\n")
    driver.engine.clear(run, preview := tasks_to_clear(run, ["third"]))
    assert sorted(driver.finish(run)) == sorted(labels(preview)) == ["new", "third"]


def test_a_retry_waits_for_a_parent_that_was_cleared_meanwhile(driver, clock):
    driver.home.raise_flag("fail second")
    run = driver.start("""
    with DAG("job"):
        make("first") >> make("second", retries=1)
    """)
    driver.until(lambda: run.task("second").state == "up_for_retry")
    driver.lower("fail second")
    driver.engine.clear(run, run.tasks("first"))
    clock.advance(hours=1)
    driver.finish(run)
    assert driver.home.notes() == ["first begins", "first ends", "second begins", "second ends"]


@pytest.mark.parametrize("shapes", [("m.expand(x=[1, 2])", "m(7)"), ("m(7)", "m.expand(x=[1, 2])")])
def test_a_task_that_changes_shape_hands_out_only_its_new_results(driver, shapes):
    text = """
    with DAG("job"):
        m = task(lambda x: x, task_id="m")
        {} >> task(lambda ti=None: ti.xcom_pull(task_ids="m"), task_id="use")()
    """
    driver.finish(run := driver.start(text.format(shapes[0])))
    for shape in (shapes[1], shapes[0]):
        driver.write(text.format(shape))
        driver.engine.clear(run, tasks_to_clear(run, ["use"]))
        driver.finish(run)
        assert run.result("use") == (7 if shape == "m(7)" else [1, 2])


PAST = """
    dates = {"start_date": datetime(2024, 1, 3), "end_date": datetime(2024, 1, 5)}
    with DAG("job", schedule="@daily", catchup=True, max_active_runs=1, **dates):
        @task(depends_on_past=True)
        def load(ds=None):
            assert flag("mended")
            note(ds[-1])
        load()
"""


def test_a_run_that_waits_for_the_past_makes_way_for_it(home):
    home.write_dag(PAST)
    home.cli("scheduler", "--until-idle")
    home.raise_flag("mended")
    home.cli("tasks", "clear", "job", "--only-failed", "--yes")
    home.cli("scheduler", "--until-idle")
    assert home.notes() == ["3", "4", "5"]


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_it_makes_way_for_a_backfill_too(home, has_scheduler):
    home.write_dag(PAST)
    home.cli("scheduler", "--until-idle")
    home.raise_flag("mended")
    if has_scheduler:
        home.start_cli("scheduler")
    dates = ("--from-date", "2024-01-03", "--to-date", "2024-01-03")
    home.cli("backfill", "create", "--dag-id", "job", *dates, "--reprocess-behavior", "failed", "--yes")
    if not has_scheduler:
        home.cli("scheduler", "--until-idle")
    wait_until(lambda: home.notes() == ["3", "4", "5"])
