# mypy: disable-error-code="import-not-found"
"""`BigQueryExecuteQueryOperator`, once `BigQueryOperator`: its arguments become the configuration of a query job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.providers.google.cloud.hooks.bigquery import BigQueryHook

from tinyflow import BaseOperator, Context
from tinyflow_plugins.airflow_compat.legacy_helpers import merge_dicts
from tinyflow_plugins.providers.helpers import prune_dict


class BigQueryExecuteQueryOperator(BaseOperator):
    """Runs a statement, or a list of them in turn. It returns the job's id, or a list of ids."""

    template_fields: Sequence[str] = tuple(
        "sql destination_dataset_table labels query_params impersonation_chain".split()
    )
    template_ext: Sequence[str] = (".sql",)

    def __init__(
        self,
        *,
        sql: str | Sequence[str],
        destination_dataset_table: str | None = None,
        write_disposition: str = "WRITE_EMPTY",
        create_disposition: str = "CREATE_IF_NEEDED",
        allow_large_results: bool = False,
        flatten_results: bool | None = None,
        use_legacy_sql: bool = True,
        udf_config: Any = None,
        maximum_billing_tier: int | None = None,
        maximum_bytes_billed: float | None = None,
        schema_update_options: Any = None,
        query_params: Any = None,
        labels: Mapping[str, str] | None = None,
        priority: str = "INTERACTIVE",
        time_partitioning: Mapping[str, Any] | None = None,
        cluster_fields: Sequence[str] | None = None,
        encryption_configuration: Any = None,
        api_resource_configs: dict[str, Any] | None = None,
        location: str | None = None,
        gcp_conn_id: str = "google_cloud_default",
        bigquery_conn_id: str | None = None,
        impersonation_chain: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.destination_dataset_table = destination_dataset_table
        self.query_params = query_params
        self.labels = labels
        self.api_resource_configs = api_resource_configs
        self.location = location
        self.gcp_conn_id = bigquery_conn_id or gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self._query = {
            "useLegacySql": use_legacy_sql,
            "priority": priority,
            "userDefinedFunctionResources": udf_config,
            "maximumBillingTier": maximum_billing_tier,
            "maximumBytesBilled": None if maximum_bytes_billed is None else str(int(maximum_bytes_billed)),
            "schemaUpdateOptions": list(schema_update_options) if schema_update_options else None,
            "timePartitioning": {"type": "DAY", **time_partitioning} if time_partitioning else None,
            "clustering": {"fields": list(cluster_fields)} if cluster_fields else None,
            "destinationEncryptionConfiguration": encryption_configuration,
        }
        self._writing = {  # BigQuery refuses these in a query that has no destination.
            "writeDisposition": write_disposition,
            "createDisposition": create_disposition,
            "allowLargeResults": allow_large_results,
            "flattenResults": flatten_results,
        }
        self._job: Any = None

    def _configuration(self, sql: str, hook: Any) -> dict[str, Any]:
        query: dict[str, Any] = self._query | {"query": sql}
        if self.destination_dataset_table:
            parts = hook.split_tablename(self.destination_dataset_table, hook.project_id)
            table = dict(zip(("projectId", "datasetId", "tableId"), parts, strict=True))
            query |= self._writing | {"destinationTable": table}
        configuration = prune_dict({"query": query, "labels": self.labels})
        if self.query_params:  # Not pruned: a parameter's value may be null.
            configuration["query"]["queryParameters"] = self.query_params
        return merge_dicts(configuration, self.api_resource_configs or {})

    def _run(self, sql: str, hook: Any) -> str:
        self.log.info("Executing: %s", sql)
        self._job = hook.insert_job(configuration=self._configuration(sql, hook), location=self.location, nowait=True)
        self._job.result()
        return str(self._job.job_id)

    def execute(self, context: Context) -> str | list[str]:
        hook = BigQueryHook(
            gcp_conn_id=self.gcp_conn_id, location=self.location, impersonation_chain=self.impersonation_chain
        )
        ids: str | list[str]
        if isinstance(self.sql, str):
            ids = self._run(self.sql, hook)
        else:
            ids = [self._run(statement, hook) for statement in self.sql]
        context["ti"].xcom_push("job_id", ids)
        return ids

    def on_kill(self) -> None:
        if self._job:
            self._job.cancel()
