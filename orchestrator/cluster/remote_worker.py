"""What the driver runs in each Ray Train worker: `build` once, then `execute`."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
import ray.train
import torch

from analysis.io.errors import InputError
from orchestrator.cluster.parameter_server import ServerAddress
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError
from orchestrator.machine import keep_freed_memory
from orchestrator.training.exchange import (
    CollectiveExchange,
    Exchange,
    LocalExchange,
    PeerLostError,
    ServerExchange,
)
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker import Worker
from orchestrator.training.worker_group import Call, R, torch_settings

_HEARTBEAT_SECONDS = 0.5
# The actor's class is Ray Train's, so what lasts between calls lives here.
_worker: Worker
_settings = ExitStack()


def result_or_error(function: Callable[[], R]) -> R | Exception:
    """Errors are returned, so that Ray neither wraps nor logs them."""
    try:
        return function()
    except (PeerLostError, InputError) as error:
        return error
    except Exception:
        return RunError(traceback.format_exc().rstrip())


def execute(call: Call[R]) -> R:
    return call(_worker)


def build(
    shipped: SharedRef[TrainingSpec],
    code: CodeSnapshot,
    cluster: ClusterSettings,
    threads: int,
    server: ServerAddress | None,
    registry: Any,
) -> str:
    """Builds this worker's members, and returns their device."""
    global _worker
    keep_freed_memory()
    _settings.enter_context(torch_settings(threads))
    code.activate()
    spec, context = shipped.get(), ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    device = torch.device("cpu")
    if ray.get_gpu_ids() and torch.cuda.is_available():
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    elif cluster.device == "cuda":
        raise InputError(f"cluster.device=cuda, but torch finds no GPU on worker {rank}.")
    exchange: Exchange | None = None
    if server is not None:
        try:
            exchange = ServerExchange(server.connect(rank, cluster.timeout))
        except (OSError, EOFError) as error:
            raise PeerLostError from error
    elif spec.is_joint and workers > 1:
        exchange = CollectiveExchange(spec.objective.term, len(spec.members))
    elif spec.is_joint:
        exchange = LocalExchange(spec.objective.term)
    last_beat = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > _HEARTBEAT_SECONDS:
            registry.heartbeat.remote(rank)
            last_beat = time.monotonic()

    _worker = Worker(spec, rank, workers, device, exchange, heartbeat)
    return str(device)
