"""Retry policies: what the error of a try means for the next one."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import Any

from tinyflow import TaskResult, TaskRunner, TaskState, format_error


class RetryAction(Enum):
    RETRY = "retry"  # If the task has retries left.
    FAIL = "fail"
    RESCHEDULE = "reschedule"  # Run again within the same try.
    DEFAULT = "default"  # Leave it to `retries` and `retry_delay`.


@dataclass(frozen=True)
class RetryDecision:
    action: RetryAction = RetryAction.DEFAULT
    retry_delay: timedelta | None = None
    reason: str | None = None
    max_reschedules: int | None = None
    reschedule_timeout: timedelta | None = None

    def __post_init__(self) -> None:
        if self.action is RetryAction.RESCHEDULE and self.max_reschedules is None and self.reschedule_timeout is None:
            raise ValueError("RESCHEDULE could go on for ever. Give max_reschedules or reschedule_timeout.")

    @classmethod
    def fail(cls, reason: str | None = None) -> RetryDecision:
        return cls(RetryAction.FAIL, reason=reason)

    @classmethod
    def retry(cls, delay: timedelta | None = None, reason: str | None = None) -> RetryDecision:
        return cls(RetryAction.RETRY, delay, reason)

    @classmethod
    def reschedule(cls, delay: timedelta | None = None, **options: Any) -> RetryDecision:
        return cls(RetryAction.RESCHEDULE, delay, **options)

    @classmethod
    def default(cls) -> RetryDecision:
        return cls()


class RetryPolicy:
    """Give one as a task's `retry_policy`. A subclass implements `evaluate`, which runs in the failed try."""

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        raise NotImplementedError(f"{type(self).__name__} has no evaluate() method.")


class RetryRule:
    """A decision for some exceptions, given as classes or dotted names."""

    def __init__(
        self,
        exception: Any,
        action: RetryAction = RetryAction.RETRY,
        retry_delay: timedelta | None = None,
        reason: str | None = None,
        match_subclasses: bool = True,
        max_reschedules: int | None = None,
        reschedule_timeout: timedelta | None = None,
    ) -> None:
        self.exceptions = exception if isinstance(exception, list | tuple) else [exception]
        self.match_subclasses = match_subclasses
        self.decision = RetryDecision(action, retry_delay, reason, max_reschedules, reschedule_timeout)

    def matches(self, exc: BaseException) -> bool:
        kinds = type(exc).__mro__ if self.match_subclasses else [type(exc)]
        return any(_exception_class(one) in kinds for one in self.exceptions)


def _exception_class(given: Any) -> Any:
    import pkgutil

    try:
        return pkgutil.resolve_name(given if "." in given else f"builtins.{given}") if isinstance(given, str) else given
    except (ImportError, AttributeError):
        return None  # What is not installed cannot have been raised.


class ExceptionRetryPolicy(RetryPolicy):
    """The first rule that matches decides."""

    def __init__(self, rules: Iterable[RetryRule], default: RetryAction = RetryAction.DEFAULT) -> None:
        self.rules, self._otherwise = list(rules), RetryDecision(default)

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        return next((rule.decision for rule in self.rules if rule.matches(exception)), self._otherwise)


class ChainRetryPolicy(RetryPolicy):
    """The first policy that has an opinion decides. One that fails has none."""

    def __init__(self, policies: Iterable[RetryPolicy]) -> None:
        self.policies = list(policies)

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        for policy in self.policies:
            try:
                decision = policy.evaluate(exception, try_number, max_tries, context)
                if decision.action.value != "default":
                    return decision
            except Exception as error:
                print(f"The retry policy failed, and is passed over:\n{format_error(error)}", end="")
        return RetryDecision()


def apply_policy(runner: TaskRunner, error: Exception, result: TaskResult) -> TaskResult | None:
    """The result that the task's policy gives a failed try, if it has an opinion."""
    request = runner.request
    policy = ChainRetryPolicy([runner.task.retry_policy])
    decision = policy.evaluate(error, request.try_number, request.max_tries, runner.context)
    if decision.action is RetryAction.DEFAULT:
        return None
    print(f"The retry policy says {decision.action.value}. {decision.reason or ''}".strip())
    if decision.action is RetryAction.FAIL:
        return result._replace(state=TaskState.FAILED)
    if decision.action is RetryAction.RESCHEDULE:
        return _reschedule(runner, decision, result)
    return None if decision.retry_delay is None else result._replace(retry_delay=decision.retry_delay.total_seconds())


def _reschedule(runner: TaskRunner, decision: RetryDecision, result: TaskResult) -> TaskResult | None:
    count = runner.context["task_reschedule_count"]
    now = time.time()
    most = decision.max_reschedules
    longest = decision.reschedule_timeout
    if most is not None and count >= most:
        return None
    if longest is not None and now - (runner.request.start_date or now) >= longest.total_seconds():
        return None
    delay = runner.task.retry_delay if decision.retry_delay is None else decision.retry_delay
    due = now + delay.total_seconds()
    return result._replace(state=TaskState.UP_FOR_RESCHEDULE, resume={"method": "execute", "data": []}, due=due)
