"""The tree of a Bash script. It keeps what decides where a value can go, and drops the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from tinyflow_plugins.operators.shell_guard.text import Text


@dataclass
class Literal:
    text: Text


@dataclass
class Parameter:
    """`$name`, or `${` prefix name `[` subscript `]` operator operand `}`."""

    name: str
    quoted: bool
    prefix: str = ""
    subscript: Word | None = None
    operator: str = ""
    operand: Word | None = None


@dataclass
class CommandSubstitution:
    body: Script
    quoted: bool


@dataclass
class ProcessSubstitution:
    body: Script
    is_written_to: bool


@dataclass
class Arithmetic:
    """An expansion, or a command of its own."""

    expression: Word


Part: TypeAlias = Literal | Parameter | CommandSubstitution | ProcessSubstitution | Arithmetic


@dataclass
class Word:
    parts: list[Part]
    splits: bool = True  # False for `name=value` after `export` and its like.

    @property
    def constant(self) -> str | None:
        """The word's text, if it holds no expansion."""
        literals = [part.text.chars for part in self.parts if isinstance(part, Literal)]
        return "".join(literals) if len(literals) == len(self.parts) else None


@dataclass
class Element:
    """A value to assign, with its place in an array if it names one."""

    subscript: Word | None
    value: Word


@dataclass
class Assignment:
    name: str
    elements: list[Element]
    appends: bool
    is_array: bool


@dataclass
class Redirection:
    operator: str
    target: Word  # For a here-document, its body.


@dataclass
class SimpleCommand:
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    declared_arrays: list[Assignment] = field(default_factory=list)


@dataclass
class Branches:
    """A group, a subshell, `if` or `case`: scripts that may each run or not, and the words that choose among them."""

    scripts: list[Script]
    words: list[Word] = field(default_factory=list)


@dataclass
class Loop:
    body: Script
    variable: str | None = None
    words: list[Word] = field(default_factory=list)


@dataclass
class Condition:
    """`[[ ... ]]`"""

    words: list[Word]


@dataclass
class Function:
    name: str
    body: Statement


Command: TypeAlias = SimpleCommand | Branches | Loop | Condition | Arithmetic | Function


@dataclass
class Statement:
    command: Command
    redirections: list[Redirection] = field(default_factory=list)


@dataclass
class Pipeline:
    statements: list[Statement]
    is_certain: bool = True  # False after `&&` or `||`, and in the background.


Script: TypeAlias = list[Pipeline]
