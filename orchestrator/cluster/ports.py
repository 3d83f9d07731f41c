"""Listening on a port of `cluster.ports`, and connecting to it. Imports no torch."""

import socket
from collections.abc import Sequence

from orchestrator.errors import RunError

CONNECT_SECONDS = 30.0


def listen(host: str, ports: Sequence[int] | None) -> socket.socket:
    """On the first free port from ports[0] to ports[1], or on any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(ports[0], ports[1] + 1) if ports else [0]:
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            cause = error
    wanted = f"cluster.ports={ports[0]}-{ports[1]}" if ports else "its own choice"
    raise RunError(f"Cannot listen on {host} at any port of {wanted}: {cause}")


def unreachable(what: str, host: str, port: int, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:150] or "the connection closed"
    return (
        f"cannot reach {what} at {host}:{port} ({cause}). Allow connections from all nodes to "
        "that port, which cluster.ports sets."
    )
