"""Starts the work of alerting from a scheduler's loop, which waits for none of it."""

from __future__ import annotations

from collections.abc import Sequence

from tinyflow import Change, RunState, Scheduler, Watcher, log
from tinyflow_plugins.admin.background_job import BackgroundJob
from tinyflow_plugins.admin.health import is_in_charge
from tinyflow_plugins.alerts import has_alert_settings, outbox, rules


class AlertWatcher(Watcher):
    """Delivers alerts, and in a serving scheduler starts the periodic jobs. Each job imports its code when it runs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.engine = scheduler.engine
        self._delivery = BackgroundJob(self.engine, "Delivering alerts", self._deliver)
        self._periodic_jobs: list[BackgroundJob] = []
        if scheduler.serves:
            self._periodic_jobs = self._make_periodic_jobs()
            for problem in rules.problems(self.engine):
                log.error("%s", problem)
            outbox.make_due(self.engine)  # The settings may have been put right since the last attempt.

    def changed(self, changes: Sequence[Change]) -> None:
        if any(not change.task_id and change.state == RunState.FAILED for change in changes):
            self._start_delivery()

    def tick(self) -> None:
        self._start_delivery()
        if is_in_charge(self.scheduler):
            for job in self._periodic_jobs:
                job.start_if_due()

    def close(self) -> None:
        timeout = 1 if self.scheduler.stopping else None  # What is cut short is sent by the next scheduler.
        for job in self._periodic_jobs:
            job.wait(timeout)
        self._delivery.wait(timeout)
        self._start_delivery()
        self._delivery.wait(timeout)

    def _start_delivery(self) -> None:
        if not self._delivery.is_due:
            return
        # A script or a command delivers only when there is no scheduler to leave it to.
        should_deliver = is_in_charge(self.scheduler) or not self.engine.scheduler_is_alive()
        if should_deliver and outbox.due_keys(self.engine):
            self._delivery.start_if_due()

    def _make_periodic_jobs(self) -> list[BackgroundJob]:
        from tinyflow_plugins.admin import retention

        engine = self.engine
        jobs = []
        if has_alert_settings(engine.settings):
            jobs.append(BackgroundJob(engine, "Looking for overdue runs", self._look_for_overdue, every=5))
        home_rules = rules.Rules(engine.settings)
        if home_rules.heartbeat_url:
            jobs.append(BackgroundJob(engine, "The heartbeat", self._send_heartbeat, home_rules.heartbeat_every))
        policy, _ = retention.configured(engine.settings, engine.clock())
        if policy:
            jobs.append(BackgroundJob(engine, "Dropping old alerts", self._drop_expired, retention.PRUNE_EVERY))
        return jobs

    def _deliver(self) -> None:
        from tinyflow_plugins.alerts.delivery import deliver

        deliver(self.engine)

    def _look_for_overdue(self) -> None:
        from tinyflow_plugins.alerts.detect import look_for_overdue

        look_for_overdue(self.engine)

    def _send_heartbeat(self) -> None:
        from tinyflow_plugins.alerts.delivery import send_heartbeat

        send_heartbeat(self.engine)

    def _drop_expired(self) -> None:
        from tinyflow_plugins.admin import retention

        policy, _ = retention.configured(self.engine.settings, self.engine.clock())
        if policy:
            outbox.drop_expired(self.engine, policy)
