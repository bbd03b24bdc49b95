"""`tinyflow alerts`."""

from __future__ import annotations

import click

from tinyflow import TinyflowError, from_timestamp
from tinyflow_plugins.alerts import outbox, rules
from tinyflow_plugins.cli.common import Group, Session, confirm, note, output_option, pass_session, show, yes_option


@click.group(cls=Group)
def alerts() -> None:
    """Try out alerts, and manage those not yet sent."""


@alerts.command("list")
@output_option
@pass_session
def list_(session: Session, output: str) -> None:
    """List the alerts that have not been sent yet."""
    rows = [
        {"created": from_timestamp(one.created), "channel": one.channel, "subject": one.subject}
        | {"attempts": one.attempts, "error": one.error}
        for one in outbox.letters(session.engine)
    ]
    show(rows, output, "Every alert has been sent.")


@alerts.command()
@click.argument("dag_id", default="")
@pass_session
def test(session: Session, dag_id: str) -> int:
    """Send a test alert on each channel, or on those of one DAG, and a heartbeat. Exits with 1 if any fails."""
    from tinyflow_plugins.alerts.delivery import ping, runner

    engine = session.discovered
    own = rules.Rules(engine.settings, dag_id and engine.dag(dag_id).dag_id)
    if not (own.channels or own.heartbeat_url):
        raise TinyflowError(f"Set email, webhook or command under [alerts] in {engine.settings.home}/tinyflow.cfg.")
    texts = ("test", dag_id, "", "[tinyflow] A test alert", f"Alerts from {engine.settings.home} get here.\n")
    errors = {one: runner(engine, outbox.Letter("test", one, *texts, engine.clock())) for one in own.channels}
    errors |= {"heartbeat": ping(engine)} if own.heartbeat_url else {}
    problems = rules.problems(engine)
    note("\n".join([*(f"{channel}: {error or 'sent'}" for channel, error in errors.items()), *problems]))
    return int(any([*errors.values(), *problems]))


@alerts.command()
@pass_session
def retry(session: Session) -> int:
    """Send the waiting alerts now. Exits with 1 if any remain."""
    from tinyflow_plugins.alerts.delivery import deliver

    outbox.make_due(session.engine)
    deliver(session.engine, wait=True)
    left = outbox.letters(session.engine)
    note(f"{len(left)} could not be sent. See: tinyflow alerts list" if left else "Every alert has been sent.")
    return int(bool(left))


@alerts.command()
@yes_option
@pass_session
def clear(session: Session, yes: bool) -> None:
    """Give up on the alerts that have not been sent."""
    if waiting := outbox.letters(session.engine):
        confirm(f"This drops {len(waiting)} unsent alert(s).", yes)
    note(f"Dropped {outbox.drop_undelivered(session.engine)} alert(s).")
