"""Marks the conf in a task's command and environment, has them analysed, and words the refusal."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tinyflow import AirflowFailException, BaseOperator, Context
from tinyflow_plugins.operators.shell_guard import environment_of
from tinyflow_plugins.operators.shell_guard.conf import Conf, Origin
from tinyflow_plugins.operators.shell_guard.constants import Maker, origins_in
from tinyflow_plugins.operators.shell_guard.text import EMPTY, Mark, Text, Unreadable, Unsafe

_ALLOW = "A DAG that is meant to take commands sets allow_shell_in_conf=True."
_QUOTE = (
    """Pass the value as data, with env={"VALUE": "{{ params.value }}"} and "$VALUE" in the command, or write """
    "{{ params.value | quote }} outside any quotes."
)
_RESTRICT = (
    "Quoting does not help there. Use the value only as an argument, or limit it with "
    'Param(type="integer") or Param(enum=[...]).'
)


def _refusal(field: str, unsafe: Unsafe) -> AirflowFailException:
    if unsafe.role == "shell syntax":
        cause = f"The run's conf would put shell syntax into {field}: {unsafe.text.conf!r:.100}."
        return AirflowFailException(f"{cause} The shell was not started. {_QUOTE} {_ALLOW}")
    value = "text made from it" if unsafe.text.has_unknown_conf else f"{unsafe.text.conf!r:.100}"
    cause = f"The run's conf would act as shell syntax in {field}: {value} would be {unsafe.role}."
    return AirflowFailException(f"{cause} The shell was not started. {_RESTRICT} {_ALLOW}")


class FieldCheck:
    """The checks of one task in one try."""

    def __init__(self, task: BaseOperator, unrendered: BaseOperator | None, context: Context, conf: Conf) -> None:
        """`unrendered` is None for an operator that the task's own code has made."""
        self._unrendered = unrendered
        self._task = task
        self._context = context
        self._conf = conf

    def forbid_jinja(self, returned: str) -> None:
        """Jinja takes no notice of quotes, so conf may open no tag in a text that is yet to be rendered."""
        tags = list(re.finditer(r"\{[{%#]", returned))
        if not tags:
            return
        origins = self._origins_of_computed(returned)
        for tag in tags:
            if Origin.UNKNOWN in origins[tag.start() : tag.end()]:
                for text in self._conf.strings:
                    if tag[0] in text:
                        unsafe = Unsafe("rendered as a template", Text.of(text, Mark.CONF))
                        raise _refusal("a command that is yet to be rendered", unsafe)

    def check(self, field: str, template: Any, env: Mapping[str, Any], *, returned: bool) -> None:
        """Refuse a rendered field. `returned` says that its template was made by the task's function."""
        templates = environment_of(self._unrendered)
        if id(templates) in self._context.runner.computed:
            templates = {}
        variables = {str(name): self._mark(str(value), templates.get(name))[-1] for name, value in env.items()}
        for command in self._mark(getattr(self._task, field), template, returned=returned):
            if command.has_conf or any(text.has_conf for text in variables.values()):
                self._analyse(field, command, variables)

    def _analyse(self, field: str, command: Text, variables: dict[str, Text]) -> None:
        from tinyflow_plugins.operators.shell_guard.analysis import check_script

        try:
            check_script(command, self._inherited() | variables)
        except Unsafe as unsafe:
            raise _refusal(field, unsafe) from None
        except Unreadable as unreadable:
            raise AirflowFailException(
                f"The run's conf may act as shell syntax in {field}, as the check cannot follow {unreadable}. "
                "The shell was not started. Correct the command if it is wrong, or move that part into a script "
                f"file and give it the value as an argument. {_ALLOW}"
            ) from None

    def _inherited(self) -> dict[str, Text]:
        """The variables that Bash gets from this process."""
        if getattr(self._task, "env", None) is not None and not getattr(self._task, "append_env", False):
            return {}
        return {name: Text.of(value, Mark.VALUE) for name, value in os.environ.items()}

    def _mark(self, rendered: str, template: Any, *, returned: bool = False) -> list[Text]:
        """The text with its conf marked. If a second rendering differs, as with `now()`, that one comes first."""
        is_template = isinstance(template, str) and id(template) not in self._context.runner.computed
        if is_template and not returned and rendered == template:
            return [Text.of(rendered)]
        readings = []
        if is_template and rendered != template:
            # The same template has just been rendered. Should it fail now, the text is judged by its content alone.
            with suppress(Exception):
                readings.append(self._traced(template, returned))
        if not readings or readings[0].chars != rendered:
            readings.append(self._by_content(rendered))
        return readings

    def _traced(self, template: str, returned: bool) -> Text:
        from tinyflow_plugins.operators.shell_guard.templates import trace

        spans = trace(self._task, template, self._context, self._conf)
        text = EMPTY.join(span.marked(self._conf) for span in spans)
        origins = bytearray(b"".join(bytes([span.origin]) * len(span.chars) for span in spans))
        if not returned:
            return self._conf.recognise(text, bytes(origins))
        marks = bytearray(text.marks)
        for position, origin in enumerate(self._origins_of_computed(text.chars)):
            if origin == Origin.UNKNOWN and origins[position] == Origin.WRITTEN:
                origins[position] = origin
                marks[position] = Mark.VALUE
        return self._conf.recognise(Text(text.chars, bytes(marks)), bytes(origins))

    def _by_content(self, rendered: str) -> Text:
        origins = self._origins_of_computed(rendered)
        marks = bytes(Mark.AUTHOR if origin == Origin.WRITTEN else Mark.VALUE for origin in origins)
        return self._conf.recognise(Text(rendered, marks), origins)

    def _origins_of_computed(self, text: str) -> bytes:
        """The text may have been made by this task's function, or by that of a task just upstream."""
        runner = self._context.runner
        makers = [Maker.of(task, ()) for task in runner.task.upstream_list]
        if self._unrendered:
            makers.append(Maker.of(self._unrendered, runner.computed))
        else:
            makers.append(Maker(getattr(runner.task, "python_callable", None)))
        return origins_in(text, makers)
