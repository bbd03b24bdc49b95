# mypy: disable-error-code="import-not-found"
"""`HdfsSensor`. It went with the library that spoke the name node's own protocol, so this one uses WebHDFS."""

from __future__ import annotations

import fnmatch
import posixpath
from collections.abc import Sequence
from typing import Any

from airflow.providers.apache.hdfs.hooks.webhdfs import WebHDFSHook

from tinyflow import Context
from tinyflow_plugins.sensors.base import BaseSensorOperator


def _list(client: Any, path: str) -> dict[str, Any]:
    """The status of a file, or of each entry of a folder, by path."""
    status = client.status(path, strict=False)
    if status and status["type"] == "DIRECTORY":
        return {posixpath.join(path, name): entry for name, entry in client.list(path, status=True)}
    return {path: status} if status else {}


def _expand(client: Any, pattern: str) -> list[str]:
    """The paths that a pattern may stand for."""
    if not any(mark in pattern for mark in "*?["):
        return [pattern]
    parent, name = posixpath.split(pattern.rstrip("/"))
    matches = []
    for folder in _expand(client, parent or "."):
        for path in _list(client, folder):
            if path != folder and fnmatch.fnmatchcase(posixpath.basename(path), name):
                matches.append(path)
    return matches


class HdfsSensor(BaseSensorOperator):
    """Waits for a file, or for something inside a folder. `file_size` is the least size, in MB."""

    template_fields: Sequence[str] = ("filepath",)

    def __init__(
        self,
        *,
        filepath: str,
        hdfs_conn_id: str = "hdfs_default",
        ignored_ext: Sequence[str] | None = None,
        ignore_copying: bool = True,
        file_size: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filepath = filepath
        self.hdfs_conn_id = hdfs_conn_id
        self.file_size = file_size
        self.ignored_ext = ["_COPYING_"] if ignored_ext is None else ignored_ext
        self.ignore_copying = ignore_copying

    def poke(self, context: Context) -> bool:
        client = WebHDFSHook(self.hdfs_conn_id).get_conn()
        for match in _expand(client, self.filepath):
            for path, status in _list(client, match).items():
                if self._is_ready(path, status):
                    return True
        return False

    def _is_ready(self, path: str, status: dict[str, Any]) -> bool:
        if self.ignore_copying and any(path.endswith(f".{extension}") for extension in self.ignored_ext):
            return False
        least_bytes = (self.file_size or 0) * 2**20
        return bool(status["length"] >= least_bytes)
