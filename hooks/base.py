"""What every connection hook has in common."""

from __future__ import annotations

import logging
from typing import Any

from tinyflow_plugins.connections.connection import Connection


def is_true(value: Any) -> bool:
    """A switch in a connection's extra, where a URI has made it text."""
    return str(value).strip().lower() in ("true", "t", "1", "yes", "on")


class BaseHook:
    """A client of an outside system, configured by a `Connection`.

    A subclass that sets `conn_type`, and in `conn_name_attr` names its argument for the connection's id, is the
    connection hook of that type.
    """

    def __init__(self, logger_name: str | None = None) -> None:
        self._logger_name = logger_name

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.hooks.{getattr(self, '_logger_name', None) or type(self).__name__}")

    @classmethod
    def get_connection(cls, conn_id: str) -> Connection:
        return Connection.get(conn_id)

    @classmethod
    async def aget_connection(cls, conn_id: str) -> Connection:
        import asyncio

        return await asyncio.to_thread(cls.get_connection, conn_id)

    @classmethod
    def connection_or_blank(cls, conn_id: str) -> Connection:
        """As `get_connection`, but the `default_conn_name` need not exist."""
        is_default = conn_id == getattr(cls, "default_conn_name", None)
        return (Connection.find(conn_id) or Connection(conn_id)) if is_default else cls.get_connection(conn_id)

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> Any:
        return cls.get_connection(conn_id).get_hook(hook_params=hook_params)

    def get_conn(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no get_conn() method.")

    def probe(self) -> None:
        """Reach the outside system, or raise."""
        raise NotImplementedError(f"{type(self).__name__} has no way to test a connection.")

    def test_connection(self) -> tuple[bool, str]:
        try:
            self.probe()
        except Exception as error:
            return False, str(error)
        return True, "The connection works."
