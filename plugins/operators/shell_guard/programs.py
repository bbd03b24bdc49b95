"""What programs do with their arguments and input: shells, programs that start others, and all the rest."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tinyflow_plugins.operators.shell_guard.interpreters import check_interpreter
from tinyflow_plugins.operators.shell_guard.options import CommandLine, OptionSyntax
from tinyflow_plugins.operators.shell_guard.paths import PATTERN, check_path
from tinyflow_plugins.operators.shell_guard.text import (
    CONF_SYNTAX,
    CONF_WORDS,
    NUMBER,
    SPACE,
    UNKNOWN,
    Text,
    Unreadable,
    Unsafe,
    derived_from,
    forbid_conf,
)
from tinyflow_plugins.operators.shell_guard.variables import Fields
from tinyflow_plugins.operators.shell_guard.wrappers import CODE_OPTIONS, WRAPPERS, Wrapper

if TYPE_CHECKING:
    from tinyflow_plugins.operators.shell_guard.analysis import Analysis

_SHELL = re.compile(r"(?:r?bash|sh|d?ash|hush|posh|yash|[mlo]?ksh|pdksh|zsh)(?:[-.]?(?:[0-9.]+|static|exe))?|exe")
_OTHER_SHELLS = ("csh", "tcsh", "fish", "pwsh", "powershell", "nu", "xonsh", "tmux", "screen")
_COMMAND_FLAG = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_SSH_COMMAND = re.compile(r"\s*\w*command[\s=]+", re.IGNORECASE)
_DECODERS = "base32 base64 basenc xxd openssl uudecode gunzip zcat tr".split()
_SEARCHERS = "grep egrep fgrep rg pgrep man".split()  # To these, `sh -c` is only words.
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_XARGS = OptionSyntax(
    valued="-a -d -E -I -J -L -n -P -s --arg-file --delimiter --max-args --max-procs --max-chars",
    flags="-0 -i -o -p -r -t -x --null --no-run-if-empty --verbose --replace",
)
_PARALLEL = OptionSyntax(valued="-j --jobs -n -N -a -S --colsep --joblog --halt", flags="-0 -k --will-cite --bar")
_CONTAINER_TOOLS = "docker docker-compose podman kubectl oc singularity apptainer".split()


def run_program(analysis: Analysis, arguments: Fields) -> list[Text]:
    name = posixpath.basename(arguments[0].chars)
    rest = arguments[1:]
    if "/" in arguments[0].chars:
        _run_all(analysis, analysis.read_file(arguments[0]), rest)
    if _SHELL.fullmatch(name):
        return _run_shell(analysis, rest)
    if name in WRAPPERS:
        return _run_wrapper(analysis, name, rest)
    if rest and f"{name} {rest[0].chars}" in WRAPPERS:
        return _run_wrapper(analysis, f"{name} {rest[0].chars}", rest[1:])
    if name in _SPECIAL:
        return _SPECIAL[name](analysis, rest)
    if UNKNOWN.chars in name or PATTERN.search(name):
        _check_unknown_program(analysis, arguments)
    check_interpreter(name, rest, analysis.stdin)
    if name not in _SEARCHERS:
        _check_code_options(analysis, name, rest)
        _check_inner_shell(analysis, rest, is_container=name in _CONTAINER_TOOLS)
    return _output_of(analysis, name, rest)


def _inputs(analysis: Analysis, arguments: Fields) -> list[Text]:
    contents = [content for path in arguments for content in analysis.read_file(path)]
    return [*arguments, *analysis.stdin, *contents]


def _output_of(analysis: Analysis, name: str, arguments: Fields) -> list[Text]:
    """A program may print any part of what it is given."""
    if _prints_a_number(name, arguments):
        return [NUMBER]
    output = derived_from(_inputs(analysis, arguments))
    if name in _DECODERS and output.has_conf and not _translates_to_plain(name, arguments):
        return [CONF_SYNTAX]
    return [output, *filter(analysis.variables.names_conf, analysis.stdin)]


def _translates_to_plain(name: str, arguments: Fields) -> bool:
    return name == "tr" and bool(arguments) and bool(re.fullmatch(r"[\w -]*|\[:\w+:\]", arguments[-1].chars))


def _prints_a_number(name: str, arguments: Fields) -> bool:
    if name == "wc":
        return all(text.chars.startswith("-") and not text.has_conf for text in arguments)
    if name == "date":
        return any(re.fullmatch(r"\+(?:%[sYmdHMSjuF]|-)+", text.chars) for text in arguments)
    return name == "grep" and len(arguments) <= 3 and arguments[:1] == (Text.of("-c"),)


def _run_all(analysis: Analysis, scripts: Iterable[Text], arguments: Fields = ()) -> list[Text]:
    """Check texts that another shell runs."""
    output = []
    for script in list(scripts):
        with analysis.variables.arguments(arguments):
            output += analysis.run_code(script)
    return output


def _run_input(analysis: Analysis, arguments: Fields = ()) -> list[Text]:
    scripts = analysis.stdin
    with analysis.reading([]):
        return _run_all(analysis, scripts, arguments)


def run_script_file(analysis: Analysis, arguments: Fields) -> list[Text]:
    if not arguments:
        return []
    check_path(arguments[0], "the name of the script to run")
    scripts = analysis.read_file(arguments[0])
    output = [derived_from([*arguments, *analysis.stdin])]
    with analysis.reading([text for text in analysis.stdin if text not in scripts]):
        return output + _run_all(analysis, scripts, arguments[1:])


def _run_shell(analysis: Analysis, arguments: Fields) -> list[Text]:
    rest = list(arguments)
    flags = ""
    while rest and rest[0].chars.startswith(("-", "+")):
        option = rest.pop(0)
        forbid_conf("an option of a shell", option)
        if option.chars in ("-", "--"):
            break
        if option.chars in ("--rcfile", "--init-file"):
            run_script_file(analysis, tuple(rest[:1]))
            del rest[:1]
        elif not option.chars.startswith("--"):
            flags += option.chars
            values = option.chars.lower().count("o")
            forbid_conf("an option of a shell", *rest[:values])
            del rest[:values]
    if "i" in flags:
        forbid_conf("the value of ENV, which names code to run", *analysis.variables.texts("ENV"))
    if rest and rest[0] == UNKNOWN:  # It may be options, -c among them.
        forbid_conf("run by a shell whose options are not known", *rest[1:2])
    if "c" in flags:
        with analysis.variables.branch():
            analysis.variables.replace("0", [tuple(rest[1:2]) or (Text.of("sh"),)])
            return _run_all(analysis, rest[:1], tuple(rest[2:]))
    if "s" in flags or not rest:
        return _run_input(analysis, tuple(rest))
    return run_script_file(analysis, tuple(rest))


def _check_inner_shell(analysis: Analysis, arguments: Fields, *, is_container: bool) -> None:
    """Any program may be a wrapper, so a shell's name among its arguments counts if it is used as a shell is."""
    for index, argument in enumerate(arguments):
        if is_container and argument.chars == "--":
            analysis.run_builtin_or_program(arguments[index + 1 :])
        if not _SHELL.fullmatch(posixpath.basename(argument.chars)):
            continue
        rest = arguments[index + 1 :]
        # Other words may come between, as in `docker run --entrypoint sh image -c ...`.
        from_flag = tuple(itertools.dropwhile(lambda text: not _COMMAND_FLAG.fullmatch(text.chars), rest))
        if from_flag:
            _run_possible_shell(analysis, from_flag)
        elif not argument.has_conf and (is_container or all(text.chars == "-s" for text in rest)):
            _run_possible_shell(analysis, rest)


def _run_possible_shell(analysis: Analysis, arguments: Fields) -> None:
    """If the code holds no conf and is not Bash, the program is no shell after all, as in `$PYTHON -c "print(1)"`."""
    try:
        _run_shell(analysis, arguments)
    except Unreadable:
        code = [*itertools.takewhile(lambda text: not text.starts_with_conf, arguments), *analysis.stdin]
        if any(text.has_conf or "$" in text.chars for text in code):
            raise


def _check_unknown_program(analysis: Analysis, arguments: Fields) -> None:
    """A name that is only known at run time may be that of a shell, of `eval` or of a wrapper, or nothing at all."""
    rest = arguments[1:]
    if arguments[0].chars.startswith("{"):
        forbid_conf("an argument of a program whose name is not known", *rest, *analysis.stdin)
    has_only_options = all(text.chars.startswith("-") and not text.has_conf for text in rest)
    has_command_flag = any(_COMMAND_FLAG.fullmatch(text.chars) for text in rest)
    if has_only_options or (has_command_flag and rest[0].chars.startswith("-")):
        _run_possible_shell(analysis, rest)
    elif "/" not in arguments[0].chars:
        command = itertools.dropwhile(lambda text: text.chars.isdigit(), rest)
        analysis.run_builtin_or_program(tuple(command))


def _check_code_options(analysis: Analysis, name: str, arguments: Fields) -> None:
    for index, argument in enumerate(arguments):
        option = next((one for one in CODE_OPTIONS.get(name, ()) if _gives_option(argument, one)), None)
        if option:
            forbid_conf(f"an option with which {name} runs a command", argument[: len(option)])
            attached = argument[len(option) :].split("^=(?:exec=)?")[-1]
            _run_all(analysis, [attached] if attached else arguments[index + 1 : index + 2])
        elif name in ("scp", "sftp"):
            _check_ssh_option(analysis, argument[2:] if argument.chars.startswith("-o") else argument)


def _gives_option(argument: Text, option: str) -> bool:
    if option.startswith("--"):
        return argument.chars.partition("=")[0] == option
    return argument.chars.startswith(option)


def _check_ssh_option(analysis: Analysis, option: Text) -> None:
    command = _SSH_COMMAND.match(option.chars)
    if command:
        _run_all(analysis, [option[command.end() :]])


def _run_wrapper(analysis: Analysis, name: str, arguments: Fields) -> list[Text]:
    wrapper = WRAPPERS[name]
    names_user_by_option = name == "runuser" and wrapper.parse(arguments).has("-u", "--user")
    leading = 0 if names_user_by_option else wrapper.leading
    output = []
    with analysis.variables.branch():
        for line in _readings(wrapper, arguments, leading):
            output += _run_wrapped(analysis, name, line)
    return output


def _readings(syntax: OptionSyntax, arguments: Fields, leading: int = 0) -> list[CommandLine]:
    """Each way to tell a wrapper's own arguments from its command. The command is left in `operands`."""
    line = syntax.parse(arguments)
    if not line.operands:
        return [line]
    if line.operands[0][:1].has_unknown_conf:
        raise Unsafe("an option or the program of a command that runs another", line.operands[0])
    others = []
    if leading:
        others += _readings(syntax, line.operands[1:], leading - 1)
    if line.is_ambiguous:
        others += _readings(syntax, line.operands[1:], leading)
    readings = [CommandLine(line.options + other.options, other.operands) for other in others]
    return readings if leading else [line, *readings]


def _run_wrapped(analysis: Analysis, name: str, line: CommandLine) -> list[Text]:
    wrapper = WRAPPERS[name]
    command = _assign_leading(analysis, line.operands) if name in ("env", "sudo") else line.operands
    code = line.values(*wrapper.code.split())
    if name == "ssh":
        for option in line.values("-o"):
            _check_ssh_option(analysis, option)
    if name.endswith(" exec"):
        _assign_leading(analysis, tuple(line.values("-e", "--env")))
    if name == "env" and code:
        words = [*code, *(text.quoted() for text in command)]
        return _run_all(analysis, [SPACE.join([Text.of("env"), *words])])
    if name == "env" and not command:
        return [analysis.any_conf]
    if name == "sudo" and line.has("-i", "-s", "--login", "--shell"):
        analysis.expander.expand_again(*command)  # It escapes all but `$` for the shell that it starts.
    if name in ("su", "runuser"):
        forbid_conf("the name of the program to run", *line.values("-s", "--shell"))
    return _run_all(analysis, code, command[1:]) + _run_operands(analysis, wrapper, command, has_code=bool(code))


def _run_operands(analysis: Analysis, wrapper: Wrapper, command: Fields, *, has_code: bool) -> list[Text]:
    if not command:
        return [] if has_code else _run_input(analysis)  # With no command, most wrappers start a shell.
    if wrapper.joins:
        return _run_all(analysis, [SPACE.join(command)])
    if command[0].chars.startswith("-"):
        return _run_shell(analysis, command)  # As in `su user -- -c ...`.
    return analysis.run_builtin_or_program(command)


def _assign_leading(analysis: Analysis, arguments: Fields) -> Fields:
    """Set the variables of `env NAME=value command`, and give the command."""
    for index, argument in enumerate(arguments):
        name, equals, _ = argument.chars.partition("=")
        if not equals:
            return arguments[index:]
        forbid_conf("the name of a variable", argument[: len(name) + 1])
        analysis.assign(name, [(argument[len(name) + 1 :],)])
    return ()


def _xargs(analysis: Analysis, arguments: Fields) -> list[Text]:
    output = []
    for line in _readings(_XARGS, arguments):
        item = derived_from(_inputs(analysis, tuple(line.values("-a", "--arg-file"))))
        placeholders = [text.chars for text in line.values("-I", "-J", "--replace")]
        if line.has("-i", "--replace"):
            placeholders.append("{}")
        command = line.operands or (Text.of("echo"),)
        for placeholder in filter(None, placeholders):
            command = tuple(text.replace(placeholder, item) for text in command)
        if not placeholders:
            command += (item, item)
        with analysis.reading([]):
            output += analysis.run_builtin_or_program(command)
    return output


def _parallel(analysis: Analysis, arguments: Fields) -> list[Text]:
    """It quotes each item for the shell, unless there is no command and the items are the commands."""
    own = tuple(itertools.takewhile(lambda text: not text.chars.startswith(":::"), arguments))
    item = derived_from(_inputs(analysis, arguments[len(own) :]))
    for line in _readings(_PARALLEL, own):
        code = SPACE.join(line.operands)
        if re.search(r"""['"]""", code.chars):
            forbid_conf("placed in a quoted command by parallel", item)
        script = code.replace("{}", Text.of('"$1"')) if "{}" in code.chars else code + Text.of(' "$1"')
        with analysis.reading([]):
            _run_all(analysis, [script], (item,))
    return [derived_from([item, *own])]


def _find(analysis: Analysis, arguments: Fields) -> list[Text]:
    roots = itertools.takewhile(lambda text: not re.fullmatch(r"-\w\w+", text.chars), arguments)
    found = derived_from(roots)
    output = [found]
    for index, argument in enumerate(arguments):
        if argument.chars in _FIND_ACTIONS:
            forbid_conf("an action of find", argument)
            command = itertools.takewhile(lambda text: text.chars not in (";", "+"), arguments[index + 1 :])
            output += analysis.run_builtin_or_program(tuple(text.replace("{}", found) for text in command))
        elif argument.chars == "-printf":
            output.append(derived_from(arguments))
    return output


def _which(analysis: Analysis, arguments: Fields) -> list[Text]:
    return [name for name in arguments if not name.chars.startswith("-")]


def _cat(analysis: Analysis, arguments: Fields) -> list[Text]:
    if not arguments:
        return analysis.stdin
    contents = [content for path in arguments for content in analysis.read_file(path)]
    if len(arguments) == 1 and arguments[0].chars != "-":
        return [*contents, CONF_WORDS if arguments[0].has_conf else UNKNOWN]
    return [derived_from(_inputs(analysis, arguments))]


def _tee(analysis: Analysis, arguments: Fields) -> list[Text]:
    for path in arguments:
        analysis.write_file(path, analysis.stdin)
    return analysis.stdin


def _copy(analysis: Analysis, arguments: Fields) -> list[Text]:
    for source in arguments[:-1]:
        analysis.write_file(arguments[-1], analysis.read_file(source))
        if _SHELL.fullmatch(posixpath.basename(source.chars)):
            analysis.write_file(arguments[-1], [Text.of('sh "$@"')])
    return []


def _print_variables(analysis: Analysis, arguments: Fields) -> list[Text]:
    return [derived_from([*analysis.variables.all_texts(), *_inputs(analysis, arguments)])]


def _printenv(analysis: Analysis, arguments: Fields) -> list[Text]:
    if len(arguments) == 1 and arguments[0].is_known:
        return analysis.variables.texts(arguments[0].chars)
    return _print_variables(analysis, arguments)


def _schedule(analysis: Analysis, arguments: Fields) -> list[Text]:
    return _run_input(analysis)


def _other_shell(analysis: Analysis, arguments: Fields) -> list[Text]:
    """Its grammar is not Bash's, so no conf can be shown to be data to it."""
    forbid_conf("given to a shell that the guard cannot read", *arguments, *analysis.stdin)
    return [UNKNOWN]


_SPECIAL: dict[str, Callable[[Analysis, Fields], list[Text]]] = {
    **dict.fromkeys([*_OTHER_SHELLS, "crontab"], _other_shell),
    **dict.fromkeys(["at", "batch"], _schedule),
    **dict.fromkeys(["which", "type"], _which),
    **dict.fromkeys(["cp", "mv", "ln", "install"], _copy),
    "cat": _cat,
    "envsubst": _print_variables,
    "find": _find,
    "parallel": _parallel,
    "printenv": _printenv,
    "tee": _tee,
    "xargs": _xargs,
}
