"""Works out once, before a run's tries are forked, what each of them would otherwise work out for itself."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from tinyflow import DAG, Settings, templates_of
from tinyflow_plugins.runtime.templates import Templates

_USUAL_TYPES: tuple[type, ...] = (str, int, float, bool, type(None), list, tuple, dict)
_ABSTRACT_TYPES: tuple[type, ...] = (Mapping, Sequence, Iterable, os.PathLike)


def fill_caches(dags: Sequence[DAG], settings: Settings) -> None:
    for dag in dags:
        for is_dated in (True, False):
            settings.context_makers(dag.dialect, is_dated)
        templates = templates_of(dag)
        if isinstance(templates, Templates):
            templates.prepare()
    settings.gather("tinyflow_secrets", settings=settings)
    _ = settings.xcom_backend
    hashlib.sha256()  # OpenSSL sets itself up for the first digest.
    for kind, abstract in itertools.product(_USUAL_TYPES, _ABSTRACT_TYPES):
        issubclass(kind, abstract)  # The first such question is put to every subclass of the abstract type.
