"""Starts the work of alerting from a scheduler's loop, which waits for none of it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from tinyflow import Change, Scheduler, Watcher, log
from tinyflow_plugins.admin.background_job import Chore
from tinyflow_plugins.admin.health import is_in_charge
from tinyflow_plugins.alerts import outbox, rules


class AlertWatcher(Watcher):
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.engine = scheduler, scheduler.engine
        self.delivery, self.chores = self._chore("courier", "deliver"), list[Chore]()
        if scheduler.serves:
            home = rules.Rules(self.engine.settings)
            if any(section.startswith("alerts") for section, _ in self.engine.settings.options()):
                self.chores.append(self._chore("lookout", "look_for_overdue", every=5))
            if home.heartbeat_url:
                self.chores.append(self._chore("courier", "beat", home.heartbeat_every))
            for problem in rules.problems(self.engine):
                log.error("%s", problem)
            outbox.make_due(self.engine)  # The settings may have been put right since the last attempt.

    def _chore(self, module: str, name: str, every: float = 0) -> Chore:
        def work() -> None:
            getattr(importlib.import_module(f"{__package__}.{module}"), name)(self.engine)

        return Chore(self.engine, f"Alerting ({name})", work, every)

    def _deliver(self) -> None:
        """A script or a command delivers only when there is no scheduler to leave it to."""
        is_ours = self.delivery.is_due and (is_in_charge(self.scheduler) or not self.engine.scheduler_is_alive())
        if is_ours and outbox.due_keys(self.engine):
            self.delivery.start()

    def changed(self, changes: Sequence[Change]) -> None:
        if any(not change.task_id and change.state == "failed" for change in changes):
            self._deliver()

    def tick(self) -> None:
        self._deliver()
        for chore in self.chores if is_in_charge(self.scheduler) else ():
            chore.start()

    def close(self) -> None:
        patience = 1 if self.scheduler.stopping else None  # What is cut short is sent by the next scheduler.
        for chore in (*self.chores, self.delivery):
            chore.wait(patience)
        self._deliver()
        self.delivery.wait(patience)
