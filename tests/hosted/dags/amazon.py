"""A DAG on moto."""

from airflow.contrib.operators.awsbatch_operator import AWSBatchOperator
from airflow.decorators import task
from airflow.hooks.S3_hook import S3Hook
from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
from airflow.providers.amazon.aws.operators.athena import AthenaOperator
from airflow.providers.amazon.aws.operators.batch import BatchOperator
from airflow.providers.amazon.aws.operators.glue import GlueJobOperator
from airflow.providers.amazon.aws.sensors.athena import AthenaSensor
from airflow.providers.amazon.aws.sensors.s3 import S3KeySensor
from one_day import one_day


def client(service):
    return AwsBaseHook(client_type=service).conn


@task
def prepare():
    S3Hook().create_bucket("lake")
    role = client("iam").create_role(RoleName="jobs", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    batch = client("batch")
    place = batch.create_compute_environment(computeEnvironmentName="place", type="UNMANAGED", serviceRole=role)
    order = [{"order": 1, "computeEnvironment": place["computeEnvironmentArn"]}]
    batch.create_job_queue(jobQueueName="queue", state="ENABLED", priority=1, computeEnvironmentOrder=order)
    container = {"image": "busybox", "vcpus": 1, "memory": 128, "command": ["true"]}
    batch.register_job_definition(jobDefinitionName="job", type="container", containerProperties=container)


@task.sensor(poke_interval=0.2)
def until_deferred(dag_run):
    """The key comes only once the sensor has gone to its trigger."""
    return dag_run.get_task_instance("deferred").state in ("deferred", "failed")


@task
def write(ds):
    S3Hook().load_string("rows", f"{ds}/part-0.csv", "lake")
    return S3Hook().read_key(f"{ds}/part-0.csv", "lake")


@task
def commands(*ids):
    return [client("batch").describe_jobs(jobs=[one])["jobs"][0]["container"]["command"] for one in ids]


class FlakyGlueJobOperator(GlueJobOperator):
    def poll_until_complete(self, external_id, context):
        if context["ti"].try_number == 1:
            raise ConnectionError("The first try loses sight of its job.")
        return super().poll_until_complete(external_id, context)


@task
def glue_runs():
    return len(client("glue").get_job_runs(JobName="etl")["JobRuns"])


with one_day("amazon", job_queue="queue", job_definition="job"):
    ready = prepare()
    ready >> S3KeySensor(
        task_id="deferred", bucket_key="s3://lake/{{ ds }}/part-0.csv", deferrable=True, poke_interval=1
    )
    sensor = S3KeySensor(task_id="sensor", bucket_name="lake", bucket_key="{{ ds }}/*.csv", wildcard_match=True)
    ready >> until_deferred() >> write() >> sensor

    query = AthenaOperator(
        task_id="query", query="SELECT '{{ ds }}'", database="shop", output_location="s3://lake/out", sleep_time=1
    )
    ready >> query >> AthenaSensor(task_id="athena", query_execution_id="{{ ti.xcom_pull('query') }}", sleep_time=1)

    jobs = [
        BatchOperator(task_id="batch", job_name="new", container_overrides={"command": ["echo", "{{ ds }}"]}),
        AWSBatchOperator(task_id="old_batch", job_name="old", overrides={"command": ["echo", "{{ ds_nodash }}"]}),
    ]
    ready >> jobs
    commands(*(job.output for job in jobs))

    glue = FlakyGlueJobOperator(
        task_id="glue",
        job_name="etl",
        script_location="s3://lake/etl.py",
        iam_role_name="jobs",
        job_poll_interval=1,
        retries=1,
        retry_delay=0,
    )
    ready >> glue >> glue_runs()
