"""Keeps text from a run's conf from becoming shell syntax.

Whoever can trigger a run chooses its conf, and must not get a shell by that. Quoting silently would change what
existing DAGs do, so such a task fails instead, before its shell starts. A field is guarded if its operator's
`template_fields_renderers` calls it "bash".

A command is its author's text with values filled in. Conf may reach those values by any road and be cut up on the way,
so it is recognised in them by its content: whole strings, and each piece of syntax with the letters next to it.
"""

from __future__ import annotations

import bisect
import re
import shlex
import string
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tinyflow import AirflowFailException, BaseOperator, Context, templates_of
from tinyflow_plugins.operators.shell_words import Script, Word

_SYNTAX = re.compile(r"[^\w @%+=:,./!^\-\x80-\U0010ffff]")
_GAP = re.compile(r"[\W_]+")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # Unlike lower(), it keeps the length.
_NEIGHBOURS = 3
_OPEN, _CLOSE = "\0<", "\0>"  # Around each value in a traced rendering.
_RUN_BY_BASH = re.compile(r"BASH_ENV|PS4|BASH_FUNC_.*")


class Command(NamedTuple):
    text: str
    filled: bytes  # For each character: 1 if it came from a value, 0 if the author wrote it.

    @classmethod
    def computed(cls, text: str) -> Command:
        return cls(text, b"\1" * len(text))

    @classmethod
    def traced(cls, task: BaseOperator, template: str, context: Context) -> Command:
        """Render a template again, noting which parts are values."""
        environment = templates_of(task.dag).environment.overlay(finalize=lambda value: f"{_OPEN}{value}{_CLOSE}")
        load = environment.get_template if template.endswith(tuple(task.template_ext)) else environment.from_string
        compiled, depth, parts = load(template), 0, []
        scope = compiled.new_context(ChainMap(context, compiled.globals), shared=True)
        for part in re.split(f"({_OPEN}|{_CLOSE})", "".join(map(str, compiled.root_render_func(scope)))):
            if part in (_OPEN, _CLOSE):
                depth += 1 if part == _OPEN else -1
            else:
                parts.append((part, bytes([depth != 0]) * len(part)))
        return cls("".join(text for text, _ in parts), b"".join(filled for _, filled in parts))

    @classmethod
    def returned(cls, text: str, function: Callable[..., Any]) -> Command:
        """What a function has returned. Its own string constants, found in their order, are the author's."""
        import dis

        filled, at = bytearray(b"\1" * len(text)), 0
        steps = dis.get_instructions(code) if (code := getattr(function, "__code__", None)) else ()
        constants = (step.argval for step in steps if step.opname == "LOAD_CONST" and isinstance(step.argval, str))
        for part in (part.strip() for one in constants for part in re.split(r"\n|(?<![{$])\{\w*\}|%s", one)):
            if part and (start := text.find(part, at)) >= 0:
                at = start + len(part)
                filled[start:at] = bytes(len(part))
        return cls(text, bytes(filled))


def _strings(value: Any) -> Iterator[str]:
    """The text in a conf. A key that is one plain word is a name, not a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from (key for key in value if " " in key or _SYNTAX.search(key))
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from _strings(part)


def _untrusted(context: Context) -> set[str]:
    """The strings of the run's conf, less a param's own default and choices, which are the author's text."""
    if not (attempt := getattr(context, "attempt", None)) or attempt.dag.allow_shell_in_conf:
        return set()
    params, found = attempt.dag.params.params | attempt.task.params.params, set[str]()
    for name, value in attempt.order["run"]["conf"].items():
        authored = [params[name].value, params[name].schema.get("enum")] if name in params else []
        found |= set(_strings({name: value})).difference(_strings(authored))
    return {text for text in found if text.strip(" ")}


def _syntax_in(text: str) -> Iterator[tuple[int, str, str]]:
    """Where each syntax character is, and the nearest letters before and after it."""
    for gap in _GAP.finditer(text):
        if _SYNTAX.search(gap[0]):
            before = _GAP.split(text[max(0, gap.start() - _NEIGHBOURS) : gap.start()])[-1]
            after = _GAP.split(text[gap.end() : gap.end() + _NEIGHBOURS])[0]
            yield from ((found.start(), before, after) for found in _SYNTAX.finditer(text, *gap.span()))


def _is_part(value: str, text: str) -> bool:
    """Whether a value could have been split off a text. A word is no part of a longer word."""
    if value == text or not value.strip() or value not in text:
        return False
    return not value.isalnum() or value in _GAP.split(text)


class _Inspection:
    """Looks for conf in one command."""

    def __init__(self, command: Command) -> None:
        self.text, self.filled = command.text.translate(_LOWER), command.filled
        script = Script(command.text)
        self.quoted = sorted(filter(self._holds_a_whole_value, script.literals))
        self.programs = sorted(script.programs)

    def _holds_a_whole_value(self, word: Word) -> bool:
        """Quotes around part of a longer text do not count: that text is often code for another program."""
        came_quoted = self.filled[word.start] and self.filled[word.end - 1]
        return bool(came_quoted) or self.filled.find(0, word.start + 1, word.end - 1) < 0

    def _quoted_at(self, position: int) -> Word | None:
        index = bisect.bisect(self.quoted, position, key=lambda word: word.start)
        return self.quoted[index - 1] if index and position < self.quoted[index - 1].end else None

    def _is_data(self, start: int, end: int) -> bool:
        text = self.text[start:end]
        if _SYNTAX.search(text):
            word = self._quoted_at(start)
            if not word:
                return False
            if not (word.start < start and end < word.end) and self.text[slice(*word)] != shlex.quote(text):
                return False
        if self.text.endswith(("$", "${"), 0, start) and not self._quoted_at(start) and not text[0].isdigit():
            return False
        return not self._names_a_program(start, end)

    def _names_a_program(self, start: int, end: int) -> bool:
        """Plain words are enough for that, as in `{{ x }}` or `NAME={{ x }} run`. A part of a file's name is not."""
        index = bisect.bisect_left(self.programs, end, key=lambda word: word.start)
        if not index or (word := self.programs[index - 1]).end <= start:
            return False
        leads = not self.text[word.start : max(start, word.start)].strip("'\"")
        return leads or word.end < end or ".." in self.text[start:end]

    def _places(self, text: str) -> Iterator[tuple[int, int]]:
        """Where a string is in the command, unless it is all the author's there, or just part of another word."""
        start, is_word = -1, text.isalnum()
        while (start := self.text.find(text, start + 1)) >= 0:
            end = start + len(text)
            beside = (at for at in (start - 1, end) if is_word and 0 <= at < len(self.text))
            if 1 in self.filled[start:end] and not any(self.filled[at] and self.text[at].isalnum() for at in beside):
                yield start, end

    def culprit(self, conf: Iterable[str]) -> str | None:
        """A string of the conf that is more than data here."""
        spans = (found.span() for found in re.finditer(b"\1+", self.filled))
        bare = (span for span in spans if self._quoted_at(span[0]) != span or self._names_a_program(*span))
        code = {self.text[start:end] for start, end in bare if not self._is_data(start, end)}
        beside: dict[tuple[str, str, str], str] = {}
        for original in conf:
            text = original.translate(_LOWER)
            places = self._places(text.strip(" "))
            if not all(self._is_data(*place) for place in places) or any(_is_part(value, text) for value in code):
                return original
            for at, before, after in _syntax_in(text):
                beside[before, text[at], ""] = beside["", text[at], after] = original
        for at, before, after in _syntax_in(self.text):
            if self.filled[at] and not self._quoted_at(at):
                keys = [(before[n:], self.text[at], "") for n in range(len(before))]
                keys += [("", self.text[at], after[: n + 1]) for n in range(len(after))]
                for key in keys & beside.keys():
                    return beside[key]
        return None


def _refuse(field: str, text: str) -> AirflowFailException:
    return AirflowFailException(
        f"The run's conf would put shell syntax into {field}: {text!r:.100}. The shell was not started. "
        """Pass the value as data, with env={"VALUE": "{{ params.value }}"} and "$VALUE" in the command, or write """
        "{{ params.value | quote }} outside any quotes. "
        "A DAG that is meant to take commands sets allow_shell_in_conf=True."
    )


def _check(command: Command, conf: set[str], field: str) -> None:
    if 1 in command.filled and (culprit := _Inspection(command).culprit(sorted(conf))):
        raise _refuse(field, culprit)


def check_field(task: BaseOperator, field: str, template: Any, context: Context) -> None:
    """Refuse the command in a rendered field, if conf is code in it. `template` is what the field held before."""
    if isinstance(text := getattr(task, field, None), str) and (conf := _untrusted(context)):
        traced = None
        if isinstance(template, str) and id(template) not in context.attempt.computed:
            with suppress(Exception):
                traced = Command.traced(task, template, context)
        if traced:
            _check(traced, conf, field)
        if not traced or traced.text != text:
            _check(Command.computed(text), conf, field)
        vars(task)[f"_checked_{field}"] = text


def check_fields(task: BaseOperator, unrendered: BaseOperator, context: Context) -> None:
    for field, language in task.template_fields_renderers.items():
        if language == "bash":
            check_field(task, field, getattr(unrendered, field, None), context)


def check_returned(template: str, function: Callable[..., Any], context: Context) -> None:
    """Check what a `@task.bash` function has returned, before it is rendered: Jinja takes no notice of quotes."""
    if conf := _untrusted(context):
        command = Command.returned(template, function)
        for tag in re.finditer(r"\{[{%#]", template):
            for text in (text for text in conf if tag[0] in text and 1 in command.filled[slice(*tag.span())]):
                raise _refuse("a command that is yet to be rendered", text)
        _check(command, conf, "the command")


def check_start(task: BaseOperator, env: Mapping[str, Any] | None, context: Context) -> None:
    """The last look before Bash starts: at a command that was set after rendering, and at variables that Bash runs."""
    if vars(task).get("_checked_bash_command") != getattr(task, "bash_command", None):
        check_field(task, "bash_command", None, context)
    for name in filter(_RUN_BY_BASH.fullmatch, env or ()):
        for text in _untrusted(context).intersection([(env or {})[name]]):
            raise _refuse(f"the variable {name}", text)
