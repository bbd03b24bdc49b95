"""Python functions that run under another interpreter, with other packages."""

from __future__ import annotations

import ast
import hashlib
import inspect
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from tinyflow import AirflowException, Context, Lock, MappedResults, current_settings
from tinyflow_plugins.operators.bash import check_exit
from tinyflow_plugins.operators.branch import follow
from tinyflow_plugins.operators.python import PythonOperator, determine_kwargs
from tinyflow_plugins.operators.shell import run_command

# The arguments and the result pass as pickles, between this try and its own child, in a private folder.
_SCRIPT = """from __future__ import annotations
import sys as _sys, {pickler} as _pickler
virtualenv_string_args = {string_args!r}
{source}
with open(_sys.argv[1], "rb") as _file:
    _args, _kwargs = _pickler.load(_file)
_result = {name}(*_args, **_kwargs)
if hasattr(_result, "__await__"):
    _result = __import__("asyncio").run(_result)
with open(_sys.argv[2], "wb") as _file:
    _pickler.dump(_result, _file, protocol=4)
"""


def source_of(function: Any) -> str:
    """A function's definition without its decorators, which the other interpreter does not have."""
    try:
        source = inspect.getsource(function)
    except OSError as error:
        raise AirflowException(f"Cannot send {function.__name__} to another interpreter: {error}.") from None
    definition = ast.parse("if 1:\n" * source[0].isspace() + source)  # Dedenting would change its strings.
    node = next(one for one in ast.walk(definition) if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef))
    node.decorator_list = []
    return ast.unparse(node)


def _portable(value: Any) -> Any:
    """The value without the types that only our own environment has."""
    if isinstance(value, datetime) and type(value) is not datetime:
        return datetime.fromisoformat(value.isoformat())
    if isinstance(value, MappedResults) or type(value) in (list, tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_portable, value))
    return {key: _portable(part) for key, part in value.items()} if type(value) is dict else value


class _IsolatedPython(PythonOperator):
    """The function must import what it uses. Of the context, it gets the keys that are plain data."""

    def __init__(
        self,
        *,
        serializer: str | None = None,
        use_dill: bool = False,
        string_args: Iterable[str] | None = None,
        skip_on_exit_code: int | Container[int] | None = None,
        env_vars: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        expect_airflow: bool = True,
        expect_pendulum: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not inspect.isfunction(self.python_callable) or self.python_callable.__name__ == "<lambda>":
            raise AirflowException(
                f"Task {self.task_id!r} runs in another interpreter, so it needs a function made with def."
            )
        self.serializer = "dill" if use_dill else serializer or "pickle"
        if self.serializer not in ("pickle", "cloudpickle", "dill"):
            raise AirflowException(f"Bad serializer {serializer!r}. Use pickle, cloudpickle or dill.")
        self.string_args, self.skip_on_exit_code = list(map(str, string_args or ())), skip_on_exit_code
        self.env_vars, self.inherit_env = env_vars, inherit_env

    def interpreter(self, scratch: Path) -> str:
        raise NotImplementedError

    def call(self, context: Context) -> Any:
        function, pickler = self.python_callable, pickle if self.serializer == "pickle" else __import__(self.serializer)
        wanted = determine_kwargs(
            function, self.op_args, {**context, "templates_dict": self.templates_dict, **self.op_kwargs}
        )
        plain = str | int | float | datetime | None
        kwargs = {
            name: value
            for name, value in wanted.items()
            if name in self.op_kwargs or name in ("params", "templates_dict") or isinstance(value, plain)
        }
        script = _SCRIPT.format(
            pickler=self.serializer, string_args=self.string_args, source=source_of(function), name=function.__name__
        )
        with tempfile.TemporaryDirectory(prefix="tinyflow-") as scratch:
            code, given, returned = (Path(scratch, name) for name in ("task.py", "arguments", "result"))
            code.write_text(script, "utf-8")
            given.write_bytes(pickler.dumps(_portable((list(self.op_args), kwargs)), protocol=4))
            env = {**(os.environ if self.inherit_env else {}), **(self.env_vars or {}), "PYTHONUNBUFFERED": "1"}
            command = [self.interpreter(Path(scratch)), *map(str, (code, given, returned))]
            check_exit(run_command(command, env, os.getcwd()), self.skip_on_exit_code, "The function's interpreter")
            return pickler.loads(returned.read_bytes()) if returned.exists() else None


class ExternalPythonOperator(_IsolatedPython):
    """Runs the function under the interpreter at `python`."""

    template_fields: Sequence[str] = (*PythonOperator.template_fields, "python")

    def __init__(self, *, python: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.python = python

    def interpreter(self, scratch: Path) -> str:
        if not (found := shutil.which(self.python)):
            raise AirflowException(f"There is no Python at {self.python!r}. Give the interpreter's full path.")
        return found


class PythonVirtualenvOperator(_IsolatedPython):
    """Runs the function in a new virtual environment, which is kept only under a `venv_cache_path`."""

    template_fields: Sequence[str] = (*PythonOperator.template_fields, "requirements", "index_urls", "venv_cache_path")
    template_ext: Sequence[str] = (".txt",)

    def __init__(
        self,
        *,
        requirements: str | Iterable[str] | None = None,
        python_version: str | None = None,
        system_site_packages: bool = True,
        pip_install_options: Sequence[str] | None = None,
        index_urls: str | Collection[str] | None = None,
        venv_cache_path: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.requirements = [requirements] if isinstance(requirements, str) else list(requirements or ())
        self.python_version, self.system_site_packages = python_version, system_site_packages
        self.pip_install_options, self.venv_cache_path = list(pip_install_options or ()), venv_cache_path
        self.index_urls = [index_urls] if isinstance(index_urls, str) else index_urls

    def interpreter(self, scratch: Path) -> str:
        wanted = "\n".join([*self.requirements, *([self.serializer] if self.serializer != "pickle" else [])])
        recipe = (wanted, self.python_version, self.system_site_packages, self.pip_install_options, self.index_urls)
        (parent := Path(self.venv_cache_path or scratch).absolute()).mkdir(parents=True, exist_ok=True)
        folder = parent / f"venv-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
        (lock := Lock(f"{folder}.lock")).acquire(wait=True)
        try:
            if not (folder / "complete").exists():
                shutil.rmtree(folder, ignore_errors=True)
                self._build(folder, wanted)
                (folder / "complete").touch()
        finally:
            lock.close()
        return str(folder / "bin/python")

    def _build(self, folder: Path, wanted: str) -> None:
        base = f"python{self.python_version}" if self.python_version else sys.executable
        if not shutil.which(base):
            raise AirflowException(f"python_version is {self.python_version}, but there is no {base} on the PATH.")
        uv = current_settings().get("standard", "venv_install_method") != "pip" and shutil.which("uv")
        options = ["--system-site-packages"] * self.system_site_packages + ["--without-pip"] * bool(uv or not wanted)
        check_exit(run_command([base, "-m", "venv", *options, str(folder)]), None, "Making the virtual environment")
        if wanted:
            (listed := folder / "requirements.txt").write_text(wanted, "utf-8")
            python, urls = str(folder / "bin/python"), list(self.index_urls or ())
            indexes = [f"--{'extra-' * bool(n)}index-url={url}" for n, url in enumerate(urls)]
            indexes += ["--no-index"] * (self.index_urls is not None and not urls)
            pip = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
            command = [*pip, *self.pip_install_options, *indexes, "-r", str(listed)]
            check_exit(run_command(command, cwd=os.getcwd()), None, "Installing the requirements")


class BranchExternalPythonOperator(ExternalPythonOperator):
    def execute(self, context: Context) -> Any:
        return follow(self, super().execute(context))


class BranchPythonVirtualenvOperator(PythonVirtualenvOperator):
    def execute(self, context: Context) -> Any:
        return follow(self, super().execute(context))
