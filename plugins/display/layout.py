"""Places boxes, nested frames and edges in columns, from left to right, with few crossings.

Everything is an `Item` that spans a range of columns: a box spans one, a frame those of its members, and a lane those
that a long edge passes over. Edges bend only in the gutters between columns, so none runs through a box.
"""

from __future__ import annotations

import bisect
import graphlib
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

GAP, GUTTER, PADDING, TITLE = 14, 44, 10, 26


@dataclass(eq=False)
class Item:
    """A box or, if it has members, a frame. `Layout` sets `x` and `y`, its top left corner, and a frame's size."""

    width: float = 0
    height: float = 0
    parent: Item | None = None
    members: list[Item] = field(default_factory=list)
    x: float = 0
    y: float = 0
    first: int = 0
    last: int = 0

    def __post_init__(self) -> None:
        if self.parent:
            self.parent.members.append(self)

    @property
    def middle(self) -> float:
        return self.y + self.height / 2

    def ancestors(self) -> list[Item]:
        """The frames around it, outermost first."""
        return [*self.parent.ancestors(), self.parent] if self.parent else []

    def walk(self) -> Iterator[Item]:
        """Itself and all that it holds, each frame before its members."""
        yield self
        for member in self.members:
            yield from member.walk()


Edge = tuple[Item, Item]
Point = tuple[float, float]
Tree = dict[Item, list[Item]]  # One column: for each frame that reaches it, the members that do, from the top.
Side = tuple[Item, bool]  # A box or lane, or a frame's top; with True, a frame's bottom.


class Layout:
    """Lays out what `root` holds. `edges` gives the width of each edge's label, or 0."""

    def __init__(self, root: Item, edges: Mapping[Edge, float]) -> None:
        self.root, self.lanes = root, dict[Edge, Item]()
        self.frames = [item for item in root.walk() if item.members]
        self.boxes = [item for item in root.walk() if not item.members]
        _assign_columns(self.boxes, list(edges))
        for frame in reversed(self.frames):
            frame.first, frame.last = min(one.first for one in frame.members), max(one.last for one in frame.members)
        self._add_lanes(edges)
        self.links: list[dict[Edge, None]] = [{} for _ in range(root.last)]  # For each gutter, what crosses it.
        for left, right in map(_forwards, edges):
            lane = self.lanes.get((left, right))
            self.links[left.first][left, lane or right] = self.links[right.first - 1][lane or left, right] = None
        self._place_down(self._order())
        self._label_ends = _label_ends([edge for edge, width in edges.items() if width])
        self._place_across(edges)

    def route(self, edge: Edge) -> list[Point]:
        """Points from left to right. The steps between them are level and bent by turns, starting and ending level."""
        left, right = _forwards(edge)
        points = [(left.x + left.width, left.middle), (self.gutters[left.first][0], left.middle)]
        if lane := self.lanes.get((left, right)):
            points += [(self.gutters[left.first][1], lane.middle), (self.gutters[right.first - 1][0], lane.middle)]
        return [*points, (self.gutters[right.first - 1][1], right.middle), (right.x, right.middle)]

    def label_places(self) -> dict[Edge, Point]:
        """The middle of each label's baseline: above a level end of its edge, and above any label already there."""
        places, stacked = {}, Counter[tuple[Item, bool]]()
        for edge, (box, is_before) in self._label_ends.items():
            frames = PADDING * sum(box.first == (one.first if is_before else one.last) for one in box.ancestors()[1:])
            near = box.x - frames if is_before else box.x + box.width + frames
            far = self.gutters[box.first - 1][1] if is_before else self.gutters[box.first][0]
            places[edge] = (near + far) / 2, box.middle - 6 - 12 * stacked[box, is_before]
            stacked[box, is_before] += 1
        return places

    def _add_lanes(self, edges: Mapping[Edge, float]) -> None:
        """Long edges from one box, or to one, share a lane: it reads the same, and the picture stays small."""
        long = [edge for edge in edges if abs(edge[1].first - edge[0].first) > 1]
        leaving, arriving = Counter(edge[0] for edge in long), Counter(edge[1] for edge in long)
        bundles: dict[object, list[Edge]] = defaultdict(list)
        for edge in long:
            shared = (edge[0], None) if leaving[edge[0]] > arriving[edge[1]] else (None, edge[1])
            bundles[edge if edges[edge] or edge != _forwards(edge) else shared].append(_forwards(edge))
        for bundle in bundles.values():
            ends = [end for edge in bundle for end in edge]
            around = [frames[0] for frames in zip(*map(Item.ancestors, ends), strict=False) if len(set(frames)) == 1]
            first, last = min(end.first for end in ends), max(end.first for end in ends)
            self.lanes |= dict.fromkeys(bundle, Item(parent=around[-1], first=first + 1, last=last - 1))

    def _order(self) -> list[Tree]:
        """Sweep to and fro, and keep the order with the fewest crossings."""
        columns: list[Tree] = [defaultdict(list) for _ in range(self.root.last + 1)]
        for frame in self.frames:
            for member in frame.members:
                for column in columns[member.first : member.last + 1]:
                    column[frame].append(member)
        best, fewest = columns, None
        for sweep in range(1, 8 if sum(map(len, self.links)) < 5000 else 4):
            columns = self._sweep(columns, step=1 if sweep % 2 else -1)
            places = [self._places(column) for column in columns]
            count = sum(map(_crossings, self.links, places, places[1:]))
            if fewest is None or count < fewest:
                best, fewest = columns, count
            if not count:
                break
        return best

    def _sweep(self, columns: list[Tree], step: int) -> list[Tree]:
        """Sort each column by where its items' neighbours are in the column before."""
        done = columns[::step][:1]
        for column, links in zip(columns[::step][1:], self.links[::step], strict=True):
            before = self._places(done[-1])
            pulls: dict[Item, list[float]] = defaultdict(list)
            for near, far in (link[::step] for link in links):
                for item in (far, *far.ancestors()):
                    pulls[item].append(before[near])
            done.append({frame: _sorted(members, before, pulls) for frame, members in column.items()})
        return done[::step]

    def _sides(self, column: Tree, item: Item) -> Iterator[Side]:
        yield item, False
        if item.members:
            for member in column.get(item, ()):
                yield from self._sides(column, member)
            yield item, True

    def _places(self, column: Tree) -> dict[Item, float]:
        """How far down a column each item is. For a frame that is its middle."""
        places: dict[Item, float] = {}
        for place, (item, _) in enumerate(self._sides(column, self.root)):
            places[item] = (places.get(item, place) + place) / 2
        return places

    def _place_down(self, columns: list[Tree]) -> None:
        """Pull each item level with its neighbours, again and again, as far as those above and below it allow."""
        stack = _Stack([list(self._sides(column, self.root)) for column in columns])
        before, after = defaultdict(list), defaultdict(list)
        for left, right in itertools.chain(*self.links):
            before[right].append(left)
            after[left].append(right)
        across = sorted({**before, **after}, key=lambda item: item.first)
        for _ in range(8 if len(stack.order) < 500 else 3):
            for items, neighbours in ((across[::-1], after), (across, before)):
                for item in (item for item in items if neighbours[item]):
                    item.y = statistics.median(other.middle for other in neighbours[item]) - item.height / 2
                self._fit_frames()
                stack.separate()
        self._fit_frames()
        top = self.root.y + TITLE - PADDING  # The outermost frame has no title.
        for item in self.root.walk():
            item.y -= top
        self.root.height += self.root.y

    def _fit_frames(self) -> None:
        for frame in reversed(self.frames):
            frame.y = min(member.y for member in frame.members) - TITLE
            frame.height = max(member.y + member.height for member in frame.members) + PADDING - frame.y

    def _place_across(self, edges: Mapping[Edge, float]) -> None:
        count = self.root.last + 1
        widths, gutters = [0.0] * count, [float(GUTTER)] * count
        opening, closing = [0.0] * count, [0.0] * count  # The room for frames and labels on each side of each column.
        for box in self.boxes:
            frames, column = box.ancestors(), box.first
            titles = [frame.width for frame in frames if frame.first == frame.last]
            widths[column] = max(widths[column], box.width, *titles)
            opening[column] = max(opening[column], PADDING * sum(frame.first == column for frame in frames))
            closing[column] = max(closing[column], PADDING * sum(frame.last == column for frame in frames))
        for left, right in itertools.chain(*self.links):
            column = left.first if left.width else right.first - 1
            gutters[column] = max(gutters[column], min(abs(left.middle - right.middle) / 4, 4 * GUTTER))
        for edge, (box, is_before) in self._label_ends.items():
            room = opening if is_before else closing
            room[box.first] = max(room[box.first], edges[edge] + PADDING * len(box.ancestors()))
        lefts, x = [], 0.0
        self.gutters: list[tuple[float, float]] = []
        for column in range(count):
            lefts.append(x + opening[column])
            x = lefts[-1] + widths[column] + closing[column] + gutters[column]
            self.gutters.append((x - gutters[column], x))
        for box in self.boxes:
            box.x, box.width = lefts[box.first], widths[box.first]
        for frame in reversed(self.frames):
            solid = [member for member in frame.members if member.width]
            frame.x = min(member.x for member in solid) - PADDING
            frame.width = max(member.x + member.width for member in solid) + PADDING - frame.x


class _Stack:
    """What must lie above what, and by how much."""

    def __init__(self, columns: Sequence[Sequence[Side]]) -> None:
        self.above: dict[Side, dict[Side, float]] = defaultdict(dict)
        for upper, lower in dict.fromkeys(pair for column in columns for pair in itertools.pairwise(column)):
            inside = TITLE if upper[0].members and not upper[1] else 0
            own = 0 if upper[0].members else upper[0].height
            self.above[lower][upper] = own + (inside or (PADDING if lower[1] else GAP))
        self.order = list(graphlib.TopologicalSorter(self.above).static_order())
        self.separate()

    def separate(self) -> None:
        """End all overlaps. Pushing down does, and so does pushing up; their mean does too, and favours neither."""
        down = {(item, bottom): item.y + item.height * bottom for item, bottom in self.order}
        up = dict(down)
        for side in self.order:
            for upper, distance in self.above[side].items():
                down[side] = max(down[side], down[upper] + distance)
        for side in reversed(self.order):
            for upper, distance in self.above[side].items():
                up[upper] = min(up[upper], up[side] - distance)
        for side in (side for side in self.order if not side[1]):
            side[0].y = (down[side] + up[side]) / 2


def _forwards(edge: Edge) -> Edge:
    return edge if edge[0].first < edge[1].first else (edge[1], edge[0])


def _label_ends(edges: list[Edge]) -> dict[Edge, tuple[Item, bool]]:
    """For each label, the end that it shares with fewer others, and whether it goes before that box or after it."""
    ends = {edge: [(_forwards(edge)[1], True), (_forwards(edge)[0], False)] for edge in edges}
    crowds = Counter(itertools.chain(*ends.values()))
    return {edge: min(both, key=crowds.__getitem__) for edge, both in ends.items()}


def _assign_columns(boxes: list[Item], edges: list[Edge]) -> None:
    """Put each box right of those that lead to it. Folding a group can make a cycle: one edge of it then runs back."""
    after, before = defaultdict(list), defaultdict(list)
    for source, target in edges:
        after[source].append(target)
        before[target].append(source)
    waits = {box: len(before[box]) for box in boxes}
    ready = [box for box in boxes if not waits[box]]
    placed: dict[Item, None] = {}
    while waits:
        box = ready.pop() if ready else min(waits, key=lambda one: waits[one] == len(before[one]))
        del waits[box]
        box.first = max((other.first + 1 for other in before[box] + after[box] if other in placed), default=0)
        placed[box] = None
        for target in (target for target in after[box] if target in waits):
            waits[target] -= 1
            if not waits[target]:
                ready.append(target)
    for box in reversed(placed):
        later = [other.first for other in before[box] + after[box] if other.first > box.first]
        if 2 * len(later) > len(before[box]) + len(after[box]):  # Moving right shortens more edges than it lengthens.
            box.first = min(later) - 1
        box.last = box.first


def _sorted(members: list[Item], before: Mapping[Item, float], pulls: Mapping[Item, list[float]]) -> list[Item]:
    """Frames and lanes that go on from the column before keep their order, and items with no pull keep their place."""
    keys = {
        item: before[item] if item in before else statistics.fmean(pulls[item])
        for item in members
        if item in before or item in pulls
    }
    moved = iter(sorted(keys, key=keys.__getitem__))
    return [next(moved) if item in keys else item for item in members]


def _crossings(links: Mapping[Edge, None], left: Mapping[Item, float], right: Mapping[Item, float]) -> int:
    passing = [(place, right[item]) for item, place in left.items() if item in right and not item.members]
    count, seen = 0, list[float]()
    for _, end in sorted(passing + [(left[source], right[target]) for source, target in links]):
        place = bisect.bisect(seen, end)
        count += len(seen) - place
        seen.insert(place, end)
    return count
