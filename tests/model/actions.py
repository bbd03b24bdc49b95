"""The judge of what a clear, mark or stop does to the record: what its preview listed, and no more.

Each check takes the run's history, and the run as it was just before and just after the action.
"""

from model import rules
from model.history import require
from model.snapshot import FINISHED, names
from model.specs import Kind

CLEARED = (None, "restarting")


def check_clear(history, before, after, preview):
    _check_changes(before, after, preview)
    require(not after.has_ended, "the cleared run was not reopened")
    cleared = {key.task_id for key in preview}
    for setup in cleared.intersection(after.spec.of_kind(Kind.SETUP)):
        require(cleared.issuperset(after.spec.teardowns_of(setup)), f"the setup {setup} runs again with no teardown")
    history.reopen(after, preview)
    history.forget_removed(after)


def check_mark(history, before, after, key, state, preview):
    if after.states[key] != "removed" and not key.is_among(preview):
        require(after.states[key] == state or _was_reshaped(before, after, key), f"{key} was not marked as {state}")
    _check_changes(before, after, preview, marked=key)
    history.withheld.discard(key)
    history.torn_down.pop(key.task_id, None)  # The user vouches for a setup that they mark.
    if before.states[key] != state:
        history.cut_short.discard(key)
    history.reopen(after, preview)
    history.forget_removed(after)


def check_stop(history, before, after, state, preview):
    _check_owed_teardowns(history, before, preview)
    for key, old in before.states.items():
        new = after.states[key]
        if old in FINISHED or key in preview:
            require(new == old, f"the stop took {key} from {old} to {new}")
        elif state == "success":
            require(new == "success", f"{key} is {new} in a run that was marked as a success")
        elif old is None:
            require(new is None, f"{key} had not started, and the stop made it {new}")
        else:
            require(new in (None, "failed"), f"the stop left {key} {new}")
    history.stop(after, state, preview)
    if preview:
        require(after.reason and not after.has_ended, f"the run did not wait for its teardowns {names(preview)}")
    else:
        require(after.state == state, f"the run is {after.state} after a stop that asked for {state}")
    if after.has_ended and not before.has_ended:
        history.end(after)


def _check_owed_teardowns(history, run, preview):
    if history.stopped_as or not run.started_at:
        require(not preview, f"the preview lists {names(preview)}, though no teardown is owed")
        return
    due = rules.teardowns_due(history.seen_from_below(run))
    require(due <= preview, f"the stop drops the teardowns {names(due - preview)}")
    extra = preview - due - rules.teardowns_under_way(run)
    require(not extra, f"the stop runs {names(extra)}, whose setups have not succeeded")


def _check_changes(before, after, preview, marked=None):
    for key in preview:
        require(after.instances(key.task_id), f"the preview listed {key}, which the run does not have")
    for key, state in after.states.items():
        old = before.states.get(key, "absent")
        if state == "removed":
            is_obsolete = key.task_id not in after.spec or _was_reshaped(before, after, key)
            require(old == "removed" or is_obsolete, f"{key} was removed, though no edit calls for that")
        elif key.is_among(preview):
            require(state in CLEARED, f"the preview listed {key}, but it is still {state}")
        elif key != marked:
            require(state == old, f"{key} went from {old} to {state}, but the preview listed {names(preview)}")


def _was_reshaped(before, after, key):
    """Whether an edit has changed what a task expands over."""
    old = before.spec[key.task_id]
    new = after.spec[key.task_id]
    return (old.width, old.source) != (new.width, new.source)
