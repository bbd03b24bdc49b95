"""Where result files are kept. Each is named by its digest: the SHA-256 of its content, in hex."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import mmap
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

DIGEST = re.compile("[0-9a-f]{64}")
PIECE_SIZE = 4 << 20

_SMALLEST_MAPPED = 8 << 20  # A mapping holds a descriptor, and a task may read thousands of smaller results.


def digest_of(parts: Iterable[bytes | memoryview]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


class Space(NamedTuple):
    """That of a disk, in bytes."""

    free: int
    total: int


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class ResultStore:
    """A place for result files that every task can reach. Implement the first five methods."""

    def put(self, digest: str, parts: Sequence[memoryview]) -> None:
        """Store a file, which may be there already. It must survive a power cut once this returns."""
        raise NotImplementedError

    def size(self, digest: str) -> int | None:
        """The size of a file, or None if there is no such file."""
        raise NotImplementedError

    def open(self, digest: str) -> IO[bytes]:
        raise NotImplementedError

    def digests(self) -> Iterable[str]:
        """The files that may be deleted if this home does not refer to them."""
        raise NotImplementedError

    def delete(self, digest: str) -> None:
        raise NotImplementedError

    def add(self, parts: Sequence[memoryview], writer: str) -> str:
        """Store content, and give its digest. `writer` is the name of the try's spool."""
        digest = digest_of(parts)
        if self.size(digest) != sum(map(len, parts)):
            self.put(digest, parts)
        return digest

    def disown(self) -> None:
        """Two databases now refer to these files, so neither is to delete any until the user says which."""

    def space(self) -> Space | None:
        """That of the disk which holds the files. If it is known, a task waits while that disk is full."""
        return None

    def pieces(self, digest: str) -> Iterator[bytes]:
        with self.open(digest) as file:
            yield from iter(lambda: file.read(PIECE_SIZE), b"")

    def load(self, digest: str, size: int) -> memoryview:
        """A file's content, in memory that the caller may change."""
        content = memoryview(bytearray(size))
        position = 0
        for piece in self.pieces(digest):
            content[position : position + len(piece)] = piece
            position += len(piece)
        return content


class Folder(ResultStore):
    """A folder of this machine. A file is written as a draft, synced, and only then given its name."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _file(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise ValueError(f"{digest!r:.100} is not the name of a result file.")
        return self.path / digest

    def size(self, digest: str) -> int | None:
        try:
            return self._file(digest).stat().st_size
        except FileNotFoundError:
            return None

    def open(self, digest: str) -> IO[bytes]:
        return self._file(digest).open("rb")

    def space(self) -> Space:
        disk = os.statvfs(next(folder for folder in (self.path, *self.path.parents) if folder.exists()))
        return Space(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)

    def _names(self) -> list[str]:
        return os.listdir(self.path) if self.path.exists() else []

    def digests(self) -> Iterable[str]:
        return filter(DIGEST.fullmatch, self._names())

    def delete(self, digest: str) -> None:
        self._file(digest).unlink(missing_ok=True)

    def load(self, digest: str, size: int) -> memoryview:
        with self._file(digest).open("rb") as file:
            if size >= _SMALLEST_MAPPED:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            content = memoryview(bytearray(size))
            file.readinto(content)
            return content

    def put(self, digest: str, parts: Iterable[bytes | memoryview]) -> None:
        self.keep(self._write_draft(parts, ""), digest)

    def add(self, parts: Sequence[memoryview], writer: str) -> str:
        """Hashing takes about as long as writing, so the two are done at once."""
        digests = []
        hashing = threading.Thread(target=lambda: digests.append(digest_of(parts)), daemon=True)
        hashing.start()
        try:
            draft = self._write_draft(parts, writer)
        finally:
            hashing.join()
        self.keep(draft, digests[0])
        return digests[0]

    def draft(self, writer: str, name: str) -> Path:
        """A place for a file that is being written. It may stay for as long as the writer's spool does."""
        if not self.path.is_dir():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            sync(self.path.parent)
        return self.path / f"{writer}+{name}.draft"

    def drafts(self) -> dict[Path, str]:
        """Each draft, with its writer."""
        return {self.path / name: name.rpartition("+")[0] for name in self._names() if name.endswith(".draft")}

    def _write_draft(self, parts: Iterable[bytes | memoryview], writer: str) -> Path:
        draft = self.draft(writer, os.urandom(8).hex())
        try:
            with open(draft, "xb", opener=open_private) as file:
                file.writelines(parts)
            sync(draft)
        except BaseException:
            draft.unlink(missing_ok=True)  # It may be what has filled the disk.
            raise
        return draft

    def keep(self, draft: Path, digest: str) -> None:
        """Give a synced draft its name. That replaces an earlier copy, and so mends one that is damaged."""
        draft.replace(self._file(digest))
        sync(self.path)


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, `fsync` leaves the data in the drive's cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        else:
            os.fsync(fd)
    finally:
        os.close(fd)
