"""What the driver runs in each Ray Train worker: `fetch` and `build` once, then `execute`."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch

from analysis.io.errors import InputError
from orchestrator.cluster.parameter_server import ServerAddress
from orchestrator.cluster.ports import unreachable
from orchestrator.cluster.process_group import Rendezvous
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef
from orchestrator.errors import RunError
from orchestrator.machine import keep_freed_memory
from orchestrator.training.data_parallel import DataParallel
from orchestrator.training.devices import explaining_device_errors, torch_settings, why_no_gpu
from orchestrator.training.exchange import (
    CollectiveExchange,
    Exchange,
    LocalExchange,
    PeerLostError,
    ServerExchange,
)
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker import Worker
from orchestrator.training.worker_group import Call, R

_HEARTBEAT_SECONDS = 0.5
# The actor's class is Ray Train's, so what lasts between calls lives here.
_worker: Worker
_settings = ExitStack()


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker needs to know beside its rank."""

    spec: SharedRef[TrainingSpec]
    code: CodeSnapshot
    resources: dict[str, float]
    timeout: float
    shards: int
    server: ServerAddress | None
    rendezvous: Rendezvous | None
    registry: Any


class UserCodeError(Exception):
    """Its message is the traceback."""


def result_or_error(function: Callable[[], R]) -> R | Exception:
    """Errors are returned, so that Ray neither wraps nor logs them."""
    try:
        with explaining_device_errors():
            return function()
    except (PeerLostError, InputError, RunError) as error:
        return error
    except Exception:
        return UserCodeError(traceback.format_exc().rstrip())


def execute(call: Call[R]) -> R:
    return call(_worker)


def fetch(setup: WorkerSetup) -> None:
    """Waits until this node has the data, so that no peer waits for that in `build`."""
    setup.spec.fetch(_heartbeat(setup.registry))


def build(setup: WorkerSetup) -> str:
    """Builds this worker's members, and returns their device."""
    global _worker
    keep_freed_memory()
    setup.code.activate()
    spec, context = setup.spec.get(), ray.train.get_context()
    _settings.enter_context(torch_settings(int(setup.resources["CPU"]), spec.settings))
    rank, workers, shards = context.get_world_rank(), context.get_world_size(), setup.shards
    device = _own_gpu() if "GPU" in setup.resources else torch.device("cpu")
    term, stride = spec.sharded_term(shards), workers // shards
    exchange: Exchange | None = LocalExchange(term) if spec.is_joint else None
    data_parallel = None
    if setup.rendezvous is not None:
        address = ray.util.get_node_ip_address()
        same_shard, same_members = setup.rendezvous.join(address, rank, workers, shards)
        data_parallel = DataParallel(same_members) if shards > 1 else None
        if spec.is_joint and stride > 1:
            exchange = CollectiveExchange(term, len(spec.members), same_shard)
    if (server := setup.server) is not None:
        try:
            exchange = ServerExchange(server.connect(rank, setup.timeout))
        except (OSError, EOFError) as error:
            cause = unreachable("the parameter server", server.host, server.port, error)
            raise PeerLostError(cause) from None
    heartbeat = _heartbeat(setup.registry)
    fraction = setup.resources.get("GPU", 1.0)
    _worker = Worker(
        spec, rank // shards, stride, device, exchange, heartbeat, data_parallel, fraction
    )
    return str(device)


def _heartbeat(registry: Any) -> Callable[[], None]:
    rank, last_beat = ray.train.get_context().get_world_rank(), time.monotonic()

    def heartbeat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > _HEARTBEAT_SECONDS:
            registry.heartbeat.remote(rank)
            last_beat = time.monotonic()

    return heartbeat


def _own_gpu() -> torch.device:
    """Ray counts GPUs without asking torch."""
    from ray.train.torch import get_device

    device = get_device() if torch.cuda.is_available() else torch.device("cuda")
    if cause := why_no_gpu(device):
        raise RunError(
            f"Ray gave it a GPU that torch cannot use: {cause} Install a torch that fits this "
            "node's GPU and driver, or set cluster.device=cpu."
        )
    torch.cuda.set_device(device)
    return device
