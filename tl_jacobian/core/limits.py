"""How much memory this process may still take. A container or a cluster job gets far less than the machine has."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tl_jacobian.core.devices import Device

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the files of the limit and of the use, and the names of the page cache's parts.
VERSION_2 = "memory.max", "memory.current", ("active_file", "inactive_file")
VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def free_memory(device: Device = "cpu") -> int:
    """Bytes that a new tensor on this device could take. MPS shares the machine's memory."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *_room_in_control_groups(), *_room_in_address_space()]))


def _room_in_control_groups() -> Iterator[int]:
    """Docker, Kubernetes and Slurm put their limit on the process's group, or on one above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, cache_names = VERSION_1 if controllers else VERSION_2
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / controllers / level for level in (own, *own.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                yield int(limit) - int((folder / use_file).read_text()) + _page_cache(folder, cache_names)


def _page_cache(folder: Path, names: tuple[str, ...]) -> int:
    """It counts as use, but gives way to new tensors. Sandboxes such as gVisor do not report it."""
    statistics = folder / "memory.stat"
    rows = map(str.split, statistics.read_text().splitlines()) if statistics.exists() else ()
    return sum(int(row[1]) for row in rows if row[0] in names)


def _room_in_address_space() -> Iterator[int]:
    """Grid Engine and `ulimit -v` limit this."""
    if psutil.LINUX:
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms
