"""The `airflow.*` names that provider packages need, beyond those that DAG files use."""

from __future__ import annotations

from tinyflow_plugins.airflow_names.table import serve

serve("providers_manager", "ProvidersManager", ".providers.registry:")
