"""The descriptions that the installed provider packages give of themselves."""

from __future__ import annotations

import functools
import logging
from importlib import metadata
from typing import Any, NamedTuple

from tinyflow import NOTSET
from tinyflow_plugins.airflow_compat.finder import install_airflow_names

_log = logging.getLogger("tinyflow")


class ProviderInfo(NamedTuple):
    version: str
    data: dict[str, Any]
    problem: str = ""  # Why it cannot be loaded.


def _describe(entry: metadata.EntryPoint, version: str) -> ProviderInfo:
    install_airflow_names()
    try:
        get_provider_info = entry.load()
        return ProviderInfo(version, get_provider_info())
    except Exception as error:  # One broken provider must not take the others with it.
        _log.warning("Cannot load the provider %s: %r", entry.module, error)
        return ProviderInfo(version, {}, f"{type(error).__name__}: {error}")


@functools.cache
def installed() -> dict[str, ProviderInfo]:
    """The installed providers, by the names of their packages. This imports no connection hook or operator."""
    providers = {}
    for entry in metadata.entry_points(group="apache_airflow_provider"):
        if entry.dist and not entry.module.startswith("airflow.providers.standard."):  # That one is always our own.
            providers[entry.dist.name] = _describe(entry, entry.dist.version)
    return providers


def default_setting(section: str, key: str) -> Any:
    """A provider's default for one of its options, as text or None. NOTSET if no provider has the option."""
    for provider in installed().values():
        options = provider.data.get("config", {}).get(section, {}).get("options", {})
        if options.get(key):
            return options[key]["default"]
    return NOTSET
