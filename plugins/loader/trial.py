"""Trying plugins in child processes, and remembering how that went until their files change."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from types import MappingProxyType
from typing import Any, NamedTuple

import tinyflow
from tinyflow import EngineClient, Json, Lock, Settings
from tinyflow_plugins.loader.sources import Source

IN_TRIAL = "TINYFLOW_PLUGIN_TRIAL"  # Set in the child, so that it starts no trials of its own.
_RETRY_SECONDS, _RETRY_HUNG_SECONDS = 60, 600  # A failure may have a cause that no file shows.
_NOTHING: Any = MappingProxyType({})


class Verdict(NamedTuple):
    """What a trial found. `examine.Examination` explains the fields that describe a sound plugin."""

    stamps: dict[str, Any]
    timeout: float
    at: float
    error: str = ""
    traceback: str = ""
    hangs: bool = False
    uses_airflow: bool = False
    hooks: Sequence[Json] = ()
    gives: dict[str, dict[str, str]] = _NOTHING
    command_help: dict[str, str] = _NOTHING
    problems: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def holds(self, timeout: float) -> bool:
        # Only the user's own process tries again unasked: an import or a task should not wait for it.
        patience = _RETRY_HUNG_SECONDS if self.hangs else _RETRY_SECONDS
        if self.error and not EngineClient.of_process and not 0 <= time.time() - self.at < patience:
            return False
        return not (self.hangs and timeout > self.timeout) and self.files_are_unchanged()

    def files_are_unchanged(self) -> bool:
        return self.stamps == _stamps(list(self.stamps))


def _stamps(paths: Sequence[str]) -> dict[str, Any]:
    stamps: dict[str, Any] = dict.fromkeys(paths)
    for path in paths:
        with suppress(OSError):
            stamps[path] = [(status := os.stat(path)).st_mtime_ns, status.st_size, status.st_ino]
    return stamps


def _runner(source: Source, settings: Settings, timeout: float) -> Verdict:
    import subprocess
    import tempfile

    # The time of a site-packages folder changes with every install.
    stamps = _stamps([source.path, tinyflow.__file__, *(path for path in sys.path if path.endswith("-packages"))])
    request = {"path": sys.path, "settings": settings.arguments, "source": list(vars(source).values())}
    command = [sys.executable, "-P", "-c", f"from {__package__}.examine import main; main()"]
    with tempfile.TemporaryFile() as answer:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": answer, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, start_new_session=True, **pipes) as child:
            try:
                child.communicate(json.dumps(request | {"timeout": timeout}).encode(), timeout)
            except subprocess.TimeoutExpired:
                error = f"takes over {timeout:g} s to load, which is the limit in [core] plugin_import_timeout"
                return Verdict(stamps, timeout, time.time(), error, hangs=True)
            finally:
                with suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
        answer.seek(0)
        died = {"error": f"ends its process, with status {child.returncode}, when it is loaded", "files": []}
        report = json.loads(answer.read() or "null") or died
    return Verdict(_stamps(report.pop("files")) | stamps, timeout, time.time(), **report)


class Trials:
    """The verdicts of one home, which are kept in its run folder."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.path = settings, settings.run_folder / "plugins"
        self.timeout: float = settings.getfloat("core", "plugin_import_timeout", 10)

    def _stored(self) -> dict[str, Verdict]:
        try:
            return {key: Verdict(**fields) for key, fields in json.loads(self.path.read_bytes()).items()}
        except (OSError, ValueError, TypeError):
            return {}

    def _read(self) -> dict[str, Verdict]:
        return {key: verdict for key, verdict in self._stored().items() if verdict.holds(self.timeout)}

    def _write(self, known: dict[str, Verdict]) -> None:
        with suppress(OSError):  # Then the next process tries them again.
            text = json.dumps({key: verdict._asdict() for key, verdict in known.items()}, default=dict)
            (draft := self.path.with_name("plugins-draft")).write_text(text)
            draft.replace(self.path)

    def _run(self, sources: list[Source], known: dict[str, Verdict]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as pool:
            verdicts = pool.map(lambda source: _runner(source, self.settings, self.timeout), sources)
            known.update(zip((source.key for source in sources), verdicts, strict=True))
        self._write(known)

    def _settle(self, sources: Sequence[Source], afresh: bool) -> dict[str, Verdict]:
        known = {key: verdict for key, verdict in self._read().items() if not (afresh and verdict.error)}
        pending = [source for source in sources if source.key not in known]
        while pending:
            self._run(pending, known)
            # One may import from tinyflow what another gives, which it can once that one has passed.
            waiting = [source for source in pending if "from 'tinyflow'" in known[source.key].error]
            pending = waiting if any(not known[source.key].error for source in pending) else []
        return known

    def verdicts(self, sources: Sequence[Source], afresh: bool = False) -> list[tuple[Source, Verdict]]:
        """Each plugin with its verdict, from a new trial where none holds. With `afresh`, no failure holds."""
        known = self._read()
        if IN_TRIAL not in os.environ and (afresh or any(source.key not in known for source in sources)):
            try:
                self.settings.home.mkdir(0o700, parents=True, exist_ok=True)
                self.path.parent.mkdir(0o700, exist_ok=True)
                lock = Lock(self.path.with_name("plugins-lock"))
            except OSError:
                known = self._settle(sources, afresh)
            else:
                with closing(lock):
                    lock.acquire(wait=True)
                    known = self._settle(sources, afresh)
        return [(source, known[source.key]) for source in sources if source.key in known]

    def preview(self, sources: Sequence[Source]) -> list[Verdict]:
        """The verdicts that can be had without running the home's code or writing to it. No failure is tried again."""
        stored = self._stored()
        verdicts = []
        for source in sources:
            verdict = stored.get(source.key)
            if verdict and verdict.files_are_unchanged():
                verdicts.append(verdict)
            elif source.package and IN_TRIAL not in os.environ:
                verdicts.append(self._try_in_empty_home(source))
        return verdicts

    def _try_in_empty_home(self, source: Source) -> Verdict:
        """A plugin's import may read a variable or another plugin, which would open the real home."""
        import tempfile

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            return _runner(source, Settings(home, state=home), self.timeout)
