"""Which mistakes raise while a DAG is being declared, and which are let through."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.models.baseoperator import chain
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
from airflow.sensors.python import PythonSensor

from case_support import observer, outcome

seen = observer(__file__)


def work(n=0, m=0):
    return n


def bash(**options):
    return BashOperator.partial(task_id="bash", **options)


def empty(name="t", **options):
    return EmptyOperator(task_id=name, **options)


def nested_expand(n):
    task(work).expand(n=[1])


MISTAKES = {
    "dag id with a space": lambda: DAG("a b", schedule=None),
    "catchup without start date": lambda: DAG("x", schedule="@daily", catchup=True),
    "two schedules": lambda: DAG("x", start_date=datetime(2024, 1, 1), schedule="@daily", schedule_interval="@daily"),
    "long task id": lambda: empty("x" * 251),
    "accented task id": lambda: empty("café.1-a"),
    "no task id": lambda: EmptyOperator(),
    "missing argument": lambda: BashOperator(task_id="t"),
    "not callable": lambda: PythonOperator(task_id="t", python_callable="work"),
    "retries as a word": lambda: empty(retries="many"),
    "timeout as a number": lambda: empty(execution_timeout=5),
    "no pool slots": lambda: empty(pool_slots=0),
    "weight as text": lambda: empty(priority_weight="1"),
    "sensor mode": lambda: PythonSensor(task_id="t", python_callable=work, mode="wait"),
    "expand a string": lambda: task(work).expand(n="abc"),
    "expand nothing": lambda: task(work).expand(),
    "expand and partial": lambda: task(work).partial(n=1).expand(n=[1]),
    "expand retries": lambda: bash(bash_command="true").expand(retries=[1]),
    "expand a custom key": lambda: task(work).expand(n=task(work, task_id="source")()["key"]),
    "expand in a mapped group": lambda: task_group(nested_expand).expand(n=[1]),
    "too many arguments": lambda: task(work)(1, 2, 3),
    "iterate a result": lambda: list(task(work)()),
    "chain uneven lists": lambda: chain([empty("a"), empty("b")], [empty("c")]),
    "wire a function": lambda: empty() >> work,
    "wire across dags": lambda: empty() >> empty("u", dag=DAG("other", schedule=None)),
}
with DAG("declarations_refused", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def report():
        for label, mistake in MISTAKES.items():
            with DAG("scratch", start_date=datetime(2024, 1, 1), schedule=None):
                result = outcome(mistake)
            seen(label, "refused" if isinstance(result, str) and result.startswith("raised") else "accepted")

    report()
