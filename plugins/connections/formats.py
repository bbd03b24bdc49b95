"""Files of named values, as JSON, YAML or .env. They hold secrets, so no error quotes a value."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinyflow import TinyflowError

FORMATS = ("json", "yaml", "env")


class _Unreadable(Exception):
    pass


def format_of(path: Path, given: str | None) -> str:
    """Standard input and output, which are "-", are JSON."""
    ending = path.name.lower().rpartition(".")[2]
    found = given or {"yml": "yaml", "-": "json"}.get(ending, ending)
    if found not in FORMATS and not path.name.startswith(".env."):
        raise TinyflowError(
            f"Cannot tell the format of {path}. End its name in .json, .yaml or .env, or pass --file-format."
        )
    return found if found in FORMATS else "env"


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
        if json.dumps(value := json.loads(text.lower())) == text.lower():
            return value
    return text


def _from_yaml(text: str, text_depth: int) -> Any:
    """Down to `text_depth`, a value is the text that was typed."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    for tag in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: _plain_value(node.value))

    def build(node: Any, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode) and depth < text_depth:
            own = _unique((str(key.value), value) for key, value in node.value if key.value != "<<")
            loader.flatten_mapping(node)
            merged = {str(key.value): value for key, value in node.value} | own
            return {name: build(value, depth + 1) for name, value in merged.items()}
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value
        return loader.construct_object(node, deep=True)

    if len(re.findall(r"[\s\[,]\*\w", text)) > 1000:
        raise _Unreadable("It has over 1,000 aliases. Write the values out.")
    try:
        loader = Loader(text)
        return build(root, 0) if (root := loader.get_single_node()) else {}
    except yaml.YAMLError as error:
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise _Unreadable(f"It is not valid YAML{line}. Indent with spaces, and put odd values in quotes.") from None


def _env_value(text: str, number: int) -> str:
    if text.startswith(("'", '"')):
        if not (quoted := re.fullmatch(r"""(?:'(.*?)'|("(?:[^"\\]|\\.)*"))(?:\s+#.*)?""", text)):
            raise _Unreadable(f"The quote on line {number} does not close at the end of its value.")
        if quoted[1] is not None:
            return quoted[1]
        return re.sub(r'\\(["\\n])', lambda escape: escape[1].replace("n", "\n"), quoted[2][1:-1])
    if re.search(r"\s#", text) and not (text.startswith(("{", "[")) and text.endswith(("}", "]"))):
        raise _Unreadable(f"The # on line {number} may be a comment or part of the value. Put the value in quotes.")
    return text


def _from_env(text: str, kind: str) -> Iterator[tuple[str, str]]:
    """In a file meant for the environment, only the lines for this kind of thing count."""
    entries = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            if not (entry := re.fullmatch(r"(?:export\s+)?([^\s=]+)\s*=\s*(.*)", line)):
                raise _Unreadable(f"Line {number} is not of the form NAME=VALUE.")
            entries.append((entry[1], entry[2], number))
    is_environment = any(re.match("(TINYFLOW|AIRFLOW)_(CONN_|VAR_|_)", name) for name, _, _ in entries)
    for name, value, number in entries:
        if not is_environment:
            yield name, _env_value(value, number)
        elif ours := re.fullmatch(f"(?:TINYFLOW|AIRFLOW)_{kind}_(.+)", name):
            yield ours[1].lower(), _env_value(value, number)


def read(path: Path, given_format: str | None, kind: str, text_depth: int) -> Any:
    """What a file holds. `kind` is CONN or VAR."""
    form = format_of(path, given_format)
    try:
        with open(
            sys.stdin.fileno() if str(path) == "-" else path, encoding="utf-8-sig", closefd=str(path) != "-"
        ) as file:
            text = file.read()
        if "\0" in text:
            raise UnicodeError
        if form == "env":
            return _unique(_from_env(text, kind))
        return _from_json(text) if form == "json" else _from_yaml(text, text_depth)
    except UnicodeError:
        problem = "It is not UTF-8 text. Save it as UTF-8."
    except RecursionError:
        problem = "It is nested too deeply."
    except OSError as error:
        problem = f"{error.strerror}."
    except _Unreadable as error:
        problem = str(error)
    raise TinyflowError(f"Cannot read {path}. {problem}")


def _env_line(name: str, value: str) -> str:
    if re.search(r"[\s=]|^#", name):
        raise TinyflowError(f"The name {name!r} cannot be written to a .env file. Export to JSON.")
    is_json = value.startswith("{") and value.endswith("}") and "\n" not in value
    if not is_json and re.search(r"""\s|^['"]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", "\\n") + '"'
    if "\r" in value:
        raise TinyflowError(f"The value of {name!r} cannot be written to a .env file. Export to JSON.")
    return f"{name}={value}\n"


def write(path: Path, form: str, values: Mapping[str, Any]) -> None:
    """Write a file that only its owner can read."""
    import yaml

    if form == "env":
        text = "".join(_env_line(name, value) for name, value in values.items())
    else:
        text = json.dumps(values, indent=2) + "\n" if form == "json" else yaml.safe_dump(dict(values), sort_keys=False)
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
