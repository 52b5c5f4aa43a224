"""How much more memory this process may take."""

import re
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER = Path("/sys/fs/cgroup")


def free_host_memory() -> int | None:
    """In bytes, under the machine's, a container's and the process's limit. None but on Linux."""
    if sys.platform != "linux":
        return None
    import resource

    free = [1024 * _field(Path("/proc/meminfo"), "MemAvailable:")]
    with suppress(OSError, ValueError):  # there is no limit, or it is "max"
        used = _field(_CONTAINER / "memory.stat", "anon")
        free.append(int((_CONTAINER / "memory.max").read_text()) - used)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        free.append(limit - 1024 * _field(Path("/proc/self/status"), "VmSize:"))
    return max(0, min(free))


def _field(path: Path, name: str) -> int:
    [number] = re.findall(rf"(?m)^{name}\s+(\d+)", path.read_text())
    return int(number)
