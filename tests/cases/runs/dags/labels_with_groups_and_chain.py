"""Labels between tasks, lists and groups leave the edges as they would be without them."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.models.baseoperator import chain
from airflow.operators.empty import EmptyOperator
from airflow.utils.edgemodifier import Label
from airflow.utils.task_group import TaskGroup

from case_support import observer

seen = observer(__file__)


def group(name):
    with TaskGroup(name) as result:
        EmptyOperator(task_id="head") >> EmptyOperator(task_id="tail")
    return result


with DAG("labels_with_groups_and_chain", start_date=datetime(2024, 1, 1), schedule=None):
    a, b, c, d, e, f, g, h = (EmptyOperator(task_id=name) for name in "abcdefgh")
    a >> Label("into") >> group("one") >> Label("between") >> group("two") >> Label("out") >> [b, c]
    chain([b, c], [Label("left"), Label("right")], [d, e], Label("join"), f, group("three"), g)
    h << Label("backwards") << g
    with TaskGroup("hollow") as hollow:
        pass

    @task
    def report(dag=None):
        for item in dag.tasks:
            seen(item.task_id, sorted(item.upstream_task_ids))
        for pair in (("b", "d"), ("c", "e"), ("d", "f"), ("g", "h"), ("f", "g")):
            seen(f"label {pair}", dag.get_edge_info(*pair))

    h >> hollow >> report()
