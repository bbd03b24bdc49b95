"""Keeps text from a run's conf from becoming shell syntax.

Whoever can trigger a run chooses its conf, and must not get a shell by that. Quoting silently would change what
existing DAGs do, so such a task fails instead, before its shell starts. A field is guarded if its operator's
`template_fields_renderers` calls it "bash".
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tinyflow import AirflowFailException, BaseOperator, Context, Renderer, templates_of

_SYNTAX = re.compile(r"[^\w @%+=:,./\-\x80-\U0010ffff]")
# Letters with no case that no command holds. In a trial rendering they stand for conf's syntax, bare and quoted.
_BARE, _QUOTED = "\U00020000", "\U00020001"
_COMMAND_START = r"(?:^|[;&|(`\n])[ \t\"']*"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(part)


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_marked(key): _marked(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_marked, value))
    return _SYNTAX.sub(_BARE, value) if isinstance(value, str) else value


def _is_outside_quotes(before: str) -> bool:
    """Whether a quoted word that follows `before` stays one word. Inside quotes or a here-document it does not."""
    rest = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*\n""", "", before, flags=re.DOTALL)
    return not re.search(r"""['"\\$]$|['"]|(?<!<)<<(?!<)|(?<!\S)#""", rest) and rest.count("`") % 2 == 0


def _untrusted(context: Context) -> dict[str, Any]:
    """The conf, less what merely repeats a param's default, which is the author's own text."""
    defaults = {**context["dag"].params, **context["task"].params}
    conf = context.attempt.order["run"]["conf"]
    return {name: value for name, value in conf.items() if name not in defaults or defaults[name] != value}


def _refuse(field: str, text: str) -> AirflowFailException:
    return AirflowFailException(
        f"The run's conf would put shell syntax into {field}: {text!r:.100}. The shell was not started. "
        """Pass the value as data, with env={"VALUE": "{{ params.value }}"} and "$VALUE" in the command, or write """
        "{{ params.value | quote }} outside any quotes. "
        "A DAG that is meant to take commands sets allow_shell_in_conf=True."
    )


def check_command(command: str, authored: str, context: Context, field: str = "the command") -> None:
    """Refuse conf text that has reached a command by any road, such as an XCom. `authored` is the author's own text."""
    for text in () if context["dag"].allow_shell_in_conf else set(_strings(list(_untrusted(context).values()))):
        if _SYNTAX.search(text):
            quoted = [found.start() for found in re.finditer(re.escape(shlex.quote(text)), command)]
            safe = sum(_is_outside_quotes(command[:start]) for start in quoted) * shlex.quote(text).count(text)
            if command.count(text) - safe > authored.count(text):
                raise _refuse(field, text)
        elif (
            text.strip() and text not in authored and re.search(rf"{_COMMAND_START}{re.escape(text)}(?![\w=])", command)
        ):
            raise _refuse(field, text)  # Plain words are a command of their own where a command starts.


def check_trial(task: BaseOperator, template: Any, context: Context, field: str = "the command") -> None:
    """Render again with conf's syntax marked, which finds it however filters have changed the text around it."""
    conf, trial = _untrusted(context), context.copy()
    culprit = next((text for text in _strings(conf) if _SYNTAX.search(text)), None)
    if culprit is None or context["dag"].allow_shell_in_conf:
        return
    filters, run = templates_of(task.dag).environment.filters, context["dag_run"]
    real_conf, real_quote, marked = run.conf, filters["quote"], {name: _marked(value) for name, value in conf.items()}
    trial["params"], command = {**context["params"], **marked}, ""
    run.conf = _marked(conf) | {name: value for name, value in real_conf.items() if name not in conf}
    filters["quote"] = lambda value: _QUOTED if _BARE in str(value) else real_quote(value)
    try:
        with suppress(Exception):  # A template that parses the text fails on the marks, and check_command remains.
            command = str(Renderer(task.dag, task.template_ext, trial, context.attempt.computed).render(template))
    finally:
        run.conf, filters["quote"] = real_conf, real_quote
    misquoted = any(not _is_outside_quotes(command[: found.start()]) for found in re.finditer(_QUOTED, command))
    if misquoted or _BARE in command or "\\ud840\\udc00" in command.lower():
        raise _refuse(field, culprit)


def check_fields(task: BaseOperator, unrendered: BaseOperator, context: Context) -> None:
    for field, language in task.template_fields_renderers.items():
        if (
            language == "bash"
            and isinstance(command := getattr(task, field, None), str)
            and not context["dag"].allow_shell_in_conf
        ):
            template = getattr(unrendered, field)
            check_trial(task, template, context, field)
            authored = template if isinstance(template, str) and id(template) not in context.attempt.computed else ""
            if authored.endswith(tuple(task.template_ext)):
                environment = templates_of(task.dag).environment
                authored = environment.loader.get_source(environment, authored)[0]
            check_command(command, authored, context, field)
