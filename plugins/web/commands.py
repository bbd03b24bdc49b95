"""`tinyflow webserver` and `tinyflow standalone`."""

from __future__ import annotations

import click

from tinyflow import T
from tinyflow_plugins.cli.common import Session, pass_session
from tinyflow_plugins.cli.scheduler import scheduler
from tinyflow_plugins.web.server import WebProcess, announce, listen, serve


def address_options(command: T) -> T:
    port = click.option("-p", "--port", type=click.IntRange(0, 65535), help="The port: 8080, or 0 for any free one.")
    host = click.option("-H", "--host", "--hostname", help="The address to listen on: 127.0.0.1, this machine only.")
    return port(host(command))  # type: ignore[type-var]


@click.command()
@address_options
@pass_session
def webserver(session: Session, host: str | None, port: int | None) -> None:
    """Serve the web UI and the REST API, without a scheduler."""
    with listen(session.engine.settings, host, port) as listener:
        announce(session.engine, listener)
        serve(session.engine, listener, host, discover=True)


@click.command(params=list(scheduler.params))
@address_options
@pass_session
def standalone(session: Session, host: str | None, port: int | None, **options: object) -> None:
    """Run the scheduler and the web UI. Ctrl-C stops both, and the running tasks."""
    with listen(session.engine.settings, host, port) as listener:
        announce(session.engine, listener)
        with WebProcess(session.engine.settings, listener, host):
            click.get_current_context().invoke(scheduler, **options)
