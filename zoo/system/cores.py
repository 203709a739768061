"""How many processors there are to compute and to decode on, and what they can do."""

import os
from pathlib import Path


def usable_cores() -> int:
    """Count the cores to compute on: OMP_NUM_THREADS, else the physical cores within any CPU quota."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return _count(only_physical=True)


def usable_processors() -> int:
    """Count the logical processors that this process may use, within any CPU quota."""
    return _count(only_physical=False)


def _count(only_physical: bool) -> int:
    import joblib  # Imported late: it takes longer than the rest of `import zoo`.

    return joblib.cpu_count(only_physical_cores=only_physical)


def processor_flags() -> set[str]:
    """Give the words of /proc/cpuinfo, which name the instruction sets."""
    return set(Path("/proc/cpuinfo").read_text().split())
