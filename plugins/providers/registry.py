"""What the installed providers say that they offer."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

from tinyflow import NOTSET
from tinyflow_plugins.airflow_compat.finder import install_airflow_names
from tinyflow_plugins.providers.helpers import to_boolean

_log = logging.getLogger("tinyflow")


class ProviderInfo(NamedTuple):
    version: str
    data: dict[str, Any]
    problem: str = ""  # Why it cannot be loaded.


class HookInfo(NamedTuple):
    hook_class_name: str
    connection_type: str
    package_name: str

    def load(self) -> Any:
        return pkgutil.resolve_name(self.hook_class_name)

    @property
    def connection_id_attribute_name(self) -> str:
        return str(self.load().conn_name_attr)


class DialectInfo(NamedTuple):
    name: str
    dialect_class_name: str
    provider_name: str


def _describe(entry: metadata.EntryPoint, version: str) -> ProviderInfo:
    install_airflow_names()
    try:
        return ProviderInfo(version, entry.load()())
    except Exception as error:  # One broken provider must not take the others with it.
        _log.warning("Cannot load the provider %s: %r", entry.module, error)
        return ProviderInfo(version, {}, f"{type(error).__name__}: {error}")


@functools.cache
def installed() -> dict[str, ProviderInfo]:
    """By the name of the package. This imports no hook or operator."""
    entries = metadata.entry_points(group="apache_airflow_provider")
    return {
        entry.dist.name: _describe(entry, entry.dist.version)
        for entry in entries
        if entry.dist and not entry.module.startswith("airflow.providers.standard.")  # That one is always our own.
    }


def offered(kind: str) -> Iterator[tuple[str, Any]]:
    """Each provider's entries under one heading of its description, with the name of its package."""
    return ((package, entry) for package, info in installed().items() for entry in info.data.get(kind, ()))


class ProvidersManager:
    """The registry, as providers ask for it."""

    @property
    def providers(self) -> dict[str, ProviderInfo]:
        return installed()

    @property
    def hooks(self) -> dict[str, HookInfo]:
        return {
            entry["connection-type"]: HookInfo(entry["hook-class-name"], entry["connection-type"], package)
            for package, entry in offered("connection-types")
        }

    @property
    def dialects(self) -> dict[str, DialectInfo]:
        return {
            entry["dialect-type"]: DialectInfo(entry["dialect-type"], entry["dialect-class-name"], package)
            for package, entry in offered("dialects")
        }


def default_setting(section: str, key: str, getter: str) -> Any:
    """A provider's default for one of its options, as that method of `Settings` would read it, or NOTSET."""
    parsers: dict[str, Any] = {"getint": int, "getfloat": float, "getboolean": to_boolean}
    for info in installed().values():
        if option := info.data.get("config", {}).get(section, {}).get("options", {}).get(key):
            return option["default"] and parsers.get(getter, str)(option["default"])
    return NOTSET
