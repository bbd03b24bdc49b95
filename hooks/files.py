"""The connection hook and operator for files. `FileSensor` is with the other sensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import BaseOperator, Context
from tinyflow_hooks.base import BaseHook
from tinyflow_hooks.storage import ObjectStoragePath
from tinyflow_plugins.operators.filesystems import DEFAULT_CONN_ID

if TYPE_CHECKING:
    from tinyflow_plugins.operators.options import OperatorOptions


class FSHook(BaseHook):
    """A folder or URL, which is the `path` in the connection's extra."""

    conn_type = "fs"
    conn_name_attr = "fs_conn_id"
    default_conn_name = DEFAULT_CONN_ID

    def __init__(self, fs_conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.fs_conn_id = fs_conn_id

    def get_path(self) -> str:
        return str(self.connection_or_blank(self.fs_conn_id).extra_dejson.get("path", ""))

    def get_conn(self) -> ObjectStoragePath:
        return ObjectStoragePath(self.get_path() or ".")

    def probe(self) -> None:
        path = self.get_conn()
        if not path.exists():
            raise FileNotFoundError(f"There is nothing at {path}.")


class FileTransferOperator(BaseOperator):
    """Copies a file between any two stores. It refuses to replace one unless told to `overwrite`."""

    template_fields: Sequence[str] = ("src", "dst", "source_conn_id", "dest_conn_id")

    def __init__(
        self,
        *,
        src: Any,
        dst: Any,
        source_conn_id: str | None = None,
        dest_conn_id: str | None = None,
        overwrite: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.src = src
        self.dst = dst
        self.overwrite = overwrite
        self.source_conn_id = source_conn_id
        self.dest_conn_id = dest_conn_id

    def execute(self, context: Context) -> None:
        source = ObjectStoragePath(self.src, conn_id=self.source_conn_id)
        target = ObjectStoragePath(self.dst, conn_id=self.dest_conn_id)
        if str(self.dst).endswith("/") or target.is_dir():
            target = target / source.name
        if target.exists() and not self.overwrite:
            raise FileExistsError(f"{target} exists. To replace it, pass overwrite=True.")
        source.copy(target)
        self.log.info("Copied %s to %s.", source, target)
