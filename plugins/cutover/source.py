"""Airflow's tables as typed rows that are the same for each version from 2.3 on. Times are seconds since the epoch."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tinyflow import TinyflowError
from tinyflow_plugins.cutover.database import Database
from tinyflow_plugins.cutover.values import Stored

_PAGE = 200


class ConnectionRow(NamedTuple):
    conn_id: str
    conn_type: str
    description: str | None
    host: str | None
    schema: str | None
    login: str | None
    port: int | None
    password: str | None
    is_encrypted: bool
    extra: str | None
    is_extra_encrypted: bool


class VariableRow(NamedTuple):
    key: str
    val: str | None
    description: str | None
    is_encrypted: bool


class PoolRow(NamedTuple):
    pool: str
    slots: int
    description: str | None
    include_deferred: bool | None


class DagRow(NamedTuple):
    dag_id: str
    fileloc: str
    is_paused: bool
    is_active: bool  # Its file still defines it.
    is_manual_only: bool  # It has no schedule of any kind.
    next_date: float | None  # The logical date of its next scheduled run, and when that is due.
    next_run_after: float | None
    last_start: float | None  # The data interval of its latest scheduled run.
    last_end: float | None


class RunRow(NamedTuple):
    id: int
    dag_id: str
    run_id: str
    run_type: str
    state: str
    conf: Stored
    logical_date: float | None
    data_interval_start: float | None
    data_interval_end: float | None
    run_after: float | None
    queued_at: float | None
    start_date: float | None
    end_date: float | None


class TaskRow(NamedTuple):
    """A task instance, or an earlier try of one."""

    run: int
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    max_tries: int
    queued_at: float | None
    start_date: float | None
    end_date: float | None


class TaskSummary(NamedTuple):
    """Of all the task instances of a run."""

    size: int = 0
    checksum: int = 0  # It differs once any of them has changed.


class XComRow(NamedTuple):
    run: int
    task_id: str
    map_index: int
    key: str
    value: Stored


class EventRow(NamedTuple):
    id: int
    name: str
    uri: str
    alias: str | None
    extra: Stored
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    map_index: int | None
    timestamp: float


class StateRow(NamedTuple):
    """What tasks keep with an asset."""

    name: str
    uri: str
    key: str
    value: str


def _seconds(value: Any) -> Any:
    """A time as a driver gives it. One with no zone is in UTC."""
    if value is None:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _among(ids: Iterable[int]) -> str:
    return f"IN ({', '.join(str(int(one)) for one in ids)})"


class Airflow:
    """An open database of Airflow's. It asks which columns there are, and not which version made them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._rows = database.rows
        has = self._has
        if "dag_run" not in database.tables:
            raise TinyflowError(f"{database.name} is not a database of Airflow's: it has no table dag_run.")
        if not (has("task_instance", "map_index") or has("task_instance", "region_index")):
            raise TinyflowError(
                f"{database.name} is from an Airflow before 2.3. Run a later one's `airflow db migrate` on a copy."
            )
        self.generation = 3 if has("dag_run", "logical_date") else 2
        self._date = "logical_date" if self.generation == 3 else "execution_date"
        self._asset = "asset" if self.generation == 3 else "dataset"
        self._index = "region_index" if has("task_instance", "region_index") else "map_index"
        # From 3.4 on, the earlier tries are in the same table as the present ones.
        self._is_current = "t.working_set IS NOT NULL" if has("task_instance", "working_set") else "1 = 1"
        # From 2.10 on, earlier tries are kept, and a try has its number before it begins.
        self.keeps_tries = has("task_instance", "working_set") or "task_instance_history" in database.tables

    def _has(self, table: str, column: str) -> bool:
        return column in self._database.columns(table)

    def _optional(self, table: str, column: str) -> str:
        return f"t.{column}" if self._has(table, column) else "NULL"

    def _text(self, column: str) -> str:
        """A JSON column as it is written, which a driver would parse and SQLite may take for a number."""
        return f"CAST({column} AS {self._database.text_type})"

    def _stored(self, column: str) -> str:
        """A conf or an XCom, which Airflow 2 keeps as bytes."""
        return self._text(column) if self.generation == 3 else column

    def _whole(self, table: str, fields: Sequence[str]) -> Iterator[Any]:
        return self._rows(f"SELECT {', '.join(self._optional(table, name) for name in fields)} FROM {table} t")

    def connections(self) -> list[ConnectionRow]:
        return list(map(ConnectionRow._make, self._whole("connection", ConnectionRow._fields)))

    def variables(self) -> list[VariableRow]:
        return list(map(VariableRow._make, self._whole("variable", VariableRow._fields)))

    def pools(self) -> list[PoolRow]:
        return list(map(PoolRow._make, self._whole("slot_pool", PoolRow._fields)))

    def last_heartbeat(self) -> float | None:
        """The last sign of life from a scheduler or a task that has not been seen to end."""
        queries = [
            "SELECT max(latest_heartbeat) FROM job "
            "WHERE state = 'running' AND job_type IN ('SchedulerJob', 'BackfillJob', 'LocalTaskJob')"
        ]
        if self._has("task_instance", "last_heartbeat_at"):
            queries.append("SELECT max(last_heartbeat_at) FROM task_instance WHERE state = 'running'")
        return max((_seconds(beat) for query in queries for (beat,) in self._rows(query) if beat), default=None)

    def dags(self) -> list[DagRow]:
        is_active = "NOT t.is_stale" if self._has("dag", "is_stale") else "t.is_active"
        query = f"""
            SELECT t.dag_id, t.fileloc, t.is_paused, {self._optional("dag", "is_draining")}, {is_active},
                {self._optional("dag", "timetable_description")}, t.next_dagrun, t.next_dagrun_create_after
            FROM dag t ORDER BY t.dag_id"""
        last = self._last_intervals()
        return [
            DagRow(
                dag_id,
                fileloc or "",
                bool(is_paused or is_draining),
                bool(is_active),
                str(schedule).startswith("Never"),
                _seconds(next_date),
                _seconds(due),
                *last.get(dag_id, (None, None)),
            )
            for dag_id, fileloc, is_paused, is_draining, is_active, schedule, next_date, due in self._rows(query)
        ]

    def _last_intervals(self) -> dict[str, tuple[float, float]]:
        """Airflow goes on from the latest run that it scheduled or backfilled."""
        query = f"""
            SELECT r.dag_id, r.{self._date}, r.data_interval_start, r.data_interval_end
            FROM dag_run r JOIN (
                SELECT dag_id, max({self._date}) AS latest FROM dag_run
                WHERE run_type IN ('scheduled', 'backfill') GROUP BY dag_id
            ) l ON l.dag_id = r.dag_id AND l.latest = r.{self._date}"""
        return {
            dag_id: (_seconds(start or date), _seconds(end or date)) for dag_id, date, start, end in self._rows(query)
        }

    def run_pages(self) -> Iterator[list[RunRow]]:
        """All runs, in the order in which they were made."""
        after = -1
        while True:
            query = f"""
                SELECT t.id, t.dag_id, t.run_id, t.run_type, t.state, {self._stored("t.conf")}, t.{self._date},
                    t.data_interval_start, t.data_interval_end, {self._optional("dag_run", "run_after")},
                    t.queued_at, t.start_date, t.end_date
                FROM dag_run t WHERE t.id > {int(after)} ORDER BY t.id LIMIT {_PAGE}"""
            page = [RunRow._make((*row[:6], *map(_seconds, row[6:]))) for row in self._rows(query)]
            if not page:
                return
            yield page
            after = page[-1].id

    @staticmethod
    def _of_runs(table: str) -> str:
        return f"dag_run r JOIN {table} t ON t.dag_id = r.dag_id AND t.run_id = r.run_id"

    def task_summaries(self, runs: Iterable[int]) -> dict[int, TaskSummary]:
        # The function keeps SQLite from taking the index on the state, which spans all runs of a DAG.
        query = f"""
            SELECT r.id, lower(t.state), count(*), sum(t.try_number), max(t.start_date), max(t.end_date)
            FROM {self._of_runs("task_instance")} WHERE r.id {_among(runs)} AND {self._is_current}
            GROUP BY r.id, lower(t.state)"""
        summaries: dict[int, TaskSummary] = {}
        for run, state, count, tries, start_date, end_date in self._rows(query):
            size, checksum = summaries.get(run, TaskSummary())
            facts = (state, count, int(tries or 0), _seconds(start_date), _seconds(end_date))
            summaries[run] = TaskSummary(size + count, checksum ^ zlib.crc32(repr(facts).encode()))
        return summaries

    def _task_rows(self, table: str, runs: Iterable[int], condition: str) -> Iterator[TaskRow]:
        query = f"""
            SELECT r.id, t.task_id, t.{self._index}, t.state, coalesce(t.try_number, 0), coalesce(t.max_tries, 0),
                t.queued_dttm, t.start_date, t.end_date
            FROM {self._of_runs(table)} WHERE r.id {_among(runs)} AND {condition}"""
        for *columns, queued_at, start_date, end_date in self._rows(query):
            yield TaskRow._make((*columns, _seconds(queued_at), _seconds(start_date), _seconds(end_date)))

    def tasks(self, runs: Iterable[int]) -> Iterator[TaskRow]:
        return self._task_rows("task_instance", runs, self._is_current)

    def earlier_tries(self, runs: Iterable[int]) -> Iterator[TaskRow]:
        began = "t.start_date IS NOT NULL"
        if self._has("task_instance", "working_set"):
            yield from self._task_rows("task_instance", runs, f"t.working_set IS NULL AND {began}")
        elif self.keeps_tries:
            yield from self._task_rows("task_instance_history", runs, began)

    def xcoms(self, runs: Sequence[int], condition: str = "1 = 1") -> Iterator[XComRow]:
        """Of two values with one key, the later counts."""
        values = f"x.key, {self._stored('x.value')}"
        if "xcom_v2" in self._database.tables:
            # What was stored before an upgrade to 3.4 stays in its old table.
            old = """legacy_task_data_owner o ON o.task_instance_id = t.id
                JOIN xcom_v1 x ON x.dag_run_id = r.id AND x.task_id = o.task_id AND x.map_index = o.map_index"""
            queries = [
                f"""SELECT r.id, t.task_id, t.{self._index}, {values} FROM {self._of_runs("task_instance")}
                JOIN {table} WHERE r.id {_among(runs)} AND {self._is_current}"""
                for table in (old, "xcom_v2 x ON x.task_instance_id = t.id")
            ]
        else:
            queries = [
                f"SELECT x.dag_run_id, x.task_id, x.map_index, {values} FROM xcom x WHERE x.dag_run_id {_among(runs)}"
            ]
        for query in queries:
            yield from map(XComRow._make, self._rows(f"{query} AND {condition}"))

    def branch_choices(self, runs: Sequence[int]) -> Iterator[XComRow]:
        """The XComs in which tasks have said which others to follow or to skip."""
        # The function keeps a planner from taking the index on the key, which spans all runs.
        return self.xcoms(runs, "lower(x.key) = 'skipmixin_key'")

    def event_pages(self) -> Iterator[list[EventRow]]:
        """All asset events, oldest first."""
        asset = self._asset
        alias = "NULL"
        if f"{asset}_alias" in self._database.tables:
            alias = f"""(
                SELECT min(s.name) FROM {asset}_alias s JOIN {asset}_alias_{asset}_event l ON l.alias_id = s.id
                WHERE l.event_id = t.id)"""
        after = -1
        while f"{asset}_event" in self._database.tables:
            query = f"""
                SELECT t.id, a.{"name" if self._has(asset, "name") else "uri"}, a.uri, {alias}, {self._text("t.extra")},
                    t.source_dag_id, t.source_run_id, t.source_task_id, t.source_map_index, t.timestamp
                FROM {asset}_event t JOIN {asset} a ON a.id = t.{asset}_id
                WHERE t.id > {int(after)} ORDER BY t.id LIMIT {_PAGE}"""
            page = [EventRow._make((*columns, _seconds(timestamp))) for *columns, timestamp in self._rows(query)]
            if not page:
                return
            yield page
            after = page[-1].id

    def triggering_events(self, runs: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Pairs of a run and an event that started it."""
        table = f"dagrun_{self._asset}_event"
        if table in self._database.tables:
            yield from self._rows(f"SELECT dag_run_id, event_id FROM {table} WHERE dag_run_id {_among(runs)}")

    def last_used_events(self) -> dict[str, int]:
        """For each DAG, the latest event that has started a run of it."""
        table = f"dagrun_{self._asset}_event"
        query = f"SELECT r.dag_id, max(t.event_id) FROM {table} t JOIN dag_run r ON r.id = t.dag_run_id"
        return dict(self._rows(f"{query} GROUP BY r.dag_id")) if table in self._database.tables else {}

    def first_waiting_events(self) -> dict[str, int]:
        """For each DAG, the earliest event that counts towards its next run."""
        asset = self._asset
        queue = f"{asset}_dag_run_queue"
        if self._has(queue, "asset_event_id"):
            event = "q.asset_event_id"
        else:  # The queue has only the asset, and the time of the event that put it there.
            event = f"""(
                SELECT max(e.id) FROM {asset}_event e
                WHERE e.{asset}_id = q.{asset}_id AND e.timestamp <= q.created_at)"""
        query = f"SELECT q.target_dag_id, min({event}) FROM {queue} q GROUP BY q.target_dag_id"
        rows = self._rows(query) if queue in self._database.tables else ()
        return {dag_id: first for dag_id, first in rows if first is not None}

    def asset_state(self) -> list[StateRow]:
        query = "SELECT a.name, a.uri, t.key, t.value FROM asset_state_store t JOIN asset a ON a.id = t.asset_id"
        return list(map(StateRow._make, self._rows(query))) if "asset_state_store" in self._database.tables else []

    def task_state(self, runs: Iterable[int]) -> Iterator[tuple[XComRow, float | None]]:
        """What tasks keep for their own next tries, each value with when it expires."""
        if "task_state_store" not in self._database.tables:
            return
        index = "region_index" if self._has("task_state_store", "region_index") else "map_index"
        query = f"""
            SELECT t.dag_run_id, t.task_id, t.{index}, t.key, t.value, t.expires_at
            FROM task_state_store t WHERE t.dag_run_id {_among(runs)}"""
        for *columns, expires_at in self._rows(query):
            yield XComRow._make(columns), _seconds(expires_at)
