"""A task that only joins others."""

from __future__ import annotations

from tinyflow import BaseOperator, Context


class EmptyOperator(BaseOperator):
    @property
    def does_nothing(self) -> bool:  # type: ignore[override]
        steps = ("pre_execute", "execute", "post_execute")
        return all(getattr(type(self), step) is getattr(EmptyOperator, step) for step in steps)

    def execute(self, context: Context) -> None:
        pass


DummyOperator = EmptyOperator
