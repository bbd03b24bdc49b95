"""Trying plugins in child processes, and remembering how that went until their files change."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from types import MappingProxyType
from typing import Any, NamedTuple

import tinyflow
from tinyflow import EngineClient, Lock, Settings
from tinyflow_plugins.loader.sources import Source

IN_TRIAL = "TINYFLOW_PLUGIN_TRIAL"  # Set in the child, so that it starts no trials of its own.
# A failure may have a cause that no file shows, so it is tried again after a while.
_RETRY_SECONDS = 60
_RETRY_HUNG_SECONDS = 600

Signatures = dict[str, list[int] | None]  # By path: a file's time, size and inode, or None if it is missing.


def _signatures(paths: Iterable[str]) -> Signatures:
    signatures: Signatures = {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            signatures[path] = None
        else:
            signatures[path] = [status.st_mtime_ns, status.st_size, status.st_ino]
    return signatures


class TrialRequest(NamedTuple):
    """What the child process reads from its standard input."""

    source: dict[str, str]  # The arguments of `Source`.
    settings_arguments: Sequence[str]
    module_path: list[str]
    timeout: float


class Implementation(NamedTuple):
    """Where a plugin implements a plugin hook."""

    part: int  # An index into what `importing.load` gives.
    attribute: str
    hook: str
    options: dict[str, Any]  # Those of `@hookimpl`.

    @property
    def is_wrapper(self) -> bool:
        return bool(self.options.get("wrapper") or self.options.get("hookwrapper"))


class Verdict(NamedTuple):
    """What a trial found."""

    signatures: Signatures  # Of the files that the verdict depends on.
    timeout: float
    tried_at: float
    error: str = ""  # Why the plugin does not load, worded to follow "It".
    traceback: str = ""
    hangs: bool = False
    lacks_name: bool = False  # It failed to import a name from `tinyflow`.
    uses_airflow: bool = False
    hooks: Sequence[Implementation] = ()
    gives: Mapping[str, Mapping[str, str]] = MappingProxyType({})  # By kind and name: a class's path, or else "".
    command_help: Mapping[str, str] = MappingProxyType({})
    problems: Sequence[str] = ()  # The mistakes of a plugin that does load.
    ignored: Sequence[str] = ()  # The parts of an Airflow plugin that tinyflow has no use for.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Verdict:
        verdict = cls(**fields)
        return verdict._replace(hooks=[Implementation(*values) for values in verdict.hooks])

    def files_are_unchanged(self) -> bool:
        return self.signatures == _signatures(self.signatures)

    def is_valid(self, timeout: float) -> bool:
        """Whether the verdict still stands, now that plugins have `timeout` seconds to load."""
        if self.hangs and timeout > self.timeout:
            return False
        return not self._is_due_for_retry() and self.files_are_unchanged()

    def _is_due_for_retry(self) -> bool:
        # Only the user's own process tries again unasked: an import or a task should not wait for it.
        if not self.error or EngineClient.of_process:
            return False
        delay = _RETRY_HUNG_SECONDS if self.hangs else _RETRY_SECONDS
        age = time.time() - self.tried_at
        return age < 0 or age >= delay


def _run_child(request: TrialRequest) -> dict[str, Any]:
    """The report of a child that runs `examine.main`: fields of a verdict, and the `files` that were loaded."""
    import subprocess
    import tempfile

    command = [sys.executable, "-P", "-c", f"from {__package__}.examine import main; main()"]
    with tempfile.TemporaryFile() as report_file:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=report_file, stderr=subprocess.DEVNULL, start_new_session=True
        )
        with child:
            try:
                child.communicate(json.dumps(request._asdict()).encode(), request.timeout)
            except subprocess.TimeoutExpired:
                error = f"takes over {request.timeout:g} s to load, which is the limit in [core] plugin_import_timeout"
                return {"error": error, "hangs": True}
            finally:
                with suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
        report_file.seek(0)
        report = report_file.read()
    if not report:
        return {"error": f"ends its process, with status {child.returncode}, when it is loaded"}
    return dict(json.loads(report))


def _run_trial(source: Source, settings: Settings, timeout: float) -> Verdict:
    # The time of a site-packages folder changes with every install.
    package_folders = [path for path in sys.path if path.endswith("-packages")]
    before = _signatures([source.path, tinyflow.__file__, *package_folders])
    report = _run_child(TrialRequest(vars(source), settings.arguments, sys.path, timeout))
    signatures = _signatures(report.pop("files", ())) | before
    return Verdict.from_json({**report, "signatures": signatures, "timeout": timeout, "tried_at": time.time()})


class Trials:
    """The verdicts of one home, which are stored in its run folder by the keys of their sources."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.path = settings.run_folder / "plugins"
        self.timeout: float = settings.getfloat("core", "plugin_import_timeout", 10)

    def verdicts(self, sources: Sequence[Source], retry_failed: bool = False) -> list[tuple[Source, Verdict]]:
        """Each plugin with its verdict, from a new trial where none is valid or, with `retry_failed`, one failed."""
        known = self._read_valid()
        needs_trials = retry_failed or any(source.key not in known for source in sources)
        if needs_trials and IN_TRIAL not in os.environ:
            known = self._update_under_lock(sources, retry_failed)
        return [(source, known[source.key]) for source in sources if source.key in known]

    def preview(self, sources: Sequence[Source]) -> list[Verdict]:
        """The verdicts that can be had without running the home's code or writing to it. No failure is tried again."""
        stored = self._read()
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
            return _run_trial(source, Settings(home, state=home), self.timeout)

    def _update_under_lock(self, sources: Sequence[Source], retry_failed: bool) -> dict[str, Verdict]:
        """Processes that start together take turns, so that each plugin is tried once."""
        try:
            self.settings.home.mkdir(0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(0o700, exist_ok=True)
            lock = Lock(self.path.with_name("plugins-lock"))
        except OSError:  # The home is read-only.
            return self._update(sources, retry_failed)
        with closing(lock):
            lock.acquire(wait=True)
            return self._update(sources, retry_failed)

    def _update(self, sources: Sequence[Source], retry_failed: bool) -> dict[str, Verdict]:
        known = self._read_valid()
        if retry_failed:
            known = {key: verdict for key, verdict in known.items() if not verdict.error}
        pending = [source for source in sources if source.key not in known]
        while pending:
            known.update(self._try_all(pending))
            self._write(known)
            if all(known[source.key].error for source in pending):
                break
            # One may import from tinyflow what another gives, which it can once that one has passed.
            pending = [source for source in pending if known[source.key].lacks_name]
        return known

    def _try_all(self, sources: Sequence[Source]) -> dict[str, Verdict]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as pool:
            verdicts = pool.map(lambda source: _run_trial(source, self.settings, self.timeout), sources)
            return {source.key: verdict for source, verdict in zip(sources, verdicts, strict=True)}

    def _read(self) -> dict[str, Verdict]:
        try:
            stored = json.loads(self.path.read_bytes())
            return {key: Verdict.from_json(fields) for key, fields in stored.items()}
        except (OSError, ValueError, TypeError):
            return {}

    def _read_valid(self) -> dict[str, Verdict]:
        return {key: verdict for key, verdict in self._read().items() if verdict.is_valid(self.timeout)}

    def _write(self, verdicts: dict[str, Verdict]) -> None:
        text = json.dumps({key: verdict._asdict() for key, verdict in verdicts.items()}, default=dict)
        draft = self.path.with_name("plugins-draft")
        with suppress(OSError):  # Then the next process tries them again.
            draft.write_text(text)
            draft.replace(self.path)
