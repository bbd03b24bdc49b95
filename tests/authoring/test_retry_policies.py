"""What a failed try decides about the next one, and what it leaves for it."""

from datetime import timedelta

import pytest

from tinyflow import (
    DAG,
    Asset,
    BashOperator,
    ChainRetryPolicy,
    ExceptionRetryPolicy,
    RetryAction,
    RetryPolicy,
    RetryRule,
    task,
)

AT_ONCE = timedelta(0)


class Broken(RetryPolicy):
    def evaluate(self, exception, try_number, max_tries, context=None):
        raise RuntimeError("a bug in the policy")


def policy(*arguments, **options):
    return ExceptionRetryPolicy([RetryRule(*arguments, **options)])


@pytest.mark.parametrize(
    ("given", "delay", "calls", "tries"),
    [
        (policy(LookupError, RetryAction.FAIL), 0, 1, 1),
        (policy(["not.installed.Error", "builtins.KeyError"], RetryAction.FAIL), 0, 1, 1),
        (policy(LookupError, RetryAction.FAIL, match_subclasses=False), 0, 3, 3),
        (policy(KeyError, retry_delay=AT_ONCE), 3600, 3, 3),
        (policy(KeyError, RetryAction.RESCHEDULE, max_reschedules=2), 0, 9, 3),
        (policy(KeyError, RetryAction.RESCHEDULE, reschedule_timeout=AT_ONCE), 0, 3, 3),
        (ChainRetryPolicy([Broken(), policy(OSError), policy(KeyError, RetryAction.FAIL)]), 0, 1, 1),
        (Broken(), 0, 3, 3),
    ],
)
def test_a_policy_decides_how_often_a_failing_task_runs(home, given, delay, calls, tries):
    seen = []
    with DAG("failing") as dag:
        task(lambda: seen.append(1) or {}["key"], task_id="work", retries=2, retry_delay=delay, retry_policy=given)()
    failed = home.engine().run(dag, check=False).task("work")
    assert (failed.state, len(seen), failed.try_number) == ("failed", calls, tries)


def test_rescheduling_needs_a_bound():
    with pytest.raises(ValueError, match="max_reschedules"):
        RetryRule(KeyError, RetryAction.RESCHEDULE)


@pytest.mark.parametrize("executor", ["sequential", "local"])
def test_a_retry_finds_the_state_of_its_own_instance_and_no_xcom(home, executor):
    with DAG("resuming") as dag:

        @task(retries=1, retry_delay=0)
        def work(number, task_state_store, ti):
            if ti.try_number == 1:
                task_state_store.set("job", number)
                task_state_store.set("brief", 1, retention=AT_ONCE)
                task_state_store.set("dropped", 1)
                task_state_store.delete("dropped")
                ti.xcom_push("note", 1)
                raise RuntimeError("lost")
            return [
                *map(task_state_store.get, ("job", "brief", "dropped")),
                ti.xcom_pull(key="note", map_indexes=ti.map_index),
            ]

        work.expand(number=[5, 6])
    assert home.engine().run(dag, executor=executor).result("work") == [[5, None, None, None], [6, None, None, None]]


def test_the_state_of_an_asset_outlives_the_run(home):
    orders, engine = Asset("orders", "s3://orders"), home.engine()
    with DAG("counting") as dag:

        @task(outlets=[orders])
        def count(asset_state_store, outlet_events):
            asset_state_store.set("runs", runs := asset_state_store[Asset.ref(name="orders")].get("runs", 0) + 1)
            outlet_events[orders].extra = {"runs": runs}
            if runs == 2:
                asset_state_store.clear()

        command = "echo {{ inlet_events.for_asset(uri='s3://orders')[-1].extra.runs }}"
        count() >> BashOperator(task_id="read", inlets=[orders], bash_command=command)
    assert [engine.run(dag).result("read") for _ in range(3)] == ["1", "2", "1"]


def test_asset_state_that_format_1_kept_among_the_secrets_is_still_there(home):
    engine = home.engine()
    engine.set_secret("asset_state", '["orders", null]', '["runs"]')
    engine.set_secret("asset_state", '["orders", "runs"]', '{"value": 7, "until": 1e12}')
    with DAG("reads") as dag:
        task(lambda asset_state_store: asset_state_store.get("runs"), task_id="read", inlets=[Asset("orders")])()
    assert engine.run(dag).result("read") == 7
    assert engine.secret_keys("asset_state") == []
