"""Airflow's provider packages, hosted on our import names without Airflow itself."""

from __future__ import annotations

from typing import Any


def hook_class(conn_type: str) -> Any:
    """The connection hook class that an installed provider has for this type of connection, or None."""
    from tinyflow_plugins.providers.registry import ProvidersManager

    found = ProvidersManager().hooks.get(conn_type)
    return found and found.load()
