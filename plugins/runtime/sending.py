"""Packs a DAG object from a script or notebook for task processes. The bytes go to them alone, and are never stored."""

from __future__ import annotations

import inspect
import io
import linecache
import marshal
import types
from typing import Any

import cloudpickle

from tinyflow import DAG, BaseOperator, MappedOperator, TaskGroup, TinyflowError, XComArg


def _unpack_code(data: bytes, lines: list[str]) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps each function's file name and source, without which a traceback would show none of the user's code."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _unpack_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


class _PartPickler(_Pickler):
    """Leaves out the rest of the DAG, which every part of it leads to."""

    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, DAG | TaskGroup | XComArg) else None


def pack(dag: DAG) -> bytes:
    """What cannot be sent is named, before anything starts."""
    try:
        _Pickler(file := io.BytesIO()).dump(dag)
    except Exception as error:
        found = ((task.task_id, names) for task in dag.tasks if (names := _unsendable(task)))
        culprits = (f"Task {task_id!r}, which uses {', '.join(map(repr, names))}," for task_id, names in found)
        raise TinyflowError(
            f"{next(culprits, f'DAG {dag.dag_id!r}')} cannot be sent to another process: {error}. "
            'Make it inside the task, or use executor="sequential".'
        ) from None
    return file.getvalue()


def _unsendable(task: BaseOperator) -> list[str]:
    """The name of an argument that cannot be sent or, for a function, those of the variables to blame."""
    arguments = task.partial_kwargs if isinstance(task, MappedOperator) else {}
    for name, value in (arguments | vars(task)).items():
        if not _can_send(value):
            used = inspect.getclosurevars(value) if inspect.isfunction(value) else None
            variables = {**used.globals, **used.nonlocals} if used else {}
            return sorted(key for key, part in variables.items() if not _can_send(part)) or [name]
    return []


def _can_send(value: Any) -> bool:
    try:
        _PartPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
