"""The Gantt chart of a run, and the chart of durations over runs, as positions from 0 to 100."""

from __future__ import annotations

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from peewee import fn

from tinyflow import FINISHED, Run, RunRecord, TaskRecord, TaskState, TryRecord
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.formatting import duration
from tinyflow_plugins.web.request_args import engine

_DAY = 86400
_MAX_AXIS_STEPS = 5
_ROUND_SECONDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_ROUND_SECONDS += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]


class Tick(NamedTuple):
    position: float
    label: str


def _axis_step(longest: float) -> float:
    """The least round length of time that reaches `longest` in a few steps."""
    for step in _ROUND_SECONDS:
        if step * _MAX_AXIS_STEPS >= longest:
            return step
    return math.ceil(longest / _MAX_AXIS_STEPS / _DAY) * _DAY


class Axis:
    """An axis from zero to a round length of time that is at least `longest` seconds."""

    def __init__(self, longest: float) -> None:
        step = _axis_step(longest)
        step_count = max(1, math.ceil(longest / step))
        self.length = step * step_count
        self.ticks = [Tick(0.0, "0")]
        for number in range(1, step_count + 1):
            self.ticks.append(Tick(self.at(step * number), duration(step * number)))

    def at(self, seconds: float) -> float:
        """The position of a length of time."""
        return round(100 * seconds / self.length, 2)


class Bar(NamedTuple):
    """One try in a Gantt chart. Its times are in seconds."""

    task_id: str
    map_index: int
    try_number: int
    state: str | None
    queued: float
    start: float
    end: float

    def relative_to(self, origin: float) -> Bar:
        return self._replace(queued=self.queued - origin, start=self.start - origin, end=self.end - origin)


def _read_bars(table: type[TaskRecord | TryRecord], run: Run, now: float) -> Iterator[Bar]:
    """A bar for each try in a table that has started or waits to, with times since the epoch."""
    timestamps = [column.coerce(False) for column in (table.queued_at, table.start_date, table.end_date)]
    query = table.select(table.task_id, table.map_index, table.try_number, table.state, *timestamps)
    rows = queries.tuples(query.where(table.run == run.record.id))
    for task_id, map_index, try_number, state, queued, start, end in rows:
        is_waiting = queued and state in (TaskState.SCHEDULED, TaskState.QUEUED)
        if not start and not is_waiting:
            continue
        if not start:
            start = now
        if not queued:
            queued = start
        if not end:
            end = start if state in FINISHED else now
        yield Bar(task_id, map_index, try_number, state, min(queued, start), start, max(start, end))


class Gantt:
    """The tries of a run on a line of time. `lanes` has those of each task instance, the first to be queued first."""

    def __init__(self, run: Run) -> None:
        now = engine.clock()
        tries = {}
        for table in (TaskRecord, TryRecord):  # A try that is in both tables gets one bar.
            for bar in _read_bars(table, run, now):
                tries[bar.task_id, bar.map_index, bar.try_number] = bar
        bars = sorted(tries.values(), key=lambda bar: (bar.queued, bar.start))
        self.start = bars[0].queued if bars else now
        end = max((bar.end for bar in bars), default=now)
        self.axis = Axis(end - self.start)
        lanes: dict[tuple[str, int], list[Bar]] = defaultdict(list)
        for bar in bars:
            lanes[bar.task_id, bar.map_index].append(bar.relative_to(self.start))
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


def _read_durations(runs: Sequence[RunRecord]) -> dict[str, dict[int, float]]:
    """The seconds that each task took in each run, by task id and then by the run's row id."""
    span = (fn.max(TaskRecord.end_date) - fn.min(TaskRecord.start_date)).alias("seconds")
    query = (
        TaskRecord.select(TaskRecord.task_id.coerce(False), TaskRecord.run.coerce(False), span)
        .where(TaskRecord.run.in_([run.id for run in runs]))
        .group_by(TaskRecord.run, TaskRecord.task_id)
    )
    durations: dict[str, dict[int, float]] = defaultdict(dict)
    for task_id, run, seconds in queries.tuples(query):
        if seconds is not None:
            durations[task_id][run] = max(seconds, 0)
    return durations


class Durations:
    """How long tasks took in each run: the slowest few, or the one that is `chosen`. A mapped task counts as one."""

    MAX_LINES = 5

    def __init__(self, runs: Sequence[RunRecord], chosen: str | None) -> None:
        self._runs = runs
        durations = _read_durations(runs)
        self.task_ids = sorted(durations)
        if chosen and chosen in durations:
            shown = [chosen]
        else:
            shown = heapq.nlargest(self.MAX_LINES, durations, key=lambda task_id: sum(durations[task_id].values()))
        longest = max((max(durations[task_id].values()) for task_id in shown), default=0)
        self.axis = Axis(longest)
        self.lines = [self._line(task_id, durations[task_id]) for task_id in shown]

    def _line(self, task_id: str, seconds_by_run: Mapping[int, float]) -> Line:
        points = []
        for column, run in enumerate(self._runs):
            if run.id in seconds_by_run:
                seconds = seconds_by_run[run.id]
                x = round(100 * (column + 0.5) / len(self._runs), 2)
                points.append(Point(x, 100 - self.axis.at(seconds), run, seconds))
        return Line(task_id, points, statistics.median(seconds_by_run.values()), max(seconds_by_run.values()))
