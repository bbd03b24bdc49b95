# mypy: disable-error-code="import-not-found, misc"
"""The operators for one database each, which their providers dropped for `SQLExecuteQueryOperator`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator


class PostgresOperator(SQLExecuteQueryOperator):
    def __init__(
        self,
        *,
        postgres_conn_id: str = "postgres_default",
        runtime_parameters: Mapping[str, Any] | None = None,
        hook_params: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        hook_params = dict(hook_params or {})
        for name, value in (runtime_parameters or {}).items():
            setting = re.sub(r"[\\\s]", r"\\\g<0>", f"{name}={value}")  # libpq splits its options at bare spaces.
            hook_params["options"] = f"{hook_params.get('options', '')} -c {setting}".lstrip()
        super().__init__(conn_id=postgres_conn_id, hook_params=hook_params, **kwargs)
        self.postgres_conn_id = postgres_conn_id
        self.runtime_parameters = runtime_parameters


class MySqlOperator(SQLExecuteQueryOperator):
    def __init__(self, *, mysql_conn_id: str = "mysql_default", **kwargs: Any) -> None:
        super().__init__(conn_id=mysql_conn_id, **kwargs)
        self.mysql_conn_id = mysql_conn_id


class SqliteOperator(SQLExecuteQueryOperator):
    def __init__(self, *, sqlite_conn_id: str = "sqlite_default", **kwargs: Any) -> None:
        super().__init__(conn_id=sqlite_conn_id, **kwargs)
        self.sqlite_conn_id = sqlite_conn_id
