"""The things that a layout places.

Everything is an `Item` that spans a range of columns: a box spans one, a frame those of its members, and a lane those
that a long edge passes over.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Point(NamedTuple):
    x: float
    y: float


@dataclass(eq=False)
class Item:
    """A box, a lane, or if it has members a frame. `Layout` sets its position and columns, and a frame's size."""

    width: float = 0  # A lane has no size.
    height: float = 0
    parent: Item | None = None
    members: list[Item] = field(default_factory=list)
    x: float = 0  # Its top left corner.
    y: float = 0
    first: int = 0  # The first and last columns that it spans.
    last: int = 0

    def __post_init__(self) -> None:
        if self.parent:
            self.parent.members.append(self)

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def middle(self) -> float:
        return self.y + self.height / 2

    def ancestors(self) -> list[Item]:
        """The frames around the item, outermost first."""
        if self.parent is None:
            return []
        return [*self.parent.ancestors(), self.parent]

    def walk(self) -> Iterator[Item]:
        """The item and all that it holds, each frame before its members."""
        yield self
        for member in self.members:
            yield from member.walk()


class Edge(NamedTuple):
    source: Item
    target: Item

    def left_to_right(self) -> Edge:
        """The edge, turned round if it runs backwards."""
        if self.source.first < self.target.first:
            return self
        return Edge(self.target, self.source)


class Side(NamedTuple):
    """The top of an item, or the bottom of a frame."""

    item: Item
    is_bottom: bool = False

    @property
    def y(self) -> float:
        return self.item.bottom if self.is_bottom else self.item.y


# For each frame that reaches a column, its members that do so, from the top.
Column = dict[Item, list[Item]]


def sides_in(column: Column, item: Item) -> Iterator[Side]:
    """The sides of an item and its members that a line down the column meets, in order."""
    yield Side(item)
    if item.members:
        for member in column.get(item, ()):
            yield from sides_in(column, member)
        yield Side(item, is_bottom=True)
