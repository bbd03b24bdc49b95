"""Sensors and deferred tasks wait without holding others up."""

import pytest
from conftest import wait_until

from tinyflow import AssetEventRecord

TRIGGERS = """
    import asyncio, logging, os
    from tinyflow import BaseOperator, BaseTrigger, TriggerEvent, Variable

    class Gate(BaseTrigger):
        def serialize(self):
            return "gates.Gate", {}

        async def run(self):
            self.log.info("the trigger waits with %s", Variable.get("api_token", "nothing"))
            logging.getLogger(__name__).warning("from a module's logger")
            while not os.path.exists(os.environ["TINYFLOW_HOME"] + "/open"):
                await asyncio.sleep(0.02)
            self.log.info("the trigger fires")
            yield TriggerEvent("opened")

    class Wait(BaseOperator):
        def execute(self, context):
            print("before deferring")
            self.defer(trigger=Gate(), method_name="go_on", kwargs={"kept": 7})

        def go_on(self, context, event, kept):
            print("after deferring")
            return [event, kept]
"""
DEFERRING = """
    from gates import Wait
    from tinyflow import DAG, task

    with DAG("deferring"):
        Wait(task_id="wait", priority_weight=9)
        task(lambda: "done", task_id="other")()
"""
SENSING = """
    import os
    from tinyflow import DAG, BashOperator, FileSensor

    flag = os.environ["TINYFLOW_HOME"] + "/flag"
    with DAG("sensing", max_active_tasks=2):
        for number in range(10):
            FileSensor(task_id=f"wait_{{number}}", filepath=flag, poke_interval=0.3, priority_weight=9, {options})
        BashOperator(task_id="produce", bash_command=f"touch {{flag}}")
"""


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


@pytest.mark.parametrize("options", ["mode='poke'", "mode='reschedule'", "deferrable=True"])
def test_ten_sensors_in_two_slots_do_not_starve_their_producer(home, options):
    home.write("dags/sensing.py", SENSING.format(options=options))
    home.env |= {"TINYFLOW__CORE__PARALLELISM": "2", "TINYFLOW__CORE__DEFAULT_POOL_TASK_SLOT_COUNT": "2"}
    home.cli("dags", "run", "sensing")
    assert [(one.state, one.try_number) for one in home.engine().get_run("sensing").tasks()] == [("success", 1)] * 11


def test_sensors_make_way_in_the_callers_process_too(home):
    home.write("dags/sensing.py", SENSING.format(options=""))
    home.cli("dags", "test", "sensing")
    assert home.engine().get_run("sensing").state == "success"


def test_sensors_that_fill_a_pool_of_their_authors_choice_name_the_deadlock(home):
    home.write(
        "dags/sensing.py", SENSING.format(options="").replace("max_active_tasks=2", "default_args={'pool': 'two'}")
    )
    engine = home.engine()
    engine.set_pool("two", 2)
    home.cli("dags", "trigger", "sensing")
    run, scheduler = engine.get_run("sensing"), home.start_cli("scheduler")
    try:
        wait_until(lambda: "Possible deadlock: waiting sensors fill the pool two" in run.log("wait_0"))
    finally:
        engine.set_pool("two", 11)
        wait_until(lambda: run.state == "success")
    assert scheduler.poll() is None


@pytest.fixture
def deferring(home):
    home.write("dags/gates.py", TRIGGERS)
    home.write("dags/deferring.py", DEFERRING)
    home.env |= {"TINYFLOW__CORE__PARALLELISM": "1", "AIRFLOW_VAR_API_TOKEN": "canary-4711"}
    return home


def test_a_deferred_task_holds_no_slot_and_outlives_its_scheduler(deferring):
    deferring.cli("dags", "trigger", "deferring")
    run, first = deferring.engine().get_run("deferring"), deferring.start_cli("scheduler")
    wait_until(lambda: {one.task_id: one.state for one in run.tasks()} == {"wait": "deferred", "other": "success"})
    wait_until(lambda: "the trigger waits with ***" in run.log("wait"))
    first.kill()
    first.wait()
    deferring.write("open", "")
    deferring.cli("scheduler", "--until-idle")
    assert (run.state, run.result("wait"), run.task("wait").try_number) == ("success", ["opened", 7], 1)
    assert in_order(run.log("wait"), "before deferring", "a module's logger", "the trigger fires", "after deferring")
    assert "canary" not in run.log("wait")


def test_a_trigger_in_the_callers_process_logs_to_its_task(deferring):
    deferring.write("open", "")
    deferring.cli("dags", "test", "deferring")
    log = deferring.engine().get_run("deferring").log("wait")
    assert in_order(log, "before deferring", "waits with ***", "the trigger fires", "after deferring")


def test_tasks_test_sees_a_deferral_through(deferring):
    deferring.write("open", "")
    done = deferring.cli("tasks", "test", "deferring", "wait")
    assert in_order(done.stdout, "before deferring", "waits with ***", "after deferring")
    assert deferring.engine().runs() == []


ENDINGS = """
    from tinyflow import Asset, FileSensor

    class Picky(FileSensor):
        def poke(self, context):
            note("subclass")
            return super().poke(context)

    note("import")  # Which makes each process import the file.
    with DAG("endings"):
        options = {{"filepath": OUTSIDE + "/arrived", "deferrable": True, "poke_interval": 0.05}}
        {kind}(task_id="wait", **options, {more})
"""


def test_a_deferred_sensor_updates_the_asset_that_its_expansion_names(home):
    home.write_dag("""
        from tinyflow import Asset, FileSensor

        with DAG("mapped"):
            each = [{"filepath": OUTSIDE + "/arrived", "outlets": [Asset("made")]}]
            FileSensor.partial(task_id="wait", deferrable=True, poke_interval=0.05).expand_kwargs(each)
    """)
    engine = home.engine()
    with engine.scheduler() as scheduler:
        scheduler.serve()
        wait_until(lambda: scheduler.step(0.01) or engine.dags())
        run = engine.trigger("mapped")
        wait_until(lambda: scheduler.step(0.01) or run.tasks("wait")[0].state == "deferred")
        home.raise_flag("arrived")
        wait_until(lambda: scheduler.step(0.01) or run.state == "success")
    assert [event.name for event in engine.select(AssetEventRecord.select())] == ["made"]


@pytest.mark.parametrize(
    ("kind", "more", "afterwards"),
    [
        ("FileSensor", "", []),
        ("FileSensor", "on_failure_callback=lambda context: note('failed')", []),
        ("FileSensor", "on_success_callback=lambda context: note('callback')", ["import", "callback"]),
        ("FileSensor", "post_execute=lambda context, result: note('hook')", ["import", "hook"]),
        ("FileSensor", "outlets=[Asset('made')]", ["import"]),
        ("Picky", "", ["import", "subclass"]),
    ],
)
def test_a_deferred_sensor_gets_a_second_process_only_if_something_is_left_to_do(home, kind, more, afterwards):
    home.write_dag(ENDINGS.format(kind=kind, more=more))
    engine = home.engine()
    with engine.scheduler() as scheduler:
        scheduler.serve()
        wait_until(lambda: scheduler.step(0.01) or engine.dags())
        run = engine.trigger("endings")
        wait_until(lambda: scheduler.step(0.01) or run.task("wait").state == "deferred")
        home.forget_notes()
        home.raise_flag("arrived")
        wait_until(lambda: scheduler.step(0.01) or run.state == "success")
    ended = run.task("wait")
    assert (ended.try_number, ended.resume, ended.due) == (1, None, None) and ended.end_date > ended.start_date
    assert home.notes() == afterwards
    assert len(engine.select(AssetEventRecord.select())) == ("outlets" in more)
