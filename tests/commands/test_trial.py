"""`tinyflow tasks test` runs one task and records nothing."""

import pytest


@pytest.fixture
def etl(home):
    home.write(
        "dags/etl.py",
        """
        import os
        from tinyflow import DAG, Variable, task

        with DAG("etl", params={"word": "hello"}):
            @task
            def extract():
                return [3, 4]

            @task
            def load(rows, ds, params, ti, test_mode):
                ti.xcom_push("own", 1)
                print(rows, ds, params["word"], ti.xcom_pull(key="own"), test_mode, os.environ.get("EXTRA"))

            @task
            def each(row):
                print("row", row)

            @task(retries=5, on_failure_callback=lambda context: print("called back"))
            def fail():
                raise RuntimeError("leaked " + Variable.get("api_token"))

            rows = extract()
            load(rows), each.expand(row=rows)
        with DAG("failing"):
            fail()
        """,
    )
    return home


def test_it_takes_a_date_params_and_variables_and_leaves_no_run(etl):
    done = etl.cli("tasks", "test", "etl", "load", "2024-03-05", "-t", '{"word": "bye"}', "--env-vars", '{"EXTRA": 1}')
    assert "None 2024-03-05 bye 1 True 1" in done.stdout
    assert etl.engine().runs() == []


def test_it_reads_the_results_of_a_stored_run_and_leaves_that_alone(etl):
    run = etl.engine().run("etl", logical_date="2024-03-05")
    before = [one.__data__ for one in run.tasks()], run.log("load")
    assert "[3, 4] 2024-03-05 hello" in etl.cli("tasks", "test", "etl", "load", run.run_id).stdout
    assert "row 4" in etl.cli("tasks", "test", "etl", "each", "2024-03-05", "--map-index", "1").stdout
    assert ([one.__data__ for one in run.tasks()], run.log("load")) == before
    assert (
        "has no instance 2" in etl.cli("tasks", "test", "etl", "each", run.run_id, "--map-index", "2", status=1).stdout
    )


def test_a_mapped_task_needs_an_index(etl):
    assert "--map-index" in etl.cli("tasks", "test", "etl", "each", status=1).stderr


def test_a_failure_is_not_retried_and_shows_no_secret(etl):
    etl.env["AIRFLOW_VAR_API_TOKEN"] = "canary-4711"
    done = etl.cli("tasks", "test", "failing", "fail", status=1)
    assert "RuntimeError: leaked ***" in done.stdout and "called back" in done.stdout
    assert "canary" not in done.stdout + done.stderr
