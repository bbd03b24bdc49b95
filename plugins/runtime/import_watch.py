"""Watches the import of a DAG, to learn whether a fork of it is as good as a fresh import, and for how long.

It fails closed: an audit event that is not known to be harmless is a doubt, and then each try imports for itself.
"""

from __future__ import annotations

import functools
import opcode
import os
import random
import re
import stat
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, ClassVar, Literal

import tinyflow
import tinyflow_plugins
from tinyflow import ImportFindings, file_signature
from tinyflow_plugins.runtime import forking

Author = Literal["user", "library", "python", "tinyflow"]

_HARMLESS_EVENTS = frozenset(
    """array.__new__ builtins.id code.__new__ compile fnmatch.translate function.__new__ gc.get_objects
    gc.get_referents gc.get_referrers glob.glob glob.glob/2 import marshal.dumps marshal.load marshal.loads
    object.__delattr__ object.__getattr__ object.__setattr__ os.fwalk os.walk
    pathlib.Path.glob pathlib.Path.rglob pathlib.Path.walk pickle.find_class socket.gethostname sys._getframe
    sys._getframemodulename sys.addaudithook time.sleep""".split()
)
_SETTING_UP = ("os.chdir", "os.putenv", "os.unsetenv")
# What a library must not make for all forks at once.
_OWN_RESOURCES = ("tempfile.mkdtemp", "tempfile.mkstemp", "socket.connect")
_READS = ("open", "os.listdir", "os.scandir")
# These raise no audit event, so they are wrapped for as long as the import lasts.
_LOOKS = ((os, "stat"), (os, "lstat"), (os, "access"), (os, "readlink"))
_UNIQUE_VALUES = ((os, "urandom"), (os, "getrandom"), (os, "getpid"), (random, "_urandom"), (uuid, "uuid1"))
_OTHER_CHANGING_VALUES = ((os, "statvfs"), (os, "getloadavg"))
# They are harmless behind pandas. Called directly, their compiled code reads files unseen.
_READ_BY_THEMSELVES = frozenset(("pyarrow",))

_PYTHON = os.path.dirname(os.__file__) + os.sep
_PLUGINS = tinyflow_plugins.__path__[0] + os.sep
# Connection hooks and secrets backends read on the DAG's behalf, so what they do counts.
_FOR_THE_USER = (os.path.join(tinyflow.bundled_modules()[1].__path__[0], ""), f"{_PLUGINS}connections/backends.py")
# What a library reads here while it is imported belongs to the machine, and is not its settings.
_OF_THE_MACHINE = re.compile(
    r"^/(usr|lib\w*|proc|sys|dev|System)/|^/etc/(ssl|localtime|timezone|mime|os-release|debian_version)|/\.cache/"
)
# Code that uses these names may change what a later import does.
_CHANGES_IMPORTS = frozenset(("modules", "meta_path", "path_hooks", "patch", "patch_all", "monkey_patch"))
_ACTIONS = frozenset(
    number
    for name, number in opcode.opmap.items()
    if name.startswith(("CALL", "STORE_ATTR", "STORE_SUBSCR"))
    if "INTRINSIC" not in name
)
_CHANGED_LATELY = [0, 0, 0]  # No file has this signature.


@functools.cache
def author_of(path: str) -> Author:
    if path.startswith(_FOR_THE_USER):
        return "python"
    if path == tinyflow.__file__ or path.startswith(_PLUGINS):
        return "tinyflow"
    if "-packages/" in path:
        return "library"
    return "python" if path.startswith((_PYTHON, "<")) else "user"


def importing_file(frame: FrameType | None) -> str:
    """The file whose top level is running, directly or through calls. Code that is made by `exec` has none."""
    while frame:
        code = frame.f_code
        if code.co_name == "<module>" and not code.co_filename.startswith("<"):
            return code.co_filename
        frame = frame.f_back
    return "<none>"


def _is_for_the_user(frame: FrameType | None) -> bool:
    """False for what a library does in order to be imported, and for our own reading of settings and the like."""
    through_library = False
    while frame:
        path = frame.f_code.co_filename
        if path.startswith("<frozen importlib") and frame.f_code.co_name != "get_data":  # pkgutil calls that too.
            return False
        if author_of(path) == "user":
            return True
        if author_of(path) == "tinyflow":
            return through_library  # Such as an installed plugin that we ask for a Variable.
        through_library |= author_of(path) == "library"
        frame = frame.f_back
    return False


def _has_acted(frame: FrameType | None) -> bool:
    """Whether the user's modules that are being imported have so far done more than import and define things."""
    while frame:
        code = frame.f_code
        is_users_module = code.co_name == "<module>" and author_of(code.co_filename) == "user"
        if is_users_module and not _ACTIONS.isdisjoint(code.co_code[: frame.f_lasti : 2]):
            return True
        frame = frame.f_back
    return False


class Spy:
    """Tells `on_event` of each audit event, and of each call of the functions above, until `stop`."""

    current: ClassVar[Spy | None] = None
    _is_hooked: ClassVar[bool] = False

    def __init__(self) -> None:
        self._descriptors = forking.open_descriptors()
        self._has_seeded = self._has_resource = self._has_unique_value = False
        self._originals: list[tuple[Any, str, Any]] = []
        for owner, name in (*_LOOKS, *_UNIQUE_VALUES, *_OTHER_CHANGING_VALUES, (random.Random, "seed")):
            if hasattr(owner, name):
                self._originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, _wrapped(name, getattr(owner, name)))
        if not Spy._is_hooked:  # An audit hook cannot be removed.
            Spy._is_hooked = True
            sys.addaudithook(_hear)
        Spy.current = self

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Take in an event that comes from a library's own import."""
        self._has_seeded |= event in ("seed", "_urandom") and not is_seeded(event, arguments)
        self._has_resource |= event in _OWN_RESOURCES
        is_token = event == "_urandom" and frame.f_code.co_name == "randbytes"
        if (event in ("urandom", "uuid1") or is_token) and author_of(importing_file(frame)) == "library":
            self._has_unique_value = True
        is_read = event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_CREAT
        if is_read and author_of(importing_file(frame)) == "library":
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if author_of(path) == "user" and not _OF_THE_MACHINE.search(path) and os.path.isfile(path):
                self.on_library_settings(path)

    def on_library_settings(self, path: str) -> None:
        """A library has read a file that is not its own while it was imported."""
        raise NotImplementedError

    def fork_hazard(self) -> str | None:
        """What has been left behind, by anyone, that forks would trip over."""
        if self._has_resource or forking.open_descriptors() - self._descriptors:
            return "it leaves a file, a folder or a connection of its own"
        if self._has_unique_value:
            return "a library makes a unique value when it is imported"
        is_seeded_unseen = any(package in sys.modules for package in forking.NEVER_FORKED)
        if is_seeded_unseen or forking.has_used_numpy_random() or (self._has_seeded and forking.has_own_generator()):
            return "it leaves a random generator"
        return "it leaves threads running" if forking.has_threads() else None

    def stop(self) -> None:
        Spy.current = None
        for owner, name, original in self._originals:
            if getattr(owner, name) is _wrapped(name, original):  # Or the import has put its own there.
                setattr(owner, name, original)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    spy = Spy.current
    if spy and event not in _HARMLESS_EVENTS:
        Spy.current = None  # What it does with the event is not to be heard.
        try:
            caller = sys._getframe().f_back
            if caller and caller.f_code.co_filename == __file__:
                caller = caller.f_back
            if caller:
                spy.on_event(event, arguments, caller)
        finally:
            Spy.current = spy


@functools.cache
def _wrapped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        _hear(name, arguments)
        return function(*arguments, **options)

    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if function in abilities:  # Modules that are imported meanwhile ask these what the system can do.
            abilities.add(call)
    return call


def is_seeded(event: str, arguments: tuple[Any, ...]) -> bool:
    """Whether this gives a generator a seed of the caller's choosing, which any import would give it too."""
    return event == "seed" and len(arguments) > 1 and arguments[1] is not None


class ImportWatch(Spy):
    def __init__(self) -> None:
        forking.trust_imported_modules()
        self._doubt: str | None = None
        self._files: dict[str, list[int] | None] = {}
        self._folders: set[str] = set()
        self._library_files: dict[str, bool] = {}  # Each with whether it can be imported ahead.
        self._has_user_code = False
        self._opaque: str | None = None
        self._has_set_up = False  # The user's code has changed what a library finds when it is imported.
        self._streams = sys.stdout, sys.stderr
        self._module_path = tuple(os.path.join(os.path.abspath(folder), "") for folder in sys.path)
        self._randomness = random.getstate()
        super().__init__()

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "exec":
            self._on_exec(arguments[0], frame)
        elif is_seeded(event, arguments) or not _is_for_the_user(frame):
            super().on_event(event, arguments, frame)
        elif event in _SETTING_UP:
            self._has_set_up = True
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            self._doubt = self._doubt or "it writes to a file"
        elif event in _READS or (os, event) in _LOOKS:
            self._on_read(event, arguments[0] if arguments else None)
            if event == "os.scandir" and author_of(frame.f_code.co_filename) == "user":
                self._on_scan(arguments[0])
        elif not (event == "getpid" and frame.f_globals.get("__name__") == "logging"):
            self._doubt = self._doubt or f"it calls {event}"

    def _on_read(self, event: str, target: Any) -> None:
        if isinstance(target, int):
            return  # It was seen when it was opened.
        path = os.path.abspath(os.fsdecode("." if target is None else target))
        mode = 0
        if os.path.exists(path):
            mode = os.stat(path).st_mode
        if path.startswith(("/proc/", "/sys/")) or not (not mode or stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            self._doubt = self._doubt or "it reads a device or a pipe"
        elif stat.S_ISDIR(mode) and event not in _READS:
            self._folders.add(path)
        else:
            self._note_file(path)

    def _on_scan(self, folder: Any) -> None:
        """The entries that `os.scandir` gives tell their sizes and times unseen."""
        with suppress(OSError, TypeError):
            for entry in list(os.scandir(folder)):
                self._note_file(os.path.abspath(os.fsdecode(entry.path)))

    def on_library_settings(self, path: str) -> None:
        self._note_file(path)

    def _note_file(self, path: str) -> None:
        signature = file_signature(path)
        if signature and abs(time.time_ns() - signature[0]) < 20_000_000:  # It could change again at the same time.
            signature = _CHANGED_LATELY
        self._files.setdefault(path, signature)

    def _on_exec(self, code: Any, frame: FrameType) -> None:
        path = getattr(code, "co_filename", "<string>")
        author = author_of(path)
        is_direct = author in ("user", "library") and author_of(importing_file(frame)) != "library"
        if author == "user":
            self._on_user_code(code, frame)
        elif author == "library" and is_direct:
            self._on_library(path, frame)
        is_shadow = (
            not path.startswith(self._module_path) if author == "library" else author == "user" and not is_direct
        )
        if is_shadow and self._library_files:  # Without this file's `sys.path`, the library would find other modules.
            self._library_files[next(reversed(self._library_files))] = False
            self._has_set_up = True

    def _on_user_code(self, code: CodeType, frame: FrameType) -> None:
        self._has_user_code = True
        names = {name.partition(".")[0] for name in code.co_names}
        self._opaque = self._opaque or min(names & _READ_BY_THEMSELVES, default=None)
        self._has_set_up |= not names.isdisjoint(_CHANGES_IMPORTS)
        if frame.f_code.co_filename.startswith("<frozen importlib"):  # The DAG's own source is the run's to keep.
            self._note_file(code.co_filename)

    def _on_library(self, path: str, frame: FrameType) -> None:
        """One that is imported after `os.environ["OMP_NUM_THREADS"] = "1"`, say, must not be imported ahead of that."""
        is_disturbed = self._has_set_up or self._streams != (sys.stdout, sys.stderr) or _has_acted(frame)
        self._library_files[path] = not is_disturbed

    def finish(self) -> ImportFindings:
        self.stop()
        libraries = self._libraries()
        ahead = [name for name, can_be_ahead in libraries.items() if can_be_ahead]
        doubt = self._doubt or self.fork_hazard() or self._unseen()
        return ImportFindings(doubt, ahead, self._files, sorted(self._folders))

    def _libraries(self) -> dict[str, bool]:
        if not self._library_files:
            return {}
        modules = ((name, getattr(module, "__dict__", {})) for name, module in list(sys.modules.items()))
        names = {facts.get("__file__"): name for name, facts in modules if facts.get("__name__") == name}
        return {names[path]: ahead for path, ahead in self._library_files.items() if path in names}

    def _unseen(self) -> str | None:
        if random.getstate() != self._randomness:
            return "it uses a random generator"
        opaque = forking.opaque_package() or self._opaque
        if opaque and self._has_user_code:
            return f"what the compiled code of {opaque} reads cannot be seen"
        return None
