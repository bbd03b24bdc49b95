"""`DagBag`, for the test suites that come with DAG folders."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from tinyflow import (
    DAG,
    AirflowException,
    EngineClient,
    Json,
    current_client,
    dag_sources,
    describe,
    format_error,
    import_dags,
    list_files,
)


class FileLoadStat(NamedTuple):
    file: str
    duration: timedelta
    dag_num: int
    task_num: int
    dags: str


class DagBag:
    """Imports the DAG files under a path into this process. It stores nothing."""

    def __init__(
        self,
        dag_folder: str | os.PathLike[str] | None = None,
        include_examples: bool = False,
        safe_mode: bool = True,
        read_dags_from_db: bool = False,
        collect_dags: bool = True,
        load_op_links: bool = True,
    ) -> None:
        self._client, self._safe_mode = current_client(), safe_mode
        self._settings = self._client.settings
        self.dag_folder = os.path.abspath(dag_folder or self._settings.folder("dags_folder") or "dags")
        self.dags: dict[str, DAG] = {}
        self.import_errors: dict[str, str] = {}
        self.dagbag_stats: list[FileLoadStat] = []
        if collect_dags:
            self.collect_dags()

    def collect_dags(self, dag_folder: str | os.PathLike[str] | None = None) -> None:
        path = Path(os.path.abspath(dag_folder or self.dag_folder))
        for file in [str(path)] if path.is_file() else list_files(path, self._settings):
            began, found = time.monotonic(), self.process_file(file)
            took, tasks = timedelta(seconds=time.monotonic() - began), sum(len(dag.tasks) for dag in found)
            names = str([dag.dag_id for dag in found])
            self.dagbag_stats.append(FileLoadStat(file.removeprefix(self.dag_folder), took, len(found), tasks, names))

    def _answer(self, question: str, arguments: Json) -> Json:
        """Looking for a Variable must not leave a database in a checkout that had none."""
        if question == "secret_get" and not self._settings.database.exists():
            return {"value": None}
        return {"value": self._client.request(question, **arguments)}

    def process_file(self, filepath: str, only_if_updated: bool = True, safe_mode: bool = True) -> list[DAG]:
        client = self._client if self._client.runner else EngineClient(self._settings, self._answer)
        filepath, found = os.fspath(filepath), []
        errors: list[str] = []

        @contextmanager
        def noting_errors() -> Iterator[None]:
            try:
                yield
            except (Exception, SystemExit) as error:
                errors.append(format_error(error))

        imported: list[DAG] = []
        with client.current(), noting_errors():
            for path, source in dag_sources(filepath, self._settings, self._safe_mode and safe_mode, errors):
                with noting_errors():
                    imported += import_dags(path, source, self._settings, errors)
        for dag in imported:
            with noting_errors():
                describe(dag, self._settings)
                if (other := self.dags.get(dag.dag_id, dag)).fileloc != dag.fileloc:
                    raise AirflowException(f"The DAG id {dag.dag_id!r} is already used by {other.fileloc}.")
                found.append(dag)
        if errors:
            self.import_errors[filepath] = "\n".join(errors)
        self.dags.update({dag.dag_id: dag for dag in found})
        return found

    @property
    def dag_ids(self) -> list[str]:
        return list(self.dags)

    def get_dag(self, dag_id: str) -> DAG | None:
        return self.dags.get(dag_id)

    def size(self) -> int:
        return len(self.dags)
