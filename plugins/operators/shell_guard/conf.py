"""The text in a run's conf, and how it is recognised in a command."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from tinyflow_plugins.operators.shell_guard.text import SYNTAX, Mark, Text

_NUMBER_OR_DATE = re.compile(
    r" *|[+-]?[0-9]+(?:[-.:,][0-9]+)*|[0-9-]{8,10}T[0-9][0-9:.]*(?:Z|[+-][0-9:]+)?",
)
_GAP = re.compile(r"[\W_]+")
_WORD = re.compile(r"[\w./-]+")
_QUOTED = re.compile(r"""'[^']*'(?:"'"'[^']*')*""")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # Unlike lower(), it keeps the length.
_NEIGHBOURS = 3


class Origin(IntEnum):
    """What is known of where a part of a command came from, before its content is looked at."""

    WRITTEN = 0  # The text of a template, or a constant of a function.
    SAFE = 1  # A value that conf cannot reach, such as `ds` or a param's default.
    STORED = 2  # From a variable or a connection, which a task could have set from conf.
    UNKNOWN = 3  # From an XCom, a macro or Python code.
    CONF = 4  # An expression that reads conf.


def is_harmless(text: str) -> bool:
    """A number, a date or blank text runs nothing, wherever it stands."""
    return bool(_NUMBER_OR_DATE.fullmatch(text))


def strings_in(value: Any) -> Iterator[str]:
    """The text in a value. A key that is one plain word is left out, as it says nothing about a command's words."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from (key for key in value if isinstance(key, str) and (" " in key or SYNTAX.search(key)))
        yield from strings_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from strings_in(part)


def _has_keys(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_keys, value))
    return isinstance(value, dict) and bool(value)


@dataclass(frozen=True)
class _Sign:
    """A syntax character, with the nearest letters on one side of it."""

    before: str
    char: str
    after: str


def _syntax_in(text: str) -> Iterator[tuple[int, _Sign]]:
    for gap in _GAP.finditer(text):
        if SYNTAX.search(gap[0]):
            before = _GAP.split(text[max(0, gap.start() - _NEIGHBOURS) : gap.start()])[-1]
            after = _GAP.split(text[gap.end() : gap.end() + _NEIGHBOURS])[0]
            for found in SYNTAX.finditer(text, *gap.span()):
                yield found.start(), _Sign(before, found[0], after)


def _occurrences(part: str, text: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + 1)


class Conf:
    """The strings that whoever triggered the run has chosen."""

    def __init__(self, values: Mapping[str, Any], authored: Mapping[str, list[Any]]) -> None:
        """`authored` holds the default and the choices of each declared param, which are the author's text."""
        self.names: set[str] = set()  # The entries that hold any such string, or any key.
        self.strings: set[str] = set()
        for name, value in values.items():
            own = authored.get(name, [])
            chosen = set(strings_in({name: value})) - set(strings_in(own))
            chosen = {text for text in chosen if not is_harmless(text)}
            self.strings |= chosen
            if chosen or (_has_keys(value) and value not in own):
                self.names.add(name)
        self.has_text = bool(self.names or values.keys() - authored.keys())
        self._authored = {*authored, *strings_in(list(authored.values()))} - self.strings

    @cached_property
    def lowered(self) -> list[str]:
        return sorted({text.translate(_LOWER) for text in self.strings})

    @cached_property
    def words(self) -> set[str]:
        text = "\n".join(self.lowered)
        return {word for word in {*_WORD.findall(text), *_GAP.split(text)} if not is_harmless(word)}

    @cached_property
    def syntax(self) -> set[str]:
        return set(SYNTAX.findall("".join(self.strings)))

    @cached_property
    def signs(self) -> set[_Sign]:
        signs = {sign for text in self.lowered for _, sign in _syntax_in(text)}
        return {
            half for sign in signs for half in (_Sign(sign.before, sign.char, ""), _Sign("", sign.char, sign.after))
        }

    def mark_expression(self, value: str) -> Text:
        """A value computed from conf is all conf, except for syntax that conf lacks, such as the brackets of a list."""
        if is_harmless(value) or value in self._authored:
            return Text.of(value, Mark.VALUE)
        marks = bytearray(Text.of(value, Mark.CONF).marks)
        for found in SYNTAX.finditer(value):
            if found[0] not in self.syntax:
                marks[found.start()] = Mark.VALUE
        return Text(value, bytes(marks))

    def recognise(self, text: Text, origins: bytes) -> Text:
        """Mark what looks like conf in those parts of a text whose origin leaves that open."""
        if Origin.UNKNOWN not in origins and Origin.STORED not in origins:
            return text
        return Text(text.chars, _Search(self, text, origins).marks())


class _Search:
    """Conf may be cut up on its way, so this looks for whole strings, for parts, for words and for bits of syntax."""

    def __init__(self, conf: Conf, text: Text, origins: bytes) -> None:
        self._conf = conf
        self._chars = text.chars.translate(_LOWER)
        self._origins = origins
        self._marks = bytearray(text.marks)
        self._quoted: dict[int, range] = {}  # For each position in a string that was found properly quoted: its span.

    def marks(self) -> bytes:
        for text in self._conf.lowered:
            self._find_quoted(text)
        for text in self._conf.lowered:
            self._find_whole(text)
        for run in re.finditer(bytes([Origin.UNKNOWN]) + b"+", self._origins):
            self._find_part(*run.span())
            self._find_words(*run.span())
        self._find_syntax()
        return bytes(self._marks)

    def _mark(self, start: int, end: int) -> None:
        span = self._quoted.get(start)
        if span and end <= span.stop and end - start < len(span):
            return
        self._marks[start:end] = bytes([Mark.CONF]) * (end - start)

    def _is_open(self, start: int, end: int, text: str) -> bool:
        """Whether conf may be here. One word is no sign that a variable or a connection was set from conf."""
        origins = self._origins[start:end]
        return Origin.UNKNOWN in origins or (Origin.STORED in origins and not _WORD.fullmatch(text))

    def _find_quoted(self, text: str) -> None:
        if "'" not in text and text not in self._chars:
            return
        once = Text.of(text, Mark.CONF).quoted()
        if once.chars == text:
            return
        forms = [once.quoted(), once]
        if "'" in text:
            forms.append(once[1:-1])  # As it is within a longer text that was quoted.
        for form in forms:
            for start in _occurrences(form.chars, self._chars):
                span = range(start, start + len(form))
                if start not in self._quoted and self._is_open(start, start + 1, text):
                    self._marks[span.start : span.stop] = form.marks
                    self._quoted.update(dict.fromkeys(span, span))

    def _find_whole(self, text: str) -> None:
        if text == "'" and "'\"'\"'" in self._chars:
            return  # It was found quoted, and every other quote would look like it.
        for start in _occurrences(text, self._chars):
            end = start + len(text)
            inside_a_word = text.isalnum() and (self._is_unknown_letter(start - 1) or self._is_unknown_letter(end))
            if self._is_open(start, end, text) and not inside_a_word:
                self._mark(start, end)

    def _is_unknown_letter(self, position: int) -> bool:
        if not 0 <= position < len(self._chars):
            return False
        return self._origins[position] == Origin.UNKNOWN and self._chars[position].isalnum()

    def _find_part(self, start: int, end: int) -> None:
        value = self._chars[start:end]
        has_letters = any(char.isalnum() for char in value)
        if has_letters and not is_harmless(value) and any(value in text for text in self._conf.lowered):
            self._mark(start, end)

    def _find_words(self, start: int, end: int) -> None:
        for word in _WORD.finditer(self._chars, start, end):
            if word[0] in self._conf.words:
                self._mark(*word.span())

    def _find_syntax(self) -> None:
        added_quotes = self._added_quotes()
        for position, sign in _syntax_in(self._chars):
            if self._origins[position] not in (Origin.UNKNOWN, Origin.STORED) or position in added_quotes:
                continue
            # Conf may adjoin other letters, so fewer neighbours count too.
            halves = [_Sign(sign.before[cut:], sign.char, "") for cut in range(len(sign.before))]
            halves += [_Sign("", sign.char, sign.after[: cut + 1]) for cut in range(len(sign.after))]
            if not self._conf.signs.isdisjoint(halves):
                self._mark(position, position + 1)

    def _added_quotes(self) -> set[int]:
        """The positions of the quotes that `shlex.quote` may have put round a part of conf."""
        positions = set()
        for run in re.finditer(bytes([Origin.UNKNOWN]) + b"+", self._origins):
            for quoted in _QUOTED.finditer(self._chars, *run.span()):
                positions |= {quoted.start(), quoted.end() - 1}
                for inner in re.finditer("'\"'\"'", quoted[0]):
                    positions |= {quoted.start() + inner.start() + offset for offset in (0, 1, 3, 4)}
        return positions
