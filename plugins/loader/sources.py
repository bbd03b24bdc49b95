"""Where plugins come from. Every process looks, so this imports nothing and reads little."""

from __future__ import annotations

import functools
import os
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tinyflow import Settings, list_files

_PLUGIN_GROUPS = ("[tinyflow]", "[airflow.plugins]")
POLICY_GROUP = "[airflow.policy]"
_GROUPS = (*_PLUGIN_GROUPS, POLICY_GROUP)
_OPENLINEAGE = "airflow.providers.openlineage."
# These have nothing but pages for Airflow's web server, and listeners that report usage to their maker.
# cosmos's policy only moves some retries to another queue, and refusing it would fail every DAG file.
_LEFT_OUT = ("cosmos.plugin", "cosmos.plugin.cluster_policy", "dagfactory.plugin")


class Source:
    """A file of the home's, or the entry point of a package. `path` is that file, or the one that declares it."""

    def __init__(
        self, name: str, path: str, target: str, package: str = "", group: str = "", variant: str = ""
    ) -> None:
        self.name = name
        self.path = path
        self.target = target  # "module" or "module:attribute".
        self.package = package  # Its name and version. Empty for a file of the home's.
        self.group = group
        self.variant = variant  # Stands for the settings that decide what it gives, if there are such.

    def __str__(self) -> str:
        if self.package:
            return f"{self.name} (from the package {self.package})"
        return self.name

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def key(self) -> str:
        return f"{sys.prefix} {self.path} {self.target}{self.variant}"  # Several environments may share a home.


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _names_in(folder: str | os.PathLike[str]) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def installed_sources(groups: Collection[str] = _PLUGIN_GROUPS, but: str = "") -> Iterator[Source]:
    """The entry points of these groups. `importlib.metadata` would take some 30 ms to find that there are none."""
    earlier: list[frozenset[str]] = []  # The packages of the folders before, which hide those with the same name.
    for folder in sys.path:
        if folder and folder == but:
            continue
        try:
            packages = _packages_in(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns)
        except OSError:
            continue
        for name, sources in packages.entry_points.items():
            if not any(name in names for names in earlier):
                yield from (source for source in sources if source.group in groups)
        earlier.append(packages.names)


class _Packages(NamedTuple):
    """Those in one folder."""

    names: frozenset[str]
    entry_points: dict[str, list[Source]]  # Of the few that have any of ours.


@functools.lru_cache(maxsize=64)
def _packages_in(folder: str, modified_at: int) -> _Packages:
    """They are cached for forks, until an install changes the folder's time."""
    packages: dict[str, list[Source]] = {}
    metadata_folders = [name for name in _names_in(folder) if name.endswith((".dist-info", ".egg-info"))]
    for entry in sorted(metadata_folders):
        name, _, version = entry.rpartition(".")[0].partition("-")
        package = f"{name.replace('_', '-')} {version}".strip()
        packages.setdefault(name.lower(), _entry_points(f"{folder}/{entry}/entry_points.txt", package))
    return _Packages(frozenset(packages), {name: sources for name, sources in packages.items() if sources})


def _entry_points(path: str, package: str) -> list[Source]:
    text = _read(path)
    if not any(group.encode() in text for group in _GROUPS):
        return []
    sources = []
    group = ""
    for line in map(bytes.strip, text.splitlines()):
        if line.startswith(b"["):
            group = line.decode(errors="replace")
        elif group in _GROUPS and b"=" in line and not line.startswith(b"#"):
            name, _, target = line.decode().partition("=")
            without_extras = target.partition("[")[0]
            sources.append(Source(name.strip(), path, without_extras.replace(" ", ""), package, group))
    return [source for source in sources if source.module not in _LEFT_OUT]


def _looks_like_plugin(path: str) -> bool:
    """Most files in a plugins folder are modules for DAGs to import, and trying them all would slow every process."""
    text = _read(path)
    return b"hookimpl" in text or b"Plugin" in text


def _home_sources(settings: Settings, every_file: bool) -> Iterator[Source]:
    folder = settings.folder("plugins_folder")
    if not folder or not _names_in(folder):
        return
    top = settings.home if folder.is_relative_to(settings.home) else None
    for path in list_files(folder, settings, top):
        if path.endswith(".py") and (every_file or _looks_like_plugin(path)):
            module = os.path.relpath(path, folder).removesuffix(".py").replace(os.sep, ".")
            yield Source(os.path.relpath(path, folder.parent), path, module.removesuffix(".__init__"))


def _with_variant(source: Source, settings: Settings) -> Source:
    """OpenLineage's plugin is empty until it is told where to send events, so each such setting needs its own trial."""
    if not source.module.startswith(_OPENLINEAGE):
        return source
    options = [(key, settings.lookup(section, key)) for section, key in settings.options() if section == "openlineage"]
    variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENLINEAGE"))
    checksum = zlib.crc32(ascii([options, variables]).encode())
    return Source(source.name, source.path, source.target, source.package, source.group, f" {checksum:x}")


def find_sources(settings: Settings, every_file: bool = False) -> list[Source]:
    """The home's files that may be plugins, and then the installed ones."""
    installed = [_with_variant(source, settings) for source in installed_sources()]
    return [*_home_sources(settings, every_file), *installed]
