"""Tells the user of a Ray job where its data was looked for."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from analysis.io.errors import InputError
from orchestrator.machine import in_ray_job


@contextmanager
def naming_the_cluster() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not in_ray_job():
            raise
        raise InputError(
            f"{error} This job runs on the cluster, on {socket.gethostname()}. Give a path that is "
            "mounted there, or a relative one, which ensemblage submit uploads (ray job submit "
            "leaves out what .gitignore names)."
        ) from None
