import itertools
import random
import re
from xml.etree import ElementTree

import pytest

from tinyflow import DAG, EmptyOperator, Graph, Label, Settings, TaskGroup, describe
from tinyflow_plugins.display.geometry import Edge, Item
from tinyflow_plugins.display.layout import Layout
from tinyflow_plugins.display.svg import draw, status

pytestmark = pytest.mark.usefixtures("home")


def parse(dag, *arguments, **options):
    return ElementTree.fromstring(draw(Graph(describe(dag, Settings())["graph"]), *arguments, **options))


def overlap(a, b):
    across = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
    return across > 0.01 and min(a.y + a.height, b.y + b.height) - max(a.y, b.y) > 0.01


@pytest.mark.parametrize("seed", range(150))
def test_nothing_overlaps_and_no_edge_runs_through_a_box(seed):
    rng, frames, boxes = random.Random(seed), [Item()], []
    for _ in range(rng.randint(1, 25)):
        parent = rng.choice(frames)
        while rng.random() < 0.2:
            frames.append(parent := Item(rng.randint(20, 200), parent=parent))
        boxes.append(Item(rng.randint(50, 150), 44, parent))
    pairs = (itertools.combinations if seed % 3 else itertools.permutations)(boxes, 2)  # Some have cycles.
    edges = {Edge(*pair): rng.choice([0, 0, 80]) for pair in pairs if rng.random() < 2 / len(boxes)}
    layout = Layout(frames[0], edges)
    for a, b in itertools.combinations(boxes + frames[1:], 2):
        assert overlap(a, b) == (a in b.ancestors() or b in a.ancestors())
    for box in boxes:
        assert 0 < box.x < frames[0].width - box.width and 0 < box.y < frames[0].height - box.height
    for edge in edges:
        assert seed % 3 == 0 or edge[0].x < edge[1].x
        for (x0, y0), (x1, y1) in itertools.pairwise(layout.route(edge)):
            swept = Item(x1 - x0, abs(y1 - y0) + 1, x=x0, y=min(y0, y1))
            assert not any(overlap(swept, box) for box in boxes)


@pytest.mark.parametrize("step", [1, -1], ids=["fanning out", "fanning in"])
def test_a_shuffled_tree_has_no_crossings(step):
    rng, root = random.Random(1), Item()
    boxes = [Item(100, 44, root) for _ in range(63)]
    rng.shuffle(boxes)
    edges = [Edge(*(boxes[(index - 1) // 2], boxes[index])[::step]) for index in range(1, 63)]
    Layout(root, dict.fromkeys(edges, 0))
    assert not [
        1 for (a, b), (c, d) in itertools.combinations(edges, 2) if a.x == c.x and (a.y - c.y) * (b.y - d.y) < 0
    ]


def test_a_thousand_long_edges_to_one_task_share_a_lane():
    root = Item()
    *chain, end = [Item(100, 44, root) for _ in range(1000)]
    pairs = [*itertools.pairwise(chain), *((box, end) for box in chain)]
    Layout(root, {Edge(*pair): 0 for pair in pairs})
    assert root.height < 200


def test_folding_hides_members_and_sums_their_states():
    with DAG("d") as dag:
        with TaskGroup("outer"):
            a = EmptyOperator(task_id="a")
            with TaskGroup("inner"):
                b = EmptyOperator(task_id="b")
        a >> EmptyOperator(task_id="between") >> b
    svg = parse(dag, {"outer.a": "success", "outer.inner.b": {"failed": 1, "success": 2}}, folded=["outer"])
    assert [one.get("data-task") for one in svg.iterfind(".//*[@data-task]")] == ["between"]
    (group,) = svg.iterfind(".//*[@data-group]")
    assert group.get("class") == "tf-folded tf-failed" and "✗ failed 1/4" in "".join(group.itertext())
    edges = {(one.get("data-from"), one.get("data-to")) for one in svg.iterfind(".//*[@data-from]")}
    assert edges == {("outer", "between"), ("between", "outer")}
    assert len(parse(dag).findall(".//*[@class='tf-group']")) == 2


def test_markup_stays_text():
    text = '</text><b a="1">&\x00'
    with DAG("d") as dag, TaskGroup("g", tooltip=text):
        EmptyOperator(task_id="a", task_display_name=text) >> Label(text) >> EmptyOperator(task_id="b")
    svg = parse(dag, title=text, link=lambda kind, name: text)
    assert "".join(svg.itertext()).count(text[:-1]) == 3
    assert {re.sub("{.*}", "", one.tag) for one in svg.iter()} == set("svg style g a title rect text path".split())


def test_a_state_is_said_in_words():
    assert status(None) == ("none", "○ not run")
    assert status("upstream_failed") == ("upstream_failed", "⊘ upstream failed")
    assert status({"success": 3, "running": 2, None: 5}) == ("running", "▸ running 3/10")
    assert "No tasks" in "".join(parse(DAG("empty")).itertext())
