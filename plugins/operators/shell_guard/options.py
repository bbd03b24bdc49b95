"""Splits the options off a command line, as `getopt` does."""

from __future__ import annotations

from dataclasses import dataclass, field

from tinyflow_plugins.operators.shell_guard.text import Text, forbid_conf
from tinyflow_plugins.operators.shell_guard.variables import Fields

_ROLE = "an option of a command that runs or assigns its arguments"


@dataclass(frozen=True)
class Option:
    name: str
    value: Text | None = None


@dataclass
class CommandLine:
    options: list[Option] = field(default_factory=list)
    operands: Fields = ()
    # The last option is not a known one, so the first operand may really be its value.
    is_ambiguous: bool = False

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def values(self, *names: str) -> list[Text]:
        return [option.value for option in self.options if option.name in names and option.value is not None]


@dataclass(frozen=True)
class OptionSyntax:
    valued: str = ""  # The options that take a value, with spaces between them.
    flags: str = ""  # Those known to take none.

    def parse(self, arguments: Fields, last: tuple[str, ...] = ()) -> CommandLine:
        """Read up to an operand, or past one of `last`. Conf may be the value of an option, but may not choose one."""
        line = CommandLine()
        rest = list(arguments)
        while rest and rest[0].chars.startswith("-"):
            word = rest.pop(0)
            if word.chars == "--":
                line.is_ambiguous = False
                break
            line.options += self._long(word, rest) if word.chars.startswith("--") else self._short(word, rest)
            option = line.options[-1]
            line.is_ambiguous = option.value is None and option.name not in self.flags.split()
            if option.name in last:
                break
        line.operands = tuple(rest)
        return line

    def _long(self, word: Text, rest: list[Text]) -> list[Option]:
        name, equals, _ = word.chars.partition("=")
        forbid_conf(_ROLE, word[: len(name)])
        if equals:
            return [Option(name, word[len(name) + 1 :])]
        if name in self.valued.split() and rest:
            return [Option(name, rest.pop(0))]
        return [Option(name)]

    def _short(self, word: Text, rest: list[Text]) -> list[Option]:
        options: list[Option] = []
        for index in range(1, len(word)):
            forbid_conf(_ROLE, word[: index + 1])
            name = "-" + word.chars[index]
            attached = word[index + 1 :]
            if name in self.valued.split() and (attached or rest):
                return [*options, Option(name, attached or rest.pop(0))]
            options.append(Option(name))
        return options or [Option("-")]
