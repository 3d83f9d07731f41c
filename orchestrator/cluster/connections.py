"""Authenticated sockets with deadlines. A Ray call costs milliseconds; these cost microseconds."""

import ipaddress
import socket
import struct
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from secrets import token_bytes

Link = Connection
_HANDSHAKE_SECONDS = 30.0


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes

    def connect(self, rank: int, timeout: float | None) -> Link:
        link = _as_link(socket.create_connection((self.host, self.port), _HANDSHAKE_SECONDS))
        set_timeout(link, max(timeout or 0, 10 * _HANDSHAKE_SECONDS))
        answer_challenge(link, self.key)
        deliver_challenge(link, self.key)
        link.send(rank)
        set_timeout(link, timeout)
        return link


class Listener:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family, backlog=1024)
        self.address = Address(host, self._socket.getsockname()[1], token_bytes(32))

    def accept(self, patience: float) -> tuple[int, Link] | None:
        """The next worker's rank and link, or None if nobody with the key came in time."""
        self._socket.settimeout(patience)
        try:
            link = _as_link(self._socket.accept()[0])
        except TimeoutError:
            return None
        try:
            set_timeout(link, _HANDSHAKE_SECONDS)
            deliver_challenge(link, self.address.key)
            answer_challenge(link, self.address.key)
            return link.recv(), link
        except (OSError, EOFError, AuthenticationError):
            link.close()
            return None

    def close(self) -> None:
        self._socket.close()


def set_timeout(link: Link, seconds: float | None) -> None:
    """After this long without a byte moving, reads and writes raise OSError."""
    whole, part = divmod(min(seconds or 0, 2**30), 1)
    with socket.socket(fileno=socket.dup(link.fileno())) as view:
        view.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            view.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(whole), int(part * 1e6))
            )


def _as_link(connected: socket.socket) -> Link:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Notices a peer whose machine vanished, also on links that may idle for long.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())


def _is_ipv6(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 6
    except ValueError:
        return False
