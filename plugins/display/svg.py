"""Draws a graph as SVG, for notebooks, `dags show` and the web UI alike.

A task is `<g class="tf-task tf-STATE" data-task="ID">`, a folded group `<g class="tf-folded tf-STATE" data-group="ID">`
and an open one `<g class="tf-group" data-group="ID">`; an edge has `data-from` and `data-to`. To show a new state, a
page swaps the class, and the text of the box's `.tf-status`, for what `status` gives. No size depends on a state.
"""

from __future__ import annotations

import html
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from tinyflow import FINISHED, Graph, TaskSpec
from tinyflow_plugins.display.layout import Edge, Item, Layout

# A task's state or, for a mapped task, how many of its instances are in each.
State = str | Mapping[str | None, int] | None

# Each state's sign and colour. Of several states in one box, the one that comes first here is shown.
LOOKS = {
    "failed": ("✗", "#e5484d"),
    "running": ("▸", "#2f81f7"),
    "restarting": ("↻", "#2f81f7"),
    "up_for_retry": ("↻", "#c99700"),
    "upstream_failed": ("⊘", "#e8772e"),
    "deferred": ("◔", "#9a6bdf"),
    "up_for_reschedule": ("◔", "#12a5a5"),
    "queued": ("…", "#8b949e"),
    "scheduled": ("…", "#8b949e"),
    "none": ("○", "#8b949e"),
    "success": ("✓", "#2da44e"),
    "skipped": ("»", "#d668b0"),
    "removed": ("∅", "#8b949e"),
}

# Text takes the page's colour and fills are tints, so one drawing suits light and dark. A file has its own ground.
STYLE = (
    ".tf-graph{font:13px system-ui,sans-serif}"
    ".tf-graph:root{color:#1f2328;background:#fff}"
    "@media(prefers-color-scheme:dark){.tf-graph:root{color:#e6edf3;background:#0d1117}}"
    ".tf-graph text{fill:currentColor}"
    ".tf-graph rect{fill:var(--tf-colour,#8b949e);fill-opacity:.15;stroke:var(--tf-colour,#8b949e);stroke-width:1.5}"
    ".tf-graph .tf-group rect{fill-opacity:.07;stroke-width:1;stroke-dasharray:4 3}"
    ".tf-graph .tf-folded rect,.tf-graph .tf-failed rect{stroke-width:2.5}"
    ".tf-graph .tf-name{font-weight:600}"
    ".tf-graph .tf-status,.tf-graph .tf-label{font-size:11px;opacity:.85}"
    ".tf-graph .tf-edge{fill:none;stroke:#8b949e;stroke-width:1.3;stroke-linejoin:round}"
) + "".join(f".tf-{state}{{--tf-colour:{colour}}}" for state, (_, colour) in LOOKS.items())

_HEIGHT, _LEAST_WIDTH, _LONGEST_TEXT = 44, 124, 40


def draw(
    graph: Graph,
    states: Mapping[str, State] | None = None,
    *,
    folded: Collection[str] = (),
    title: str = "Tasks",
    link: Callable[[str, str], str | None] | None = None,
    style: bool = True,
) -> str:
    """An `<svg>` element, for a page or a file.

    `states` is by task id; without it, boxes name their operators. Each group in `folded` is one box. `link` takes
    "task" or "group" and an id, and gives where a click leads. With `style=False` the page must supply `STYLE`.
    """
    drawing = _Drawing(graph, states, frozenset(folded), link or (lambda kind, name: None))
    parts = drawing.parts() if graph.nodes else ['<text x="10" y="26">No tasks</text>']
    width, height = round(drawing.root.width or _LEAST_WIDTH), round(drawing.root.height or _HEIGHT)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="tf-graph" role="group" aria-label="{escape(title)}" '
        f'width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        f"{f'<style>{STYLE}</style>' if style else ''}{''.join(parts)}</svg>"
    )


def status(state: State) -> tuple[str, str]:
    """The state that a box shows, as named in `LOOKS`, and the text that says it."""
    counts = _counts(state)
    shown = next((name for name in LOOKS if counts[name]), "none")
    words = f"{LOOKS[shown][0]} {'not run' if shown == 'none' else shown.replace('_', ' ')}"
    if not isinstance(state, Mapping):
        return shown, words
    number = counts[shown] if shown in FINISHED else sum(counts[name] for name in FINISHED)
    return shown, f"{words} {number}/{counts.total()}"


def escape(text: object) -> str:
    """Text for an element or attribute. XML has no way to write most control characters, so they become spaces."""
    return html.escape("".join(char if char.isprintable() else " " for char in str(text)))


def _counts(state: State) -> Counter[str]:
    counts = state if isinstance(state, Mapping) else {state: 1}
    return Counter({name or "none": count for name, count in counts.items()})


def _short(text: str) -> str:
    """Ids that share a stem differ at the end, so the middle goes."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[: half - 1]}…{text[-half:]}"


def _width(text: str, size: int = 13) -> float:
    """A generous guess, as the reader's font is not known."""
    wide = sum(char in "mwMW@" or unicodedata.east_asian_width(char) in "WF" for char in text)
    return size * (0.66 * len(text) + 0.4 * wide + 0.1 * sum(map(str.isupper, text)))


def _task_name(node: TaskSpec) -> str:
    name = node.task_display_name or node.task_id.removeprefix(f"{node.group}." if node.group else "")
    return _short(name) + " [ ]" * (node.size is not None and not node.mapped_group)


class _Drawing:
    def __init__(
        self,
        graph: Graph,
        states: Mapping[str, State] | None,
        folded: Collection[str],
        link: Callable[[str, str], str | None],
    ) -> None:
        self.graph, self.states, self.folded, self.link = graph, states, folded, link
        self.groups = {group["id"]: group for group in graph.groups}
        self.root = Item()
        self.group_items: dict[str | None, Item] = {None: self.root}
        self.names: dict[Item, tuple[str, str]] = {}  # Each item's id and caption.
        self.tasks: dict[Item, list[TaskSpec]] = defaultdict(list)  # What each box stands for.
        self.boxes = {task_id: self._add_task(node) for task_id, node in graph.nodes.items()}

    def _add(self, name: str, caption: str, group: str | None, width: float) -> Item:
        """A new item in a group; or, if that group is folded or inside a folded one, the box that hides it."""
        parent = self._group_item(group)
        if parent is not self.root and self.names[parent][0] in self.folded:
            return parent
        item = Item(max(width, _width(caption) + 22), _HEIGHT, parent)
        self.names[item] = name, caption
        return item

    def _group_item(self, name: str | None) -> Item:
        if name is not None and name not in self.group_items:
            group = self.groups[name]
            caption = f"{'+' if name in self.folded else '-'} {_short(group['label'])}{' [ ]' * group['mapped']}"
            self.group_items[name] = self._add(name, caption, group["parent"], _LEAST_WIDTH + 44)
        return self.group_items[name]

    def _add_task(self, node: TaskSpec) -> Item:
        below = _width(_short(node.operator), 10) + 22 if self.states is None else 0
        box = self._add(node.task_id, _task_name(node), node.group, max(below, _LEAST_WIDTH + 44 * bool(node.size)))
        self.tasks[box].append(node)
        return box

    def parts(self) -> list[str]:
        labels: dict[Edge, str] = {}
        for task_id, node in self.graph.nodes.items():
            for upstream in node.upstream:
                if (edge := (self.boxes[upstream], self.boxes[task_id]))[0] is not edge[1]:
                    labels[edge] = labels.get(edge) or _short(self.graph.labels.get((upstream, task_id), ""))
        layout = Layout(self.root, {edge: _width(label, 10) for edge, label in labels.items()})
        return [
            *map(self._frame, layout.frames[1:]),
            *(self._edge(edge, layout) for edge in labels),
            *(
                f'<text class="tf-label" x="{x:.0f}" y="{y:.0f}" text-anchor="middle">{escape(labels[edge])}</text>'
                for edge, (x, y) in layout.label_places().items()
            ),
            *map(self._box, layout.boxes),
        ]

    def _element(self, item: Item, kind: str, classes: str, tip: str, texts: str) -> str:
        name = self.names[item][0]
        inner = f'<rect width="{item.width:.0f}" height="{item.height:.0f}" rx="7"/>{texts}'
        if target := self.link(kind, name):
            inner = f'<a href="{escape(target)}">{inner}</a>'
        return (
            f'<g class="{classes}" data-{kind}="{escape(name)}" transform="translate({item.x:.1f} {item.y:.1f})">'
            f"<title>{escape(f'{name}: {tip}' if tip else name)}</title>{inner}</g>"
        )

    def _frame(self, frame: Item) -> str:
        name, caption = self.names[frame]
        text = f'<text x="10" y="18">{escape(caption)}</text>'
        return self._element(frame, "group", "tf-group", self.groups[name]["tooltip"], text)

    def _box(self, box: Item) -> str:
        (name, caption), nodes = self.names[box], self.tasks[box]
        is_task = name not in self.groups
        classes, tip = ("tf-task", nodes[0].operator) if is_task else ("tf-folded", f"{len(nodes)} tasks")
        below = _short(tip)
        if self.states is not None:
            total: Counter[str | None] = Counter()
            for node in nodes:
                total.update(_counts(self.states.get(node.task_id)))
            shown, below = status(self.states.get(name) if is_task else total)
            classes += f" tf-{shown}"
        texts = (
            f'<text class="tf-name" x="11" y="19">{escape(caption)}</text>'
            f'<text class="tf-status" x="11" y="35">{escape(below)}</text>'
        )
        return self._element(box, "task" if is_task else "group", classes, tip, texts)

    def _edge(self, edge: Edge, layout: Layout) -> str:
        points = layout.route(edge)
        way = 1 if edge[0].x < edge[1].x else -1
        points = points[::way]
        path = f"M{points[0][0]:.0f} {points[0][1]:.1f}"
        for step, ((x0, y0), (x1, y1)) in enumerate(itertools.pairwise(points)):
            half = (x0 + x1) / 2
            path += f"C{half:.0f} {y0:.1f} {half:.0f} {y1:.1f} {x1:.0f} {y1:.1f}" if step % 2 else f"H{x1:.0f}"
        source, target = (escape(self.names[end][0]) for end in edge)
        arrow = f"m{-7 * way} -4l{6 * way} 4l{-6 * way} 4"
        return f'<path class="tf-edge" data-from="{source}" data-to="{target}" d="{path}{arrow}"/>'
