"""What runs in each Ray Train worker: builds its members, then answers the driver's calls."""

import os
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from analysis.io.errors import InputError
from orchestrator.cluster.connections import Address, Link
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef
from orchestrator.config.schema import ClusterSettings
from orchestrator.machine import keep_freed_memory

_HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    job: SharedRef
    code: CodeSnapshot
    cluster: ClusterSettings
    threads: int
    driver: Address
    server: Address | None


def work(config: dict[str, Any]) -> None:
    assignment: Assignment = config["assignment"]
    keep_freed_memory()
    rank = ray.train.get_context().get_world_rank()
    with assignment.driver.connect(rank, timeout=None) as link:
        link.send(
            {
                "node": ray.util.get_node_ip_address(),
                "pid": os.getpid(),
                "gpus": [str(gpu) for gpu in ray.get_gpu_ids()],
                "resources": ray.get_runtime_context().get_assigned_resources(),
                "actor": cloudpickle.dumps(ray.get_runtime_context().current_actor),
            }
        )
        _serve(assignment, rank, link)


def _serve(assignment: Assignment, rank: int, link: Link) -> None:
    # Imported here, since Ray Train's controller loads this module too and needs no torch.
    from orchestrator.training.exchange import PeerLostError
    from orchestrator.training.worker_group import torch_settings

    try:
        with torch_settings(assignment.threads):
            link.recv()
            worker, device = _build(assignment, rank, link)
            link.send(("done", device))
            while (call := link.recv()) is not None:
                link.send(("done", call(worker)))
            return
    except PeerLostError:
        failure = "stranded", ""
    except InputError as error:
        failure = "refused", str(error)
    except Exception:
        failure = "raised", traceback.format_exc()
    # If the driver is gone, nobody is left to tell. Otherwise it ends this process.
    with suppress(OSError, EOFError):
        link.send(failure)
        link.recv()


def _build(assignment: Assignment, rank: int, link: Link) -> tuple[Any, str]:
    import torch

    from orchestrator.training import exchange as exchanges
    from orchestrator.training.worker import Worker

    assignment.code.activate()
    job, cluster = assignment.job.get(), assignment.cluster
    workers = ray.train.get_context().get_world_size()
    device = torch.device("cpu")
    if ray.get_gpu_ids() and torch.cuda.is_available():
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    elif cluster.device == "cuda":
        raise InputError(f"cluster.device=cuda, but torch finds no GPU on worker {rank}.")
    exchange: exchanges.Exchange | None = None
    if assignment.server is not None:
        try:
            exchange = exchanges.ServerExchange(assignment.server.connect(rank, cluster.timeout))
        except (OSError, EOFError) as error:
            raise exchanges.PeerLostError from error
    elif job.is_joint and workers > 1:
        exchange = exchanges.CollectiveExchange(job.objective.term, len(job.members))
    elif job.is_joint:
        exchange = exchanges.LocalExchange(job.objective.term)
    last_beat = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > _HEARTBEAT_SECONDS:
            link.send(("busy", None))
            last_beat = time.monotonic()

    return Worker(job, rank, workers, device, exchange, heartbeat), str(device)
