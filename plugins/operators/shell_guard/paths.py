"""How far conf may choose a file to run: it may complete a name, within a folder that the author chose for that."""

from __future__ import annotations

import posixpath
import re

from tinyflow_plugins.operators.shell_guard.text import UNKNOWN, Mark, Text, Unsafe

PATTERN = re.compile(r"[*?]|\[.+\]|\{.*(?:,|\.\.).*\}")  # A glob, or braces that Bash expands.
_SYSTEM_FOLDER = re.compile(
    r"/+(?:s?bin|usr(?:/local)?(?:/(?:s?bin|lib\w*)(?:/.*)?)?|lib\w*(?:/.*)?|(?:dev|proc)(?:/.*)?)"
)
_PROGRAM_FOLDERS = ("bin", "sbin")


def check_program_name(name: Text) -> None:
    role = "the name of the program to run"
    if name.has_conf and "/" not in name.chars:
        raise Unsafe(role, name)  # It is looked up in PATH, among all programs.
    check_path(name, role)


def check_path(path: Text, role: str) -> None:
    if path.has_conf and (_may_be_anywhere(path) or _picks_any_program(path)):
        raise Unsafe(role, path)


def _may_be_anywhere(path: Text) -> bool:
    if path.has_unknown_conf or path.has_conf_syntax or PATTERN.search(path.chars):
        return True
    if ".." in path.chars and "." in path.conf:
        return True
    before_conf = path.chars[: path.marks.index(Mark.CONF)]
    return before_conf == UNKNOWN.chars or not before_conf.strip("/")


def _picks_any_program(path: Text) -> bool:
    folder = posixpath.normpath(posixpath.dirname(path.chars))
    name = path.split("/")[-1]
    if _SYSTEM_FOLDER.fullmatch(folder):
        return name.has_conf
    return posixpath.basename(folder) in _PROGRAM_FOLDERS and name.starts_with_conf
