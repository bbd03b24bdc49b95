"""What the tasks and callbacks have written, in the order in which they wrote it."""

import json
from dataclasses import asdict, dataclass

from model.snapshot import Key


@dataclass(frozen=True)
class Entry:
    """A try writes "begin" and "end", and between them "linger" if it stays after it was told to stop.

    A callback writes "callback" or "dag_callback". A slow one first writes "calling", and "lost" is written for it if
    it is killed.
    """

    event: str
    day: str  # The logical date of its run.
    pid: int
    version: int  # Of the DAG file.
    task_id: str = ""
    index: int = -1
    try_number: int = 0
    outcome: str = ""  # How a try ended, or the kind of a callback.
    result: object = None
    pulled: list | tuple = ()  # The signatures of the results that a try found at its start.

    @property
    def key(self):
        return Key(self.task_id, self.index)

    @property
    def signature(self):
        """A result that tells which try gave it."""
        return f"{self.key}#{self.try_number}"

    def __str__(self):
        words = [self.day, self.event]
        if self.task_id:
            words.append(self.signature)
        if self.outcome:
            words.append(self.outcome)
        if self.result not in (None, self.signature):
            words.append(f"with {self.result}")
        if self.pulled:
            words.append(f"(pulled {', '.join(self.pulled)})")
        return " ".join(words)


class Ledger:
    def __init__(self, path):
        self.path = path
        self._position = 0
        path.touch()

    def read_new(self):
        with self.path.open("rb") as file:
            file.seek(self._position)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self._position += sum(map(len, whole_lines))
        return [Entry(**json.loads(line)) for line in whole_lines]

    def append(self, entry):
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(entry)) + "\n")
