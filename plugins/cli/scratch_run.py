"""One task, tried outside any run. It can read what is stored, and leaves no state behind."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import Any

from tinyflow import (
    AirflowNotFoundException,
    BaseOperator,
    Codec,
    Engine,
    EngineClient,
    Json,
    Spool,
    TaskRunner,
    TaskService,
    TinyflowError,
    to_aware,
)


class _ScratchService(TaskService):
    """Keeps the task's own XComs in memory."""

    def __init__(self, engine: Engine, run: Json, task_id: str, map_index: int) -> None:
        super().__init__(engine)
        self._run, self._task, self._own = run, (task_id, map_index), dict[str, str]()

    def ask_xcom_set(self, values: dict[str, tuple[str, int | None]]) -> None:
        self._own |= {key: text for key, (text, _) in values.items()}

    def ask_xcom_get(self, dag_id: str, run_id: str, prior: int = 0, **where: Any) -> list[Any]:
        own = [(*self._task, key, text) for key, text in self._own.items() if where.get("key", key) == key]
        mine = own and where.get("task_id", self._task[0]) == self._task[0] and dag_id == self._run["dag_id"]
        return own if mine else super().ask_xcom_get(dag_id, run_id, prior, **where)

    def ask_xcom_element(self, task_id: str, key: str, index: int | None) -> list[Any]:
        rows = sorted(self.ask_xcom_get(self._run["dag_id"], self._run["run_id"], task_id=task_id, key=key))
        if not rows:
            raise TinyflowError(f"Task {task_id!r} has no stored result to expand over. Name a run in which it has.")
        elements = Codec.elements(rows[0][3]) if rows[0][1] < 0 else [row[3] for row in rows]
        if index is not None and index >= len(elements):
            raise TinyflowError(f"The task has no instance {index}: {task_id!r} gave {len(elements)} elements.")
        return [len(elements), None if index is None else elements[index]]

    def ask_wait(self) -> bool:
        return True


class Trial:
    def __init__(
        self, engine: Engine, task: BaseOperator, which: str | None, map_index: int = -1, params: Json = None
    ) -> None:
        if (task.expansion or task.mapped_group) and map_index < 0:
            raise TinyflowError(f"Task {task.task_id!r} is mapped. Choose an instance with --map-index.")
        self.engine, self.task, now = engine, task, time.time()
        self._secrets: list[str] = []  # Those in the stored run's conf.
        run = self._facts(which, now)
        run["conf"] = run["conf"] | (params or {})
        self.order = {"run": run, "task_id": task.task_id, "map_index": map_index, "try_number": 1, "max_tries": 0}
        self.order |= {"start_date": now, "resume": None, "width": None, "inputs": [], "feeds": (), "test_mode": True}
        self.order["time_left"] = task.execution_timeout and task.execution_timeout.total_seconds()
        self.order["secrets"] = self._secrets
        self.spool = Spool(engine.settings, f"trial-{now}")
        self.client = EngineClient(
            engine.settings, _ScratchService(engine, run, task.task_id, map_index).answer, self.spool
        )

    def _facts(self, which: str | None, now: float) -> Json:
        """The stored run with this id or date, so that upstream results can be read; or else one made up."""
        with suppress(AirflowNotFoundException):
            if which:
                run_id = self.engine.get_run(self.task.dag_id, which).run_id
                answer = TaskService(self.engine).answer("runs", {"dag_id": self.task.dag_id, "run_id": run_id})
                if "error" in answer:
                    raise TinyflowError(answer["message"])
                self._secrets += answer.get("secrets", ())
                return answer["value"][0]
        facts = {"id": 0, "dag_id": self.task.dag_id, "run_id": "test", "run_type": "manual", "state": "running"}
        facts |= dict.fromkeys(("data_interval_start", "data_interval_end", "end_date", "cause"))
        date = to_aware(which).timestamp() if which else now
        return facts | {"logical_date": date, "run_after": now, "queued_at": now, "start_date": now, "conf": {}}

    def run(self) -> str:
        """Run the task to its end, through any reschedules and deferrals, and give its state."""
        lock, output = self.spool.open()
        capture = self.engine.settings.plugins.hook.tinyflow_capture
        try:
            while True:
                runner = TaskRunner(self.task, self.order, self.client)
                with capture(spool=self.spool, output=output.fd, show=self._show):
                    if "resume" not in (outcome := runner.run()):
                        runner.call_back()
                        return str(outcome["state"])
                    self._wait(outcome)
        finally:
            self.spool.remove()
            lock.close()

    @staticmethod
    def _show(text: str) -> None:
        sys.stdout.write(text)

    def _wait(self, outcome: Json) -> None:
        resume = self.order["resume"] = outcome["resume"] | {"count": (self.order["resume"] or {}).get("count", 0) + 1}
        if "trigger" not in resume:
            return time.sleep(max(0, outcome["due"] - time.time()))
        import asyncio

        from tinyflow_plugins.runtime.triggers import first_event

        order = {"start": "test", "trigger": resume["trigger"], "task": {"task_id": self.task.task_id}}
        with self.client.current():
            try:
                fired = asyncio.run(asyncio.wait_for(first_event(order, self.client, set()), outcome["wait"]))
            except TimeoutError:
                fired = {"error": "The trigger did not fire in time.", "timed_out": True}
        failure = {"method": "__fail__", "data": [self.engine.settings.codec.dumps(fired)]}
        resume |= {"data": [*resume["data"], fired["event"]]} if "event" in fired else failure
