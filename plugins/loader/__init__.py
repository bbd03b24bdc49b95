"""Plugins that pip has installed, and those in the home's plugins folder."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from tinyflow import Settings, hookimpl
from tinyflow_plugins.loader.sources import find_sources, installed_sources

NAMES = {"airflow_plugin": "AirflowPlugin"}


@hookimpl
def tinyflow_register(manager: pluggy.PluginManager, settings: Settings) -> None:
    if sources := find_sources(settings):
        from tinyflow_plugins.loader.registration import register

        register(sources, manager, settings)


@hookimpl
def tinyflow_preload() -> Iterable[str]:
    list(installed_sources())  # So that the forks inherit the answer.
    return [f"{__name__}.registration"]
