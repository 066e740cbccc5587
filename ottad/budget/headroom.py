"""How much more memory this process may take."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_FILES = {  # controller: folder, limits, use, and the statistic for cache that the kernel can reclaim
    "": ("", ("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


def cgroup_headroom(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """The least that this process's cgroup, or any above it, has left."""
    headroom = math.inf
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controller, place = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limits, usage, cache = _CGROUP_FILES[controller]
        relative = Path(place.lstrip("/"))
        for folder in (root / mount / part for part in (relative, *relative.parents)):
            with suppress(OSError):
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                values = [(folder / name).read_text().strip() for name in limits]
                headroom = min([headroom, *(int(value) - used for value in values if value != "max")])
    return headroom


def system_headroom() -> float:
    return min(psutil.virtual_memory().available, cgroup_headroom())
