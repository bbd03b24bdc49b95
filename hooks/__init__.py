"""Connection hooks: clients of outside systems, each with its operator and sensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tinyflow import DAG, BaseOperator, Context, current_settings, hookimpl

NAMES = {
    "base": "BaseHook",
    "http": "HttpHook HttpOperator HttpSensor",
    "smtp": "SmtpHook EmailOperator send_email",
}


@hookimpl
def tinyflow_callbacks(owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
    if not (isinstance(owner, BaseOperator) and owner.email and getattr(owner, f"email_on_{kind}", False)):
        return None
    from tinyflow_hooks.failure_mail import mail_outcome

    by_default = current_settings().getboolean("email", f"default_email_on_{kind}", True)
    return [functools.partial(mail_outcome, kind=kind)] if vars(owner).get(f"email_on_{kind}", by_default) else None
