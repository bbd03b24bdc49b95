"""Fixtures for testing DAGs with pytest. Every pytest run imports this, so it imports tinyflow only when asked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tinyflow import Engine


@pytest.fixture
def tinyflow_engine(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Iterator[Engine]:
    """An engine on an empty database, which `dag.run()`, `dag.test()`, Variables and Connections use too.

    It has the DAGs and plugins of the project's home, but none of its history, secrets or configuration.
    """
    from tinyflow import Engine, Settings

    project, home = Settings(), tmp_path_factory.mktemp("tinyflow")
    for key in ("dags_folder", "plugins_folder"):
        folder = project.folder(key)
        if folder and folder.is_dir():
            monkeypatch.setenv(f"TINYFLOW__CORE__{key.upper()}", os.fspath(folder))
    monkeypatch.setenv("TINYFLOW_HOME", os.fspath(home))
    with Engine(home) as engine:
        yield engine
