"""The import finder that serves `airflow.*` from the table."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from tinyflow import TinyflowError
from tinyflow_plugins.airflow_compat.table import MODULES, UNSUPPORTED
from tinyflow_plugins.providers import catalog

for _table in ("providers.table", "airflow_compat.plugin_names"):  # Each adds to MODULES.
    importlib.import_module(f"tinyflow_plugins.{_table}")

_PACKAGES = {name.rsplit(".", depth)[0] for name in MODULES for depth in range(name.count(".") + 1)}
_PACKAGES |= catalog.NAMESPACES


def _resolve(target: str) -> Any:
    """A target is "module:attribute", where a leading dot stands for `tinyflow_plugins`; or a name in `tinyflow`."""
    module, _, path = target.rpartition(":")
    value = importlib.import_module(module or "tinyflow", "tinyflow_plugins")
    for part in path.split("."):
        value = getattr(value, part)
    return value


def _unsupported(name: str) -> ImportError | None:
    reason = next((why for prefix, why in UNSUPPORTED.items() if f"{name}.".startswith(f"{prefix}.")), None)
    return ImportError(f"tinyflow does not support {name}. {reason}", name=name) if reason else None


class _Alias(ModuleType):
    """Unknown names raise, as they would in Airflow: providers and DAG files probe for features that way."""

    def __getattr__(self, name: str) -> Any:
        names, child = MODULES.get(self.__name__, {}), f"{self.__name__}.{name}"
        if name == "__all__" and "__file__" not in vars(self):  # `import *` must not need a provider that it can spare.
            return [one for one, target in names.items() if not target.startswith(catalog.ROOT)] or list(names)
        if name in names:
            setattr(self, name, value := _resolve(names[name]))
            return value
        if child in _PACKAGES and not catalog.is_hosted(child):
            return importlib.import_module(child)
        raise (not name.startswith("_") and _unsupported(child)) or AttributeError(
            f"module {self.__name__!r} has no attribute {name!r}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing airflow.decorators.task_group must not hide the function of that name.
        if not (isinstance(value, _Alias) and name in MODULES.get(self.__name__, ())):
            super().__setattr__(name, value)


class _RestoringLoader(SourceFileLoader):
    """Loads a provider's own module, and lets the table answer for the names that it no longer has."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.__class__ = _Alias


def _refuse(error: ImportError | None) -> None:
    """Fail an import with our own message. `importlib.util.find_spec` only asks, and must get None."""
    if error and sys._getframe(3).f_code.co_name != "find_spec":  # Above us are the finder and importlib's search.
        raise error


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "airflow":
            return None
        if catalog.is_hosted(name):
            spec = PathFinder.find_spec(name, path)
            if spec and (spec.origin or not catalog.is_known(name)):  # An uninstall can leave an empty folder.
                if spec.origin and name in MODULES:
                    spec.loader = _RestoringLoader(name, spec.origin)
                return spec
            if name.rpartition(".")[0] in catalog.NAMESPACES:
                _refuse(_unsupported(name) or catalog.not_installed(name))
                return None
        if name not in _PACKAGES:
            _refuse(_unsupported(name))
            return None
        spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name in catalog.NAMESPACES:  # Real provider packages are found below these as usual.
            spec.submodule_search_locations = [os.path.join(folder, *name.split(".")) for folder in sys.path]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install_airflow_names() -> None:
    """Make `import airflow...` give tinyflow's classes in this process. Call it before any such import."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if getattr(sys.modules.get("airflow"), "__file__", None):
        raise TinyflowError(
            "Apache Airflow has been imported already. Call tinyflow.install_airflow_names() before that."
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == "airflow"]:
        del sys.modules[name]  # The empty namespace that provider packages make.
    sys.meta_path.insert(0, _Finder())
