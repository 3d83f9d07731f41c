"""The authenticated sockets between workers and the parameter server. They carry raw bytes only."""

import socket
import struct
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

_HANDSHAKE_SECONDS = 30.0


@dataclass(frozen=True)
class ServerAddress:
    host: str
    port: int
    key: bytes

    def connect(self, rank: int, timeout: float) -> Connection:
        connection = _wrap(socket.create_connection((self.host, self.port), _HANDSHAKE_SECONDS))
        _set_timeout(connection, max(timeout, 10 * _HANDSHAKE_SECONDS))
        answer_challenge(connection, self.key)
        deliver_challenge(connection, self.key)
        connection.send_bytes(rank.to_bytes(4))
        _set_timeout(connection, timeout)
        return connection


def accept(listener: socket.socket, key: bytes) -> tuple[int, Connection]:
    """The rank and connection of the next worker that has the key."""
    while True:
        connection = _wrap(listener.accept()[0])
        try:
            _set_timeout(connection, _HANDSHAKE_SECONDS)
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            rank = int.from_bytes(connection.recv_bytes(4))
        except (OSError, EOFError, AuthenticationError):
            connection.close()
        else:
            # Workers and driver hold the deadlines: only they know when a pause is due.
            _set_timeout(connection, 0)
            return rank, connection


def _set_timeout(connection: Connection, seconds: float) -> None:
    """After this long without a byte moving, reads and writes raise OSError. 0 means never."""
    whole, part = divmod(min(seconds, 2**30), 1)
    with socket.socket(fileno=socket.dup(connection.fileno())) as view:
        view.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            view.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(whole), int(part * 1e6))
            )


def _wrap(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Notices a peer whose machine vanished, also on connections that idle for long.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())
