"""The state of a home at a glance."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

from tinyflow import Engine, Run, RunRecord, RunState, from_timestamp
from tinyflow_plugins.admin import retention
from tinyflow_plugins.admin.health import Health, scheduler_health
from tinyflow_plugins.alerts import outbox, rules

_LAST = """(SELECT id FROM run WHERE state = '{}' AND dag_id = dag.dag_id AND NOT is_test
    AND origin_kind = dag.origin_kind AND origin_program = dag.origin_program
    AND run_type != 'backfill' ORDER BY id DESC LIMIT 1)"""
_SCHEDULED = "active AND origin_kind IN ('file', 'app') AND NOT is_test"
# Index look-ups, however long the history. A DAG that may have been paused for its failures still counts.
_FAILING = f"""SELECT {_LAST.format("failed")} AS bad FROM dag WHERE {_SCHEDULED}
    AND bad > coalesce({_LAST.format("success")}, 0)
    AND (NOT paused OR json_extract(details, '$.max_consecutive_failed_dag_runs')) ORDER BY bad DESC"""
_UPCOMING = f"""SELECT dag_id, next_run_after FROM dag WHERE {_SCHEDULED} AND NOT paused
    AND next_run_after IS NOT NULL ORDER BY next_run_after, dag_id LIMIT ?"""


class Status(NamedTuple):
    """The lists of runs and alerts are cut short; `counts` has the whole numbers."""

    scheduler: Health
    counts: dict[str, int]  # Of "dags", "paused", "running", "queued", "failing" and "undelivered".
    running: list[Run]
    failing: list[Run]  # Of each unpaused DAG whose last run failed, that run.
    upcoming: list[tuple[str, datetime]]
    import_errors: dict[str, str]
    undelivered: list[outbox.Letter]
    problems: list[str]  # Mistakes in the settings, and a heartbeat that does not get through.

    @property
    def exit_code(self) -> int:
        """As monitoring plugins have it: 0 is well, 1 needs a look, and 2 means that nothing is being scheduled."""
        return (
            2
            if not self.scheduler.ok
            else int(any((self.failing, self.import_errors, self.undelivered, self.problems)))
        )


def summarise(engine: Engine, most: int = 10) -> Status:
    """Read the status, with up to `most` entries in each list. It imports no DAG file."""
    sql, health = engine.store.connection.execute, scheduler_health(engine)
    dags, paused = sql("SELECT count(*), coalesce(sum(paused), 0) FROM dag WHERE active").fetchone()
    running, queued = (engine.store.values(RunRecord, "id", state=one) for one in (RunState.RUNNING, RunState.QUEUED))
    failing = sql(_FAILING).fetchall()
    letters = [letter for letter in outbox.letters(engine) if letter.error or not health.ok]
    counts = {"dags": dags, "paused": paused, "running": len(running), "queued": len(queued)}

    def runs(keys: list[tuple[int]]) -> list[Run]:
        return [Run(engine, record) for (key,) in keys[:most] for record in engine.store.all(RunRecord, id=key)]

    return Status(
        health,
        counts | {"failing": len(failing), "undelivered": len(letters)},
        runs(running),
        runs(failing),
        [(dag_id, from_timestamp(at)) for dag_id, at in sql(_UPCOMING, [most]).fetchall()],
        engine.import_errors(),
        letters[:most],
        rules.problems(engine) + retention.configured(engine.settings, 0)[1],
    )
