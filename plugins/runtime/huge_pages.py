"""Makes a large process cheap to fork, on Linux.

A fork copies, and an exit tears down, an entry for each 4 KiB of memory, or just one for each huge page of 2 MiB.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_WORTH_IT = 48 << 20  # Bytes of its own. Below that, a fork writes to nearly every huge page, and so splits it again.
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")  # The advice itself would override it.


def _own_memory() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        resident, of_files = map(int, file.read().split()[1:3])
    return (resident - of_files) * os.sysconf("SC_PAGESIZE")


def _filled_regions() -> list[tuple[int, int]]:
    """The start and size of each private, writable mapping of no file that is mostly in use."""
    regions: list[tuple[int, int]] = []
    with open("/proc/self/smaps", errors="replace") as lines:
        for words in map(str.split, lines):
            if not words[0].endswith(":"):
                start, end = (int(address, 16) for address in words[0].split("-"))
                is_own = words[1] == "rw-p" and words[5:] in ([], ["[heap]"])
            elif words[0] == "Anonymous:" and is_own and int(words[1]) << 10 > 0.9 * (end - start):
                regions.append((start, end - start))
    return regions


def use_huge_pages() -> None:
    """It is only advice: a kernel before 6.1, or one that has no huge page to spare, leaves the memory as it is."""
    with suppress(OSError, ImportError):
        if _own_memory() < _WORTH_IT or "[never]" in _SETTING.read_text():
            return
        import ctypes

        for start, size in _filled_regions():
            if size >= _HUGE_PAGE:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
