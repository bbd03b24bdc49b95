"""What a fork inherits wrongly, or not at all: threads, descriptors, and the state of random generators."""

from __future__ import annotations

import gc
import itertools
import os
import random
import sys
import threading
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

# Compiled code can read a file or the network without Python's knowing. That of these packages leaves it to Python.
_QUIET_PACKAGES = frozenset(
    """PIL _cffi_backend _time_machine aiohttp bcrypt bottleneck chardet charset_normalizer contourpy cryptography
    fontTools frozenlist greenlet kiwisolver markupsafe matplotlib msgspec multidict numexpr numpy orjson pandas
    pendulum playhouse propcache psutil pyarrow pydantic_core regex rpds scipy simplejson sklearn sqlalchemy ujson
    wrapt yaml yarl""".split()
)
# They seed a generator in compiled code, where that cannot be seen, so all forks would draw the same numbers.
NEVER_FORKED = ("torch", "tensorflow", "jax", "mxnet", "paddle")
# They restart their threads in a fork, or can do without them.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class _Examined:
    count = 0  # Of `sys.modules`, in its order.
    opaque: str | None = None


def prepare() -> None:
    os.register_at_fork(after_in_child=_reseed_numpy)


def _reseed_numpy() -> None:
    """Python seeds `random` anew in a fork. numpy does not. A seed that the user chose is kept."""
    numpy = sys.modules.get("numpy.random")
    if numpy and hasattr(numpy, "set_bit_generator") and _seed_of_numpy() is not None:
        numpy.set_bit_generator(numpy.MT19937())


def _seed_of_numpy() -> object:
    return getattr(sys.modules["numpy.random"].get_bit_generator(), "seed_seq", None)


def has_used_numpy_random() -> bool:
    """Whether numpy's shared generator has been seeded or drawn from."""
    numpy = sys.modules.get("numpy.random")
    if not numpy:
        return False
    if not hasattr(numpy, "set_bit_generator") or _seed_of_numpy() is None:
        return True
    now, untouched = numpy.get_bit_generator().state, numpy.MT19937(_seed_of_numpy()).state
    return bool(
        now["state"]["pos"] != untouched["state"]["pos"] or any(now["state"]["key"] != untouched["state"]["key"])
    )


def has_own_generator() -> bool:
    """Whether a random generator is alive that nothing seeds anew in a fork."""
    kinds: tuple[type, ...] = (random.Random,)
    reseeded = [random.random.__self__]  # type: ignore[attr-defined]
    numpy = sys.modules.get("numpy.random")
    if numpy:
        kinds += (numpy.Generator, numpy.RandomState)
        reseeded.append(numpy.rand.__self__)
    objects = gc.get_objects()
    reseeded += [one.rng for one in objects if type(one).__name__ == "_RandomNameSequence"]  # Those of tempfile.
    generators = (one for one in objects if issubclass(type(one), kinds))
    return any(one not in reseeded and not isinstance(one, random.SystemRandom) for one in generators)


def open_descriptors() -> set[str]:
    return set(os.listdir("/dev/fd"))


def has_threads() -> bool:
    """Whether a thread is running that a fork would lack and might wait for, such as OpenMP's."""
    if threading.active_count() > 1:
        return True
    if not _native_threads():
        return False
    pid = os.fork()
    if not pid:  # Libraries that can be forked, such as OpenBLAS, stop their threads when that happens.
        os._exit(0)
    os.waitpid(pid, 0)
    return bool(_native_threads())


def _native_threads() -> list[str]:
    names = []
    with suppress(OSError):  # Only Linux forks without starting a new interpreter.
        for thread in os.listdir("/proc/self/task"):
            if int(thread) != os.getpid():
                with suppress(OSError):
                    names.append(Path(f"/proc/self/task/{thread}/comm").read_text().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]


def trust_imported_modules() -> None:
    """Call this before any of the user's libraries is imported."""
    _Examined.count = _Examined.count or len(sys.modules)


def opaque_package() -> str | None:
    """A package that has been imported, whose compiled code may read things unseen."""
    new = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - _Examined.count)))
    _Examined.count = len(sys.modules)
    for name in new:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package in _QUIET_PACKAGES:
            continue
        file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        # A compiled module may also register itself under a bare name, so its folder says whose it is.
        owner = file.rpartition("-packages/")[2].partition("/")[0]
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and owner not in _QUIET_PACKAGES and "__mypyc" not in name:
            _Examined.opaque = _Examined.opaque or package
    return _Examined.opaque
