"""`DagBag`, for the test suites that come with DAG folders."""

from __future__ import annotations

import os
from pathlib import Path

from tinyflow import (
    DAG,
    AirflowException,
    current_settings,
    dag_sources,
    describe,
    format_error,
    import_dags,
    list_files,
)


class DagBag:
    """Imports the DAG files under a path into this process. It stores nothing."""

    def __init__(
        self,
        dag_folder: str | os.PathLike[str] | None = None,
        include_examples: bool = False,
        safe_mode: bool = True,
        read_dags_from_db: bool = False,
        collect_dags: bool = True,
    ) -> None:
        self._settings, self._safe_mode = current_settings(), safe_mode
        self.dag_folder = os.path.abspath(dag_folder or self._settings.folder("dags_folder") or "dags")
        self.dags: dict[str, DAG] = {}
        self.import_errors: dict[str, str] = {}
        if collect_dags:
            self.collect_dags()

    def collect_dags(self, dag_folder: str | os.PathLike[str] | None = None) -> None:
        path = Path(dag_folder or self.dag_folder).absolute()
        for file in [str(path)] if path.is_file() else list_files(path, self._settings):
            self.process_file(file)

    def process_file(self, filepath: str) -> list[DAG]:
        try:
            sources = dag_sources(filepath, self._settings, self._safe_mode)
            found = [dag for path, source in sources for dag in import_dags(path, source, self._settings)]
            for dag in found:
                describe(dag, self._settings)
                if (other := self.dags.get(dag.dag_id, dag)).fileloc != dag.fileloc:
                    raise AirflowException(f"The DAG id {dag.dag_id!r} is already used by {other.fileloc}.")
        except (Exception, SystemExit) as error:
            self.import_errors[filepath] = format_error(error)
            return []
        self.dags.update({dag.dag_id: dag for dag in found})
        return found

    @property
    def dag_ids(self) -> list[str]:
        return list(self.dags)

    def get_dag(self, dag_id: str) -> DAG | None:
        return self.dags.get(dag_id)

    def size(self) -> int:
        return len(self.dags)
