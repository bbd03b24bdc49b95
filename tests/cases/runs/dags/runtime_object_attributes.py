"""What tasks read from ti, dag_run, dag and task."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator

from case_support import observer, outcome

seen = observer(__file__)

CASE = {"conf": {"k": 1}}


def attributes(label, thing, names):
    for name in names.split():
        seen(f"{label}.{name}", outcome(lambda name=name: getattr(thing, name)))


with DAG(
    "runtime_object_attributes",
    start_date=datetime(2024, 1, 1),
    schedule="0 0 1 7 *",
    end_date=datetime(2024, 6, 1),
    catchup=True,
    tags=["x"],
    description="About",
    default_args={"owner": "me"},
):

    @task(trigger_rule="all_done", task_display_name="Report")
    def report(ti=None, dag_run=None, dag=None, task=None, logical_date=None, test_mode=None):
        attributes(
            "ti",
            ti,
            "task_id dag_id run_id map_index try_number max_tries state execution_date end_date pool queue operator",
        )
        attributes(
            "dag",
            dag,
            "dag_id description tags catchup schedule_interval start_date default_args task_ids owner max_active_runs is_paused_upon_creation",
        )
        attributes(
            "task",
            task,
            "task_id dag_id task_type owner retries retry_delay email upstream_task_ids trigger_rule task_display_name",
        )
        seen(
            "ti methods",
            [
                ti.current_state(),
                ti.task.task_id,
                ti.start_date is not None,
                bool(ti.is_eligible_to_retry()),
                "report" in ti.log_url,
            ],
        )
        seen(
            "dag methods",
            [
                dag.timezone.name,
                dag.following_schedule(logical_date),
                dag.previous_schedule(logical_date),
                dag.has_task("nope"),
                outcome(lambda: dag.get_task("nope")),
                [t.task_id for t in dag.leaves],
            ],
        )
        dag_run.refresh_from_db()
        attributes("dag_run", dag_run, "dag_id state conf")
        seen("states", sorted([t.task_id, t.state] for t in dag_run.get_task_instances()))
        seen("failed", [t.task_id for t in dag_run.get_task_instances(state=["failed"])])
        other = dag_run.get_task_instance("bad")
        seen(
            "other",
            [
                other.state,
                other.try_number,
                other.duration >= 0,
                other.end_date >= other.start_date,
                dag_run.get_task_instance("nope"),
            ],
        )
        seen("relatives", sorted(task.get_flat_relative_ids(upstream=True)))

    EmptyOperator(task_id="start") >> BashOperator(task_id="bad", bash_command="exit 1") >> report()
