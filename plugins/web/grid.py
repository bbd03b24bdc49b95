"""The grid: a row for each task, group and unfolded instance, and a column for each run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup
from peewee import fn

from tinyflow import Graph, RunRecord, TaskRecord
from tinyflow_plugins.display.svg import LOOKS
from tinyflow_plugins.web.reads import tuples
from tinyflow_plugins.web.url_state import Place

MOST_INSTANCES = 100  # Of one mapped task. Its panel pages through them all.

# A cell for each run: the states of what it stands for, joined by commas.
Cells = list[str]


class Row(NamedTuple):
    kind: str  # "task", "mapped", "instance" or "group".
    name: str
    label: str
    depth: int
    cells: Markup
    is_open: bool | None = None  # None if it cannot be unfolded.
    map_index: int | None = None


def runs_in_sight(graph: Graph) -> int:
    """Fewer for a large DAG, so that its page stays quick."""
    return max(10, min(25, 10_000 // (len(graph.nodes) or 1)))


@functools.cache
def _cell(states: frozenset[str]) -> str:
    shown = next((state for state in LOOKS if state in states), None)
    return f'<td class="tf-{shown}"></td>' if shown else "<td></td>"


_ALONE = {state: _cell(frozenset([state])) for state in ("", *LOOKS)}


def _markup(cells: Cells) -> Markup:
    return Markup("".join([_ALONE.get(cell) or _cell(frozenset(cell.split(","))) for cell in cells]))


class Grid:
    def __init__(self, graph: Graph, runs: Sequence[RunRecord], place: Place) -> None:
        self._graph, self._toggled, self._folded = graph, place.toggled, place.folded(graph)
        self._columns = {run.id: column for column, run in enumerate(runs)}
        self._groups = {group["id"]: group for group in graph.groups}
        self._children: dict[str | None, dict[str, None]] = defaultdict(dict)
        for name, node in graph.nodes.items():  # A group stands where its first task would.
            parent = node.group
            while parent and name not in self._children[parent]:
                self._children[parent][name] = None
                name, parent = parent, self._groups[parent]["parent"]
            self._children[parent][name] = None
        self._cells = self._read(TaskRecord.task_id)
        # Tasks that earlier runs had, and today's code has not.
        self._children[None] |= dict.fromkeys(sorted(self._cells.keys() - graph.nodes.keys() - self._groups.keys()))

    def _read(self, key: object, *conditions: object) -> dict[str, Cells]:
        states = fn.group_concat(fn.coalesce(TaskRecord.state, "none"))
        query = TaskRecord.select(TaskRecord.run, key, states).where(TaskRecord.run.in_(list(self._columns)))
        found: dict[str, Cells] = defaultdict(lambda: [""] * len(self._columns))
        for run, name, cell in tuples(query.where(True, *conditions).group_by(TaskRecord.run, key)):
            found[name][self._columns[run]] = cell
        return found

    def _cells_of(self, name: str) -> Cells:
        if name not in self._groups:
            return self._cells[name]
        return list(map(",".join, zip(*map(self._cells_of, self._children[name]), strict=True)))

    def rows(self, group: str | None = None, depth: int = 0) -> Iterator[Row]:
        for name in self._children[group]:
            cells, node = _markup(self._cells_of(name)), self._graph.nodes.get(name)
            label = (node and node.task_display_name) or name.removeprefix(f"{group}." if group else "")
            if name in self._groups:
                yield Row("group", name, self._groups[name]["label"], depth, cells, name not in self._folded)
                yield from () if name in self._folded else self.rows(name, depth + 1)
            elif node and node.size is not None:
                yield Row("mapped", name, label, depth, cells, name in self._toggled)
                yield from self._instances(name, depth + 1) if name in self._toggled else ()
            else:
                yield Row("task", name, label, depth, cells)

    def _instances(self, name: str, depth: int) -> Iterator[Row]:
        shown = TaskRecord.map_index.between(0, MOST_INSTANCES - 1)
        for index, cells in sorted(self._read(TaskRecord.map_index, TaskRecord.task_id == name, shown).items()):
            yield Row("instance", name, f"[{index}]", depth, _markup(cells), map_index=int(index))


def members(graph: Graph) -> dict[str, Collection[str]]:
    """The tasks in each group, at any depth."""
    parents = {group["id"]: group["parent"] for group in graph.groups}
    found: dict[str, list[str]] = {name: [] for name in parents}
    for node in graph.nodes.values():
        group = node.group
        while group:
            found[group].append(node.task_id)
            group = parents[group]
    return dict(found)
