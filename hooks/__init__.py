"""Connection hooks: clients of outside systems, each with its operator and sensor."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tinyflow import DAG, BaseOperator, Context, Serializer, current_settings, hookimpl

NAMES = {
    "base": "BaseHook",
    "files": "FSHook FileTransferOperator",
    "storage": "ObjectStoragePath",
    "process": "SubprocessHook",
    "sql": "SqlHook SQLExecuteQueryOperator SqlSensor",
    "databases": "SqliteHook PostgresHook MySqlHook",
    "http": "HttpHook HttpOperator HttpSensor",
    "smtp": "SmtpHook EmailOperator send_email",
}
_BY_TYPE = {
    "fs": "files:FSHook",
    "sqlite": "databases:SqliteHook",
    "postgres": "databases:PostgresHook",
    "mysql": "databases:MySqlHook",
    "http": "http:HttpHook",
    "https": "http:HttpHook",
    "smtp": "smtp:SmtpHook",
    "email": "smtp:SmtpHook",
}


def _load(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def hook_class(conn_type: str) -> Any:
    """The bundled connection hook class for this type of connection, or None."""
    return _load(_BY_TYPE[conn_type]) if conn_type in _BY_TYPE else None


def _is_storage_path(value: Any) -> bool:
    if f"{__name__}.storage" not in sys.modules:  # Until that is imported, there can be no such value.
        return False
    return isinstance(value, _load("storage:ObjectStoragePath"))


def _encode_storage_path(path: Any) -> list[Any]:
    from tinyflow_plugins.connections.sensitive import mask_sensitive

    parts = [path.url, {"conn_id": path.conn_id, **path.storage_options}]
    mask_sensitive(parts)  # So that the XCom is stored encrypted.
    return parts


def _decode_storage_path(parts: list[Any]) -> Any:
    from tinyflow_hooks.storage import ObjectStoragePath

    url, options = parts
    return ObjectStoragePath(url, **options)


@hookimpl
def tinyflow_serializers() -> Iterable[Serializer]:
    return [Serializer("storage", _is_storage_path, _encode_storage_path, _decode_storage_path)]


@hookimpl
def tinyflow_callbacks(owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
    if not isinstance(owner, BaseOperator) or not owner.email:
        return None
    if kind not in ("failure", "retry"):
        return None
    option = f"email_on_{kind}"
    if not getattr(owner, option):
        return None
    by_default = current_settings().getboolean("email", f"default_{option}", True)
    if option not in vars(owner) and not by_default:
        return None
    from tinyflow_hooks.failure_mail import mail_outcome

    return [functools.partial(mail_outcome, kind=kind)]
