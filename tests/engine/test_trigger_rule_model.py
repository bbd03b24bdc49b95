"""Random graphs, outcomes and trigger rules end as a simple model says, on both executors."""

import random

import pytest

from tinyflow import DAG, AirflowSkipException, PythonOperator, TriggerRule

RULES = sorted(set(TriggerRule) - {TriggerRule.ALL_DONE_SETUP_SUCCESS})


def allowed(rule, above):
    """What may become of a task whose upstream tasks ended in these states: "run", or the state it gets instead."""
    success, skipped, failed = (above.count(state) for state in ("success", "skipped", "failed"))
    broken = failed + above.count("upstream_failed")
    if not above or rule in ("always", "all_done"):
        return {"run"}
    if rule == "all_success":  # As in Airflow, whichever of a failure and a skip comes first decides.
        return {state for state, count in (("upstream_failed", broken), ("skipped", skipped)) if count} or {"run"}
    runs, blocked = {
        "all_failed": (broken == len(above), False),
        "all_skipped": (skipped == len(above), False),
        "all_done_min_one_success": (success and not skipped, not skipped),
        "one_success": (success, broken),
        "one_failed": (broken, False),
        "one_done": (success or failed, False),
        "none_failed": (not broken, True),
        "none_failed_min_one_success": (success and not broken, broken),
        "none_skipped": (not skipped, False),
    }[rule]
    return {"run" if runs else "upstream_failed" if blocked else "skipped"}


def random_tasks(rng):
    tasks = {}
    for number in range(rng.randint(2, 14)):
        above = rng.sample(sorted(tasks), min(len(tasks), rng.randint(0, 4)))
        outcome = rng.choices(["success", "failed", "skipped", "flaky"], [4, 2, 2, 1])[0]
        tasks[f"t{number}"] = (above, rng.choice(RULES), outcome)
    return tasks


def build(tasks):
    def act(outcome, ti):
        if outcome == "skipped":
            raise AirflowSkipException
        if outcome == "failed" or (outcome == "flaky" and ti.try_number == 1):
            raise RuntimeError("as planned")

    with DAG("random", default_args={"retries": 1, "retry_delay": 0}) as dag:
        for name, (above, rule, outcome) in tasks.items():
            made = PythonOperator(task_id=name, python_callable=act, op_args=[outcome], trigger_rule=rule)
            made.set_upstream([dag.get_task(one) for one in above])
    return dag


@pytest.mark.parametrize(
    ("executor", "seed"), [("sequential", seed) for seed in range(60)] + [("local", seed) for seed in range(50, 62)]
)
def test_a_random_graph_ends_as_the_model_says(home, executor, seed):
    tasks = random_tasks(random.Random(seed))
    run = home.engine().run(build(tasks), executor=executor, check=False)
    found = {one.task_id: one for one in run.tasks()}
    for name, (above, rule, outcome) in tasks.items():
        task = found[name]
        assert ("run" if task.try_number else task.state) in allowed(rule, [found[one].state for one in above]), name
        if task.try_number:
            assert task.state == outcome.replace("flaky", "success")
            assert task.try_number == 1 + (outcome in ("failed", "flaky"))
            if not rule.startswith(("one_", "always")):
                assert all(found[one].end_date <= task.start_date for one in above)
    leaves = tasks.keys() - {one for above, _, _ in tasks.values() for one in above}
    broken = any(found[name].state in ("failed", "upstream_failed") for name in leaves)
    assert run.state == ("failed" if broken else "success")
