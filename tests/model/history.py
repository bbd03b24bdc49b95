"""What the oracle remembers of a run: what the ledger has said, and what the user has asked for."""

from collections import Counter
from dataclasses import dataclass, field, replace

from model import rules
from model.specs import Kind


class Violation(Exception):
    """The engine has broken a rule."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


@dataclass(frozen=True)
class Callback:
    signature: str  # Of its try. Empty for the DAG's own.
    kind: str

    def __str__(self):
        return f"the {self.kind} callback of {self.signature or 'the DAG'}"


@dataclass
class History:
    live: dict = field(default_factory=dict)  # By instance, the "begin" entry of a try whose process is there.
    calling: dict = field(default_factory=dict)  # By instance, the "calling" entry of a callback at its gate.
    successes: dict = field(default_factory=dict)  # By instance, the "end" entry of a success that was not cleared.
    skips: dict = field(default_factory=dict)  # By instance of a branch, the instances that it ruled out.
    failures: Counter = field(default_factory=Counter)  # By instance, since it was last cleared.
    callbacks: dict = field(default_factory=dict)  # Those that have yet to arrive, each with its instance.
    torn_down: dict = field(default_factory=dict)  # By setup, the teardowns that have begun since it succeeded.
    stopped_as: str | None = None  # The state that a stop has asked for.
    withheld: set = field(default_factory=set)  # The instances that a stop kept from starting.
    cut_short: set = field(default_factory=set)  # The instances that a timeout skipped.
    previewed: set | None = None  # Once the run has ended or been stopped, the only tasks that may start.

    def seen_from_below(self, run):
        """A run as its tasks see it: to them, one that a stop kept from starting is one that could not run."""
        blocked = {key: "upstream_failed" for key in self.withheld if run.states.get(key, "gone") is None}
        return replace(run, states=run.states | blocked)

    def forget(self, key):
        self.successes.pop(key, None)
        self.skips.pop(key, None)
        self.failures.pop(key, None)
        self.withheld.discard(key)
        self.cut_short.discard(key)

    def forget_removed(self, run):
        for key, state in run.states.items():
            if state == "removed":
                self.forget(key)
        self.withheld.intersection_update(run.states)

    def stop(self, run, state, teardowns):
        """Note a stop, given the run as that left it and the teardowns that still run."""
        self.stopped_as = state
        self.previewed = {key.task_id for key in teardowns}
        self.withheld = {key for key in run.states if run.states[key] is None} - teardowns

    def reopen(self, run, preview):
        self.stopped_as = None
        for key in {*run.states, *self.withheld}:
            if key.is_among(preview):
                self.forget(key)
        if self.previewed is not None:
            self.previewed |= {key.task_id for key in preview}

    def end(self, run):
        self.previewed = set()
        if run.started_at:  # A run that is cancelled in the queue never loads its DAG.
            kind = "success" if run.state == "success" else "failure"
            self.callbacks[Callback("", kind)] = None

    def record_begin(self, run, begin):
        self.live[begin.key] = begin
        if run.spec[begin.task_id].kind == Kind.TEARDOWN:
            for setup in run.spec.setups_of(begin.task_id):
                self.torn_down.setdefault(setup, set()).add(begin.task_id)

    def record_end(self, run, end):
        """Note how a try ended by itself or was killed. Gives the state that this calls for."""
        state = end.outcome
        if state in ("failed", "killed"):
            self.failures[end.key] += 1
            has_retries_left = self.failures[end.key] <= run.spec[end.task_id].retries
            state = "up_for_retry" if has_retries_left else "failed"
        if state == "success":
            self.successes[end.key] = end
            self.torn_down.pop(end.task_id, None)
            self.skips[end.key] = rules.instances_skipped_by(run.spec, end)
        kind = {"up_for_retry": "retry", "failed": "failure"}.get(state, state)
        self.callbacks[Callback(end.signature, kind)] = end.key
        return state

    def deciders_against(self, key):
        """The instances of branches and short circuits that have ruled an instance out."""
        return [decider for decider, skipped in self.skips.items() if key.is_among(skipped)]
