"""Trigger rules, branches and `depends_on_past`, stated afresh. Nothing here comes from the engine."""

from model.snapshot import FINISHED, Key
from model.specs import Kind

BROKEN = ("failed", "upstream_failed")


def rule_holds(rule, states):
    """Whether a task may begin while the instances just upstream of it are in these states."""
    if not states or rule == "always":
        return True
    any_succeeded = "success" in states
    any_broken = any(state in BROKEN for state in states)
    all_ended = all(state in FINISHED for state in states)
    return {
        "all_success": all(state == "success" for state in states),
        "all_failed": all(state in BROKEN for state in states),
        "all_done": all_ended,
        "one_success": any_succeeded,
        "one_failed": any_broken,
        "none_failed": all_ended and not any_broken,
        "none_failed_min_one_success": all_ended and any_succeeded and not any_broken,
    }[rule]


def rule_can_hold(rule, states):
    """Whether a rule may yet hold, depending on how the unfinished instances end."""
    for ending in ("success", "failed"):
        if rule_holds(rule, [state if state in FINISHED else ending for state in states]):
            return True
    return False


def tasks_skipped_by(spec, task_id, result):
    """The tasks that a branch or a short circuit rules out by returning `result`."""
    kind = spec[task_id].kind
    skipped = set()
    if kind == Kind.SHORT_CIRCUIT and not result:
        # As in Airflow, one index of a mapped short circuit reaches no further than its children.
        skipped = set(spec.children(task_id)) if spec[task_id].is_mapped else spec.descendants(task_id)
    elif kind == Kind.BRANCH:
        skipped = set(spec.children(task_id))
        if result:
            skipped -= {result, *spec.descendants(result)}
    return skipped.difference(spec.of_kind(Kind.TEARDOWN))


def instances_skipped_by(spec, end):
    """The same, for the try that wrote this ledger entry. The index -1 stands for all instances of a task."""
    return {Key(task_id, end.index) for task_id in tasks_skipped_by(spec, end.task_id, end.result)}


def waits_for_past(run, previous, task_id):
    if previous is None or not run.spec[task_id].depends_on_past:
        return False
    return any(state not in ("success", "skipped") for state in previous.states_of([task_id]))


def teardowns_due(run):
    """The unfinished teardowns of setups that have succeeded."""
    return {key for key in unfinished_teardowns(run) if "success" in run.states_of(run.spec.setups_of(key.task_id))}


def teardowns_under_way(run):
    return {key for key in unfinished_teardowns(run) if run.states[key] is not None}


def unfinished_teardowns(run):
    return {key for key in run.unfinished() if key.task_id in run.spec.of_kind(Kind.TEARDOWN)}


def may_be_passed_over(run, key):
    """The states that an instance may take without a try, leaving branches aside."""
    spec = run.spec
    task = spec[key.task_id]
    causes = []  # For each reason that it cannot run, the states behind that reason.
    if task.kind == Kind.TEARDOWN:
        setups = run.states_of(spec.setups_of(key.task_id))
        if not rule_can_hold("one_success", setups):
            causes.append(setups)
    else:
        parents = run.states_of(task.upstream)
        if not rule_can_hold(task.rule, parents):
            causes.append(parents)
        setups = run.states_of(spec.needed_setups(key.task_id))
        if not rule_can_hold("all_success", setups):
            causes.append(setups)
    states = set()
    for cause in causes:
        is_broken = any(state in BROKEN for state in cause)
        if is_broken:
            states.add("upstream_failed")
        if not is_broken or "skipped" in cause or task.rule == "all_failed":
            states.add("skipped")
    return states
