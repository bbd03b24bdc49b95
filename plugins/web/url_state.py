"""Where the reader is within a DAG. All of it is in the address, so that any view can be shared."""

from __future__ import annotations

import dataclasses
from typing import Any
from urllib.parse import quote, urlencode

from flask import request

from tinyflow import Graph

_MOST_TASKS_UNFOLDED = 100


def path_to(dag_id: str, run_id: str | None = None, task_id: str | None = None) -> str:
    steps = (("dags", dag_id), ("runs", run_id), ("tasks", run_id and task_id))
    return request.script_root + "".join(f"/{kind}/{quote(name, safe=':')}" for kind, name in steps if name)


@dataclasses.dataclass(frozen=True)
class Place:
    dag_id: str
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    view: str | None = None
    until: int | None = None  # The row id of the newest run in sight. 0 is the latest; None goes by the selection.
    toggled: frozenset[str] = frozenset()  # The groups and mapped tasks that are not folded as they would be at first.
    tab: str | None = None

    def url(self, action: str = "", **changes: Any) -> str:
        """This place with some fields changed, or an action on it. Other keywords become arguments."""
        values = vars(self) | changes
        path = path_to(values.pop("dag_id"), values.pop("run_id"), values.pop("task_id"))
        values["toggled"] = ",".join(sorted(values["toggled"])) or None
        query = urlencode({name: value for name, value in values.items() if value is not None}, safe=",")
        return path + f"/{action}" * bool(action) + f"?{query}" * bool(query)

    def of(self, run_id: str | None, task_id: str | None = None, map_index: int | None = -1) -> Place:
        """Another selection, in the same view."""
        return dataclasses.replace(
            self, run_id=run_id, task_id=task_id, map_index=None if map_index == -1 else map_index
        )

    def folded(self, graph: Graph) -> frozenset[str]:
        """The groups that show as one row or box. Those of a large DAG start out so."""
        groups = frozenset(group["id"] for group in graph.groups)
        return groups - self.toggled if len(graph.nodes) > _MOST_TASKS_UNFOLDED else groups & self.toggled
