"""What Bash's builtins do with their arguments. Those that are not listed take them as data, as programs do."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from tinyflow_plugins.operators.shell_guard.options import OptionSyntax
from tinyflow_plugins.operators.shell_guard.parser import DECLARATIONS
from tinyflow_plugins.operators.shell_guard.programs import run_script_file
from tinyflow_plugins.operators.shell_guard.text import (
    CONF_SYNTAX,
    EMPTY,
    NUMBER,
    SPACE,
    Text,
    Unreadable,
    Unsafe,
    derived_from,
    escaped,
    forbid_conf,
)
from tinyflow_plugins.operators.shell_guard.variables import ARGUMENTS, Fields

if TYPE_CHECKING:
    from tinyflow_plugins.operators.shell_guard.analysis import Analysis

_READ = OptionSyntax(valued="-a -d -i -n -N -p -t -u")
_MAPFILE = OptionSyntax(valued="-d -n -O -s -u -C -c")
_EXEC = OptionSyntax(valued="-a")
_FLAGS_ONLY = OptionSyntax()
_SIMPLE_FORMAT = re.compile(r"%([sq])(?: |\\n)?")
_ASSIGNED_NAME = re.compile(r"[^=\[]*(?:\[.*\])?(?=\+?=)", re.DOTALL)


def _without_dashes(arguments: Fields) -> Fields:
    return arguments[1:] if arguments and arguments[0].chars == "--" else arguments


def _store(analysis: Analysis, target: Text, *values: Text, appends: bool = False) -> None:
    name = analysis.expander.variable_name(target)
    if not target.is_known:
        forbid_conf("stored in a variable whose name is not known", *values)
        return
    old = analysis.variables.texts(name)
    if appends:
        values += tuple(before + value for before in old for value in values)
    if name != target.chars:
        analysis.variables.arrays.add(name)
    if name in analysis.variables.arrays:
        values += tuple(old)  # The other elements stay.
    analysis.assign(name, [(value,) for value in values])


def _eval(analysis: Analysis, arguments: Fields) -> list[Text]:
    return analysis.run_code(SPACE.join(_without_dashes(arguments)))


def _source(analysis: Analysis, arguments: Fields) -> list[Text]:
    analysis.variables.are_all_known = False
    operands = _without_dashes(arguments)
    if len(operands) == 1:  # The script then sees the arguments of this one.
        operands += tuple(analysis.variables.texts(ARGUMENTS))
    return run_script_file(analysis, operands)


def _trap(analysis: Analysis, arguments: Fields) -> None:
    for code in _without_dashes(arguments)[:1]:
        analysis.run_code(code)
        if code not in analysis.traps:
            analysis.traps.append(code)


def _alias(analysis: Analysis, arguments: Fields) -> None:
    forbid_conf("part of an alias", *arguments)
    for definition in arguments:
        name = definition.chars.partition("=")[0]
        analysis.aliases[name] = definition[len(name) + 1 :]


def _command(analysis: Analysis, arguments: Fields) -> list[Text]:
    parsed = _FLAGS_ONLY.parse(arguments)
    if parsed.has("-v", "-V"):
        return list(parsed.operands)
    return analysis.run_builtin_or_program(parsed.operands)


def _exec(analysis: Analysis, arguments: Fields) -> list[Text]:
    operands = _EXEC.parse(arguments).operands
    if not operands:
        analysis.keep_input()
    return analysis.run_builtin_or_program(operands)


def _let(analysis: Analysis, arguments: Fields) -> None:
    analysis.expander.check_arithmetic(*arguments)


def check_test(analysis: Analysis, arguments: Fields) -> None:
    """Unlike `[[`, this does not evaluate the operands of `-eq`. But its operators may come from variables."""
    for operator, operand in itertools.pairwise(arguments):
        if operator.chars == "-v" or (operator.has_unknown_conf and operand.has_conf_syntax):
            analysis.expander.variable_name(operand)


def _declare(analysis: Analysis, arguments: Fields) -> list[Text]:
    options = list(itertools.takewhile(lambda text: text.chars.startswith(("-", "+")), arguments))
    forbid_conf("an option of a declaration", *options)
    flags = "".join(option.chars for option in options if option.chars.startswith("-"))
    if "n" in flags:
        raise Unreadable("a name reference")
    operands = arguments[len(options) :]
    for operand in operands:
        _declare_one(analysis, operand, flags)
    return [analysis.any_conf] if "p" in flags or not operands else []


def _declare_one(analysis: Analysis, operand: Text, flags: str) -> None:
    variables = analysis.variables
    assigned = _ASSIGNED_NAME.match(operand.chars)
    target = operand[: assigned.end()] if assigned else operand
    name = analysis.expander.variable_name(target)
    if "i" in flags:
        variables.integers.add(name)
    if "a" in flags or "A" in flags:
        variables.arrays.add(name)
    if "A" in flags:
        variables.associative.add(name)
    if not assigned:
        return
    value = operand[operand.chars.index("=", assigned.end()) + 1 :]
    if name in variables.arrays and (value.chars.startswith("(") or not value[:1].is_known):
        if value.has_conf_syntax:
            raise Unsafe("read again as the elements of an array", value)
        analysis.run_code(Text.of(f"{name}=") + value)
    _store(analysis, target, value, appends=operand.chars.startswith("+", assigned.end()))


def _unset(analysis: Analysis, arguments: Fields) -> None:
    for target in _FLAGS_ONLY.parse(arguments).operands:
        name = analysis.expander.variable_name(target)
        analysis.variables.replace(name, [*analysis.variables.get(name), (EMPTY,)])
        analysis.variables.associative.discard(name)


def _read(analysis: Analysis, arguments: Fields) -> None:
    parsed = _READ.parse(arguments)
    for target in parsed.values("-a"):
        _store_lines(analysis, target)
    for target in parsed.operands or [Text.of("REPLY")]:
        _store(analysis, target, *_lines_read(analysis))


def _store_lines(analysis: Analysis, target: Text) -> None:
    name = analysis.expander.variable_name(target)
    analysis.variables.arrays.add(name)
    analysis.assign(name, [*analysis.variables.get(name), *((line, line) for line in _lines_read(analysis))])


def _lines_read(analysis: Analysis) -> list[Text]:
    return [derived_from(analysis.stdin), *filter(analysis.variables.names_conf, analysis.stdin)]


def _mapfile(analysis: Analysis, arguments: Fields) -> None:
    parsed = _MAPFILE.parse(arguments)
    if parsed.has("-C"):
        raise Unreadable("a callback of mapfile")
    for target in parsed.operands or [Text.of("MAPFILE")]:
        _store_lines(analysis, target)


def _getopts(analysis: Analysis, arguments: Fields) -> None:
    value = derived_from([*arguments, *analysis.variables.texts(ARGUMENTS)])
    for target in [*arguments[1:2], Text.of("OPTARG")]:
        _store(analysis, target, value)


def _wait(analysis: Analysis, arguments: Fields) -> None:
    for target in OptionSyntax(valued="-p").parse(arguments).values("-p"):
        _store(analysis, target, NUMBER)


def _echo(analysis: Analysis, arguments: Fields) -> list[Text]:
    line = SPACE.join(arguments)
    if "\\" in line.chars or line.chars.startswith("-"):
        return [derived_from(arguments)]
    return [line]


def _printf(analysis: Analysis, arguments: Fields) -> list[Text]:
    if len(arguments) > 1 and arguments[0].chars.startswith(CONF_SYNTAX.chars):
        raise Unsafe("an option of printf", arguments[0])
    if not arguments or not arguments[0].chars.startswith("-v"):
        return [_formatted(_without_dashes(arguments))]
    parsed = OptionSyntax(valued="-v").parse(arguments)
    for target in parsed.values("-v"):
        _store(analysis, target, _formatted(parsed.operands))
    return []


def _formatted(arguments: Fields) -> Text:
    if arguments and re.search(r"%[^a-zA-Z%]*n", arguments[0].chars):
        forbid_conf("the name of a variable", *arguments[1:])  # `%n` stores a count in its argument.
    simple = _SIMPLE_FORMAT.fullmatch(arguments[0].chars) if arguments else None
    if simple and simple[1] == "s" and len(arguments) == 2:
        return arguments[1]
    if simple and simple[1] == "q" and (len(arguments) == 2 or simple[0] == "%q "):
        return SPACE.join(map(escaped, arguments[1:]))
    return derived_from(arguments)


def _set(analysis: Analysis, arguments: Fields) -> list[Text]:
    if not arguments:
        return [analysis.any_conf]
    rest = list(arguments)
    while rest and rest[0].chars.startswith(("-", "+")):
        option = rest.pop(0)
        forbid_conf("an option of the shell", option)
        if option.chars in ("-", "--"):
            analysis.variables.replace(ARGUMENTS, [tuple(rest)])
            return []
        if option.chars.endswith("o") and rest:
            option = rest.pop(0)
            forbid_conf("an option of the shell", option)
        if option.chars == "keyword" or re.fullmatch(r"-\w*k\w*", option.chars):
            raise Unreadable("'set -k', which makes assignments of arguments")
    if rest:
        analysis.variables.replace(ARGUMENTS, [tuple(rest)])
    return []


def _shift(analysis: Analysis, arguments: Fields) -> None:
    count = arguments[0].chars if arguments else "1"
    shifted = []
    for fields in analysis.variables.get(ARGUMENTS):
        is_exact = re.fullmatch("[1-9]", count) and not any(text.has_unknown_conf for text in fields)
        if is_exact and int(count) <= len(fields):
            shifted.append(fields[int(count) :])
        else:
            shifted += [fields[start:] for start in range(len(fields) + 1)]
    analysis.variables.replace(ARGUMENTS, shifted)


def _cd(analysis: Analysis, arguments: Fields) -> None:
    folder = derived_from([*arguments, *analysis.variables.texts("PWD")])
    if folder.has_conf_syntax:
        for name in ("PWD", "OLDPWD", "DIRSTACK"):
            analysis.assign(name, [(folder,)])


def _pwd(analysis: Analysis, arguments: Fields) -> list[Text]:
    return analysis.variables.texts("PWD")


def _no_output(analysis: Analysis, arguments: Fields) -> None:
    """Its arguments go nowhere."""


def _takes_code(analysis: Analysis, arguments: Fields) -> None:
    forbid_conf("an argument of a builtin that takes code", *arguments)
    for argument in arguments:
        analysis.expander.check_arithmetic(argument)  # This follows each variable that the code names.


BUILTINS: dict[str, Callable[[Analysis, Fields], list[Text] | None]] = {
    **dict.fromkeys(DECLARATIONS, _declare),
    **dict.fromkeys(["source", "."], _source),
    **dict.fromkeys(["command", "builtin"], _command),
    **dict.fromkeys(["test", "["], check_test),
    **dict.fromkeys(["mapfile", "readarray"], _mapfile),
    **dict.fromkeys(["cd", "pushd"], _cd),
    **dict.fromkeys([":", "true", "false", "exit", "return", "break", "continue"], _no_output),
    **dict.fromkeys("bind compgen complete enable fc hash history jobs shopt".split(), _takes_code),
    "alias": _alias,
    "echo": _echo,
    "eval": _eval,
    "exec": _exec,
    "getopts": _getopts,
    "let": _let,
    "printf": _printf,
    "pwd": _pwd,
    "read": _read,
    "set": _set,
    "shift": _shift,
    "trap": _trap,
    "unset": _unset,
    "wait": _wait,
}
