"""Renders a template again, to learn which parts of the result each expression made and what that expression reads."""

from __future__ import annotations

import re
import shlex
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

from tinyflow import BaseOperator, Context, templates_of
from tinyflow_plugins.operators.shell_guard.conf import Conf, Origin
from tinyflow_plugins.operators.shell_guard.text import Mark, Text

# Around each value. The opening marker has two digits: the value's origin, and how often `quote` was applied last.
_OPEN = "\0<"
_CLOSE = "\0>"
_MARKER = re.compile(r"\0<([0-9])([0-9])|\0>")
_DATE_NAME = re.compile(r"(?:\w+_)?(?:ds|ts)(?:_nodash\w*)?|\w+_date|data_interval_(?:start|end)")


@dataclass
class Span:
    """A stretch of a rendered template."""

    chars: str
    origin: Origin
    quotings: int = 0

    def marked(self, conf: Conf) -> Text:
        if self.origin == Origin.WRITTEN:
            return Text.of(self.chars)
        if self.origin != Origin.CONF:
            return Text.of(self.chars, Mark.VALUE)
        if self.quotings:
            inner = self.chars
            if inner.startswith("'"):
                inner = inner[1:-1].replace("'\"'\"'", "'")
            if shlex.quote(inner) == self.chars:  # A DAG may have a `quote` filter of its own.
                return Span(inner, self.origin, self.quotings - 1).marked(conf).quoted()
        return conf.mark_expression(self.chars)


def trace(task: BaseOperator, template: str, context: Context, conf: Conf) -> list[Span]:
    environment = templates_of(task.dag).environment.overlay(cache_size=0)
    is_mapped = context["ti"].map_index >= 0
    reader = _OriginReader(conf, environment.globals, params_are_computed=is_mapped)

    class MarkingGenerator(CodeGenerator):
        def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
            reader.add_markers(node)
            super().visit_Template(node.set_environment(environment), frame)  # type: ignore[arg-type]

    environment.code_generator_class = MarkingGenerator
    is_file = template.endswith(tuple(task.template_ext))
    compiled = environment.get_template(template) if is_file else environment.from_string(template)
    scope = compiled.new_context(ChainMap(context, compiled.globals), shared=True)
    return list(_spans("".join(map(str, compiled.root_render_func(scope)))))


def _spans(rendered: str) -> Iterator[Span]:
    """Markers nest where a macro or a block makes a value. The innermost knows the most."""
    opened = [Span("", Origin.WRITTEN)]
    start = 0
    for marker in _MARKER.finditer(rendered):
        yield Span(rendered[start : marker.start()], opened[-1].origin, opened[-1].quotings)
        start = marker.end()
        if marker[0] == _CLOSE:
            opened.pop()
        else:
            opened.append(Span("", Origin(int(marker[1])), int(marker[2])))
    yield Span(rendered[start:], opened[-1].origin)


def _key(node: nodes.Node) -> tuple[nodes.Node, Any] | None:
    """The object and the key of `object.key`, `object["key"]` or `object.get("key")`."""
    match node:
        case nodes.Getattr(node=owner, attr=key) | nodes.Getitem(node=owner, arg=nodes.Const(value=key)):
            return owner, key
        case nodes.Call(node=nodes.Getattr(node=owner, attr="get"), args=[nodes.Const(value=key), *_]):
            return owner, key
    return None


def _is_quoted(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == "quote"


class _OriginReader:
    def __init__(self, conf: Conf, macros: dict[str, Any], *, params_are_computed: bool) -> None:
        self._conf = conf
        self._params_are_computed = params_are_computed
        self._names = dict.fromkeys(macros, Origin.UNKNOWN)
        self._names |= {name: Origin.SAFE for name, value in macros.items() if isinstance(value, str)}
        self._names |= {"var": Origin.STORED, "conn": Origin.STORED}

    def add_markers(self, template: nodes.Template) -> None:
        self._note_names(template)
        for output in list(template.find_all(nodes.Output)):
            output.nodes = [marked for node in output.nodes for marked in self._with_markers(node)]

    def _note_names(self, template: nodes.Template) -> None:
        """A name that the template binds once to conf is conf. Any other that it binds may be anything."""
        bound = [name.name for name in template.find_all(nodes.Name) if name.ctx != "load"]
        self._names |= dict.fromkeys(bound, Origin.UNKNOWN)
        for binding in template.find_all((nodes.Assign, nodes.For)):
            assert isinstance(binding, nodes.Assign | nodes.For)
            source = binding.node if isinstance(binding, nodes.Assign) else binding.iter
            for name in [binding.target, *binding.target.find_all(nodes.Name)]:
                if isinstance(name, nodes.Name) and bound.count(name.name) == 1:
                    self._names[name.name] = self._origin_of_binding(source)

    def _origin_of_binding(self, source: nodes.Node) -> Origin:
        origin = self._origin(source)
        if _is_quoted(source):
            return min(origin, Origin.UNKNOWN)  # Its content shows which quotes the filter added.
        if origin == Origin.SAFE and not isinstance(source, nodes.Const) and not _key(source):
            return Origin.UNKNOWN  # A list or a dict, to which `do` may add conf.
        return origin

    def _with_markers(self, node: nodes.Expr) -> list[nodes.Expr]:
        if isinstance(node, nodes.TemplateData):
            return [node]
        inner: nodes.Node | None = node
        quotings = 0
        while isinstance(inner, nodes.Filter) and inner.name == "quote":
            inner = inner.node
            quotings += 1
        opening = f"{_OPEN}{self._origin(node):d}{quotings}"
        return [nodes.TemplateData(opening, lineno=node.lineno), node, nodes.TemplateData(_CLOSE, lineno=node.lineno)]

    def _is_conf(self, node: nodes.Node) -> bool:
        """Whether this is `params` or `dag_run.conf` itself."""
        if isinstance(node, nodes.Name):
            return node.name == "params" and node.name not in self._names
        key = _key(node)
        return bool(key and key[1] == "conf" and isinstance(key[0], nodes.Name) and key[0].name == "dag_run")

    def _origin(self, node: nodes.Node) -> Origin:
        if self._is_conf(node):
            return Origin.CONF
        key = _key(node)
        if key and self._is_conf(key[0]) and not (isinstance(node, nodes.Getattr) and hasattr(dict, key[1])):
            return self._origin_of_entry(key[1], node)
        match node:
            case nodes.Name(name=name):
                return self._names.get(name, Origin.SAFE if _DATE_NAME.fullmatch(name) else Origin.UNKNOWN)
            case nodes.CondExpr(expr1=chosen, expr2=other):
                return self._mixed([chosen, other] if other else [chosen])
            case nodes.Getitem(node=owner) | nodes.Getattr(node=owner):
                return self._origin(owner)
            case nodes.Filter(node=None):
                return Origin.UNKNOWN
            case nodes.Filter(node=subject) | nodes.Call(node=subject) if subject:
                if self._origin(subject) == Origin.CONF and not self._adds_text(node):
                    return Origin.CONF
        return self._mixed(list(node.iter_child_nodes()))

    @staticmethod
    def _adds_text(node: nodes.Node) -> bool:
        """Whether a filter or a method gives text of the author's too, as `join(" && echo ")` does."""
        assert isinstance(node, nodes.Filter | nodes.Call)
        if isinstance(node, nodes.Filter) and node.node and _is_quoted(node.node):
            return not _is_quoted(node)
        added = node.args[-1:]
        return any(isinstance(one, nodes.Const) and re.search(r"[A-Za-z]", str(one.value)) for one in added)

    def _origin_of_entry(self, name: Any, node: nodes.Node) -> Origin:
        if name in self._conf.names:
            return Origin.CONF
        if self._params_are_computed:
            return Origin.UNKNOWN
        return self._mixed(node.args if isinstance(node, nodes.Call) else [])

    def _mixed(self, parts: list[Any]) -> Origin:
        """Where conf is combined with other values, only its content can tell them apart."""
        return min(max(map(self._origin, parts), default=Origin.SAFE), Origin.UNKNOWN)
