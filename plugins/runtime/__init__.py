"""What a running task sees: its context, templates, XCom types, captured output and triggers."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from tinyflow import (
    DAG,
    Channel,
    Dialect,
    EngineClient,
    ImportFindings,
    Json,
    PreloadedLibraries,
    Serializer,
    Settings,
    Spool,
    TaskRunner,
    hookimpl,
)

NAMES = {
    "priorities": "PriorityWeightStrategy",
    "instances": "TaskInstance DagRun DagRunType",
    "xcoms": "XCom",
    "assets": "Metadata",
    "notifiers": "BaseNotifier",
    "triggers": "BaseTrigger TriggerEvent",
    "templates": "literal",
}


@hookimpl
def tinyflow_preload(dag: DAG | None) -> Iterable[str]:
    from tinyflow_plugins.runtime.context import needs_libraries

    libraries = ["pendulum", "jinja2.sandbox", "jinja2.ext", "croniter"] if dag is None or needs_libraries(dag) else []
    return [
        *libraries,
        *(f"{__name__}.{name}" for name in ("warm_caches", "macros", "serializers", "arrays")),
    ]


@hookimpl
def tinyflow_start_interpreter() -> None:
    from tinyflow_plugins.runtime import exiting, forking, import_watch, log_writer  # noqa: F401 (for every fork)

    log_writer.replace_standard_streams()
    forking.prepare()


@hookimpl
def tinyflow_watch_import() -> Callable[[], ImportFindings]:
    from tinyflow_plugins.runtime.import_watch import ImportWatch

    return ImportWatch().finish


@hookimpl
def tinyflow_import_libraries(names: Sequence[str], settings: Settings) -> PreloadedLibraries:
    from tinyflow_plugins.runtime.libraries import import_libraries

    return import_libraries(names, settings)


@hookimpl(trylast=True)
def tinyflow_wind_up(is_last: bool, patience: float) -> bool:
    return bool(sys.modules[f"{__name__}.exiting"].wind_up(is_last, patience))


@hookimpl
def tinyflow_after_import(path: str, settings: Settings) -> None:
    # A process that multiprocessing spawns imports this for `__main__`, and so finds the DAG's functions.
    sys.modules["__main__"].__spec__ = ModuleSpec(f"{__name__}.spawned", None)
    os.environ["TINYFLOW_SPAWNED"] = json.dumps([path, *settings.arguments])


@hookimpl
def tinyflow_requests() -> Mapping[str, Callable[..., Json]]:
    from tinyflow_plugins.runtime.requests import REQUESTS

    return REQUESTS


@hookimpl(trylast=True)
def tinyflow_before_fork(dags: Sequence[DAG], settings: Settings) -> None:
    from tinyflow_plugins.runtime.warm_caches import prepare_for_forks

    prepare_for_forks(dags, settings)


@hookimpl
def tinyflow_context(dialect: Dialect, dated: bool) -> Mapping[str, Callable[[TaskRunner], Any]]:
    from tinyflow_plugins.runtime.context import makers

    return makers(dialect, dated)


@hookimpl(trylast=True)
def tinyflow_templates(dag: DAG | None) -> Any:
    from tinyflow_plugins.runtime.templates import Templates

    return Templates(dag)


@hookimpl(trylast=True)
def tinyflow_serializers() -> Iterable[Serializer]:
    from tinyflow_plugins.runtime import arrays, serializers

    return [*arrays.SERIALIZERS, *serializers.SERIALIZERS]  # In this order, as a pandas Timestamp is a datetime too.


@hookimpl(trylast=True)
def tinyflow_capture(spool: Spool, output: int, show: Callable[[str], None] | None) -> Any:
    return _capture_class()(spool, output, show)


@functools.cache
def _capture_class() -> Any:
    return importlib.import_module(f"{__name__}.capture").Capture


@hookimpl(trylast=True)
def tinyflow_serve_triggers(orders: Channel, client: EngineClient) -> bool:
    from tinyflow_plugins.runtime.triggers import serve

    serve(orders, client)
    return True
