"""What a DAG file needs from outside, read from its source: so one report has all of it, and what tasks need later."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import re
from collections.abc import Iterator
from typing import NamedTuple

from tinyflow import did_you_mean, install_airflow_names

_RUNS_ELSEWHERE = re.compile(r"virtualenv|external_?python|docker|kubernetes|pyspark", re.IGNORECASE)


class Need(NamedTuple):
    kind: str  # "import", "variable" or "connection".
    name: str  # An import is "module", or "module:name".
    line: int
    in_function: bool


class _Reader(ast.NodeVisitor):
    def __init__(self, tree: ast.AST) -> None:
        self.needs: list[Need] = []
        self._depth = 0
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._sent_away = {
            ast.unparse(keyword.value)
            for call in calls
            for keyword in call.keywords
            if keyword.arg == "python_callable" and _RUNS_ELSEWHERE.search(ast.unparse(call.func))
        }
        self.visit(tree)

    def _add(self, kind: str, name: str, node: ast.stmt | ast.expr) -> None:
        self.needs.append(Need(kind, name, node.lineno, self._depth > 0))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        decorators = " ".join(ast.unparse(getattr(one, "func", one)) for one in node.decorator_list)
        if node.name not in self._sent_away and not _RUNS_ELSEWHERE.search(decorators):
            self._depth += 1
            self.generic_visit(node)
            self._depth -= 1

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Try(self, node: ast.Try) -> None:
        """The file has a plan for what is missing here."""

    def visit_If(self, node: ast.If) -> None:
        if not re.search(r"TYPE_CHECKING|__main__|version|AIRFLOW_V", ast.unparse(node.test), re.IGNORECASE):
            self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._add("import", alias.name, node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in () if node.level else node.names:
            self._add("import", f"{node.module}:{alias.name}".removesuffix(":*"), node)

    def visit_Call(self, node: ast.Call) -> None:
        called, given = ast.unparse(node.func), [*node.args, *node.keywords]
        if len(given) == 1 and node.args and (key := _text(node.args[0])):
            if called.endswith("Variable.get"):
                self._add("variable", key, node)
            elif called.endswith(("Hook.get_connection", "Connection.get")):
                self._add("connection", key, node)
        for keyword in node.keywords if not called.endswith("Connection") else ():
            if (keyword.arg or "").endswith("conn_id") and (key := _text(keyword.value)) and key != "fs_default":
                self._add("connection", key, keyword.value)
        self.generic_visit(node)


def _text(node: ast.expr) -> str | None:
    plain = isinstance(node, ast.Constant) and isinstance(node.value, str) and "{" not in node.value
    return str(ast.literal_eval(node)) if plain else None


def needs_of(source: bytes) -> Iterator[Need]:
    try:
        return iter(_Reader(ast.parse(source)).needs)
    except (SyntaxError, ValueError, RecursionError):
        return iter(())  # Importing the file has said so.


def import_problem(name: str) -> str | None:
    """Why an import would fail and what to do, or None. Only `airflow.*` is really imported: no user's code runs."""
    module, _, member = name.partition(":")
    if (top := module.partition(".")[0]) != "airflow":
        advice = "Install its package beside tinyflow, or put it in the DAG folder."
        return None if top == "__main__" or importlib.util.find_spec(top) else f"There is no module {top}. {advice}"
    install_airflow_names()
    try:
        found = importlib.import_module(module)
        if member and not hasattr(found, member) and not importlib.util.find_spec(f"{module}.{member}"):
            return _unknown(f"{module}.{member}", did_you_mean(member, getattr(found, "__all__", ())))
    except Exception as error:
        missing = re.fullmatch(r"No module named '(airflow\.[\w.]+)'", str(error))
        return _unknown(missing[1]) if missing else str(error)
    return None


def _unknown(name: str, hint: str = "") -> str:
    return f"tinyflow has no {name}.{hint or ' Its page docs/airflow.md lists what there is instead.'}"
