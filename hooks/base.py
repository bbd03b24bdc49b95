"""What every connection hook has in common."""

from __future__ import annotations

import logging
from typing import Any

from tinyflow_plugins.connections.connection import Connection


class BaseHook:
    """A client of an outside system, configured by a `Connection`."""

    def __init__(self, logger_name: str | None = None) -> None:
        self._logger_name = logger_name

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.hooks.{getattr(self, '_logger_name', None) or type(self).__name__}")

    @classmethod
    def get_connection(cls, conn_id: str) -> Connection:
        return Connection.get(conn_id)

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> Any:
        return cls.get_connection(conn_id).get_hook(hook_params=hook_params)

    def get_conn(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no get_conn() method.")
