"""What this machine offers, and where on it results last."""

import ctypes
import importlib.metadata
import json
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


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


def in_ray_job() -> bool:
    """Whether Ray's Jobs server started this process, or one of its ancestors."""
    return _JOB_CONFIG in os.environ


def in_temporary_copy(path: Path) -> bool:
    """Whether the path lies in Ray's copy of an uploaded `working_dir`, which Ray will delete."""
    copy = _ray_working_dir()
    return copy is not None and path.resolve().is_relative_to(copy.resolve())


def persistent_path(path: str | Path) -> Path:
    """The absolute path for a result. In such a copy, relative means under ~/ensemblage."""
    base = Path.home() / "ensemblage" if in_temporary_copy(Path.cwd()) else Path.cwd()
    return (base / Path(path).expanduser()).resolve()


def _ray_working_dir() -> Path | None:
    runtime_env, ray = {}, sys.modules.get("ray")
    if in_ray_job():
        runtime_env = json.loads(os.environ[_JOB_CONFIG]).get("runtime_env", {})
    elif ray and ray.is_initialized() and "RAY_JOB_ID" in os.environ:  # In a task or an actor.
        runtime_env = ray.get_runtime_context().runtime_env
    if (runtime_env.get("working_dir") or "local:").startswith("local:"):
        return None
    if not in_ray_job():
        search_path = os.environ["PYTHONPATH"].split(os.pathsep)
        return Path(search_path[len(runtime_env.get("py_modules") or ())])
    import psutil

    # The entrypoint may change folder and search path, but what started it stays in the copy.
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if _JOB_CONFIG not in parent.environ():
                return Path(parent.cwd())
    return Path.cwd()


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
