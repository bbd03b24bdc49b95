"""What a seed dwells on. With even odds for everything, the faults that need several features at once are too rare."""

from dataclasses import dataclass, field

from model.specs import Kind


@dataclass(frozen=True)
class Theme:
    kinds: dict = field(default_factory=dict)  # Weights of kinds of task, where they differ from the usual.
    moves: dict = field(default_factory=dict)  # The same for the player's moves.
    sizes: tuple = (3, 4, 5, 6)  # Numbers of tasks, teardowns aside.
    days: tuple = (1, 1, 2)
    mapped: float = 0.2  # The chance that a task is mapped.
    depends_on_past: float = 0.1
    retries: tuple = (0, 0, 0, 1, 3)


THEMES = [
    Theme(),
    Theme(kinds={Kind.SETUP: 4}, moves={"clear": 10, "cancel": 4, "mark_run": 2}, mapped=0.1),
    Theme(kinds={Kind.BRANCH: 3, Kind.SHORT_CIRCUIT: 3, Kind.LIST: 2}, moves={"fail": 2}, days=(1,), mapped=0.7),
    Theme(moves={"backfill": 3, "resume": 4}, sizes=(1, 2, 3), days=(2, 3, 4), depends_on_past=0.6),
    Theme(kinds={Kind.WORK: 12}, moves={"edit": 10, "clear": 10}, sizes=(2, 3, 4), mapped=0.5),
    Theme(moves={"fail": 10, "kill": 5, "kill_every_try": 5}, sizes=(2, 3, 4), retries=(0, 1, 3, 4)),
]


def theme_of(seed):
    return THEMES[seed % len(THEMES)]
