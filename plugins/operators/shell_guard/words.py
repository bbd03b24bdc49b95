"""Reads the words of a Bash script: quotes, escapes and expansions.

The reader notes each character that it takes as data. Conf anywhere else is syntax, so a construct that it does not
know can only lead to a refusal.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod

from tinyflow_plugins.operators.shell_guard.syntax import (
    Arithmetic,
    CommandSubstitution,
    Literal,
    Parameter,
    Part,
    ProcessSubstitution,
    Script,
    Word,
)
from tinyflow_plugins.operators.shell_guard.text import EMPTY, UNKNOWN, Mark, Text, Unreadable, Unsafe

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BARE = re.compile(r"""[^ \t\n;&|()<>"'`\\$]+""")
_IN_QUOTES = re.compile(r"""[^"`\\$]+""")
_IN_DOCUMENT = re.compile(r"[^`\\$]+")
_IN_BRACKETS = re.compile(r"""[^"'`\\$()\[\]}]+""")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_INERT_QUOTED = re.compile(r"""'[^'"`\\$(){}\[\]]*'""")
_ANSI_QUOTED = re.compile(r"\$'((?:\\.|[^'\\])*)'", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{1,2})|([0-7]{1,3})|(.))", re.DOTALL)
_ANSI_LETTERS = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "\\": "\\", "'": "'", '"': '"'}
_BACKTICKS = re.compile(r"`((?:\\.|[^`\\])*)`", re.DOTALL)
_SHORT_PARAMETER = re.compile(rf"\$({NAME}|[0-9@*#?$!-])")
_BRACED_PARAMETER = re.compile(rf"\$\{{([#!]?)({NAME}|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=+?]|@[A-Za-z]|[:#%/^,~*@]|(?=\})")
_PROCESS = re.compile(r"[<>]\(")
_PATTERN_GROUP = re.compile(r"(?<=[?*+@!])\(")
_CLOSING = {"(": ")", "[": "]"}


def _unescape_ansi(escape: re.Match[str]) -> str:
    hexadecimal, octal, letter = escape.groups()
    if letter:
        return _ANSI_LETTERS.get(letter, UNKNOWN.chars)
    return chr(int(hexadecimal, 16) if hexadecimal else int(octal, 8))


class WordReader(ABC):
    def __init__(self, source: Text) -> None:
        self.source = source
        self.chars = source.chars
        self.at = 0
        self._unread_marks = bytearray(source.marks)

    @abstractmethod
    def substitution_body(self) -> Script:
        """Read commands up to and including a closing parenthesis."""

    @abstractmethod
    def parse_apart(self, source: Text) -> Script:
        """Parse a text that Bash cuts out before it reads it."""

    def sees(self, prefix: str | tuple[str, ...]) -> bool:
        return self.chars.startswith(prefix, self.at)

    def skip(self, prefix: str) -> bool:
        if not self.sees(prefix):
            return False
        self.at += len(prefix)
        return True

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.chars, self.at)
        if found:
            self.at = found.end()
        return found

    def unreadable(self) -> Unreadable:
        if self.at >= len(self.chars) or (self.sees("'") and self.chars.count("'", self.at) == 1):
            return Unreadable("a quote, bracket or block that is left open")
        return Unreadable(f"the text at {self.chars[self.at : self.at + 20]!r}")

    def data(self, start: int, end: int, *, any_character: bool = False) -> Literal:
        """Take a span as data. Conf in it must be plain, unless `any_character` is set."""
        text = self.source[start:end]
        if any_character or not text.has_conf_syntax:
            self._unread_marks[start:end] = bytes(len(text))
        return Literal(text)

    def is_whole_value(self, start: int, end: int) -> bool:
        """A value within a longer quoted text does not count: that text is often code for another program."""
        return Mark.AUTHOR not in self.source.marks[start:end]

    def check_conf_was_data(self, end: int) -> None:
        position = self._unread_marks.find(Mark.CONF, 0, end)
        if position >= 0:
            raise Unsafe("shell syntax", self.source[position : position + 60])

    def word(self, *, is_regex: bool = False) -> Word:
        """An unquoted word. It has no parts if none starts here."""
        parts: list[Part] = []
        depth = 0
        while self.at < len(self.chars):
            start = self.at
            if self.take(_BARE):
                parts.append(self.data(start, self.at))
            elif self.skip("\\\n"):
                if parts and _BARE.match(self.chars, self.at):
                    raise Unreadable("a word that is split over two lines")
            elif self.sees(("'", '"', "\\", "$", "`")):
                parts += self._quote_or_expansion()
            elif self.take(_PROCESS):
                parts.append(ProcessSubstitution(self.substitution_body(), self.chars[start] == ">"))
            elif self._continues_pattern(depth, is_regex):
                depth += {"(": 1, ")": -1}.get(self.chars[start], 0)
                parts.append(self._author_character())
            else:
                break
        return Word(parts)

    def _continues_pattern(self, depth: int, is_regex: bool) -> bool:
        """Whether an operator's character belongs to a glob's group or to a regular expression."""
        if depth or _PATTERN_GROUP.match(self.chars, self.at):
            return True
        return is_regex and self.sees(("(", "|"))

    def _author_character(self) -> Literal:
        self.at += 1
        return Literal(self.source[self.at - 1 : self.at])

    def _quote_or_expansion(self) -> list[Part]:
        if self.sees("'"):
            return [self._single_quoted()]
        if self.sees("$'"):
            return [self._ansi_quoted()]
        if self.skip('"') or self.skip('$"'):
            return self._double_quoted()
        if self.skip("\\"):
            self.at += 1
            return [self.data(self.at - 1, self.at)]
        return [self._expansion(quoted=False)]

    def _single_quoted(self) -> Literal:
        found = self.take(_SINGLE_QUOTED)
        if not found:
            raise self.unreadable()
        came_quoted = Mark.AUTHOR not in (self.source.marks[found.start()], self.source.marks[found.end() - 1])
        return self.data(*found.span(1), any_character=came_quoted or self.is_whole_value(*found.span(1)))

    def _ansi_quoted(self) -> Literal:
        found = self.take(_ANSI_QUOTED)
        if not found:
            raise self.unreadable()
        parts = []
        start = found.start(1)
        for escape in _ANSI_ESCAPE.finditer(self.chars, *found.span(1)):
            parts += [self.data(start, escape.start()).text, Text.of(_unescape_ansi(escape))]
            start = escape.end()
        return Literal(EMPTY.join([*parts, self.data(start, found.end(1)).text]))

    def _double_quoted(self) -> list[Part]:
        opened = self.at
        parts: list[Part] = []
        while not self.skip('"'):
            start = self.at
            if self.take(_IN_QUOTES):
                fills_quotes = start == opened and self.sees('"') and self.is_whole_value(start, self.at)
                parts.append(self.data(start, self.at, any_character=fills_quotes))
            else:
                parts.append(self._escape_or_expansion(escapable='$`"\\'))
        return parts or [Literal(EMPTY)]

    def document(self, *, expands: bool) -> Word:
        """All the rest of the text, as the body of a here-document."""
        if not expands:
            return Word(self._lines(self.at, len(self.chars)))
        parts: list[Part] = []
        while self.at < len(self.chars):
            start = self.at
            if self.take(_IN_DOCUMENT):
                parts += self._lines(start, self.at)
            else:
                parts.append(self._escape_or_expansion(escapable="$`\\"))
        return Word(parts)

    def _lines(self, start: int, end: int) -> list[Part]:
        parts: list[Part] = []
        for line in re.compile(r".+\n?|\n").finditer(self.chars, start, end):
            line_start = self.chars.rfind("\n", 0, line.start()) + 1
            fills_line = line[0].endswith("\n") and self.is_whole_value(line_start, line.end() - 1)
            parts.append(self.data(*line.span(), any_character=fills_line))
        return parts

    def _escape_or_expansion(self, escapable: str) -> Part:
        if self.skip("\\\n"):
            return Literal(EMPTY)
        if not self.sees("\\"):
            return self._expansion(quoted=True)
        if self.sees(tuple("\\" + char for char in escapable)):
            self.at += 1
        return self._author_character()

    def _expansion(self, *, quoted: bool) -> Part:
        if self.sees("`"):
            return self._backticks(quoted)
        if self.skip("$(("):
            return self.arithmetic()
        if self.skip("$["):
            return Arithmetic(self.bracketed("]"))
        if self.skip("$("):
            return CommandSubstitution(self.substitution_body(), quoted)
        if self.sees("${"):
            return self._braced_parameter(quoted)
        found = self.take(_SHORT_PARAMETER)
        if found:
            return Parameter(found[1], quoted)
        if self.sees("$"):
            return self._author_character()
        raise self.unreadable()

    def _backticks(self, quoted: bool) -> CommandSubstitution:
        found = self.take(_BACKTICKS)
        if not found:
            raise self.unreadable()
        body = self.source[found.start(1) : found.end(1)]
        self.data(*found.span(1), any_character="\\" not in body.conf)
        escapable = r'[$`\\"]' if quoted else r"[$`\\]"
        parts = []
        start = 0
        for escape in re.finditer(r"\\" + escapable, body.chars):
            parts.append(body[start : escape.start()])
            start = escape.start() + 1
        return CommandSubstitution(self.parse_apart(EMPTY.join([*parts, body[start:]])), quoted)

    def arithmetic(self) -> Arithmetic:
        """What follows `((`."""
        expression = self.bracketed(")")
        if not self.skip(")"):
            raise Unreadable("'((' that opens two subshells")
        return Arithmetic(expression)

    def _braced_parameter(self, quoted: bool) -> Parameter:
        found = self.take(_BRACED_PARAMETER)
        if not found:
            raise self.unreadable()
        parameter = Parameter(found[2], quoted, prefix=found[1])
        if self.skip("["):
            parameter.subscript = self.bracketed("]")
        operator = self.take(_OPERATOR)
        if not operator:
            raise self.unreadable()
        parameter.operator = operator[0]
        parameter.operand = self.bracketed("}", has_quotes=not quoted and operator[0] != ":")
        return parameter

    def bracketed(self, closing: str, *, has_quotes: bool = False) -> Word:
        """Read up to and including a closing bracket. Unless `has_quotes`, Bash expands even what is in '...'."""
        parts: list[Part] = []
        depth = 0
        while depth or not self.skip(closing):
            start = self.at
            if self.take(_IN_BRACKETS):
                parts.append(self.data(start, self.at))
            elif self.sees(tuple("()[]}")):
                if _CLOSING.get(self.chars[start]) == closing:
                    depth += 1
                elif self.sees(closing):
                    depth -= 1
                parts.append(self._author_character())
            elif has_quotes or self.sees(('"', "\\")):
                parts += self._quote_or_expansion()
            elif self.take(_INERT_QUOTED):
                parts.append(self.data(start, self.at))
            else:
                parts.append(self._expansion(quoted=True))
        return Word(parts)
