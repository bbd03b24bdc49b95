"""Works out once, before a run's tries are forked, what each of them would otherwise work out for itself."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from tinyflow import DAG, Settings, templates_of
from tinyflow_plugins.runtime.huge_pages import use_huge_pages
from tinyflow_plugins.runtime.templates import Templates

_USUAL_TYPES: tuple[type, ...] = (str, int, float, bool, type(None), list, tuple, dict)
_ABSTRACT_TYPES: tuple[type, ...] = (Mapping, Sequence, Iterable, os.PathLike)

_MOST_DAGS = 4  # The run is of only one of its file's DAGs, which may be thousands.


def prepare_for_forks(dags: Sequence[DAG], settings: Settings) -> None:
    """Each run has an import of its own, and a few forks would not repay much work."""
    for dag in dags:
        settings.context_makers(dag.dialect, True)
        templates_of(dag)
    settings.gather("tinyflow_secrets", settings=settings)
    _ = settings.codec, settings.xcom_backend
    if _may_have_more_tasks(dags, than=8):
        _fill_libraries_caches(dags)
    if _may_have_more_tasks(dags, than=50):
        use_huge_pages()


def _may_have_more_tasks(dags: Sequence[DAG], than: int) -> bool:
    return any(len(dag.task_dict) > than or any(task.expansion for task in dag.task_dict.values()) for dag in dags)


def _fill_libraries_caches(dags: Sequence[DAG]) -> None:
    for templates in map(templates_of, dags[:_MOST_DAGS]):
        if isinstance(templates, Templates):
            templates.prepare()
    hashlib.sha256()  # OpenSSL sets itself up for the first digest.
    for kind, abstract in itertools.product(_USUAL_TYPES, _ABSTRACT_TYPES):
        issubclass(kind, abstract)  # The first such question is put to every subclass of the abstract type.
