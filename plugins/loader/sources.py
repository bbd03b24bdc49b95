"""Where plugins come from. Every process looks, so this imports nothing and reads little."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from tinyflow import Settings, list_files

_GROUPS = (b"[tinyflow]", b"[airflow.plugins]")


class Source:
    """A file of the home's, or the entry point of a package. `path` is that file, or the one that declares it."""

    def __init__(self, name: str, path: str, target: str, package: str = "") -> None:
        self.name, self.path, self.target, self.package = name, path, target, package

    def __str__(self) -> str:
        return f"{self.name} (from the package {self.package})" if self.package else self.name

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def key(self) -> str:
        return f"{sys.prefix} {self.path} {self.target}"  # Several environments may share a home.


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _names_in(folder: str | os.PathLike[str]) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def installed_sources() -> Iterator[Source]:
    """The entry points of our groups. `importlib.metadata` would take some 30 ms to find that there are none."""
    seen: set[str] = set()
    for folder in sys.path:
        try:
            found = _in_folder(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns)
        except OSError:
            continue
        yield from (source for name, sources in found.items() if name not in seen for source in sources)
        seen.update(found)


@functools.lru_cache(maxsize=64)
def _in_folder(folder: str, changed: int) -> dict[str, list[Source]]:
    """The fork server reads these for all of its children. An install changes the folder's time."""
    found: dict[str, list[Source]] = {}
    for entry in sorted(name for name in _names_in(folder) if name.endswith((".dist-info", ".egg-info"))):
        name, _, version = entry.rpartition(".")[0].partition("-")
        text = _read(path := f"{folder}/{entry}/entry_points.txt")
        ours, package = _GROUPS[0] in text or _GROUPS[1] in text, f"{name.replace('_', '-')} {version}".strip()
        found.setdefault(name.lower(), [*_entry_points(path, package)] if ours else [])
    return found


def _entry_points(path: str, package: str) -> Iterator[Source]:
    group = b""
    for line in map(bytes.strip, _read(path).splitlines()):
        if line.startswith(b"["):
            group = line
        elif group in _GROUPS and b"=" in line and not line.startswith(b"#"):
            name, _, target = line.decode().partition("=")
            yield Source(name.strip(), path, target.partition("[")[0].replace(" ", ""), package)


def _files(settings: Settings, every: bool) -> Iterator[Source]:
    folder = settings.folder("plugins_folder")
    if not (folder and _names_in(folder)):
        return
    for path in list_files(folder, settings, settings.home if folder.is_relative_to(settings.home) else None):
        # Most files there are modules for DAGs to import, and importing them all would slow every process.
        if path.endswith(".py") and (every or b"hookimpl" in (text := _read(path)) or b"Plugin" in text):
            module = os.path.relpath(path, folder)[:-3].replace(os.sep, ".").removesuffix(".__init__")
            yield Source(os.path.relpath(path, folder.parent), path, module)


def find_sources(settings: Settings, every_file: bool = False) -> list[Source]:
    """The home's files that may be plugins, and then the installed ones."""
    return [*_files(settings, every_file), *installed_sources()]
