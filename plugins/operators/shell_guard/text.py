"""Text that knows which of its characters came from conf."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

# Stand-ins for text that is only known once the command runs. No real command can hold a lone surrogate.
_UNKNOWN = "\ud800"
_UNKNOWN_WORDS = "\ud801"
_UNKNOWN_SYNTAX = "\ud802"

# Any character that is not plain. Plain ones mean nothing to a shell inside an argument: letters, digits, the space,
# `_@%+=:,./!^-` and all beyond ASCII. Those are not listed instead, as a range so wide takes milliseconds to compile.
SYNTAX = re.compile(r"""[\x00-\x1f\x7f"#$&'()*;<>?\[\\\]`{|}~]|\ud802""")


class Mark(IntEnum):
    AUTHOR = 0  # Written in the DAG.
    VALUE = 1  # Filled in, but not from conf.
    CONF = 2


@dataclass(frozen=True, order=True)
class Text:
    chars: str
    marks: bytes  # One `Mark` for each character.

    @classmethod
    def of(cls, chars: str, mark: Mark = Mark.AUTHOR) -> Text:
        return cls(chars, bytes([mark]) * len(chars))

    def __len__(self) -> int:
        return len(self.chars)

    def __getitem__(self, span: slice) -> Text:
        return Text(self.chars[span], self.marks[span])

    def __add__(self, other: Text) -> Text:
        return Text(self.chars + other.chars, self.marks + other.marks)

    @property
    def has_conf(self) -> bool:
        return Mark.CONF in self.marks

    @property
    def starts_with_conf(self) -> bool:
        return self[:1].has_conf

    @property
    def conf(self) -> str:
        """The characters that came from conf."""
        if not self.has_conf:
            return ""
        return "".join(char for char, mark in zip(self.chars, self.marks, strict=True) if mark == Mark.CONF)

    @property
    def has_conf_syntax(self) -> bool:
        return bool(SYNTAX.search(self.conf))

    @property
    def has_unknown_conf(self) -> bool:
        return _UNKNOWN_WORDS in self.chars or _UNKNOWN_SYNTAX in self.chars

    @property
    def is_known(self) -> bool:
        return _UNKNOWN not in self.chars and not self.has_unknown_conf

    def join(self, texts: Iterable[Text]) -> Text:
        parts = list(texts)
        return Text(self.chars.join(part.chars for part in parts), self.marks.join(part.marks for part in parts))

    def split(self, separator: str) -> list[Text]:
        """The parts between the matches of a regular expression."""
        parts = []
        start = 0
        for found in re.finditer(separator, self.chars):
            parts.append(self[start : found.start()])
            start = found.end()
        return [*parts, self[start:]]

    def replace(self, old: str, new: Text) -> Text:
        return new.join(self.split(re.escape(old)))

    def quoted(self) -> Text:
        """As `shlex.quote` gives it. The quotes that it adds are not conf."""
        if shlex.quote(self.chars) == self.chars:
            return self
        quote = Text.of("'", Mark.VALUE)
        parts = []
        start = 0
        for found in re.finditer("'", self.chars):
            apostrophe = self[found.start() : found.end()]
            parts += [self[start : found.start()], Text.of("'\"", Mark.VALUE), apostrophe, Text.of("\"'", Mark.VALUE)]
            start = found.end()
        return EMPTY.join([quote, *parts, self[start:], quote])


EMPTY = Text.of("")
SPACE = Text.of(" ")
NUMBER = Text.of("0")
UNKNOWN = Text.of(_UNKNOWN, Mark.VALUE)
CONF_WORDS = Text.of(_UNKNOWN_WORDS, Mark.CONF)
CONF_SYNTAX = Text.of(_UNKNOWN_SYNTAX, Mark.CONF)


def escaped(text: Text) -> Text:
    """Stands for what `printf %q` and `${name@Q}` give: data outside quotes, but not within them."""
    if not text.has_conf_syntax:
        return text.quoted()
    # Bash spells an apostrophe in several ways, so it is replaced with syntax that only the quotes around it disarm.
    syntax = Text.of("$(;)", Mark.CONF)
    return text.replace("'", syntax).replace(_UNKNOWN_SYNTAX, syntax).quoted()


def derived_from(texts: Iterable[Text]) -> Text:
    """A stand-in for whatever might be made out of these texts."""
    with_conf = [text for text in texts if text.has_conf]
    if any(text.has_conf_syntax for text in with_conf):
        return CONF_SYNTAX
    return CONF_WORDS if with_conf else UNKNOWN


class Unsafe(Exception):
    """Conf would be more than data. `role` completes the sentence "It would be ..."."""

    def __init__(self, role: str, text: Text) -> None:
        super().__init__(role)
        self.role = role
        self.text = text


class Unreadable(Exception):
    """The guard cannot tell what Bash would do with a command. The message names the construct."""


def forbid_conf(role: str, *texts: Text) -> None:
    for text in texts:
        if text.has_conf:
            raise Unsafe(role, text)
