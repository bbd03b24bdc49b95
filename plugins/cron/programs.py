"""Which programs a shell command runs: a guess, good for naming a job and for warning about it."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Mapping

_OPENERS = {"if", "then", "else", "elif", "while", "until", "do", "!", "{", "time", "exec"}
_SOURCES = {".", "source", "export", "eval"}  # After these, the PATH is anyone's guess.
_BUILT_IN = _SOURCES | set(
    ": [ [[ } alias break case cd command continue done echo esac exit false fi for hash kill printf pwd read "
    "return set shift sleep test trap true type ulimit umask unset wait".split()
)
_WRAPPER = re.compile(r"(ba|z|da)?sh|python[\d.]*|perl|php[\d.]*|ruby|node|env|nice|ionice|nohup|timeout|flock|sudo")


def _commands(script: str) -> list[list[str]]:
    """The words of each simple command, without its redirections."""
    lexer = shlex.shlex(re.sub(r"\$\([^()]*\)+|`[^`]*`", "$_", script), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if re.fullmatch(r"[;&|()]+", word):
                commands.append([])
            elif re.fullmatch(r"[<>&|]+", word):
                lexer.get_token()
            elif commands[-1] or word not in _OPENERS:
                commands[-1].append(word)
    except ValueError:  # A quote is left open, which the shell will report.
        pass
    return [words for words in commands if words]


def _without_assignments(words: list[str]) -> list[str]:
    return [word for word in words if not re.match(r"\w+=", word)]


def main_program(script: str) -> str:
    """The program or script that a command is about, as `report.py` in `cd app && nice python3 report.py`."""
    commands = [words for words in map(_without_assignments, _commands(script)) if words] or [[""]]
    words = next((words for words in commands if words[0] not in _BUILT_IN), commands[0][:1])
    plain = [word for word in words if not re.search(r"^-|^\d+[smh]?$", word)]
    plain = [word for before, word in itertools.pairwise(["", *plain]) if os.path.basename(before) != "flock"]
    found = next((word for word in plain if not _WRAPPER.fullmatch(os.path.basename(word))), words[0])
    return main_program(found) if " " in found and found != words[0] else found


def missing_programs(script: str, env: Mapping[str, str]) -> list[str]:
    """The programs that a command names but that its shell would not find."""
    missing = []
    for words in _commands(script):
        if words[0] in _SOURCES | {"case"} or words[0].startswith("PATH="):
            break
        program = re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/)", lambda _: env["HOME"], [*_without_assignments(words), ":"][0])
        checkable = program not in _BUILT_IN and re.fullmatch(r"[^$*?/]+|/[^$*?]+", program)
        if checkable and not shutil.which(program, path=env["PATH"]):
            missing.append(program)
    return list(dict.fromkeys(missing))
