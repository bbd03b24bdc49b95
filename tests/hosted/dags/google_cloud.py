"""A DAG on the emulators of Cloud Storage and BigQuery."""

from airflow.contrib.operators.bigquery_operator import BigQueryOperator
from airflow.contrib.sensors.gcs_sensor import GoogleCloudStorageObjectSensor
from airflow.decorators import task
from airflow.providers.google.cloud.hooks.bigquery import BigQueryHook
from airflow.providers.google.cloud.hooks.gcs import GCSHook
from airflow.providers.google.cloud.operators.bigquery import (
    BigQueryCreateEmptyDatasetOperator,
    BigQueryExecuteQueryOperator,
    BigQueryInsertJobOperator,
)
from airflow.providers.google.cloud.sensors.gcs import GCSObjectExistenceSensor
from one_day import one_day


@task
def upload(ds):
    GCSHook().create_bucket(bucket_name="lake")
    GCSHook().upload("lake", f"{ds}.csv", data="rows")


@task
def rows(ti):
    """The emulator stores nothing in a destination, but the job's result is what that would hold."""
    client = BigQueryHook().get_client(project_id="shop")
    return sorted(map(list, client.get_job(ti.xcom_pull("copy")).result()))


with one_day("google", bucket="lake", object="{{ ds }}.csv", use_legacy_sql=False):
    upload() >> [GCSObjectExistenceSensor(task_id="sensor"), GoogleCloudStorageObjectSensor(task_id="old_sensor")]
    create = {"query": "CREATE TABLE sales.item AS SELECT 1 AS n, '{{ ds }}' AS day", "useLegacySql": False}
    least = {"name": "least", "parameterType": {"type": "INT64"}, "parameterValue": {"value": "2"}}
    (
        BigQueryCreateEmptyDatasetOperator(task_id="dataset", dataset_id="sales")
        >> BigQueryInsertJobOperator(task_id="query", configuration={"query": create})
        >> BigQueryOperator(task_id="old", sql=[f"INSERT INTO sales.item VALUES ({n}, '{{{{ ds }}}}')" for n in (2, 3)])
        >> BigQueryExecuteQueryOperator(
            task_id="copy",
            sql="SELECT * FROM sales.item WHERE n >= @least",
            query_params=[least],
            destination_dataset_table="sales.item",
            write_disposition="WRITE_APPEND",
        )
        >> rows()
    )
