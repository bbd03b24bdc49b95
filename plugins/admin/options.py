"""Settings that the scheduler reads for its background jobs. A mistake in one is reported, and stops nothing else."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import TypeVar

from tinyflow import Settings, did_you_mean

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")

_SECONDS_IN_UNIT = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "ds", "day", "days"), 86400),
}


def seconds(text: str) -> float:
    """Parse a length of time, such as 90, 90s, 15 min or 2h."""
    match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) *(?P<unit>[a-z]*)", text.lower())
    if not match or match["unit"] not in _SECONDS_IN_UNIT:
        raise ValueError("a length of time, such as 90s, 15m, 2h or 1d")
    return float(match["number"]) * _SECONDS_IN_UNIT[match["unit"]]


def count(text: str) -> int:
    """Parse a whole number above 0."""
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise ValueError("a whole number above 0")
    return int(text)


class Options:
    """Reads options from the first of some sections that has them. `problems` names those that could not be used."""

    def __init__(self, settings: Settings, *sections: str) -> None:
        self.settings = settings
        self.sections = sections
        self.problems: list[str] = []

    def get(self, key: str, parse: Callable[[str], _Value], default: _Default) -> _Value | _Default:
        """An option's value. For bad text, `parse` raises a `ValueError` that says what it expects."""
        for section in self.sections:
            given = self.settings.lookup(section, key)
            if not given:
                continue
            text, source = given
            if not text.strip():
                return default
            try:
                return parse(text.strip())
            except ValueError as expected:
                self.problems.append(f"[{section}] {key} in {source} is not used. Set it to {expected}.")
        return default

    def allow_only(self, keys: Collection[str]) -> None:
        """Count any other option in these sections as a problem."""
        for section, key in self.settings.options():
            if section in self.sections and key not in keys:
                self.problems.append(f"[{section}] has no option {key!r}.{did_you_mean(key, keys)}")
