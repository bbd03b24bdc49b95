"""Tickets through a Celery broker, and the worker that takes them."""

from __future__ import annotations

import functools
import os
import shlex
import signal
import ssl
import warnings
from collections.abc import Collection
from typing import Any

from tinyflow import LOG_FORMAT, Settings, TinyflowError
from tinyflow_plugins.remote import options
from tinyflow_plugins.remote.executor import Courier, Ticket
from tinyflow_plugins.remote.launcher import run_ticket

TASK = "tinyflow.run_ticket"
PREFIX = "tinyflow."  # Before each queue's name, so that we take no message from an Airflow on the same broker.
_SCHEMES = ("redis", "rediss", "amqp", "amqps", "pyamqp")
# The scheduler sends lost tickets again. Redis need not, and Celery's record for that ends a worker whose Redis dies.
_REDIS = {"ack_emulation": False, "socket_timeout": 10, "socket_connect_timeout": 5, "socket_keepalive": True}


def _tls(settings: Settings, scheme: str) -> dict[str, Any] | None:
    """The broker's certificate is always checked, which Celery by itself does not do."""
    authority, certificate, key = (
        options.file_at(settings, "celery", f"ssl_{one}") for one in ("cacert", "cert", "key")
    )
    if scheme not in ("rediss", "amqps"):
        if authority or certificate or key or settings.getboolean("celery", "ssl_active"):
            raise TinyflowError("[celery] has ssl_ options. Start its broker_url with rediss:// or amqps://.")
        return None
    chosen = {"cert_reqs": ssl.CERT_REQUIRED, "ca_certs": authority, "certfile": certificate, "keyfile": key}
    if scheme == "amqps":
        return chosen | {"server_hostname": None}  # None stands for the URL's host.
    return {f"ssl_{name}": value for name, value in chosen.items()} | {"ssl_check_hostname": True}


def configuration(settings: Settings) -> dict[str, Any]:
    options.require("celery", "celery")
    url = settings.get("celery", "broker_url", "")
    scheme = url.partition("://")[0]
    if scheme not in _SCHEMES:
        raise TinyflowError(
            "CeleryExecutor needs Redis or RabbitMQ. Set [celery] broker_url, as in redis://localhost:6379/0, in "
            "tinyflow.cfg or TINYFLOW__CELERY__BROKER_URL. Airflow's own is never used."
        )
    return {
        # Unlike `broker_url`, these do not yield to a CELERY_BROKER_URL that is meant for another program.
        "broker_read_url": url,
        "broker_write_url": url,
        "broker_use_ssl": _tls(settings, scheme),
        "broker_transport_options": _REDIS if scheme.startswith("redis") else {},
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "accept_content": ["json"],
        "task_ignore_result": True,
        "task_default_queue": f"{PREFIX}default",
        "control_exchange": "tinyflow",
        "worker_log_format": LOG_FORMAT,
        # Together these keep a busy worker from holding a ticket that an idle one could run.
        "task_acks_late": True,
        "worker_prefetch_multiplier": 1,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
    }


def make_app(configured: dict[str, Any]) -> Any:
    from celery import Celery

    app = Celery("tinyflow", set_as_current=False, fixups=[])
    app.conf.update(configured)
    return app


class CeleryCourier(Courier):
    service = "the broker at [celery] broker_url"

    def __init__(self, settings: Settings) -> None:
        self._configured = configuration(settings)
        self._sender: Any = None

    @functools.cached_property
    def _app(self) -> Any:
        return make_app(self._configured)

    def _connect(self) -> Any:
        return self._app.connection_for_write().ensure_connection(max_retries=0)

    def send(self, ticket: Ticket) -> None:
        sender, self._sender = self._sender or self._connect(), None
        try:
            how = {"connection": sender, "retry": False, "ignore_result": True, "shadow": ticket.label}
            self._app.send_task(TASK, [ticket.name], queue=PREFIX + ticket.node.queue, **how)
        except Exception:
            sender.collect()
            raise
        self._sender = sender

    def lost(self, tickets: Collection[Ticket]) -> Collection[Ticket]:
        """Those whose queue is empty: a worker died with them, or the broker did."""
        with self._connect() as connection:
            queues = {name: self._app.amqp.queues[PREFIX + name] for name in {ticket.node.queue for ticket in tickets}}
            depths = {name: queue(connection.default_channel).queue_declare()[1] for name, queue in queues.items()}
        return [ticket for ticket in tickets if not depths[ticket.node.queue]]

    def unserved(self, queues: Collection[str]) -> dict[str, str]:
        with self._connect() as connection:
            workers = self._app.control.inspect(timeout=2, connection=connection).active_queues() or {}
        served = {queue["name"] for listed in workers.values() for queue in listed}
        return {
            name: f"tinyflow celery worker --queues {shlex.quote(name)}"
            for name in queues
            if PREFIX + name not in served
        }

    def close(self) -> None:
        if self._sender:
            self._sender.collect(socket_timeout=1)


def work(settings: Settings, queues: Collection[str], concurrency: int, name: str) -> int:
    """Be a Celery worker until told to stop. Its threads only wait: each try has processes of its own."""
    app = make_app(configuration(settings))
    from celery import signals
    from celery.exceptions import SecurityWarning

    def leave_on(number: int) -> None:
        """Celery cannot interrupt its threads. But when this process ends, the relays stop its tries."""
        signal.signal(number, lambda *_: os._exit(128 + number))

    signals.worker_ready.connect(lambda **_: leave_on(signal.SIGQUIT), weak=False)
    signals.worker_shutting_down.connect(lambda **_: leave_on(signal.SIGINT), weak=False)
    warnings.simplefilter("ignore", SecurityWarning)  # It advises root to use an option that we do not have.

    @app.task(name=TASK)  # type: ignore[untyped-decorator]
    def run(ticket: str) -> None:
        run_ticket(ticket)

    worker = app.Worker(
        hostname=name,
        queues=[PREFIX + queue for queue in queues],
        pool="threads",
        concurrency=concurrency,
        loglevel="WARNING",
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    )
    worker.start()
    return int(worker.exitcode or 0)
