"""An operator built inside a task runs by execute(), unrendered unless asked, and pushes no result."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.operators.bash import BashOperator
from airflow.operators.python import PythonOperator
from airflow.sensors.python import PythonSensor

from case_support import observer, outcome

seen = observer(__file__)

with DAG("operator_executed_by_hand", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def outer(**context):
        seen("bash", BashOperator(task_id="inner", bash_command="echo '{{ ds }}'").execute(context))
        rendered = BashOperator(task_id="rendered", bash_command="echo '{{ ds }}'")
        rendered.render_template_fields(context)
        seen("rendered", rendered.execute(context))
        seen(
            "python",
            PythonOperator(task_id="call", python_callable=lambda x, ds: [x, ds], op_args=[1]).execute(context),
        )
        seen("empty context", PythonOperator(task_id="bare", python_callable=lambda: 1).execute({}))
        seen("fails", outcome(lambda: BashOperator(task_id="bad", bash_command="exit 1").execute(context)))
        seen("poke", bool(PythonSensor(task_id="sensor", python_callable=lambda: False).poke(context)))
        seen("render_template", context["task"].render_template({"k": ["{{ ds }}"]}, context))
        seen("xcom", context["ti"].xcom_pull(task_ids="inner"))
        seen("plain function", double.function(2))

    @task
    def double(n):
        return n * 2

    @task
    def skipped_from_inside(**context):
        BashOperator(task_id="skips", bash_command="exit 99").execute(context)

    outer()
    skipped_from_inside()
