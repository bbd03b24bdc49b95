"""Copies a try's spool to the scheduler's, where it is masked, capped and read like that of a local try."""

from __future__ import annotations

import os
from collections.abc import Callable

from tinyflow import Json, Spool

_PIECE = 1 << 20


class Output:
    """Each piece names its offset, so pieces may be sent twice, and from more than one thread."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._offset = spool, 0
        self._secrets: set[bytes] = set()
        self._half = spool.settings.getint("core", "max_log_bytes") // 2

    def send_piece(self, beat: Callable[[Json], None]) -> bool:
        """Send what is new, if only nothing. True if more is waiting."""
        offset, size = self._offset, self._spool.size()
        if offset >= self._half + 2 * _PIECE:  # The scheduler keeps only the head and the tail.
            self._spool.trim()
            offset = max(offset, self._spool.size() - self._half)
        with open(self._spool.path, "rb") as file:
            data = os.pread(file.fileno(), _PIECE, offset)
        secrets = self._spool.secrets() - self._secrets  # Read last, so that they cover all of `data`.
        beat({"secrets": [secret.decode() for secret in secrets], "offset": offset, "data": data.decode("latin-1")})
        self._secrets, self._offset = self._secrets | secrets, max(self._offset, offset + len(data))
        return self._offset < size

    def flush(self, beat: Callable[[Json], None]) -> None:
        """Send all that has been written so far. A process in the background may well write on."""
        size = self._spool.size()
        while self.send_piece(beat) and self._offset < size:
            pass
