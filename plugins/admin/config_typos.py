"""Settings that look like slips of the hand. Any other unknown option may be a plugin's or a DAG's, and is let be."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from tinyflow import DEFAULTS, Settings

_SECTIONS = "core scheduler alerts retention webserver smtp email secrets operators celery dask remote".split()


def misspelt_options(settings: Settings) -> Iterator[str]:
    for section, key in settings.options():
        source = (settings.lookup(section, key) or ("", ""))[1]
        keys = [known for where, known in DEFAULTS if where == section]
        if source.lower().startswith("tinyflow") and key not in keys:
            for near in difflib.get_close_matches(section, _SECTIONS, 1, 0.85) if section not in _SECTIONS else ():
                if not section.startswith(f"{near}."):
                    yield f"[{section}] {key} in {source} has no effect. Did you mean [{near}]?"
            for near in difflib.get_close_matches(key, keys, 1, 0.9):
                yield f"[{section}] {key} in {source} has no effect. Did you mean {near}?"
