"""A DAG each for HTTP, SMTP and SSH. The airflow names are those of the providers, and the old ones."""

from airflow.contrib.operators.ssh_operator import SSHOperator
from airflow.decorators import task
from airflow.operators.http_operator import SimpleHttpOperator
from airflow.providers.http.operators.http import HttpOperator
from airflow.providers.http.sensors.http import HttpSensor
from airflow.providers.sftp.operators.sftp import SFTPOperator
from airflow.providers.sftp.sensors.sftp import SFTPSensor
from airflow.providers.smtp.notifications.smtp import send_smtp_notification
from airflow.providers.smtp.operators.smtp import EmailOperator
from one_day import one_day

with one_day("http", endpoint="day/{{ ds }}", response_filter=lambda response: response.json()["path"]):
    HttpOperator(task_id="post", data="{{ ds_nodash }}", response_filter=lambda response: response.json()["body"])
    HttpOperator(task_id="deferred", method="GET", deferrable=True)
    SimpleHttpOperator(task_id="old", method="GET")
    HttpSensor(task_id="sensor", response_check=lambda response: response.json()["path"] == "/day/2024-03-05")

with one_day("smtp"):
    EmailOperator(
        task_id="mail",  # Its subject is a template that the connection names.
        to="team@example.com",
        html_content="<b>{{ ds_nodash }}</b>",
        on_success_callback=send_smtp_notification(
            to="team@example.com", subject="{{ ti.task_id }} is done", html_content="{{ ds }}"
        ),
    )

with one_day("ssh", ssh_conn_id="ssh_default"):

    @task
    def read(path):
        with open(path) as file:
            return file.read()

    (
        SSHOperator(task_id="command", command="echo {{ ds }} | tee /run/{{ ds }}.txt")
        >> SFTPSensor(task_id="sensor", sftp_conn_id="ssh_default", path="/run/{{ ds }}.txt")
        >> SFTPOperator(task_id="get", operation="get", remote_filepath="/run/{{ ds }}.txt", local_filepath="/run/got")
        >> read("/run/got")
    )
