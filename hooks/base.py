"""What every connection hook has in common."""

from __future__ import annotations

import logging
from collections.abc import Coroutine, Sized
from typing import Any

from tinyflow import AirflowException
from tinyflow_plugins.connections.connection import Connection
from tinyflow_plugins.connections.sensitive import masked


def parse_switch(value: Any) -> bool:
    """A switch in a connection's extra, where a URI has made it text. A misspelt one must not pass for false."""
    word = str(value).strip().lower()
    if word in ("true", "t", "1", "yes", "y", "on"):
        return True
    if word in ("false", "f", "0", "no", "n", "off"):
        return False
    raise ValueError("neither true nor false")


def extra_switch(connection: Connection, key: str, default: bool = False) -> bool:
    value = connection.extra_dejson.get(key)
    if value in (None, ""):
        return default
    try:
        return parse_switch(value)
    except ValueError:
        raise AirflowException(
            f"The extra {key!r} of connection {connection.conn_id!r} is {value!r}. Set it to true or false."
        ) from None


class BaseHook:
    """A client of an outside system, configured by a `Connection`.

    A subclass that sets `conn_type`, and in `conn_name_attr` names its argument for the connection's id, is the
    connection hook of that type.
    """

    def __init__(self, logger_name: str | None = None) -> None:
        self._logger_name = logger_name

    @property
    def log(self) -> logging.Logger:
        name = getattr(self, "_logger_name", None) or type(self).__name__  # A subclass may skip our `__init__`.
        return logging.getLogger(f"airflow.task.hooks.{name}")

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
        if conn_id == getattr(cls, "default_conn_name", None):
            return Connection.find(conn_id) or Connection(conn_id)
        return cls.get_connection(conn_id)

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> Any:
        return cls.get_connection(conn_id).get_hook(hook_params=hook_params)

    def get_conn(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no get_conn() method.")

    def probe(self) -> object:
        """Reach the outside system. To fail, raise, or return False or `(False, reason)`."""
        raise NotImplementedError(f"{type(self).__name__} has no way to test a connection.")

    def test_connection(self) -> tuple[bool, str]:
        try:
            self._check_probe(self.probe())
        except Exception as error:
            return False, masked(str(error) or type(error).__name__)
        return True, "The connection works."

    def _check_probe(self, result: object) -> None:
        if isinstance(result, Coroutine):
            import asyncio

            result = asyncio.run(result)
        reason = ""
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str):
            result, reason = result
        if result is None or isinstance(result, Sized):  # An empty listing is an answer too.
            return
        if not result:
            advice = "Check the connection, and that its server is up."
            raise AirflowException(reason or f"{type(self).__name__}.probe() returned {result!r}. {advice}")
