"""Finds the words of a Bash script and what each is for. It reads enough of the grammar to know data from code."""

from __future__ import annotations

import re
from typing import NamedTuple

_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|[<>][>&|]?)(?!\()|&>>?")
_ARITHMETIC = re.compile(r"\$?\(\(.*?(?:\)\)|\Z)", re.DOTALL)
# Text that the shell takes as it stands. The first form is what `shlex.quote` makes.
_LITERAL = re.compile(r"""'[^']*'(?:"'"'[^']*')*|"[^"$`\\]*\"""")
_BACKTICKS = re.compile(r"`((?:\\.|[^`\\])*)`?", re.DOTALL)
_BARE_TEXT = re.compile(r"""\\.?|\$'(?:\\.|[^'\\])*'|\$\{[^}]*\}|\$\[[^\]]*\]|[^ \t\n;&|()<>"'`\\$]+|[$']""", re.DOTALL)
_QUOTED_TEXT = re.compile(r"""\\.?|[^"`\\$]+|\$""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")

_SHELLS = frozenset("sh bash dash ksh zsh".split())
_BEFORE_A_COMMAND = frozenset("! { if then elif else while until do time exec command env nohup sudo".split())
_READS_ARGUMENTS_AS_CODE = frozenset("eval ssh su watch trap alias let [[".split())


class Word(NamedTuple):
    start: int
    end: int


class Script:
    """`programs` are the words that name what runs. `literals` are the quoted texts that no shell reads again."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.programs: list[Word] = []
        self.literals: list[Word] = []
        self._commands(0, len(text), nested=False)

    def _commands(self, at: int, end: int, nested: bool, until_bracket: bool = False) -> int:
        """Read commands up to `end` or a closing bracket, and give where they stop. `nested` text is read twice."""
        text, depth, command, documents = self.text, 0, _Command(), list[tuple[str, bool]]()
        while at < end:
            if found := _BLANK.match(text, at, end) or _ARITHMETIC.match(text, at, end):
                at = found.end()
            elif found := _REDIRECTION.match(text, at, end):
                start = (_BLANK.match(text, found.end(), end) or found).end()
                at = self._word(start, end, nested or command.runs_its_input)
                if found[1] in ("<<", "<<-"):
                    documents.append((re.sub(r"""['"\\]""", "", text[start:at]), command.runs_its_input))
            elif (stop := self._word(at, end, nested or command.takes_code)) > at:
                self._note(Word(at, stop), command)
                at = stop
            else:
                mark, at = text[at], at + 1
                if mark == ")" and not depth and until_bracket:
                    break
                depth += (mark == "(") - (mark == ")" and depth > 0)
                while mark == "\n" and documents:
                    at = self._document(at, end, *documents.pop(0))
                in_list = text[at - 2 : at] == "=(" or (mark == "\n" and command.in_list)
                command = _Command(in_list)
        return at

    def _note(self, word: Word, command: _Command) -> None:
        spelled = self.text[word.start : word.end]
        if command.takes_script or command.words[-1:] == ["eval"]:
            quotes = int(spelled[0] in "'\"")
            self._commands(word.start + quotes, word.end - quotes, nested=True)
        if command.wants_program and not _ASSIGNMENT.match(spelled):
            self.programs.append(word)
            command.wants_program = spelled in _BEFORE_A_COMMAND
        command.add(spelled.rpartition("/")[2])

    def _word(self, at: int, end: int, is_code: bool) -> int:
        text, quoted = self.text, False
        while at < end:
            if found := _ARITHMETIC.match(text, at, end) if text[at] == "$" else None:
                at = found.end()
            elif text.startswith("$(", at):
                at = self._commands(at + 2, end, is_code, until_bracket=True)
            elif found := _BACKTICKS.match(text, at, end):
                self._commands(*found.span(1), nested=True)
                at = found.end()
            elif not quoted and (found := _LITERAL.match(text, at, end)):
                self.literals += [] if is_code else [Word(*found.span())]
                at = found.end()
            elif text[at] == '"':
                at, quoted = at + 1, not quoted
            elif found := (_QUOTED_TEXT if quoted else _BARE_TEXT).match(text, at, end):
                at = found.end()
            else:
                break
        return at

    def _document(self, at: int, end: int, delimiter: str, is_code: bool) -> int:
        last = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(self.text, at, end)
        if is_code:
            self._commands(at, last.start() if last else end, nested=True)
        return last.end() if last else end


class _Command:
    """The words of one simple command so far. `in_list`: they are the elements of an array."""

    def __init__(self, in_list: bool = False) -> None:
        self.words: list[str] = []
        self.in_list, self.wants_program = in_list, not in_list
        self._has_shell = self._rereads = False

    def add(self, word: str) -> None:
        self.words.append(word)
        self._has_shell |= word in _SHELLS
        self._rereads |= word in _READS_ARGUMENTS_AS_CODE

    @property
    def takes_script(self) -> bool:
        """Whether the next word is the script of `sh -c`."""
        return self._has_shell and bool(re.fullmatch(r"-[a-z]*c", self.words[-1]))

    @property
    def takes_code(self) -> bool:
        return self._rereads or self.takes_script

    @property
    def runs_its_input(self) -> bool:
        return self._rereads or (self._has_shell and (self.words[-1] in _SHELLS or self.words[-1].startswith("-")))
