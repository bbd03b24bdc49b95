"""external_python and virtualenv tasks get only their source, arguments and some of the context."""

import sys
from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.operators.empty import EmptyOperator

from case_support import observer

seen = observer(__file__)

OUTSIDE = "a global"
with DAG("python_in_other_interpreter", start_date=datetime(2024, 1, 1), schedule=None):

    @task.external_python(python=sys.executable, expect_airflow=False)
    def external(a, b=0):
        import datetime as dt

        return {"sum": a + b, "day": dt.date(2024, 1, 2).isoformat(), "has global": "OUTSIDE" in globals()}

    @task.external_python(python=sys.executable, expect_airflow=False)
    def with_context(text, ds=None, run_id=None):
        return [text, ds]

    @task.external_python(python=sys.executable, expect_airflow=False, skip_on_exit_code=7)
    def exits(status):
        raise SystemExit(status)

    @task.external_python(python=sys.executable, expect_airflow=False)
    def uses_global():
        return OUTSIDE

    @task.branch_external_python(python=sys.executable, expect_airflow=False)
    def choose():
        return "chosen"

    @task.virtualenv(system_site_packages=False, expect_airflow=False)
    def isolated(items):
        import importlib.util

        return [items, importlib.util.find_spec("jinja2") is not None]

    @task
    def report(values):
        seen("results", values)

    report([external(1, b=2), with_context("{{ ds_nodash }}"), isolated([1])])
    exits.override(task_id="skips")(7)
    exits.override(task_id="fails")(8)
    uses_global()
    choose() >> [EmptyOperator(task_id="chosen"), EmptyOperator(task_id="other")]
