"""Operators that have nothing to talk to here. The DAG builds them and renders their templates."""

from airflow.decorators import task
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.qubole.operators.qubole import QuboleOperator
from kubernetes.client import models as k8s
from one_day import one_day


class PlannedPodOperator(KubernetesPodOperator):
    def execute(self, context):
        return [self.arguments, {one.name: one.value for one in self.env_vars}, self.volume_mounts[0].sub_path]


with one_day("kubernetes", do_xcom_push=True):
    mount = k8s.V1VolumeMount(name="data", mount_path="/data", sub_path="{{ ds }}")
    PlannedPodOperator(
        task_id="pod", image="python:3", arguments=["{{ ds }}"], env_vars={"DAY": "{{ ds }}"}, volume_mounts=[mount]
    )

with one_day("unscheduled") as unscheduled:
    unscheduled.is_paused_upon_creation = True

    @task.kubernetes(image="python:3")
    def function():
        pass

    pod = KubernetesPodOperator(task_id="pod", name="pod", image="python:3", cmds=["true"])
    pod >> QuboleOperator(task_id="qubole", command_type="hivecmd", query="SHOW TABLES") >> function()
