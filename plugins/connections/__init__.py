"""Variables and Connections, from the environment, other plugins and the store."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tinyflow import hookimpl

NAMES = {"variable": "Variable", "connection": "Connection"}


def from_environment(kind: str, key: str) -> str | None:
    names = (f"{owner}_{kind}_{key.upper()}" for owner in ("TINYFLOW", "AIRFLOW"))
    return next((os.environ[name] for name in names if name in os.environ), None)


@hookimpl
def tinyflow_preload() -> Iterable[str]:
    return [f"{__name__}.accessors"]


@hookimpl(trylast=True)
def tinyflow_variable(key: str) -> str | None:
    return from_environment("VAR", key)


@hookimpl(trylast=True)
def tinyflow_connection(conn_id: str) -> Any:
    from tinyflow_plugins.connections.connection import Connection

    text = from_environment("CONN", conn_id)
    return Connection.parse(conn_id, text) if text else None
