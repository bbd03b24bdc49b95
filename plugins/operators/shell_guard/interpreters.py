"""Programs that take code in another language. The guard reads none of those, so it looks only for the plain signs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tinyflow_plugins.operators.shell_guard.options import OptionSyntax
from tinyflow_plugins.operators.shell_guard.text import CONF_SYNTAX, Text, Unsafe
from tinyflow_plugins.operators.shell_guard.variables import Fields

_ROLE = "code for an interpreter"
_PYTHON = re.compile(r"(?:python|pypy)[0-9.]*")
_OTHER = re.compile(r"(?:perl|ruby|node|php|lua|Rscript)[0-9.]*")
_PYTHON_OPTIONS = OptionSyntax(valued="-c -m -W -X")
_OTHER_OPTIONS = OptionSyntax(valued="-e -E -r --eval")
_AWK_OPTIONS = OptionSyntax(valued="-F -v -f")
_LEAVES_A_STRING = re.compile(rf"""['"`$\\\n;(){{}}{CONF_SYNTAX.chars}]""")
_STARTS_A_SHELL = re.compile(r"\b(?:system|popen|execSync|shell_exec|getoutput)\b|shell\s*=\s*True|\|\s*getline")
_SED_EXECUTE = re.compile(r"(?:^|^-e|[;\n{/$0-9])[ \t]*g?(e)(?=[\s;]|$)")


def check_interpreter(name: str, arguments: Fields, stdin: list[Text]) -> None:
    if _PYTHON.fullmatch(name):
        _check_command_line(_PYTHON_OPTIONS, ("-c",), arguments, stdin)
    elif _OTHER.fullmatch(name):
        _check_command_line(_OTHER_OPTIONS, ("-e", "-E", "-r", "--eval"), arguments, stdin)
    elif name in ("awk", "gawk", "mawk"):
        line = _AWK_OPTIONS.parse(arguments)
        if not line.has("-f"):
            _check_code(line.operands[:1])
    elif name == "sed":
        _check_sed(arguments)


def _check_command_line(syntax: OptionSyntax, code: tuple[str, ...], arguments: Fields, stdin: list[Text]) -> None:
    line = syntax.parse(arguments, last=("-", "-c", "-m"))
    _check_code(line.values(*code))
    has_program = line.has("-m", *code) or (line.operands and not line.has("-"))
    if not has_program:
        _check_code(stdin)


def _check_code(programs: Iterable[Text]) -> None:
    for code in programs:
        if not code.has_conf:
            continue
        if code.starts_with_conf or _LEAVES_A_STRING.search(code.conf) or _STARTS_A_SHELL.search(code.chars):
            raise Unsafe(_ROLE, code)


def _check_sed(arguments: Fields) -> None:
    """GNU sed's `e` runs a shell command."""
    for argument in arguments:
        for found in _SED_EXECUTE.finditer(argument.chars):
            if argument[found.start(1) :].has_conf:
                raise Unsafe(_ROLE, argument)
