"""Jinja for template fields: sandboxed, strict about undefined names, and not loaded for text with no template."""

from __future__ import annotations

import functools
import inspect
import os
import shlex
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from tinyflow import DAG, Lazy
from tinyflow_plugins.runtime.context import DATE_FORMATS


class literal(Lazy):  # The name is Airflow's.
    """A value in a template field that must not be rendered."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def resolve(self, context: Any) -> Any:
        return self.value


def _date_filter(pattern: str) -> Callable[[Any], str | None]:
    return lambda date: None if date is None else date.strftime(pattern)


FILTERS: dict[str, Callable[..., Any]] = {
    **{name: _date_filter(pattern) for name, pattern in DATE_FORMATS.items()},
    "ts": lambda date: None if date is None else date.isoformat(),
    "quote": lambda value: shlex.quote(str(value)),
}


@functools.cache
def _environment_class(native: bool) -> Any:
    from jinja2 import nativetypes, sandbox

    def is_safe_attribute(self: Any, owner: Any, name: str, value: Any) -> bool:
        return not sandbox.is_internal_attribute(owner, name)  # Templates in DAG files do read _private attributes.

    bases = (nativetypes.NativeEnvironment,) * native + (sandbox.SandboxedEnvironment,)
    return type("Environment", bases, {"is_safe_attribute": is_safe_attribute})


def _own_environment(dag: DAG | None) -> Any:
    """A weak reference to `get_template_env`, if that is a method of the user's own subclass."""
    method: Any = getattr(dag, "get_template_env", None)
    if not inspect.ismethod(method) or method.__module__.startswith("tinyflow_plugins."):
        return None
    return weakref.WeakMethod(method)


class Templates:
    """Renders the templates of one DAG. It keeps the DAG's options and not the DAG, which can then be freed."""

    def __init__(self, dag: DAG | None) -> None:
        self.native = bool(dag and dag.render_template_as_native_obj)
        extra = dag.template_searchpath or () if dag else ()
        self._folders = [dag.folder, *([extra] if isinstance(extra, str | os.PathLike) else extra)] if dag else []
        self._options = dict(dag.jinja_environment_kwargs or {}) if dag else {}
        self._is_customised = self.native or bool(self._options)  # Then even text with no braces may change.
        self._own_environment = _own_environment(dag)
        self._undefined = dag and dag.template_undefined
        self._macros, self._filters = (dag.user_defined_macros, dag.user_defined_filters) if dag else (None, None)
        self._compile = functools.lru_cache(256)(lambda text: self.environment.from_string(text))

    @functools.cached_property
    def environment(self) -> Any:
        import jinja2

        options = {
            "loader": jinja2.FileSystemLoader(self._folders, encoding="utf-8-sig"),
            "extensions": ["jinja2.ext.do"],
        }
        options |= {"undefined": self._undefined or jinja2.StrictUndefined} | self._options
        environment = _environment_class(self.native)(**options)
        environment.filters.update(FILTERS | dict(self._filters or {}))
        environment.globals.update(self._macros or {})
        return environment

    def prepare(self) -> None:
        """Make the environment ahead of need, unless it takes in things of the user's, which a try may yet change."""
        is_standard = not self._options and self._macros is None and self._filters is None
        if is_standard and "jinja2" in sys.modules:
            self._compile("")

    def in_environment(self, environment: Any) -> Templates:
        """Renders with a Jinja environment that an operator has made for itself."""
        if environment is self.environment and not self._own_environment:
            return self
        templates = Templates(None)
        templates.environment = environment
        templates._is_customised = True
        return templates

    def render(self, text: str, context: Any, is_file: bool) -> Any:
        if self._own_environment:
            return self.in_environment(self._own_environment()()).render(text, context, is_file)
        if not (is_file or self._is_customised or "{" in text or "\r" in text or text.endswith("\n")):
            return text
        template = self._load(text) if is_file else self._compile(text)
        # A shared context is not copied, so only the keys that the template uses are made.
        scope = template.new_context(ChainMap(context, template.globals), shared=True)
        return self.environment.concat(template.root_render_func(scope))

    def read_files(self, value: Any, extensions: Sequence[str]) -> Any:
        """A field's text or list, with the source of each template file that it names in place of the name."""
        if isinstance(value, list):
            return [self.read_files(item, extensions) if isinstance(item, str) else item for item in value]
        if not value.endswith(extensions if isinstance(extensions, str) else tuple(extensions)):
            return value
        import jinja2

        try:
            return self.environment.loader.get_source(self.environment, value)[0]
        except jinja2.TemplateNotFound:  # Rendering will say so.
            return value

    def _load(self, name: str) -> Any:
        import jinja2

        try:
            return self.environment.get_template(name)
        except jinja2.TemplateNotFound as error:
            error.message = (
                f"{name!r} ends like a template file, but is not in {', '.join(map(str, self._folders))}. "
                "If it is a command, end it with a space."
            )
            raise
