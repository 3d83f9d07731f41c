"""Runs the uploader beside training: a slow, dead or missing MLflow then costs the run nothing."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from analysis.io.redaction import redact
from analysis.io.temporary import TemporaryFolder
from members.references import OUR_PACKAGES
from orchestrator.errors import RunError
from orchestrator.machine import in_temporary_copy
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder
from orchestrator.tracking.target import TrackingTarget

_TIMEOUT_SECONDS = 120.0
_SLOWEST_BYTES_PER_SECOND = 200_000
_ENVIRONMENT = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_UV_AUTO_DETECT": "false",  # Else the working folder's uv.lock goes into the model.
}


class MlflowUploader:
    """Imports MLflow from the start, but touches no store before `begin`."""

    def __init__(
        self,
        folder: RunFolder,
        target: TrackingTarget,
        verbose: bool,
        again: bool = False,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._folder, self._target = folder, target
        self._verbose, self._again, self._warn = verbose, again, warn
        self._scratch = TemporaryFolder()
        self._printed = self._scratch.path / "printed.txt"
        self._packages = _lasting_packages(self._scratch.path)
        self._start()

    def begin(self) -> None:
        self.has_begun = True
        self._tell("begin")

    def shutdown(self) -> None:
        with self._scratch:
            self._stop()

    def finish(self) -> dict[str, str]:
        """Waits for the last sync, and records in the folder where the run is logged."""
        with self._scratch:
            outcome = self._outcome()
            if outcome is None:
                self._start()  # It takes up whatever the first left undone.
                outcome = self._outcome()
            if outcome is None:
                outcome = {"error": f"the logging process died twice ({self._cause_of_death()})"}
        if "error" in outcome:
            raise RunError(f"MLflow at {self._target.shown} failed: {outcome['error']}")
        artifact_error = outcome.pop("artifact_error", None)
        with suppress(OSError, RunError, ValueError):
            self._folder.update(mlflow={"uri": self._target.shown} | outcome)
            self._folder.publish()
        if artifact_error is not None:
            raise RunError(
                f"MLflow run {outcome['run_id']} at {self._target.shown} has its metrics and "
                f"status, but not its artifacts: {artifact_error}"
            )
        return outcome

    def _start(self) -> None:
        job = {
            "target": dataclasses.asdict(self._target),
            "verbose": self._verbose,
            "again": self._again,
            "folder": str(self._folder.path),
            "scratch": str(self._scratch.path),
            "trainer": os.getpid(),
        }
        with self._printed.open("w") as printed:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(self._packages)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if self._verbose else printed,
                pass_fds=[self._scratch.lock],  # It may outlive this process.
                process_group=0,  # So that Ctrl-C does not keep it from logging the status.
                cwd=self._folder.path if in_temporary_copy(Path.cwd()) else None,
                text=True,
                env=_ENVIRONMENT
                | os.environ
                | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self._scratch.path)},
            )
        self.has_begun = False
        self._answer: dict[str, str] | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._tell(json.dumps(job))  # A command line would show the store's password.

    def _tell(self, line: str) -> None:
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _outcome(self) -> dict[str, str] | None:
        """Ends the process, and gives its outcome, or None if it died without one."""
        if not self.has_begun:
            self.begin()
        # An explicit end, since a forked child of the trainer may hold the pipe open.
        self._tell("end")
        try:
            self._listener.join(self._timeout())
            if self._listener.is_alive():
                return {"error": "it did not answer in time"}
            return self._answer
        finally:
            self._stop()

    def _listen(self) -> None:
        """Passes on the uploader's warnings as they come, until it gives its outcome or dies."""
        for line in self._process.stdout or ():
            with suppress(ValueError):
                message = json.loads(line)
                if "warning" not in message:
                    self._answer = message
                    return
                self._warn(f"MLflow at {self._target.shown} {message['warning']}")

    def _stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
            self._listener.join()
        self._process.wait()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"signal {-status}"
        last_line = self._printed.read_text(errors="replace").strip().rpartition("\n")[2]
        return redact(last_line)[:300] or f"exit status {status}"

    def _timeout(self) -> float:
        files = [file.stat().st_size for file in self._folder.path.rglob("*") if file.is_file()]
        return _TIMEOUT_SECONDS + len(files) + sum(files) / _SLOWEST_BYTES_PER_SECOND


def _lasting_packages(scratch: Path) -> Path:
    """Where to import from. Ray may delete a job's folder at any time, to unpack it anew."""
    home = Path(__file__).parents[2]
    if not in_temporary_copy(home):
        return home
    for package in OUR_PACKAGES:
        shutil.copytree(home / package, scratch / package)
    return scratch


# Ray's stop and batch schedulers send SIGTERM to every process of a job.
_START = (
    "import signal, sys; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    "sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from orchestrator.tracking.uploader import main; main()"
)


@contextmanager
def tracking(
    folder: RunFolder, target: TrackingTarget | None, reporter: Reporter, verbose: bool = False
) -> Iterator[Callable[[], None]]:
    """Logs the folder, and a sweep's trials in it, from the call of what it yields to its end.

    Enter it early: MLflow's import is free while data loads, but stalls training's threads.
    """
    if target is None:
        yield lambda: None
        return
    target = target.continuing(folder.record())
    uploader = MlflowUploader(folder, target, verbose, warn=reporter.warn)
    try:
        yield uploader.begin
    finally:
        try:
            if uploader.has_begun:
                reporter.note(describe(target, uploader.finish()))
            else:
                uploader.shutdown()
        except RunError as error:
            reporter.warn(
                f"{error}\nThe folder holds everything. To log it later: "
                f"ensemblage upload {shlex.quote(folder.location)}"
            )


def describe(target: TrackingTarget, logged: dict[str, str]) -> str:
    where = target.how_to_open(logged["experiment_id"], logged["run_id"])
    return f"MLflow run {logged['run_id']}. To open it: {where}"
