import socket
import threading
from contextlib import ExitStack
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch

from members.data.base import DataInfo
from members.diversity import DiversityTerm, diversity_gradient
from members.task import make_task
from orchestrator.cluster.parameter_server import ParameterServer, ServerAddress
from orchestrator.cluster.process_group import Rendezvous, hosting_store
from orchestrator.errors import RunError
from orchestrator.training.exchange import PeerLostError, ServerExchange

BATCH = 7


class Metered:
    def __init__(self, connection):
        self.connection, self.moved = connection, 0

    def send_bytes(self, message):
        self.moved += len(message)
        self.connection.send_bytes(message)

    def recv_bytes(self):
        message = self.connection.recv_bytes()
        self.moved += len(message)
        return message


def start(size, workers):
    server = ParameterServer(DiversityTerm("tight"), size, workers)
    address, _ = server.listen("127.0.0.1")
    threading.Thread(target=server.serve, daemon=True).start()
    return address


@pytest.mark.parametrize(("size", "workers", "classes"), [(2, 2, 2), (5, 3, 1000), (16, 16, 10)])
def test_a_worker_moves_eight_bytes_per_own_member_and_example(size, workers, classes):
    task = make_task(DataInfo("classification", [1], list(range(classes))))
    address = start(size, workers)
    logits = torch.randn(size, BATCH, classes, generator=torch.Generator().manual_seed(0))
    scores = task.scores(task.outputs(logits), torch.arange(BATCH) % classes)
    expected = diversity_gradient(scores.numpy(), "tight")
    with ExitStack() as stack:
        connections = [Metered(stack.enter_context(address.connect(r, 30))) for r in range(workers)]
        exchanges = [ServerExchange(connection) for connection in connections]
        for rank, exchange in enumerate(exchanges):
            exchange.send(scores[rank::workers])
        for rank, exchange in enumerate(exchanges):
            np.testing.assert_array_equal(exchange.receive(), expected[rank::workers])
            assert connections[rank].moved == 8 * BATCH * len(range(rank, size, workers))


def test_a_wrong_key_is_refused_and_the_server_goes_on_without_pickle(monkeypatch):
    for name in ("send", "recv"):
        monkeypatch.setattr(Connection, name, None)
    address = start(size=1, workers=1)
    with pytest.raises(AuthenticationError):
        ServerAddress(address.host, address.port, b"wrong").connect(0, 30)
    with address.connect(0, 30) as connection:
        connection.send_bytes(np.zeros(3, np.float32).tobytes())
        assert connection.recv_bytes() == np.zeros(3, np.float32).tobytes()


def test_a_silent_connection_holds_up_nobody(monkeypatch):
    address = start(size=1, workers=1)
    with socket.create_connection((address.host, address.port)) as silent:
        silent.recv(1)  # The server now waits for its answer, for longer than the worker will.
        monkeypatch.setattr("orchestrator.cluster.parameter_server.CONNECT_SECONDS", 5)
        with address.connect(0, 5) as connection:
            connection.send_bytes(bytes(4))
            assert connection.recv_bytes() == bytes(4)


def test_ports_come_from_the_range_and_failures_name_the_address():
    server = ParameterServer(DiversityTerm("tight"), 1, 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert port < server.listen("127.0.0.1", [port, port + 50])[0].port <= port + 50
        with hosting_store("127.0.0.1", [port, port + 50]) as own:
            assert port < own <= port + 50
        with pytest.raises(RunError, match=rf"127\.0\.0\.1 .*cluster\.ports={port}-{port}"):
            server.listen("127.0.0.1", [port, port])
    with pytest.raises(PeerLostError, match=rf"cannot reach the driver at 127\.0\.0\.1:{own} "):
        Rendezvous("127.0.0.1", own, "gloo", 1, 1).join("unknown", 0, 2, 1)
