"""The Gantt chart of a run, and the chart of durations over runs, as positions from 0 to 100."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from peewee import fn

from tinyflow import FINISHED, Run, RunRecord, TaskRecord, TryRecord
from tinyflow_plugins.web.formatting import duration
from tinyflow_plugins.web.reads import tuples
from tinyflow_plugins.web.request_args import engine

_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_STEPS += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]


class Axis:
    """From zero to a round length of time that is at least `longest` seconds."""

    def __init__(self, longest: float) -> None:
        step = next((step for step in _STEPS if step * 5 >= longest), math.ceil(longest / 5 / 86400) * 86400)
        steps = max(1, math.ceil(longest / step))
        self.length = step * steps
        self.ticks = [(self.at(step * n), duration(step * n) if n else "0") for n in range(steps + 1)]

    def at(self, seconds: float) -> float:
        return round(100 * seconds / self.length, 2)


class Bar(NamedTuple):
    try_number: int
    state: str | None
    queued: float  # Each in seconds since the chart's start.
    start: float
    end: float


class Gantt:
    """`lanes` has the tries of each task instance that has begun, in the order in which they first did."""

    def __init__(self, run: Run) -> None:
        now, tries = engine.clock(), {}
        for table in (TaskRecord, TryRecord):
            names = "task_id map_index try_number state queued_at start_date end_date"
            for task_id, index, number, state, queued, start, end in engine.store.values(
                table, names, run=run.record.id
            ):
                if start or (queued and state in ("scheduled", "queued")):
                    start = start or now
                    end = end or (start if state in FINISHED else now)
                    tries[task_id, index, number] = (min(queued or start, start), start, max(start, end), state)
        self.start = min((times[0] for times in tries.values()), default=now)
        self.axis = Axis(max((times[2] for times in tries.values()), default=now) - self.start)
        lanes: dict[tuple[str, int], list[Bar]] = defaultdict(list)
        for (task_id, index, number), (*times, state) in sorted(tries.items(), key=lambda item: item[1][:2]):
            lanes[task_id, index].append(Bar(number, state, *(time - self.start for time in times)))
        self.lanes = list(lanes.items())


class Point(NamedTuple):
    x: float
    y: float
    run: RunRecord
    seconds: float


class Line(NamedTuple):
    task_id: str
    points: list[Point]
    median: float
    longest: float


class Durations:
    """How long tasks took in each run: the slowest few, or the one that is `chosen`. A mapped task counts as one."""

    MOST = 5

    def __init__(self, runs: Sequence[RunRecord], chosen: str | None) -> None:
        columns = {run.id: (round(100 * (column + 0.5) / len(runs), 2), run) for column, run in enumerate(runs)}
        span = fn.max(TaskRecord.end_date) - fn.min(TaskRecord.start_date)
        query = TaskRecord.select(TaskRecord.task_id, TaskRecord.run, span).where(TaskRecord.run.in_(list(columns)))
        spans: dict[str, dict[int, float]] = defaultdict(dict)
        for task_id, run, seconds in tuples(query.group_by(TaskRecord.run, TaskRecord.task_id)):
            if seconds is not None:
                spans[task_id][run] = max(seconds, 0)
        self.task_ids = sorted(spans)
        slowest = heapq.nlargest(self.MOST, spans, key=lambda task_id: sum(spans[task_id].values()))
        shown = [chosen] if chosen and chosen in spans else slowest
        self.axis = Axis(max((max(spans[task_id].values()) for task_id in shown), default=0))
        self.lines = []
        for task_id in shown:
            times, order = spans[task_id], sorted(spans[task_id].values())
            points = [
                Point(x, 100 - self.axis.at(times[key]), run, times[key])
                for key, (x, run) in columns.items()
                if key in times
            ]
            middle = (order[len(order) // 2] + order[(len(order) - 1) // 2]) / 2
            self.lines.append(Line(task_id, points, middle, order[-1]))
