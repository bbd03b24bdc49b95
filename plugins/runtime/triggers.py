"""Triggers, and the event loop in which those of deferred tasks wait."""

from __future__ import annotations

import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from tinyflow import AirflowException, Channel, Json, Link, format_error, mask_text


class TriggerEvent:
    """What a trigger yields. The task's method gets `payload` as `event`."""

    def __init__(self, payload: Any) -> None:
        self.payload = payload

    def __repr__(self) -> str:
        return f"TriggerEvent<{self.payload!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TriggerEvent) and self.payload == other.payload


class BaseTrigger:
    """Waits for something without a process of its own. It is rebuilt from what `serialize` gives."""

    task_instance: Any = None
    trigger_id: str | None = None

    def __init__(self, **kwargs: Any) -> None:
        pass

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.triggers.{type(self).__name__}")

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The class's dotted path, and its constructor's arguments."""
        raise NotImplementedError(f"{type(self).__name__} has no serialize() method.")

    def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} has no run() method.")

    async def cleanup(self) -> None:
        """Called when the trigger stops waiting, for whatever reason."""

    async def on_kill(self) -> None:
        """Called when its task is cleared, marked or timed out: end whatever it waits for."""


def _rebuild(path: str, arguments: dict[str, Any]) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)(**arguments)
    except ImportError as error:
        advice = "Define it in a module of its own, not in the DAG file."
        raise AirflowException(f"Cannot import the trigger {path}: {error}. {advice}") from None


async def first_event(order: Json, link: Link, killed: set[str]) -> dict[str, Json]:
    """Run one trigger, and give the arguments of the "fired" question."""
    trigger, codec = None, link.settings.codec
    try:
        trigger = _rebuild(*codec.loads(order["trigger"]))
        trigger.task_instance, trigger.trigger_id = SimpleNamespace(**order["task"]), order["start"]
        async for event in trigger.run():
            return {"event": codec.guard(codec.dumps({"event": event.payload}), link.secrets)}
        return {"error": "The trigger ended without an event."}
    except (Exception, SystemExit) as error:
        secrets = {secret.encode() for secret in link.secrets}
        return {"error": mask_text(f"The trigger failed:\n{format_error(error)}", secrets)}
    finally:
        for step in ("on_kill", "cleanup") if order["start"] in killed else ("cleanup",):
            with suppress(Exception):
                await getattr(trigger, step)()


def serve(orders: Channel, link: Link) -> None:
    """Start and cancel triggers as told, until the scheduler closes `orders`."""
    import asyncio

    running: dict[str, asyncio.Task[None]] = {}
    killed: set[str] = set()

    async def wait(order: Json) -> None:
        try:
            result = await first_event(order, link, killed)
            await asyncio.to_thread(link.ask, "fired", token=order["start"], **result)
        finally:
            del running[order["start"]]
            killed.discard(order["start"])

    async def main() -> None:
        while message := orders.messages.popleft() if orders.messages else await asyncio.to_thread(orders.receive):
            if "start" in (order := message[0]):
                running[order["start"]] = asyncio.create_task(wait(order))
            elif task := running.get(order["cancel"]):
                killed.add(order["cancel"])
                task.cancel()

    asyncio.run(main())
