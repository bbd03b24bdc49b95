"""Triggers, and the event loop in which those of deferred tasks wait."""

from __future__ import annotations

import importlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from tinyflow import (
    LOG_FORMAT,
    AirflowException,
    Channel,
    Codec,
    EngineClient,
    Json,
    format_error,
    mask_text,
    on_main_thread,
)

_LARGEST_BATCH = 200  # Of outcomes, so that recording them does not hold up the scheduler for long.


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
        logger = logging.getLogger(f"airflow.task.triggers.{type(self).__name__}")
        logger.setLevel(logger.level or logging.INFO)
        logger.addFilter(_divert)
        return logger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The class's dotted path, and its constructor's arguments."""
        raise NotImplementedError(f"{type(self).__name__} has no serialize() method.")

    def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} has no run() method.")

    async def cleanup(self) -> None:
        """Called when the trigger stops waiting, for whatever reason."""

    async def on_kill(self) -> None:
        """Called when its task is cleared, marked or timed out: end whatever it waits for."""


def _rebuild(stored: str, codec: Codec) -> Any:
    """The module comes first: the arguments may hold enums and records that it loads."""
    encoded_path, arguments = codec.elements(stored)
    path = codec.loads(encoded_path)
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)(**codec.loads(arguments))
    except ImportError as error:
        advice = "Define it in a module of its own, not in the DAG file."
        raise AirflowException(f"Cannot import the trigger {path}: {error}. {advice}") from None


def _masked(text: str, client: EngineClient) -> str:
    secrets = [*client.secrets, *client.settings.gather("tinyflow_secrets", settings=client.settings)]
    return mask_text(text, {secret.encode(errors="replace") for secret in secrets if secret})


async def first_event(order: Json, client: EngineClient, killed: set[str]) -> dict[str, Json]:
    """Run one trigger, and give its encoded "event" or its "error"."""
    trigger, codec = None, client.settings.codec
    try:
        trigger = _rebuild(order["trigger"], codec)
        trigger.task_instance, trigger.trigger_id = SimpleNamespace(**order["task"]), order["start"]
        async for event in trigger.run():
            return {"event": codec.guard(codec.dumps({"event": event.payload}), client.secrets)}
        return {"error": "The trigger ended without an event."}
    except (Exception, SystemExit) as error:
        return {"error": _masked(f"The trigger failed:\n{format_error(error)}", client)}
    finally:
        for step in ("on_kill", "cleanup") if order["start"] in killed else ("cleanup",):
            with suppress(Exception):
                await getattr(trigger, step)()


async def _fire_for_ever(order: Json, client: EngineClient) -> None:
    """Run a trigger that belongs to no task, again whenever it ends. Each event is on record before it goes on."""
    import asyncio

    async def report(**outcome: str) -> None:
        await asyncio.to_thread(client.request, "fired", outcomes=[{"token": order["start"], **outcome}])

    pause = 0.0
    while True:
        await asyncio.sleep(pause)
        pause = min(2 * pause + 1, 60)
        trigger = None
        try:
            trigger = _rebuild(order["trigger"], client.settings.codec)
            trigger.trigger_id = order["start"]
            async for event in trigger.run():
                payload = json.loads(json.dumps(event.payload, default=_as_text))
                await report(event=json.dumps({"event": client.redactor().value(payload)}))
                pause = 0
        except (Exception, SystemExit) as error:
            await report(error=_masked(f"Its trigger failed:\n{format_error(error)}", client))
        finally:
            if trigger:
                with suppress(Exception):
                    await trigger.cleanup()


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class _TriggerLog:
    """The lines that one trigger has logged, on their way to its task's log."""

    def __init__(self, token: str, client: EngineClient) -> None:
        self._token, self._client = token, client
        self._lines: deque[str] = deque(maxlen=10_000)
        self._sending = threading.Lock()
        self.add = self._lines.append

    @property
    def has_unsent(self) -> bool:
        return bool(self._lines) or self._sending.locked()

    def send(self) -> None:
        with self._sending:
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            if lines:
                text = _masked("".join(lines), self._client)
                while not self._client.request("log", token=self._token, text=text):
                    time.sleep(0.05)  # The task's own output comes first.


_log: ContextVar[_TriggerLog | None] = ContextVar("trigger_log", default=None)


def _divert(record: logging.LogRecord) -> bool:
    """A logging filter that takes a trigger's records for its task's log, and lets others pass."""
    log = _log.get()
    if log is not None:
        log.add(logging.Formatter(LOG_FORMAT).format(record) + "\n")
    return log is None


def serve(orders: Channel, client: EngineClient) -> None:
    """Start and cancel triggers as told, until the scheduler closes `orders`."""
    import asyncio

    running: dict[str, asyncio.Task[None]] = {}
    logs: dict[str, _TriggerLog] = {}
    killed: set[str] = set()
    outcomes: asyncio.Queue[Json] = asyncio.Queue()

    async def wait(order: Json) -> None:
        token = order["start"]
        _log.set(logs.setdefault(token, _TriggerLog(token, client)))
        try:
            if not order["task"]:
                await _fire_for_ever(order, client)
            result = await first_event(order, client, killed)
            if logs[token].has_unsent:
                await asyncio.to_thread(logs[token].send)
            outcomes.put_nowait({"token": token, **result})
        finally:
            del running[token], logs[token]
            killed.discard(token)

    async def send_logs() -> None:
        while True:
            await asyncio.sleep(0.5)
            for log in [log for log in logs.values() if log.has_unsent]:
                await asyncio.to_thread(log.send)

    async def send_outcomes() -> None:
        """Those that come while the last are being recorded go together, and so share a commit."""
        while True:
            batch = [await outcomes.get()]
            batch += [outcomes.get_nowait() for _ in range(min(outcomes.qsize(), _LARGEST_BATCH - 1))]
            await asyncio.to_thread(client.request, "fired", outcomes=batch)

    async def main() -> None:
        senders = [asyncio.create_task(send_logs()), asyncio.create_task(send_outcomes())]
        while message := orders.messages.popleft() if orders.messages else await asyncio.to_thread(orders.receive):
            order = message[0]
            if "start" in order:
                running[order["start"]] = asyncio.create_task(wait(order))
            elif order["cancel"] in running:
                killed.add(order["cancel"])
                running[order["cancel"]].cancel()
        for sender in senders:
            sender.cancel()

    if on_main_thread():  # The process is ours, so take other loggers too.
        for handler in logging.root.handlers:
            handler.addFilter(_divert)
    asyncio.run(main())
