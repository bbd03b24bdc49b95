"""What a scheduler does for its own upkeep."""

from __future__ import annotations

from tinyflow import Scheduler, log
from tinyflow_plugins.admin.background_job import Chore
from tinyflow_plugins.admin.health import Pulse, is_in_charge
from tinyflow_plugins.admin.retention import configured, prune


class Caretaker(Pulse):
    """Keeps the pulse, and prunes at the start and then each hour."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.engine, self.closing = scheduler.engine, False
        policy, problems = configured(self.engine.settings, self.engine.clock())
        self.pruning = policy and Chore(self.engine, "Pruning", self._prune, every=3600)
        for problem in problems:
            log.error("%s Nothing is pruned until then.", problem)

    def tick(self) -> None:
        super().tick()
        if self.pruning and is_in_charge(self.scheduler):
            self.pruning.start()

    def close(self) -> None:
        super().close()
        self.closing = bool(self.scheduler.stopping)  # Under --until-idle, pruning is finished first.
        if self.pruning:
            self.pruning.wait()

    def _prune(self) -> None:
        policy, _ = configured(self.engine.settings, self.engine.clock())
        if policy and (deleted := prune(self.engine, policy, go_on=lambda: not self.closing)):
            log.info("Pruned %d runs, as [retention] asks.", deleted)
