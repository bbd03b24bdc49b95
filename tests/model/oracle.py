"""The judge of what the scheduler does between two standstills.

The record is believed only as far as the ledger, the user's actions or the model's rules explain each change in it.
As every try waits at a gate, the record at a standstill also shows what held when the latest tries began.
"""

from collections import defaultdict

from model import rules
from model.history import Callback, History, Violation, require
from model.snapshot import FINISHED, Key, names
from model.specs import Kind


class Oracle:
    def __init__(self):
        self.histories = defaultdict(History)  # By day.

    def check_progress(self, before, entries, after, now):
        """Judge the entries that the ledger gained while the runs went from `before` to `after`."""
        previous = None
        for day, run in after.items():
            progress = Progress(self.histories[day], before.get(day), run, previous)
            try:
                progress.check([entry for entry in entries if entry.day == day], now)
            except Violation as violation:
                raise Violation(f"{day}: {violation}") from None
            previous = run
        running = [run for run in after.values() if run.state == "running"]
        for run in running:
            require(len(running) <= run.spec.max_active_runs, f"{len(running)} runs exceed max_active_runs")

    def check_nothing_is_stuck(self, runs):
        """With no process alive and no retry to come, a run may wait only for the past, or behind one that does."""
        running = [run for run in runs.values() if run.state == "running"]
        previous = None
        for run in runs.values():
            if run.state == "queued":
                require(len(running) >= run.spec.max_active_runs, f"{run.day} is stuck in the queue")
            elif run.state == "running":
                waiting = self.histories[run.day].seen_from_below(run).unfinished()
                waits_for_past = any(rules.waits_for_past(run, previous, key.task_id) for key in waiting)
                require(waits_for_past, f"{run.day} is stuck, with {names(waiting)} unfinished")
                require(previous.state != "queued", f"{run.day} and {previous.day} are stuck waiting for each other")
            previous = run


class Progress:
    """What one run did between two standstills."""

    def __init__(self, history, before, after, previous):
        self.history = history
        self.before = before  # None if the run is new.
        self.after = after
        self.previous = previous  # The run of the day before it, as it is now.
        self.spec = after.spec
        self.called_for = {}  # By instance, the state that the end of its try calls for.
        self.timed_out = after.reason == "timed_out" and not (before and before.reason)

    @property
    def view(self):
        return self.history.seen_from_below(self.after)

    def check(self, entries, now):
        self._check_timeout(now)
        self._forget_reshaped()
        self.history.forget_removed(self.after)
        has_just_ended = self.after.has_ended and not (self.before and self.before.has_ended)
        for entry in entries:
            self._take_in(entry)
        for key, state in self.after.states.items():
            self._check_state(key, state)
        if has_just_ended:
            self._check_ending()
            self.history.end(self.after)
        self._check_callbacks(entries)

    def _old_state(self, key):
        return self.before and self.before.states.get(key)

    def _is_reshaped(self, task_id):
        """Whether the run, by starting on today's code, has had a task made mapped or plain."""
        if not self.before or task_id not in self.before.spec or task_id not in self.spec:
            return False
        return self.before.spec[task_id].is_mapped != self.spec[task_id].is_mapped

    def _forget_reshaped(self):
        for key in self.after.states:
            if self._is_reshaped(key.task_id):
                self.history.forget(key)

    def _check_timeout(self, now):
        run = self.after
        is_overdue = run.spec.timeout and run.started_at and now >= run.started_at + run.spec.timeout
        if self.timed_out:
            require(is_overdue, "it timed out early")
            before = self.history.seen_from_below(self.before)
            self.history.stop(run, "failed", rules.teardowns_due(before) | rules.teardowns_under_way(before))
        elif run.state == "running" and not self.history.stopped_as:
            require(not is_overdue, "it did not time out")

    # The ledger

    def _take_in(self, entry):
        if entry.event == "begin":
            self._check_begin(entry)
            self.history.record_begin(self.after, entry)
        elif entry.event == "end":
            begin = self.history.live.pop(entry.key)
            was_wanted = self.before.is_running(begin)
            if entry.outcome != "stopped":
                self.called_for[entry.key] = self.history.record_end(self.before, entry)
            elif was_wanted and not self.timed_out:
                require(self._is_removed_or_reshaped(entry.key), f"{entry.signature} was stopped unasked")
        elif entry.event == "calling":
            self.history.calling[entry.key] = entry
        elif entry.event == "lost":
            del self.history.calling[entry.key]
        elif entry.event == "callback":
            self.history.calling.pop(entry.key, None)
            self.history.callbacks.pop(Callback(entry.signature, entry.outcome), None)

    def _is_removed_or_reshaped(self, key):
        return self.after.states.get(key) == "removed" or self._is_reshaped(key.task_id)

    def _check_begin(self, begin):
        key = begin.key
        history = self.history
        require(key not in history.live, f"{key} has two live tries")
        require(key not in history.calling, f"{key} began beside a callback of its earlier try")
        require(self.after.state == "running", f"{key} began in a run that is {self.after.state}")
        require(self.after.is_running(begin), f"{begin.signature} began, but is not on record as running")
        require(begin.version == self.spec.version, f"{key} ran version {begin.version} of the DAG")
        require(key not in history.withheld, f"{key} began, though a stop withheld it and it was not cleared")
        is_previewed = history.previewed is None or key.task_id in history.previewed
        require(is_previewed, f"{key} began, though no preview listed it")
        late = [callback for callback, owner in history.callbacks.items() if owner == key]
        require(not late, f"{begin.signature} began before {', '.join(map(str, late))}")
        waits_for_past = rules.waits_for_past(self.after, self.previous, key.task_id)
        require(not waits_for_past, f"{key} began, though it depends on the past and that has not succeeded")
        if self.spec[key.task_id].kind == Kind.TEARDOWN:
            self._check_teardown_may_begin(key)
        else:
            self._check_task_may_begin(key)
        if self.spec[key.task_id].kind == Kind.SETUP:
            self._check_setup_may_begin(key)
        self._check_pulled(begin)

    def _check_task_may_begin(self, key):
        task = self.spec[key.task_id]
        parents = self.view.states_of(task.upstream)
        require(rules.rule_holds(task.rule, parents), f"{key} began against its rule {task.rule}, below {parents}")
        for setup in self.spec.needed_setups(key.task_id):
            require(self.view.states_of([setup]) == ["success"], f"{key} began before its setup {setup} had succeeded")
            for teardown in self.history.torn_down.get(setup, ()):
                is_guarded = key.task_id in self.spec.guarded_by(teardown)
                require(not is_guarded, f"{key} began after {teardown} had torn its setup {setup} down")
        for decider in self.history.deciders_against(key):
            require(self.after.states[decider] != "success", f"{key} began, though {decider} ruled it out")
        if task.is_mapped:
            require(0 <= key.index < self._width(task), f"{key} began, but its list has {self._width(task)} items")
        else:
            require(key.index < 0, f"{key} began, but the task is not mapped")

    def _check_teardown_may_begin(self, key):
        setups = self.view.states_of(self.spec.setups_of(key.task_id))
        is_owed = self.history.stopped_as is not None
        require(is_owed or "success" in setups, f"the teardown {key} began, though no setup of it has succeeded")
        scope = self.spec.guarded_by(key.task_id)
        unfinished = [other for other in self.view.unfinished() if other.task_id in scope]
        require(not unfinished, f"the teardown {key} began before {names(unfinished)} had ended")
        alive = [other for other in self.history.live if other.task_id in scope]
        require(not alive, f"the teardown {key} began beside a process of {names(alive)}")

    def _check_setup_may_begin(self, key):
        teardowns = self.spec.teardowns_of(key.task_id)
        scope = self.spec.scope(key.task_id)
        for other, begin in self.history.live.items():
            is_earlier_work = other.task_id in scope and not self.after.is_running(begin)
            is_in_the_way = is_earlier_work or other.task_id in teardowns
            require(not is_in_the_way, f"the setup {key} began beside the process of {begin.signature}")

    def _check_pulled(self, begin):
        current = {end.signature for end in self.history.successes.values()}
        stale = set(begin.pulled) - current
        require(not stale, f"{begin.key} pulled {', '.join(sorted(stale))}, of instances that were removed or cleared")

    def _check_callbacks(self, entries):
        for entry in entries:
            if entry.event == "dag_callback":
                self.history.callbacks.pop(Callback("", entry.outcome), None)
        for callback, owner in list(self.history.callbacks.items()):
            if owner and owner.task_id not in self.spec:  # Its code went with an edit.
                del self.history.callbacks[callback]
            else:
                require(owner in self.history.calling, f"{callback} never arrived")

    # The record

    def _width(self, task):
        """How many instances a mapped task should have, or -1 if its list is missing."""
        if not task.source:
            return task.width
        end = self.history.successes.get(Key(task.source))
        return len(end.result) if end else -1

    def _check_state(self, key, state):
        old = self._old_state(key)
        called_for = self.called_for.get(key)
        if state == "removed":
            require(old == "removed" or self._may_be_removed(key), f"{key} was removed for no reason")
        elif called_for in FINISHED:
            require(state == called_for, f"{key} ended as {called_for}, but is on record as {state}")
        elif old in FINISHED and old != "removed" and not self._is_reshaped(key.task_id):
            require(state == old, f"{key} went from {old} to {state} unasked")
        elif state == "running":
            require(key in self.history.live, f"{key} is on record as running, with no process")
        elif state == "skipped" and self.timed_out:
            if old is not None or state not in self._states_without_a_try(key):
                self.history.cut_short.add(key)
        elif state in FINISHED:
            require(key not in self.history.withheld, f"{key} was withheld, and has become {state}")
            require(state in self._states_without_a_try(key), f"{key} became {state} for no reason")

    def _may_be_removed(self, key):
        if key.task_id not in self.spec or self._is_reshaped(key.task_id):
            return True
        task = self.spec[key.task_id]
        return task.is_mapped and not 0 <= key.index < self._width(task)

    def _states_without_a_try(self, key):
        states = rules.may_be_passed_over(self.view, key)
        if self.history.deciders_against(key):
            states.add("skipped")
        task = self.spec[key.task_id]
        if task.is_mapped and self._width(task) == 0:
            states.add("skipped")
        elif task.is_mapped and self._width(task) < 0:
            (source,) = self.view.states_of([task.source])
            if source in FINISHED:
                states.add("skipped" if source == "skipped" else "upstream_failed")
        return states

    def _check_ending(self):
        view = self.view
        require(not view.unfinished(), f"it ended with {names(view.unfinished())} unfinished")
        has_stopped_tasks = self.history.withheld or self.history.cut_short
        has_broken_leaves = any(state in rules.BROKEN for state in view.states_of(self.spec.leaves()))
        if self.history.stopped_as:
            expected = self.history.stopped_as
        elif has_stopped_tasks or has_broken_leaves:
            expected = "failed"
        else:
            expected = "success"
        require(self.after.state == expected, f"it ended as {self.after.state}, and should have as {expected}")
