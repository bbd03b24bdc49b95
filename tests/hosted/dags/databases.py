"""The same DAG on each database, through common-sql and through the operator that its provider once had."""

from airflow.decorators import task
from airflow.hooks.base import BaseHook
from airflow.operators.mysql_operator import MySqlOperator
from airflow.providers.common.sql.operators.sql import BranchSQLOperator, SQLCheckOperator, SQLExecuteQueryOperator
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.postgres.operators.postgres import PostgresOperator
from airflow.providers.sqlite.operators.sqlite import SqliteOperator
from one_day import one_day

import tinyflow


@task
def insert(conn_id):
    hook = BaseHook.get_hook(conn_id)
    hook.insert_rows("item", [(2, "2024-03-05"), (3, "it's another day")])
    return type(hook).__module__


@task.sql
def count(least):
    return f"SELECT count(*) FROM item WHERE n >= {least} AND day = '{{{{ ds }}}}'"


for name, old, mark in (
    ("postgres", PostgresOperator, "%s"),
    ("mysql", MySqlOperator, "%s"),
    ("sqlite", SqliteOperator, "?"),
):
    with one_day(name, conn_id=f"{name}_default"):
        create = SQLExecuteQueryOperator(
            task_id="create",
            sql=["CREATE TABLE item (n INTEGER, day TEXT)", "INSERT INTO item VALUES (1, '{{ ds }}')"],
        )
        bound = f"SELECT n FROM item WHERE day = {mark}"
        branch = BranchSQLOperator(
            task_id="branch",
            sql="SELECT count(*) FROM item",
            follow_task_ids_if_true=["full"],
            follow_task_ids_if_false=["empty"],
        )
        branch >> [SQLCheckOperator(task_id=side, sql="SELECT count(*) FROM item") for side in ("full", "empty")]
        readers = [
            SQLExecuteQueryOperator(task_id="from_file", sql="rows.sql"),
            SQLExecuteQueryOperator.partial(task_id="mapped", sql=bound).expand(parameters=[["it's another day"]]),
            old(task_id="old", sql=f"{bound} ORDER BY n", parameters=["{{ ds }}"]),
            SqlSensor(task_id="sensor", sql="rows.sql", mode="reschedule"),
            SqlSensor(task_id="deferred", sql="rows.sql", deferrable=True, poke_interval=1),
            count(2),
            tinyflow.SQLExecuteQueryOperator(task_id="bundled", sql="rows.sql"),
            branch,
        ]
        if name == "postgres":
            settings = {"application_name": r"two words\ -c x"}
            readers += [old(task_id="setting", sql="SHOW application_name", runtime_parameters=settings)]
        if name == "mysql":
            readers += [old(task_id="connector", sql="rows.sql", mysql_conn_id="mysql_connector")]
        create >> insert(f"{name}_default") >> readers
