"""Settings that the scheduler reads for its chores. A mistake in one is reported, and stops nothing else."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

from tinyflow import Settings, did_you_mean

_UNITS = {"s sec second": 1, "m min minute": 60, "h hour": 3600, "d day": 86400}


def seconds(text: str) -> float:
    """A length of time, such as 90, 90s, 15 min or 2h."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.lower()):
        for names, size in _UNITS.items():
            if (match[2].removesuffix("s") or "s") in names.split() and match[2] != "ms":
                return float(match[1]) * size
    raise ValueError("a length of time, such as 90s, 15m, 2h or 1d")


def count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise ValueError("a whole number above 0")
    return int(text)


class Options:
    """The options of some sections, of which the first to have one wins. `problems` names what could not be used."""

    def __init__(self, settings: Settings, *sections: str) -> None:
        self.settings, self.sections, self.problems = settings, sections, list[str]()

    def get(self, key: str, parse: Callable[[str], Any] = str, default: Any = None) -> Any:
        for section in self.sections:
            if found := self.settings.lookup(section, key):
                try:
                    return parse(found[0].strip()) if found[0].strip() else default
                except ValueError as expected:
                    self.problems.append(f"[{section}] {key} in {found[1]} is not used. Set it to {expected}.")
        return default

    def allow_only(self, keys: Collection[str]) -> None:
        for section, key in self.settings.options():
            if section in self.sections and key not in keys:
                self.problems.append(f"[{section}] has no option {key!r}.{did_you_mean(key, keys)}")
