"""Tickets through a Dask cluster. A queue other than the default is a resource that a Dask worker declares."""

from __future__ import annotations

import secrets
import shlex
import threading
from collections.abc import Collection
from typing import Any

from tinyflow import Settings, TaskSpec, TinyflowError
from tinyflow_plugins.remote import options
from tinyflow_plugins.remote.executor import Courier, Ticket
from tinyflow_plugins.remote.launcher import run_ticket


class DaskCourier(Courier):
    """It reads only whether a future is done, and never its result, which would be a pickle from the cluster."""

    service = "the cluster at [dask] cluster_address"

    def __init__(self, settings: Settings) -> None:
        options.require("distributed", "dask")
        self._address = settings.get("dask", "cluster_address")
        if not self._address:
            raise TinyflowError(
                "DaskExecutor needs a cluster. Set [dask] cluster_address, as in tcp://localhost:8786, in tinyflow.cfg "
                "or TINYFLOW__DASK__CLUSTER_ADDRESS. Airflow's own is never used."
            )
        names = {"tls_ca_file": "tls_ca", "tls_client_cert": "tls_cert", "tls_client_key": "tls_key"}
        self._tls = {name: path for name, key in names.items() if (path := options.file_at(settings, "dask", key))}
        if self._tls and not self._address.startswith("tls://"):
            raise TinyflowError("[dask] has tls_ options. Start its cluster_address with tls://.")
        self._turn = threading.Lock()
        self._client: Any = None
        self._futures: dict[str, Any] = {}

    def _connect(self) -> Any:
        from distributed import Client, Security

        with self._turn:
            if self._client and self._client.status != "running":
                self.close()
            if not self._client:
                security = Security(require_encryption=True, **self._tls) if self._tls else None
                self._client = Client(
                    self._address, timeout=5, set_as_default=False, name="tinyflow", security=security
                )
            return self._client

    def send(self, ticket: Ticket) -> None:
        from distributed import fire_and_forget

        future = self._connect().submit(
            run_ticket,
            ticket.name,
            "distributed.worker",
            key=f"{ticket.label}-{secrets.token_hex(16)}",
            priority=ticket.node.priority,
            resources=None if ticket.node.queue == TaskSpec.queue else {ticket.node.queue: 1},
        )
        fire_and_forget(future)  # So that the cluster counts its thread as busy even if this scheduler stops.
        self._futures = {name: one for name, one in self._futures.items() if not one.done()} | {ticket.name: future}

    def lost(self, tickets: Collection[Ticket]) -> Collection[Ticket]:
        self._connect()
        futures = self._futures
        return [ticket for ticket in tickets if ticket.name not in futures or futures[ticket.name].done()]

    def unserved(self, queues: Collection[str]) -> dict[str, str]:
        workers = self._connect().scheduler_info(n_workers=-1)["workers"].values()
        served = {name for worker in workers for name in (TaskSpec.queue, *worker["resources"])}
        command = f"dask worker {shlex.quote(self._address)}"
        return {
            name: command if name == TaskSpec.queue else f"{command} --resources {shlex.quote(f'{name}=1')}"
            for name in queues
            if name not in served
        }

    def close(self) -> None:
        client, self._client, self._futures = self._client, None, {}
        if client:
            client.close(timeout=2)
