"""How much memory there is, and how much a process has used. Sizes are bytes."""

import ctypes
import re
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

GB = 10**9
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_SHARED_MEMORY, _ENOUGH_FOR_NCCL = Path("/dev/shm"), 512 << 20
# How MXNet, PyTorch, cuDNN, cuBLAS and C++ say that a batch is too large. A search for a convolution's
# algorithm fails when none has room to work, and MXNet cannot index a tensor past 2^31 elements.
EXHAUSTED = re.compile(
    r"out of memory|Failed to allocate|bad_alloc|(Cannot|can't) allocate memory|ALLOC(ATION)?_FAILED"
    r"|Failed to find any \w+ convolution algorithm|unable to find (an engine|a valid cuDNN algorithm)"
    r"|larger than 2\^31 elements",
    re.IGNORECASE,
)
# For each version of cgroups: its mount, the controller's name in /proc, and the file of the limit
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "", "memory.max"),
    (Path("/sys/fs/cgroup/memory"), "memory", "memory.limit_in_bytes"),
)


def free_memory() -> int:
    """Say what this process can still take without swapping, within its container's limits and its own."""
    rooms = [_field("meminfo", "MemAvailable"), *_room_in_cgroups()]
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        rooms.append(limit - _field("self/status", "VmSize"))
    return max(0, min(rooms))


def free_swap() -> int:
    return _field("meminfo", "SwapFree")


def lack_of_shared_memory() -> str | None:
    """Say so if /dev/shm is too small for NCCL, as it is by default in a container."""
    size = shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else 0
    if size >= _ENOUGH_FOR_NCCL:
        return None
    return (
        f"/dev/shm holds {size >> 20} MB, and NCCL needs more to join GPUs. Start the container with "
        "--shm-size=1g, or in Kubernetes mount an emptyDir with medium: Memory there."
    )


def resident_memory(pid: int | str = "self") -> int:
    return _field(f"{pid}/status", "VmRSS")


def peak_memory() -> int:
    """Give the most that this process has held.

    getrusage's peak starts at that of the parent process, so it is only the fallback.
    """
    return _field("self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _field(file: str, name: str) -> int:
    """Read a size from a file in /proc. It is 0 if it is absent, as for a process that has ended."""
    return int(_search(file, rf"^{name}:\s*(\d+) kB", default="0")) * 1024


def _search(file: str, pattern: str, default: str) -> str:
    """Give what the pattern's group first matches in a file in /proc."""
    with suppress(OSError):
        found = re.search(pattern, Path("/proc", file).read_text(), re.MULTILINE)
        if found:
            return found[1]
    return default


def _room_in_cgroups() -> Iterator[int]:
    """Give what is free within each container's limit. The page cache counts as room, since it gives way."""
    for mount, controller, limit_file in _CGROUPS:
        own = Path(_search("self/cgroup", rf"^\d+:{controller}:/(.*)", default="."))
        for folder in (mount / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such file, or "max"
                used = re.findall(r"^(?:anon|total_rss) (\d+)", (folder / "memory.stat").read_text(), re.M)
                yield int((folder / limit_file).read_text()) - sum(map(int, used))


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keep freed memory for reuse.

    glibc hands each large block back to the kernel, and each step asks for it again. Faulting the pages in
    again takes up to a sixth of the time.
    """
    library = ctypes.CDLL(None)
    library.mallopt(_M_MMAP_MAX, 0)
    library.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        library.mallopt(_M_MMAP_MAX, 65536)
        library.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        library.malloc_trim(0)
