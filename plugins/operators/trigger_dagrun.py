"""A task that starts a run of another DAG."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from tinyflow import (
    NOTSET,
    AirflowException,
    AirflowRescheduleException,
    AirflowSkipException,
    BaseOperator,
    Context,
    DagRunAlreadyExists,
    current_client,
    from_timestamp,
    to_aware,
)


class TriggerDagRunOperator(BaseOperator):
    """While it waits for the run it holds no slot and no process, whether or not it is `deferrable`."""

    template_fields: Sequence[str] = ("trigger_dag_id", "trigger_run_id", "logical_date", "conf", "wait_for_completion")

    def __init__(
        self,
        *,
        trigger_dag_id: str,
        trigger_run_id: str | None = None,
        conf: Any = None,
        logical_date: datetime | str | None = NOTSET,
        execution_date: datetime | str | None = None,
        reset_dag_run: bool = False,
        wait_for_completion: bool = False,
        poke_interval: float = 60,
        allowed_states: Collection[str] | None = None,
        failed_states: Collection[str] | None = None,
        skip_when_already_exists: bool = False,
        fail_when_dag_is_paused: bool = False,
        deferrable: bool = False,
        note: str | None = None,
        openlineage_inject_parent_info: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.trigger_dag_id, self.trigger_run_id, self.conf = trigger_dag_id, trigger_run_id, conf
        self.logical_date = execution_date or logical_date
        self.reset_dag_run, self.skip_when_already_exists = reset_dag_run, skip_when_already_exists
        self.wait_for_completion, self.poke_interval = wait_for_completion, poke_interval
        self.allowed_states = allowed_states or ["success"]
        self.failed_states = ["failed"] if failed_states is None else failed_states
        self.fail_when_dag_is_paused = fail_when_dag_is_paused

    def execute(self, context: Context) -> None:
        client, legacy = current_client(), self.get_dag().dialect.legacy
        if client.request("dag", dag_id=self.trigger_dag_id)["paused"]:
            paused = (
                f"DAG {self.trigger_dag_id} is paused. Unpause it with: tinyflow dags unpause {self.trigger_dag_id}"
            )
            if self.fail_when_dag_is_paused:
                raise AirflowException(paused)
            self.log.warning("The run will wait: %s", paused)
        undated = self.logical_date is NOTSET or (legacy and not self.logical_date)
        date: Any = time.time() if undated else self.logical_date
        try:
            run = client.request(
                "trigger",
                dag_id=self.trigger_dag_id,
                run_id=self.trigger_run_id and str(self.trigger_run_id),
                conf=json.loads(self.conf) if isinstance(self.conf, str) else self.conf,
                logical_date=to_aware(date).timestamp() if isinstance(date, str | datetime) else date,
                run_type="manual" if legacy else "operator_triggered",
                reset=self.reset_dag_run,
            )
        except DagRunAlreadyExists as error:
            raise AirflowSkipException(str(error)) if self.skip_when_already_exists else error from None
        context["ti"].xcom_push("trigger_run_id", run["run_id"])
        if self.wait_for_completion:
            self.wait(context, run["run_id"], time.time())

    def wait(self, context: Context, run_id: str, since: float) -> None:
        state = context["ti"].get_dagrun_state(self.trigger_dag_id, run_id)
        if state in self.failed_states:
            raise AirflowException(f"Run {run_id} of DAG {self.trigger_dag_id} ended as {state}.")
        if state not in self.allowed_states:
            # Looking often at first keeps a short run from costing a whole poke_interval.
            now = time.time()
            due = from_timestamp(now + min(self.poke_interval, max(0.1, (now - since) / 2)))
            raise AirflowRescheduleException(due, "wait", {"run_id": run_id, "since": since})
