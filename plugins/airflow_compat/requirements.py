"""What a DAG file needs from outside, read from its source: so one report has all of it, and what tasks need later."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tinyflow import did_you_mean
from tinyflow_plugins.airflow_compat.finder import install_airflow_names

_RUNS_ELSEWHERE = re.compile(r"virtualenv|external_?python|docker|kubernetes|pyspark", re.IGNORECASE)
_GUARD = re.compile(r"TYPE_CHECKING|__main__|version|AIRFLOW_V", re.IGNORECASE)

Kind = Literal["import", "variable", "connection"]


class Need(NamedTuple):
    """One requirement of a DAG file."""

    kind: Kind
    name: str  # An import is "module", or "module:name".
    line: int
    in_function: bool


def _callables_run_elsewhere(tree: ast.AST) -> set[str]:
    """The functions given to operators that run them in another environment, whose imports are not ours to check."""
    names = set()
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        for keyword in node.keywords:
            if keyword.arg == "python_callable" and _RUNS_ELSEWHERE.search(ast.unparse(node.func)):
                names.add(ast.unparse(keyword.value))
    return names


class _Reader(ast.NodeVisitor):
    def __init__(self, tree: ast.AST) -> None:
        self.requirements: list[Need] = []
        self._function_depth = 0
        self._run_elsewhere = _callables_run_elsewhere(tree)
        self.visit(tree)

    def _add(self, kind: Kind, name: str, node: ast.stmt | ast.expr) -> None:
        self.requirements.append(Need(kind, name, node.lineno, in_function=self._function_depth > 0))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        decorators = [one.func if isinstance(one, ast.Call) else one for one in node.decorator_list]
        if node.name in self._run_elsewhere or any(_RUNS_ELSEWHERE.search(ast.unparse(one)) for one in decorators):
            return
        self._function_depth += 1
        self.generic_visit(node)
        self._function_depth -= 1

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Try(self, node: ast.Try) -> None:
        """Skip a `try` statement: the file itself handles what is missing there."""

    def visit_If(self, node: ast.If) -> None:
        if not _GUARD.search(ast.unparse(node.test)):
            self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._add("import", alias.name, node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.level:  # A relative import.
            return
        for alias in node.names:
            self._add("import", f"{node.module}:{alias.name}".removesuffix(":*"), node)

    def visit_Call(self, node: ast.Call) -> None:
        called = ast.unparse(node.func)
        if len(node.args) == 1 and not node.keywords:  # A second argument would be a default.
            self._read_lookup(called, node)
        if not called.endswith("Connection"):  # That makes a connection, and needs none.
            for keyword in node.keywords:
                self._read_keyword(keyword)
        self.generic_visit(node)

    def _read_lookup(self, called: str, node: ast.Call) -> None:
        key = _literal_text(node.args[0])
        if not key:
            return
        if called.endswith("Variable.get"):
            self._add("variable", key, node)
        elif called.endswith(("Hook.get_connection", "Connection.get")):
            self._add("connection", key, node)

    def _read_keyword(self, keyword: ast.keyword) -> None:
        if not keyword.arg or not keyword.arg.endswith("conn_id"):
            return
        conn_id = _literal_text(keyword.value)
        if conn_id and conn_id != "fs_default":
            self._add("connection", conn_id, keyword.value)


def _literal_text(node: ast.expr) -> str | None:
    """The value of a string literal that is no template, or else None."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and "{" not in node.value:
        return node.value
    return None


def needs_of(source: bytes) -> Iterator[Need]:
    try:
        return iter(_Reader(ast.parse(source)).requirements)
    except (SyntaxError, ValueError, RecursionError):
        return iter(())  # Importing the file has said so.


def import_problem(name: str) -> str | None:
    """Why an import would fail and what to do, or None. Only `airflow.*` is really imported: no user's code runs."""
    module, _, member = name.partition(":")
    package = module.partition(".")[0]
    if package == "airflow":
        return _airflow_import_problem(module, member)
    if package == "__main__" or importlib.util.find_spec(package):
        return None
    return f"There is no module {package}. Install its package beside tinyflow, or put it in the DAG folder."


def _airflow_import_problem(module: str, member: str) -> str | None:
    install_airflow_names()
    try:
        found = importlib.import_module(module)
        if member and not hasattr(found, member) and not importlib.util.find_spec(f"{module}.{member}"):
            return _unknown(f"{module}.{member}", did_you_mean(member, getattr(found, "__all__", ())))
    except Exception as error:
        # Only Python's own message is replaced. One of ours goes on to say what to install.
        missing = re.fullmatch(r"No module named '(airflow\.[\w.]+)'", str(error))
        return _unknown(missing[1]) if missing else str(error)
    return None


def _unknown(name: str, hint: str = "") -> str:
    return f"tinyflow has no {name}.{hint or ' Its page docs/airflow.md lists what there is instead.'}"
