"""For type checkers: the keyword arguments of the HTTP and SQL operators. Import this only under `TYPE_CHECKING`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Required

from tinyflow_plugins.operators.options import OperatorOptions
from tinyflow_plugins.sensors.options import DeferrableOptions


class RequestOptions(OperatorOptions, total=False):
    """The arguments that `HttpOperator` and `HttpSensor` share."""

    endpoint: str | None
    http_conn_id: str
    headers: Any
    response_check: Callable[..., Any] | None
    extra_options: Mapping[str, Any] | None
    request_kwargs: Mapping[str, Any] | None
    auth_type: Any


class HttpSensorOptions(RequestOptions, DeferrableOptions):
    """The arguments that `HttpSensor` hands to its bases."""


class QueryOptions(OperatorOptions, total=False):
    """The arguments that `SQLExecuteQueryOperator` and `SqlSensor` share."""

    sql: Required[Any]
    conn_id: str  # It often comes from `default_args`.
    parameters: Any
    database: str | None
    hook_params: Mapping[str, Any] | None


class SqlSensorOptions(QueryOptions, DeferrableOptions):
    """The arguments that `SqlSensor` hands to its bases."""
