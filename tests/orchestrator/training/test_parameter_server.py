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
from orchestrator.training.exchange import ServerExchange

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
