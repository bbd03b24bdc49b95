"""Folder trees, and the DAGs and import errors that Airflow 2.11.2 and 3.4.1 found in them."""

import json
import os
import zipfile
from pathlib import Path

import pytest

CASES = {
    case["id"]: case for case in json.loads((Path(__file__).parents[1] / "cases/discovery.json").read_text())["cases"]
}


def content(entry):
    if isinstance(entry, str):
        return entry.encode()
    if "dag" in entry:
        return f"from airflow import DAG\ndag = DAG({entry['dag']!r}, schedule=None)\n".encode()
    return entry["text"].encode(entry["encoding"])


def make(path, entry):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(entry, dict) and "symlink" in entry:
        path.symlink_to(entry["symlink"])
    elif isinstance(entry, dict) and "zip" in entry:
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in entry["zip"].items():
                archive.writestr(name, content(member))
    else:
        path.write_bytes(content(entry))


@pytest.mark.parametrize("name", CASES)
def test_discovery(home, monkeypatch, name):
    case = CASES[name]
    for key, value in case.get("config", {}).items():
        monkeypatch.setenv(f"AIRFLOW__CORE__{key.upper()}", value)
    for path, entry in case["files"].items():
        make(home.path / path, entry)
    (engine := home.engine()).discover()
    assert [dag.dag_id for dag in engine.dags()] == case["expect"]["dag_ids"]
    errors = [os.path.relpath(path, home.path / "dags") for path in engine.import_errors()]
    assert errors in [case["expect"]["import_errors"], *case.get("also_accept_import_errors", ())]
