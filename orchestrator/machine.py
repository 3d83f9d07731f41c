"""What this machine offers."""

import ctypes
import importlib.metadata
import os
import platform
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def available_cpus(cgroup: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # A container sees its own group as the root; under a scheduler it lies further down.
    own = Path()
    with suppress(OSError):
        own = Path(membership.read_text().partition("0::/")[2].partition("\n")[0])
    limits = [[group / "cpu.max"] for group in (own, *own.parents)]
    for files in (*limits, [Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def keep_freed_memory() -> None:
    """glibc returns a step's activations to the kernel, and the next step faults them in again.

    This cannot be undone, so it is for our own processes only.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 512 << 20)
        mallopt(mmap_threshold, 32 << 20)


def in_temporary_copy(path: Path) -> bool:
    """Whether the path lies in Ray's copy of a job's folder, which ends with the job."""
    return {"runtime_resources", "working_dir_files"} <= set(path.resolve().parts)


def lasting(path: str | Path) -> Path:
    """The absolute path for a result. Inside a Ray job, relative means under ~/ensemblage."""
    base = Path.home() / "ensemblage" if in_temporary_copy(Path.cwd()) else Path.cwd()
    return (base / Path(path).expanduser()).resolve()


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
