"""Runs the follower beside training: a slow, dead or missing MLflow then costs the run nothing."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import ConfigError, RunError
from orchestrator.machine import in_temporary_copy
from orchestrator.progress import Reporter
from orchestrator.run_folder import RunFolder
from orchestrator.tracking.destination import Destination

_PATIENCE_SECONDS = 120.0
_SLOWEST_BYTES_PER_SECOND = 200_000


class Follower:
    def __init__(
        self, folder: RunFolder, destination: Destination, verbose: bool, again: bool = False
    ) -> None:
        self._folder, self._destination = folder, destination
        packages = str(Path(__file__).parents[2])
        # In a group of its own, so that Ctrl-C does not keep it from logging the status.
        # The order goes through a pipe, since a command line would show the store's password.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            process_group=0,
            cwd=folder.path if in_temporary_copy(Path.cwd()) else None,  # Ray may replace that one.
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        order = {"to": dataclasses.asdict(destination), "verbose": verbose, "again": again}
        print(
            json.dumps(order | {"folder": str(folder.path)}), file=self._process.stdin, flush=True
        )

    def finish(self) -> dict[str, str]:
        """Waits for the last sync, and records in the folder where the run is logged."""
        try:
            # An explicit end, since a forked child of the trainer may hold the pipe open.
            answer = self._process.communicate("end", timeout=self._patience())[0]
            outcome: dict[str, str] = json.loads(answer)
        except subprocess.TimeoutExpired:
            outcome = {"error": "it did not answer in time"}
        except ValueError:
            outcome = {"error": "the logging process died"}
        finally:
            self._process.kill()
            self._process.wait()
        if "error" in outcome:
            raise RunError(f"MLflow at {self._destination.shown} failed: {outcome['error']}")
        with suppress(OSError, RunError, ConfigError):
            self._folder.update(mlflow={"uri": self._destination.shown} | outcome)
            self._folder.publish()
        return outcome

    def _patience(self) -> float:
        files = [file.stat().st_size for file in self._folder.path.rglob("*") if file.is_file()]
        return _PATIENCE_SECONDS + len(files) + sum(files) / _SLOWEST_BYTES_PER_SECOND


# Ray's stop and batch schedulers send SIGTERM to every process of a job.
_START = (
    "import signal, sys; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    "sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from orchestrator.tracking.follower import main; main()"
)


@contextmanager
def tracked(
    folder: RunFolder, destination: Destination | None, reporter: Reporter, verbose: bool = False
) -> Iterator[None]:
    """Logs the folder, and a sweep's trials in it, for as long as the block runs."""
    if destination is None:
        yield
        return
    destination = destination.continuing(folder.record())
    follower = Follower(folder, destination, verbose)
    try:
        yield
    finally:
        try:
            reporter.note(describe(destination, follower.finish()))
        except RunError as error:
            reporter.warn(
                f"{error}\nThe folder holds everything. To log it later: "
                f"ensemblage upload {shlex.quote(folder.location)}"
            )


def describe(destination: Destination, logged: dict[str, str]) -> str:
    where = destination.how_to_open(logged["experiment_id"], logged["run_id"])
    return f"MLflow run {logged['run_id']}. To open it: {where}"
