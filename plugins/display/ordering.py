"""The order of a layout's items: which column each box is in, and what lies above what within a column."""

from __future__ import annotations

import bisect
import graphlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from tinyflow_plugins.display.geometry import Column, Edge, Item, sides_in

Ranks = Mapping[Item, float]  # How far down a column each item is.


def assign_columns(boxes: Sequence[Item], edges: Iterable[Edge]) -> None:
    """Put each box to the right of those that lead to it."""
    sources: dict[Item, list[Item]] = {box: [] for box in boxes}
    neighbours: dict[Item, list[Item]] = {box: [] for box in boxes}
    for source, target in edges:
        sources[target].append(source)
        neighbours[target].append(source)
        neighbours[source].append(target)
    order = list(_topological_order(sources))
    placed: set[Item] = set()
    for box in order:
        box.first = max((other.first + 1 for other in neighbours[box] if other in placed), default=0)
        placed.add(box)
    for box in reversed(order):
        later_columns = [other.first for other in neighbours[box] if other.first > box.first]
        if 2 * len(later_columns) > len(neighbours[box]):  # Moving right shortens more edges than it lengthens.
            box.first = min(later_columns) - 1
        box.last = box.first


def _topological_order(sources: Mapping[Item, list[Item]]) -> Iterator[Item]:
    """Each box after its sources. Folding a group can make a cycle, and then one box of it goes first regardless."""
    remaining = dict(sources)
    while remaining:
        sorter: graphlib.TopologicalSorter[Item] = graphlib.TopologicalSorter()
        for box in remaining:
            sorter.add(box, *(source for source in sources[box] if source in remaining))
        with suppress(graphlib.CycleError):  # The sorter still gives all the boxes that no cycle blocks.
            sorter.prepare()
        while sorter.is_active():
            for box in sorter.get_ready():
                sorter.done(box)
                del remaining[box]
                yield box
        if remaining:
            box = _cycle_entry(remaining)
            del remaining[box]
            yield box


def _cycle_entry(blocked: Mapping[Item, list[Item]]) -> Item:
    """The box at which to break a cycle: if possible, one that an edge from outside leads to."""
    for box, sources in blocked.items():
        if any(source not in blocked for source in sources):
            return box
    return next(iter(blocked))


def order_columns(root: Item, links: Sequence[Sequence[Edge]]) -> list[Column]:
    """Sweep to and fro, and keep the order with the fewest crossings. `links` has what crosses each gutter."""
    columns: list[Column] = [defaultdict(list) for _ in range(root.last + 1)]
    for frame in root.walk():
        for member in frame.members:
            for column in columns[member.first : member.last + 1]:
                column[frame].append(member)
    links_from_right = [[Edge(right, left) for left, right in gutter] for gutter in reversed(links)]
    is_large = sum(len(gutter) for gutter in links) >= 5000
    best = columns
    fewest_crossings = None
    for sweep in range(3 if is_large else 7):
        if sweep % 2 == 0:
            columns = _sweep(root, columns, links)
        else:
            columns = _sweep(root, columns[::-1], links_from_right)
            columns.reverse()
        ranks = [_ranks(root, column) for column in columns]
        crossings = sum(_crossings(gutter, ranks[index], ranks[index + 1]) for index, gutter in enumerate(links))
        if fewest_crossings is None or crossings < fewest_crossings:
            best = columns
            fewest_crossings = crossings
        if crossings == 0:
            break
    return best


def _ranks(root: Item, column: Column) -> Ranks:
    """The rank of each item in a column. A frame's is halfway between its top and its bottom."""
    ranks: dict[Item, float] = {}
    for rank, (item, is_bottom) in enumerate(sides_in(column, root)):
        if is_bottom:
            ranks[item] = (ranks[item] + rank) / 2
        else:
            ranks[item] = rank
    return ranks


def _sweep(root: Item, columns: Sequence[Column], links: Sequence[Sequence[Edge]]) -> list[Column]:
    """Sort each column by where its items' neighbours are in the column before."""
    done = [columns[0]]
    for column, gutter in zip(columns[1:], links, strict=True):
        previous = _ranks(root, done[-1])
        neighbour_ranks: dict[Item, list[float]] = defaultdict(list)
        for near, far in gutter:
            for item in (far, *far.ancestors()):
                neighbour_ranks[item].append(previous[near])
        done.append({frame: _sort_members(members, previous, neighbour_ranks) for frame, members in column.items()})
    return done


def _sort_members(members: list[Item], previous: Ranks, neighbour_ranks: Mapping[Item, list[float]]) -> list[Item]:
    """Sort a frame's members in one column. Those with no tie to the previous column stay where they are."""
    wanted_ranks = {}
    for item in members:
        if item in previous:  # Frames and lanes that go on from the previous column must keep their order.
            wanted_ranks[item] = previous[item]
        elif item in neighbour_ranks:
            wanted_ranks[item] = statistics.fmean(neighbour_ranks[item])
    moved = iter(sorted(wanted_ranks, key=lambda item: wanted_ranks[item]))
    return [next(moved) if item in wanted_ranks else item for item in members]


def _crossings(gutter: Sequence[Edge], left: Ranks, right: Ranks) -> int:
    """The number of pairs of lines that cross in a gutter, lanes that pass through it included."""
    lines = [(left[source], right[target]) for source, target in gutter]
    for item, rank in left.items():
        if item in right and not item.members:
            lines.append((rank, right[item]))
    count = 0
    earlier_ends: list[float] = []
    for _, end in sorted(lines):
        index = bisect.bisect(earlier_ends, end)
        count += len(earlier_ends) - index
        earlier_ends.insert(index, end)
    return count
