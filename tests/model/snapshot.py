"""What the engine has on record at one moment, as plain values."""

from dataclasses import dataclass

from model.specs import DagSpec

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")


@dataclass(frozen=True, order=True)
class Key:
    """A task instance within a run."""

    task_id: str
    index: int = -1

    def __str__(self):
        return self.task_id if self.index < 0 else f"{self.task_id}[{self.index}]"

    def is_among(self, keys):
        """In `keys`, the index -1 stands for every instance of a task."""
        return self in keys or Key(self.task_id) in keys


def keys_of(records):
    return {Key(record.task_id, record.map_index) for record in records}


def names(keys):
    return ", ".join(map(str, sorted(keys))) or "nothing"


@dataclass(frozen=True)
class RunSnapshot:
    day: str
    state: str
    reason: str | None
    started_at: float | None
    spec: DagSpec  # The version of the DAG that the run is on.
    states: dict[Key, str | None]
    tries: dict[Key, int]

    @property
    def has_ended(self):
        return self.state in ("success", "failed")

    def instances(self, task_id):
        """Those of a task that have not been removed."""
        return [key for key, state in self.states.items() if key.task_id == task_id and state != "removed"]

    def states_of(self, task_ids):
        return [self.states[key] for task_id in task_ids for key in self.instances(task_id)]

    def unfinished(self):
        return {key for key, state in self.states.items() if state not in FINISHED}

    def is_running(self, begin):
        """Whether the try that wrote a ledger entry is the one that is on record as running."""
        return self.states.get(begin.key) == "running" and self.tries[begin.key] == begin.try_number

    def __str__(self):
        reason = f" ({self.reason})" if self.reason else ""
        tasks = " ".join(f"{key}={state}" for key, state in sorted(self.states.items()))
        return f"{self.day} v{self.spec.version} {self.state}{reason}: {tasks}"
