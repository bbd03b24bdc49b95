"""What tasks read from ti, dag_run, dag and task in Airflow 3, and what ti can ask."""

from datetime import datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task

from case_support import observer, outcome

seen = observer(__file__)


def attributes(label, thing, names):
    for name in names.split():
        seen(f"{label}.{name}", outcome(lambda name=name: getattr(thing, name)))


with DAG("sdk_runtime_object_attributes", start_date=datetime(2024, 1, 1), schedule=None, tags=["x"], params={"p": 1}):

    @task(trigger_rule="all_done")
    def report(ti=None, dag_run=None, dag=None, task=None, run_id=None, task_reschedule_count=None):
        attributes("ti", ti, "task_id dag_id run_id map_index try_number max_tries state end_date")
        attributes("dag_run", dag_run, "dag_id run_id run_type state conf logical_date end_date")
        attributes("dag", dag, "dag_id tags catchup schedule start_date default_args task_ids")
        attributes("task", task, "task_id task_type owner retries retry_delay upstream_task_ids")
        seen("reschedules", task_reschedule_count)
        seen("run state", ti.get_dagrun_state(dag.dag_id, run_id))
        seen("run counts", [ti.get_dr_count(dag.dag_id), ti.get_dr_count(dag.dag_id, states=["failed"])])
        seen("task count", ti.get_ti_count(dag.dag_id, run_ids=[run_id], states=["success"]))
        seen("task states", ti.get_task_states(dag.dag_id, run_ids=[run_id]))
        seen("previous run", ti.get_previous_dagrun())

    BashOperator.partial(task_id="mapped").expand(bash_command=["true", "exit 1"]) >> report()
