"""A path on this machine, or at any URL that fsspec knows."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tinyflow import AirflowException, Lazy
from tinyflow_plugins.connections.connection import Connection
from tinyflow_plugins.connections.sensitive import mask_sensitive


def _typed(value: Any) -> Any:
    """A URI gives every value as text, and to a file system the text "false" is true."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value


def _storage_options(protocol: str, conn_id: str) -> dict[str, Any]:
    """A connection as the arguments of a file system. Clouds have ambient credentials, so a default may be missing."""
    is_default = conn_id in ("aws_default", "google_cloud_default")
    given = Connection.find(conn_id) or Connection() if is_default else Connection.get(conn_id)
    extra = given.extra_dejson
    if protocol in ("s3", "s3a"):
        options = {
            "key": given.login or extra.get("aws_access_key_id"),
            "secret": given.password or extra.get("aws_secret_access_key"),
            "token": extra.get("aws_session_token"),
            "endpoint_url": extra.get("endpoint_url"),
            "profile": extra.get("profile_name"),
            "client_kwargs": extra.get("region_name") and {"region_name": extra["region_name"]},
        }
        if "role_arn" in extra:
            raise AirflowException(f"Connection {conn_id!r}: a path cannot assume a role_arn. Use a profile_name.")
    elif protocol in ("gs", "gcs"):
        key = extra.get("keyfile_dict")
        key = Connection(extra=key).extra_dejson if key else extra.get("key_path")
        options = {"token": key, "project": extra.get("project")}
    else:
        options = {"username": given.login, "password": given.password, "port": given.port}
        options |= {name: _typed(value) for name, value in extra.items()}
    return {name: value for name, value in options.items() if value not in (None, "")}


class ObjectStoragePath(Lazy):
    """A path or URL with the common methods of `pathlib.Path`. In `s3://name@bucket/key`, `name` is a connection.

    Nothing is imported or looked up until the path is used. Further keywords are fsspec's storage options.
    """

    def __init__(self, *parts: Any, protocol: str | None = None, conn_id: str | None = None, **options: Any) -> None:
        if parts and isinstance(first := parts[0], ObjectStoragePath):
            conn_id, options = conn_id or first.conn_id, first.storage_options | options
        text = posixpath.join(*map(str, parts or ["."]))
        url = re.fullmatch(r"([a-zA-Z][\w+.-]*)://(?:([^/@:]*)@)?(.*)", text, re.DOTALL)
        self.protocol: str = url[1] if url else protocol or ""
        self.conn_id: str | None = conn_id or (url[2] if url else None) or None
        self.path: str = (rest := url[3] if url else text).rstrip("/") or rest
        self.storage_options: dict[str, Any] = options
        mask_sensitive([options, self.url])

    @property
    def url(self) -> str:
        """As other libraries take it: without the connection."""
        return f"{self.protocol}://{self.path}" if self.protocol else self.path

    def __str__(self) -> str:
        return f"{self.protocol}://{self.conn_id}@{self.path}" if self.conn_id and self.protocol else self.url

    def __repr__(self) -> str:
        return f"ObjectStoragePath({str(self)!r})"

    def __fspath__(self) -> str:
        if not self._is_local:
            raise TypeError(f"{self} is not on this machine. Use its open() method.")
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectStoragePath) and str(self) == str(other)

    def __lt__(self, other: ObjectStoragePath) -> bool:
        return str(self) < str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def resolve(self, context: Any = None) -> ObjectStoragePath:
        """In a template field, the path is rendered."""
        return self._at(str(context["task"].render_template(self.path + " ", context))[:-1]) if context else self

    # Names

    def _at(self, path: str) -> ObjectStoragePath:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), path=path.rstrip("/") or path)
        return twin

    def joinpath(self, *parts: Any) -> ObjectStoragePath:
        return self._at(posixpath.join(self.path, *map(str, parts)))

    __truediv__ = joinpath

    @property
    def _is_local(self) -> bool:
        return self.protocol in ("", "file", "local")

    @property
    def bucket(self) -> str:
        return "" if self._is_local else self.path.partition("/")[0]

    container = bucket

    @property
    def key(self) -> str:
        return self.path.removeprefix(self.bucket).lstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> ObjectStoragePath:
        return self._at(posixpath.dirname(self.path) or self.bucket or ".")

    def with_name(self, name: str) -> ObjectStoragePath:
        return self.parent / name

    def with_suffix(self, suffix: str) -> ObjectStoragePath:
        if suffix and not suffix.startswith("."):
            raise ValueError(f"The suffix {suffix!r} has no dot. Write it as '.{suffix}'.")
        return self.with_name(self.stem + suffix)

    def relative_to(self, other: Any) -> str:
        if not self.path.startswith(prefix := posixpath.join(ObjectStoragePath(other).path, "")):
            raise ValueError(f"{self} is not under {other}.")
        return self.path.removeprefix(prefix)

    # Contents

    def _locate(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem, make_path_posix

        if self._is_local:  # fsspec would read "::" in a file's name as a chain of URLs.
            return LocalFileSystem(), make_path_posix(self.path)
        options = _storage_options(self.protocol, self.conn_id) if self.conn_id else {}
        return url_to_fs(self.url, **options | self.storage_options)  # type: ignore[no-any-return]

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        system, path = self._locate()
        return getattr(system, method)(path, *arguments, **options)

    @property
    def fs(self) -> Any:
        """The fsspec file system."""
        return self._locate()[0]

    def open(self, mode: str = "r", **options: Any) -> Any:
        if "b" not in mode:
            options["encoding"] = options.get("encoding") or "utf-8"
        return self._ask("open", mode, **options)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def read_text(self, encoding: str = "utf-8") -> str:
        with self.open(encoding=encoding) as file:
            return str(file.read())

    def write_bytes(self, data: bytes) -> int:
        with self.open("wb") as file:
            file.write(data)
        return len(data)

    def write_text(self, data: str, encoding: str = "utf-8") -> int:
        self.write_bytes(data.encode(encoding))
        return len(data)

    def exists(self) -> bool:
        return bool(self._ask("exists"))

    def is_file(self) -> bool:
        return bool(self._ask("isfile"))

    def is_dir(self) -> bool:
        return bool(self._ask("isdir"))

    def size(self) -> int:
        return int(self._ask("size"))

    def checksum(self) -> int:
        return int(self._ask("checksum"))

    def sign(self, expiration: int = 100, **options: Any) -> str:
        return str(self._ask("sign", expiration, **options))

    def stat(self) -> Any:
        """fsspec's `info`, which also has `st_size` and `st_mtime`."""
        return _Status(self)

    def _found(self, root: str, paths: Sequence[str]) -> Iterator[ObjectStoragePath]:
        names = (path.strip("/").removeprefix(root.strip("/")).lstrip("/") for path in sorted(paths))
        return (self / name for name in names if name)

    def iterdir(self) -> Iterator[ObjectStoragePath]:
        system, root = self._locate()
        system.invalidate_cache()
        return self._found(root, system.ls(root, detail=False))

    def glob(self, pattern: str) -> Iterator[ObjectStoragePath]:
        import glob

        system, root = self._locate()
        system.invalidate_cache()
        return self._found(root, system.glob(posixpath.join(glob.escape(root), pattern)))

    def rglob(self, pattern: str) -> Iterator[ObjectStoragePath]:
        return self.glob(f"**/{pattern}")

    def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
        if self._is_local:
            import pathlib

            pathlib.Path(self._locate()[1]).mkdir(mode, parents, exist_ok)
        else:
            self._ask("makedirs", exist_ok=exist_ok)

    def touch(self) -> None:
        if not self.exists():
            self.write_bytes(b"")

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self._ask("rm_file")

    def rmdir(self, recursive: bool = False) -> None:
        if recursive and self._is_local and os.path.islink(self._locate()[1]):
            self.unlink()  # What a link points to is not part of this folder.
            return
        if recursive:
            for inner in list(self.iterdir()):
                inner.rmdir(recursive=True) if inner.is_dir() else inner.unlink()
        if self.exists() or not recursive:  # In a bucket, a folder goes with its last file.
            self._ask("rmdir")

    def copy(self, dst: Any, recursive: bool = False) -> ObjectStoragePath:
        """Copy to a path, or into a folder, in any store. A file never shows there half written."""
        target = ObjectStoragePath(dst)
        if self.is_dir():
            if not recursive:
                raise IsADirectoryError(f"{self} is a folder. Pass recursive=True.")
            if target._is_within(self) or self._is_within(target):
                raise ValueError(f"Cannot copy the folder {self} into itself, or over a folder that holds it.")
            target.mkdir(parents=True, exist_ok=True)
            for inner in list(self.iterdir()):
                inner.copy(target / inner.name, recursive=True)
        else:
            target = target / self.name if str(dst).endswith("/") or target.is_dir() else target
            self._copy_file(target)
        return target

    def _is_within(self, other: ObjectStoragePath) -> bool:
        (ours, inner), (theirs, outer) = self._locate(), other._locate()
        if self._is_local and other._is_local:
            inner, outer = os.path.realpath(inner), os.path.realpath(outer)
        return type(ours) is type(theirs) and self.bucket == other.bucket and f"{inner}/".startswith(f"{outer}/")

    def _copy_file(self, target: ObjectStoragePath) -> None:
        if target._is_within(self):
            raise shutil.SameFileError(f"{self} and {target} are the same file.")
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        with self.open("rb") as source:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as sink:
                    if draft._is_local and (model := next(filter(_is_local_file, (target, self)), None)):
                        shutil.copymode(model, draft)
                    shutil.copyfileobj(source, sink, 1 << 22)
                draft._rename(target)
            except BaseException:
                with suppress(Exception):
                    draft.unlink()
                raise

    def _rename(self, target: ObjectStoragePath) -> None:
        from fsspec import AbstractFileSystem

        if type(self.fs).mv is AbstractFileSystem.mv:  # That one would read the names as globs.
            self._ask("cp_file", target._locate()[1])
            self.unlink()
        else:
            self._ask("mv", target._locate()[1])

    def move(self, path: Any, recursive: bool = False) -> ObjectStoragePath:
        target = self.copy(path, recursive)
        self.rmdir(recursive=True) if self.is_dir() else self.unlink()
        return target

    rename = replace = move


def _is_local_file(path: ObjectStoragePath) -> bool:
    return path._is_local and path.is_file()


class _Status(dict[str, Any]):
    def __init__(self, path: ObjectStoragePath) -> None:
        super().__init__(path._ask("info"))
        self._path, self.st_size = path, self["size"]

    @property
    def st_mtime(self) -> float:
        return float(self._path._ask("modified").timestamp())


def has_files(pattern: str) -> bool:
    """Whether a URL, which may be a glob, names a file, or a folder with a file somewhere in it."""
    system, path = ObjectStoragePath(pattern)._locate()
    system.invalidate_cache()
    return any(system.isfile(found) or system.find(found) for found in system.glob(path))
