"""Ends what is left of an embedded Ray. As a script, it does so when the driver is killed."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARKER = "ENSEMBLAGE_RAY_FOLDER"
_POLL_SECONDS = 0.5


@contextmanager
def watchdog(folder: Path, keep_folder: bool) -> Iterator[dict[str, str]]:
    """Yields variables. Every process that starts with them ends with the block, or the driver."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), str(folder), str(keep_folder)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # So that a signal to the driver's group does not reach it.
    )
    try:
        # Without SPT_NOENV, a worker that sets its title overwrites the environment that we read.
        yield {_MARKER: str(folder), "SPT_NOENV": "1"}
    finally:
        _clean_up(str(folder), keep_folder, pause=0.01)
        process.kill()
        process.wait()


def _main(driver: int, folder: str, keep_folder: bool) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A pipe would not tell: a forked child of the driver may hold it open.
    while os.getppid() == driver:
        time.sleep(_POLL_SECONDS)
    _clean_up(folder, keep_folder, pause=_POLL_SECONDS)


def _clean_up(folder: str, keep_folder: bool, pause: float) -> None:
    # A process that is just starting may show its variables only in the next round.
    quiet_rounds, deadline = 0, time.monotonic() + 20
    while quiet_rounds < 2 and time.monotonic() < deadline:
        quiet_rounds = 0 if _kill_marked(folder) else quiet_rounds + 1
        time.sleep(pause)
    if not keep_folder:
        shutil.rmtree(folder, ignore_errors=True)


def _kill_marked(folder: str) -> bool:
    """Kills the processes of the Ray in `folder`, and tells whether there were any."""
    import psutil  # Only now, to take no time from Ray's start.

    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_MARKER) == folder:
                found = True
                process.kill()
    return found


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "True")
