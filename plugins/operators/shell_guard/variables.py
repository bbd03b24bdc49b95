"""What each shell variable may hold at one point of a script."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tinyflow_plugins.operators.shell_guard.text import SPACE, UNKNOWN, Text, derived_from

Fields: TypeAlias = tuple[Text, ...]  # A command's arguments, or an array's elements. A scalar has one.
Choices: TypeAlias = frozenset[Fields]  # One for each way that the script may have gone.

ARGUMENTS = "@"  # The positional parameters are kept as an array of this name.
_REFERENCE = re.compile(r"\$\{?(\w+|@)")
_MOST_CHOICES = 24
_UNSET: Choices = frozenset([(UNKNOWN,)])  # A sourced file may have set it.
_INTEGERS = "RANDOM SRANDOM SECONDS OPTIND HISTCMD LINENO BASHPID BASH_SUBSHELL MAILCHECK".split()


def texts_in(choices: Iterable[Fields]) -> list[Text]:
    return sorted({text for fields in choices for text in fields})


def _bounded(choices: Choices) -> Choices:
    """Too many choices become one, which keeps the words that they all begin with."""
    if len(choices) <= _MOST_CHOICES:
        return choices
    texts = texts_in(choices)
    rest = derived_from(texts)
    if all(len(fields) == 1 for fields in choices):
        return frozenset([(SPACE.join([*_common_start(text.split(" ") for text in texts), rest]),)])
    return frozenset([(*_common_start(choices), rest, rest)])


def _common_start(rows: Iterable[Sequence[Text]]) -> list[Text]:
    columns = zip(*rows, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


class Variables:
    def __init__(self, environment: Mapping[str, Text]) -> None:
        self._values: dict[str, Choices] = {name: frozenset([(text,)]) for name, text in environment.items()}
        self._values[ARGUMENTS] = frozenset([()])
        self._branches: list[dict[str, Choices]] = []
        self.integers = set(_INTEGERS)
        self.arrays: set[str] = set()
        self.associative: set[str] = set()
        self.are_all_known = True  # Until the script runs code that the guard cannot see.

    def is_set(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> Choices:
        return self._values.get(name, _UNSET)

    def texts(self, name: str) -> list[Text]:
        return texts_in(self.get(name))

    def all_texts(self) -> list[Text]:
        return [text for choices in self._values.values() for fields in choices for text in fields]

    def names_conf(self, text: Text) -> bool:
        """Whether a text of the author's would lead to conf if it were evaluated."""
        if text.has_conf:
            return False
        referenced = [ARGUMENTS if name.isdigit() else name for name in _REFERENCE.findall(text.chars)]
        return any(value.has_conf for name in [text.chars.strip(), *referenced] for value in self.texts(name))

    def snapshot(self) -> dict[str, Choices]:
        return dict(self._values)

    def conf_by_name(self) -> dict[str, Text]:
        """The kind of conf in each variable that may hold some."""
        kinds = {name: derived_from(self.texts(name)) for name in self._values}
        return {name: kind for name, kind in kinds.items() if kind.has_conf}

    def replace(self, name: str, choices: Iterable[Fields]) -> None:
        new = frozenset(choices)
        for held in self._branches:
            held[name] = held.get(name, self.get(name)) | new
        self._values[name] = _bounded(new)

    @contextmanager
    def branch(self) -> Iterator[None]:
        """For code that may not run, or may stop part way. Afterwards a variable may hold any value it had in there."""
        held: dict[str, Choices] = {}
        self._branches.append(held)
        try:
            yield
        finally:
            self._branches.pop()
            for name, choices in held.items():
                self._values[name] = _bounded(choices)

    @contextmanager
    def arguments(self, arguments: Iterable[Text]) -> Iterator[None]:
        """For a function or an inner shell, which has positional parameters of its own."""
        outer = self._values[ARGUMENTS]
        outer_held = [held.get(ARGUMENTS, outer) for held in self._branches]
        self._values[ARGUMENTS] = frozenset([tuple(arguments)])
        try:
            with self.branch():
                yield
        finally:
            self._values[ARGUMENTS] = outer
            for held, choices in zip(self._branches, outer_held, strict=True):
                held[ARGUMENTS] = choices
