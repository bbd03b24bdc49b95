"""Airflow's secrets backends: the class that `[secrets] backend` names."""

from __future__ import annotations

import functools
import json
import pkgutil
from pathlib import Path
from typing import Any

from tinyflow import Settings, TinyflowError, current_settings, extend_module_path
from tinyflow_plugins.connections.connection import Connection


class BaseSecretsBackend:
    """A subclass implements `get_conn_value`, `get_variable` or both. None lets the next source answer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def build_path(path_prefix: str, secret_id: str, sep: str = "/") -> str:
        return f"{path_prefix}{sep}{secret_id}"

    def get_conn_value(self, conn_id: str) -> str | None:
        """A connection's URI or JSON."""
        return None

    def deserialize_connection(self, conn_id: str, value: str) -> Connection:
        return Connection.parse(conn_id, value)

    def get_connection(self, conn_id: str) -> Connection | None:
        return self.deserialize_connection(conn_id, text) if (text := self.get_conn_value(conn_id)) else None

    def get_variable(self, key: str) -> str | None:
        return None


class LocalFilesystemBackend(BaseSecretsBackend):
    """Reads the files that `import` takes, each time it is asked. A relative path is under the home."""

    def __init__(self, variables_file_path: str | None = None, connections_file_path: str | None = None) -> None:
        home = current_settings().home
        self.variables, self.connections = (
            path and Path(home, path) for path in (variables_file_path, connections_file_path)
        )

    def get_connection(self, conn_id: str) -> Connection | None:
        from tinyflow_plugins.connections.transfer import read_connections

        return read_connections(self.connections).get(conn_id) if self.connections else None

    def get_variable(self, key: str) -> str | None:
        from tinyflow_plugins.connections.transfer import read_variables

        return found.value if self.variables and (found := read_variables(self.variables).get(key)) else None


@functools.lru_cache(8)
def configured_backend(settings: Settings, pid: int) -> Any:
    """One for each process, since a fork must not share its sockets."""
    from tinyflow_plugins.airflow_compat.finder import install_airflow_names

    extend_module_path(settings)
    install_airflow_names()
    name = settings.get("secrets", "backend")
    try:
        return pkgutil.resolve_name(name)(**json.loads(settings.get("secrets", "backend_kwargs", "{}")))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise TinyflowError(f"Cannot make {name} from [secrets] backend and backend_kwargs: {error}") from None
