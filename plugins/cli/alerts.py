"""`tinyflow alerts`."""

from __future__ import annotations

import click

from tinyflow import Engine, TinyflowError, from_timestamp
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
        {
            "created": from_timestamp(alert.created),
            "channel": alert.channel,
            "subject": alert.subject,
            "attempts": alert.attempts,
            "error": alert.error,
        }
        for alert in outbox.unsent(session.engine)
    ]
    show(rows, output, "Every alert has been sent.")


@alerts.command()
@click.argument("dag_id", default="")
@pass_session
def test(session: Session, dag_id: str) -> int:
    """Send a test alert on each channel, or on those of one DAG, and a heartbeat. Exits with 1 if any fails."""
    from tinyflow_plugins.alerts.delivery import ping, send

    engine = session.discovered
    if dag_id:
        engine.dag(dag_id)  # Raises if there is no such DAG.
    dag_rules = rules.Rules(engine.settings, dag_id)
    if not (dag_rules.channels or dag_rules.heartbeat_url):
        raise TinyflowError(f"Set email, webhook or command under [alerts] in {engine.settings.home}/tinyflow.cfg.")
    failures = {channel: send(engine, _test_alert(engine, channel, dag_id)) for channel in dag_rules.channels}
    if dag_rules.heartbeat_url:
        failures["heartbeat"] = ping(engine)
    for channel, failure in failures.items():
        note(f"{channel}: {failure.error if failure else 'sent'}")
    problems = rules.problems(engine)
    for problem in problems:
        note(problem)
    return 1 if problems or any(failures.values()) else 0


def _test_alert(engine: Engine, channel: str, dag_id: str) -> outbox.Alert:
    return outbox.Alert(
        id="test",
        channel=channel,
        event="test",
        dag_id=dag_id,
        run_id="",
        subject="[tinyflow] A test alert",
        body=f"Alerts from {engine.settings.home} get here.\n",
        created=engine.clock(),
    )


@alerts.command()
@pass_session
def retry(session: Session) -> int:
    """Send the waiting alerts now. Exits with 1 if any remain."""
    from tinyflow_plugins.alerts.delivery import deliver

    outbox.make_due(session.engine)
    deliver(session.engine, wait=True)
    left = outbox.unsent(session.engine)
    if left:
        note(f"{len(left)} could not be sent. See: tinyflow alerts list")
        return 1
    note("Every alert has been sent.")
    return 0


@alerts.command()
@yes_option
@pass_session
def clear(session: Session, yes: bool) -> None:
    """Give up on the alerts that have not been sent."""
    waiting = outbox.unsent(session.engine)
    if waiting:
        confirm(f"This drops {len(waiting)} unsent alert(s).", yes)
    dropped = outbox.drop_unsent(session.engine)
    note(f"Dropped {dropped} alert(s).")
