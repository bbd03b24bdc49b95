"""What a worker says to the scheduler about one try, repeated until it is heard."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from tinyflow import Json, Settings
from tinyflow_plugins.remote.lease_renewal import now
from tinyflow_plugins.remote.output import Output
from tinyflow_plugins.remote.wire import SEND_OUTPUT, Line, NoReply


def spool_name(claimant: str) -> str:
    return f"remote-{claimant}"


class Reporter:
    """`tell` writes a line of the worker's own log."""

    def __init__(self, settings: Settings, ticket: str, claimant: str, tell: Callable[[int, str], None]) -> None:
        self.settings = settings
        self.ticket = ticket
        self.claimant = claimant
        self.tell = tell
        self.line = Line(settings, ticket, claimant)
        self.sent_at = 0.0

    def call(self, verb: str, arguments: Json, patience: float = float("inf")) -> Json:
        """Raises `Gone`; or `NoReply` after `patience` seconds, but only if the scheduler cannot have acted on it."""
        with self.line.turn:
            serial, began, heard = time.monotonic_ns(), now(), False
            for failures in itertools.count():
                try:
                    self.sent_at = now()
                    return self.line.request(verb, arguments, serial)
                except NoReply as error:
                    heard = heard or error.heard
                    if not heard and now() - began > patience:
                        raise
                    if failures % 60 == 2:  # The first may be no more than an idle connection that was closed.
                        self.tell(logging.WARNING, f"{error} Trying again.")
                    time.sleep(min(0.1 * failures, 1))

    def finish(self, output: Output, verb: str, **arguments: Json) -> Json:
        """Report something that the log so far must come before. A short rest of the log goes along with it."""

        def beat(piece: Json) -> Json:
            return self.call("beat", piece)

        while True:
            reply = self.call(verb, arguments | {"output": output.last_piece(beat)})
            if reply != SEND_OUTPUT:
                return reply
            output.send_piece(beat)  # The reply names the scheduler that has taken over.

    def spool_files(self) -> list[Path]:
        """A glob would compile a new pattern for each try, which takes longer than a short task does."""
        folder = self.settings.run_folder
        name = spool_name(self.claimant)
        try:
            return [folder / found for found in os.listdir(folder) if found.startswith(name)]
        except OSError:
            return []

    def remove_spool(self) -> None:
        for path in self.spool_files():
            path.unlink(missing_ok=True)
