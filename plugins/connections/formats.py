"""Files of named values, as JSON, YAML or .env. They hold secrets, so no error quotes a value."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tinyflow import TinyflowError

FORMATS = ("json", "yaml", "env")
Kind = Literal["CONN", "VAR"]  # Connections or Variables, as their environment variables spell it.


class _Unreadable(Exception):
    """What is wrong with a file's content."""


def format_of(path: Path, given: str | None) -> str:
    """The format that is given, or else the one that the file's name shows. Standard input and output are JSON."""
    ending = path.name.lower().rpartition(".")[2]
    found = given or {"yml": "yaml", "-": "json"}.get(ending, ending)
    if found in FORMATS:
        return found
    if path.name.startswith(".env."):
        return "env"
    raise TinyflowError(
        f"Cannot tell the format of {path}. End its name in .json, .yaml or .env, or pass --file-format."
    )


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise _Unreadable(f"It gives {name!r} twice. Keep one.")
        found[name] = value
    return found


def _from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except ValueError as error:
        raise _Unreadable(f"It is not valid JSON: {error}.") from None


def _plain_value(text: str) -> Any:
    """A number or boolean only if nothing is lost: YAML would make 0123 the number 83, and the country NO false."""
    with suppress(ValueError):
        value = json.loads(text.lower())
        if json.dumps(value) == text.lower():
            return value
    return text


def _yaml_value(loader: Any, node: Any, text_depth: int) -> Any:
    """The value of a YAML node. Down to `text_depth` mappings below it, a scalar is the text that was typed."""
    import yaml

    if isinstance(node, yaml.MappingNode) and text_depth > 0:
        own = _unique((str(key.value), value) for key, value in node.value if key.value != "<<")
        loader.flatten_mapping(node)  # This adds what "<<" merges in, which may repeat a name.
        merged = {str(key.value): value for key, value in node.value} | own
        return {name: _yaml_value(loader, value, text_depth - 1) for name, value in merged.items()}
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value
    return loader.construct_object(node, deep=True)


def _from_yaml(text: str, text_depth: int) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    for tag in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: _plain_value(node.value))

    if len(re.findall(r"[\s\[,]\*\w", text)) > 1000:
        raise _Unreadable("It has over 1,000 aliases. Write the values out.")
    try:
        loader = Loader(text)
        root = loader.get_single_node()
        return _yaml_value(loader, root, text_depth) if root else {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise _Unreadable(f"It is not valid YAML{where}. Indent with spaces, and put odd values in quotes.") from None


class _EnvLine(NamedTuple):
    name: str
    text: str  # All that follows the = sign.
    number: int

    def value(self) -> str:
        if self.text.startswith(("'", '"')):
            return self._quoted_value()
        is_json = self.text.startswith(("{", "[")) and self.text.endswith(("}", "]"))
        if re.search(r"\s#", self.text) and not is_json:
            raise _Unreadable(
                f"The # on line {self.number} may be a comment or part of the value. Put the value in quotes."
            )
        return self.text

    def _quoted_value(self) -> str:
        quoted = re.fullmatch(r"""(?:'(?P<single>.*?)'|"(?P<double>(?:[^"\\]|\\.)*)")(?:\s+#.*)?""", self.text)
        if not quoted:
            raise _Unreadable(f"The quote on line {self.number} does not close at the end of its value.")
        if quoted["single"] is not None:
            return quoted["single"]
        return re.sub(r'\\(["\\n])', lambda escape: escape[1].replace("n", "\n"), quoted["double"])


def _env_lines(text: str) -> Iterator[_EnvLine]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        assignment = re.fullmatch(r"(?:export\s+)?([^\s=]+)\s*=\s*(.*)", line)
        if not assignment:
            raise _Unreadable(f"Line {number} is not of the form NAME=VALUE.")
        yield _EnvLine(assignment[1], assignment[2], number)


def _from_env(text: str, kind: Kind) -> Iterator[tuple[str, str]]:
    """The names and values in a .env file. In one meant for the environment, only the lines of this kind count."""
    lines = list(_env_lines(text))
    is_environment = any(re.match("(TINYFLOW|AIRFLOW)_(CONN_|VAR_|_)", line.name) for line in lines)
    for line in lines:
        if not is_environment:
            yield line.name, line.value()
            continue
        prefixed = re.fullmatch(f"(?:TINYFLOW|AIRFLOW)_{kind}_(.+)", line.name)
        if prefixed:
            yield prefixed[1].lower(), line.value()


def _read_text(path: Path) -> str:
    is_stdin = str(path) == "-"
    source = sys.stdin.fileno() if is_stdin else path
    with open(source, encoding="utf-8-sig", closefd=not is_stdin) as file:
        text = file.read()
    if "\0" in text:  # As UTF-16 has.
        raise UnicodeError
    return text


def read(path: Path, given_format: str | None, kind: Kind, text_depth: int) -> Any:
    """What a file holds. In YAML, the scalars down to `text_depth` stay text."""
    form = format_of(path, given_format)
    try:
        text = _read_text(path)
        if form == "env":
            return _unique(_from_env(text, kind))
        if form == "json":
            return _from_json(text)
        return _from_yaml(text, text_depth)
    except UnicodeError:
        problem = "It is not UTF-8 text. Save it as UTF-8."
    except RecursionError:
        problem = "It is nested too deeply."
    except OSError as error:
        problem = f"{error.strerror}."
    except _Unreadable as error:
        problem = str(error)
    raise TinyflowError(f"Cannot read {path}. {problem}")


def _render_env_line(name: str, value: str) -> str:
    if re.search(r"[\s=]|^#", name):
        raise TinyflowError(f"The name {name!r} cannot be written to a .env file. Export to JSON.")
    is_json = value.startswith("{") and value.endswith("}") and "\n" not in value
    if not is_json and re.search(r"""\s|^['"]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", "\\n") + '"'
    if "\r" in value:
        raise TinyflowError(f"The value of {name!r} cannot be written to a .env file. Export to JSON.")
    return f"{name}={value}\n"


def _render(form: str, values: Mapping[str, Any]) -> str:
    if form == "env":
        return "".join(_render_env_line(name, value) for name, value in values.items())
    if form == "json":
        return json.dumps(values, indent=2) + "\n"
    import yaml

    return yaml.safe_dump(dict(values), sort_keys=False)


def write(path: Path, form: str, values: Mapping[str, Any]) -> None:
    """Write a file that only its owner can read, or for "-" to standard output."""
    text = _render(form, values)
    if str(path) == "-":
        sys.stdout.write(text)
        return
    try:
        with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if path.is_file():
                os.fchmod(file.fileno(), 0o600)
            file.write(text)
    except OSError as error:
        raise TinyflowError(f"Cannot write {path}: {error.strerror}.") from None
