"""The host's memory as Linux reports it, within a container's limit."""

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


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> Memory:
    system, process = _numbers(Path("/proc/meminfo")), _numbers(Path("/proc/self/status"))
    total, free = system["MemTotal"] * 1024, system["MemAvailable"] * 1024
    for limit_file, usage_file, statistics, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
            limit = int((cgroup / limit_file).read_text())
            used = int((cgroup / usage_file).read_text())
            used -= _numbers(cgroup / statistics).get(reclaimable, 0)
            total, free = min(total, limit), min(free, max(limit - used, 0))
    held = process["VmRSS"] * 1024
    return Memory(total, free, held, transient=max(process.get("VmHWM", 0) * 1024 - held, 0))


def reset_host_peak() -> None:
    with suppress(OSError):  # where a sandbox forbids it, the older peak only errs on the safe side
        Path("/proc/self/clear_refs").write_text("5")


def _numbers(path: Path) -> dict[str, int]:
    lines = (line.split() for line in path.read_text().splitlines())
    return {w[0].rstrip(":"): int(w[1]) for w in lines if len(w) > 1 and w[1].isdigit()}
