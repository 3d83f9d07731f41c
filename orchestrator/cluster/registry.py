"""How the driver finds Ray Train's workers, which Ray Train itself does not hand out."""

import asyncio
import os
import time
from collections import defaultdict
from concurrent.futures import wait
from typing import Any

import ray
from ray.actor import ActorHandle


class WorkerRegistry:
    """An actor that workers tell where they are, and that they still make progress."""

    def __init__(self) -> None:
        self._workers: dict[int, asyncio.Future[Any]] = defaultdict(asyncio.Future)
        self._heartbeats: dict[int, float] = {}

    async def register(self, rank: int, actor: ActorHandle, place: dict[str, Any]) -> None:
        """Never returns: the call ends when the driver kills this actor."""
        self._workers[rank].set_result((actor, place))
        await asyncio.Event().wait()

    async def worker(self, rank: int) -> tuple[ActorHandle, dict[str, Any]]:
        return await self._workers[rank]

    async def heartbeat(self, rank: int) -> None:
        self._heartbeats[rank] = time.monotonic()

    async def seconds_since_heartbeats(self) -> dict[int, float]:
        return {rank: time.monotonic() - last for rank, last in self._heartbeats.items()}


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Keeps a worker alive for as long as the registry lives. The driver's calls do the work."""
    from ray.train import get_context

    context = ray.get_runtime_context()
    place = {
        "node": ray.util.get_node_ip_address(),
        "pid": os.getpid(),
        "gpus": [str(gpu) for gpu in ray.get_gpu_ids()],
        "resources": context.get_assigned_resources(),
    }
    rank = get_context().get_world_rank()
    wait([config["registry"].register.remote(rank, context.current_actor, place).future()])
