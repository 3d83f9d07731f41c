"""Joins a Ray cluster, or starts one that stays on this machine and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    chdir,
    contextmanager,
    nullcontext,
)
from pathlib import Path
from typing import Any

from analysis.io.redaction import redact
from orchestrator.cluster.watchdog import watchdog
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import ConfigError
from orchestrator.machine import available_cpus

REAL_HOME = "ENSEMBLAGE_REAL_HOME"
# Ray reads some of these on import, so they are set before it.
_DEFAULTS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # A worker answers no health check during a call, which may be long. cluster.timeout applies.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "1e9",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# An embedded Ray has no dashboard to feed, and its polling takes time from the workers' cores.
_LESS_POLLING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even with statistics off Ray posts once; a word that is no URL fails before any socket opens.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# A socket's path may have 107 bytes, and Ray appends about 70 to its folder.
_LONGEST_TEMPORARY_FOLDER = 22
_TOKEN = secrets.token_hex(32)


def is_embedded(cluster: ClusterSettings) -> bool:
    """Whether `ray_session` would start a Ray of its own."""
    running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not running and (cluster.address or os.environ.get("RAY_ADDRESS") or "local") == "local"


def started_here() -> bool:
    """Whether the Ray in use is an embedded one."""
    return REAL_HOME in os.environ


def restore_home() -> None:
    """Gives a process of the embedded Ray the user's home folder back, with its caches."""
    if started_here():
        os.environ["HOME"] = os.environ[REAL_HOME]


@contextmanager
def ray_session(
    cluster: ClusterSettings, verbose: bool = False, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Uses the Ray that this process has already joined, if any, and then leaves it running.

    `meanwhile` is called before the block, while an embedded Ray starts. It must not start one.
    """
    wanted = _DEFAULTS | (_LESS_POLLING if is_embedded(cluster) and not verbose else {})
    defaults = {name: os.environ.get(name, value) for name, value in wanted.items()}
    with environment(defaults), warnings.catch_warnings():
        if not verbose:
            warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        if is_embedded(cluster):
            with _embedded(verbose, meanwhile), _quiet(verbose):
                yield
            return
        meanwhile()
        import ray

        if ray.is_initialized():
            yield
            return
        address = cluster.address or os.environ["RAY_ADDRESS"]
        _check_address(address)
        try:
            # Workers search the folder that Ray starts in first, where a user's own
            # analysis.py or members.py would hide our packages.
            with tempfile.TemporaryDirectory() as empty, chdir(empty):
                _init(verbose, address=address)
                _unpack_on_this_host()
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"Cannot join the Ray cluster at {address}: {cause}") from None
        try:
            with _quiet(verbose):
                yield
        finally:
            ray.shutdown()


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _embedded(verbose: bool, meanwhile: Callable[[], None]) -> Iterator[None]:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
    # Without this file in its home, a Ray head asks cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    # Ray keeps the first token it reads, so every session of this process uses the same one.
    token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
    home, working_folder = str(Path.home()), Path.cwd()
    errors: list[BaseException] = []

    def while_starting() -> None:
        try:
            with environment({"HOME": home}), chdir(working_folder):
                meanwhile()
        except BaseException as error:  # A Ray that is half started cannot be shut down.
            errors.append(error)

    with (
        watchdog(folder, keep_folder=verbose) as watched,
        environment(_LOOPBACK_ONLY | token | {REAL_HOME: home}),
    ):
        import ray
        import torch

        from orchestrator.cluster.ray_internals import lean_start, loopback_only

        # Ray would also count GPUs that are not CUDA's.
        resources = {"num_cpus": available_cpus(), "num_gpus": torch.cuda.device_count()}
        try:
            with (
                loopback_only(),
                lean_start(while_starting, shows_logs=verbose),
                environment(private | watched),
                chdir(folder),
            ):
                _init(verbose, address="local", include_dashboard=False, **resources)
            if errors:
                raise errors[0]
            yield
        finally:
            ray.shutdown()


def _init(verbose: bool, **options: Any) -> None:
    import ray

    level = logging.INFO if verbose else logging.CRITICAL
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=level, log_to_driver=verbose, **options)
    for name in ("ray", "ray.train", "ray.tune", "ray.data"):
        logging.getLogger(name).setLevel(level)
    # Ray installs a handler that would exit before the last checkpoint is written.
    if threading.current_thread() is threading.main_thread() and handler is not None:
        signal.signal(signal.SIGTERM, handler)


def _quiet(verbose: bool) -> AbstractContextManager[None]:
    from orchestrator.cluster.ray_internals import hiding_error_notices

    return nullcontext() if verbose else hiding_error_notices()


def _unpack_on_this_host() -> None:
    """Nodes on one machine share a job's folder, and each deletes it to unpack it anew.

    Better now, while this process stands outside it, than in the middle of the run.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    context = ray.get_runtime_context()
    if not context.runtime_env.get("working_dir"):
        return
    nothing: Any = ray.remote(num_cpus=0)(lambda: None)
    for node in ray.nodes():
        is_on_this_host = node["Alive"] and node["NodeManagerHostname"] == socket.gethostname()
        if is_on_this_host and node["NodeID"] != context.get_node_id():
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ray.wait([nothing.options(scheduling_strategy=there).remote()], timeout=120)


def _check_address(address: str) -> None:
    """Ray itself retries an address that nobody answers at for minutes."""
    if "://" in address:
        raise ConfigError(
            f"{redact(address)} (cluster.address or RAY_ADDRESS) is not a head's HOST:PORT. To "
            "train on that cluster, use ensemblage submit; on this machine, set "
            "cluster.address=local."
        )
    host, _, port = address.rpartition(":")
    if host and port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"No Ray head answers at {address}: {error}.") from None
