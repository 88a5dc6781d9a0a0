"""Measures the host's memory as Linux reports it, and tunes glibc's allocator."""

import ctypes
from contextlib import suppress
from pathlib import Path

from ascend_overlay.devices.interface import Memory

# Limit, usage, statistics and the name of reclaimable page cache, for cgroup v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)
# glibc's M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at the most that it takes.
_MALLOC_OPTIONS = {-1: 2**28, -3: 2**25}


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> Memory:
    """Return the host's memory, within a container's limit, and this process's use of it."""
    system = _numbers(Path("/proc/meminfo"))
    process = _numbers(Path("/proc/self/status"))
    total = system["MemTotal"] * 1024
    free = system["MemAvailable"] * 1024
    for limit_file, usage_file, statistics, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
            limit = int((cgroup / limit_file).read_text())
            used = int((cgroup / usage_file).read_text())
            used -= _numbers(cgroup / statistics).get(reclaimable, 0)
            total = min(total, limit)
            free = min(free, max(limit - used, 0))
    held = process["VmRSS"] * 1024
    peak = process.get("VmHWM", 0) * 1024
    return Memory(total=total, free=free, held=held, transient=max(peak - held, 0))


def reset_host_peak() -> None:
    """Reset Linux's record of this process's peak resident memory."""
    with suppress(OSError):  # where a sandbox forbids it, the older peak only errs on the safe side
        Path("/proc/self/clear_refs").write_text("5")


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    Otherwise each layer's large temporaries go back to the system, and fault in page by page.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)


def return_freed_memory() -> None:
    """Tell glibc to hand what it has kept back to the system."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _numbers(path: Path) -> dict[str, int]:
    """Parse a file whose lines each hold a name and a number, such as /proc/meminfo."""
    lines = (line.split() for line in path.read_text().splitlines())
    return {w[0].rstrip(":"): int(w[1]) for w in lines if len(w) > 1 and w[1].isdigit()}
