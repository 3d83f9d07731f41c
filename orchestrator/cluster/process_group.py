"""torch's process group between workers, at the addresses that Ray knows them by.

Ray Train's TorchTrainer leaves gloo to bind what the host's name resolves to, often loopback, and
picks a port of its own.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import psutil
import torch
import torch.distributed as dist

from orchestrator.cluster.ports import CONNECT_SECONDS, listen, unreachable
from orchestrator.training.exchange import PeerLostError


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    backend: str
    start_seconds: float
    timeout: float

    def join(
        self, own_address: str, rank: int, workers: int, shards: int
    ) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """The groups of the workers with this one's shard of each batch, and with its members."""
        if interface := interface_of(own_address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        try:  # TCPStore would try again until its timeout.
            socket.create_connection((self.host, self.port), CONNECT_SECONDS).close()
        except OSError as error:
            raise PeerLostError(unreachable("the driver", self.host, self.port, error)) from None
        # At its timeout NCCL kills the healthy ranks, so the driver's deadline must come first.
        timeout = timedelta(seconds=self.timeout * (2 if self.backend == "nccl" else 1))
        try:
            store = dist.TCPStore(self.host, self.port, timeout=timedelta(0, self.start_seconds))
            # Workers start at times further apart than the group's own timeout may allow.
            store.set(f"started/{rank}", "")
            store.wait([f"started/{other}" for other in range(workers)])
            dist.init_process_group(
                self.backend, timeout=timeout, world_size=workers, rank=rank, store=store
            )
            same_shard = [list(range(shard, workers, shards)) for shard in range(shards)]
            first, second = (
                dist.new_subgroups_by_enumeration(ranks, timeout)[0]
                for ranks in (same_shard, [list(run) for run in zip(*same_shard, strict=True)])
            )
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise PeerLostError(f"cannot connect to the other workers: {cause}") from None
        return cast(dist.ProcessGroup, first), cast(dist.ProcessGroup, second)


@contextmanager
def hosting_store(host: str, ports: Sequence[int] | None) -> Iterator[int]:
    """Yields the port of a store through which workers find each other."""
    listener = listen(host, ports)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # Before that, its server takes no open socket.
    )
    try:
        yield port
    finally:
        del store


def interface_of(address: str) -> str | None:
    """The network interface that has this address."""
    wanted = "127.0.0.1" if address.startswith("127.") else address
    found = psutil.net_if_addrs().items()
    return next((name for name, own in found if any(a.address == wanted for a in own)), None)
