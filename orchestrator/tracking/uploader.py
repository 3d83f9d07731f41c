"""The process that logs a folder to MLflow while another one trains in it.

It reads one line of JSON and waits for a second line. Then it logs the folder until more input
comes or the trainer dies. It writes lines of JSON: any warnings, and last its outcome.
"""

import importlib
import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock

from analysis.io.mlflow_store import describe_error, import_mlflow
from orchestrator.tracking.run_log import RunLog
from orchestrator.tracking.store import open_store
from orchestrator.tracking.target import TrackingTarget

_SECONDS_BETWEEN_SYNCS = 3.0
_FAILURES_BEFORE_WARNING = 3
_SECONDS_AFTER_TRAINER = 25.0
Send = Callable[[dict[str, str]], None]


def main() -> None:
    answer = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not spoil the answer.

    def send(message: dict[str, str]) -> None:
        with suppress(OSError):
            os.write(answer, f"{json.dumps(message)}\n".encode())

    # Unbuffered, so that reading the job does not swallow what follows it.
    commands = os.fdopen(0, "rb", buffering=0)
    job = json.loads(commands.readline())
    ended = threading.Event()
    threading.Thread(target=_end_after_trainer, args=(job, ended), daemon=True).start()
    with suppress(Exception):  # It will fail again where the cause is reported.
        _import_ahead(TrackingTarget(**job["target"]))
    if not commands.readline():
        _exit(job)

    def wait_for_end() -> None:
        commands.read(1)
        ended.set()

    threading.Thread(target=wait_for_end, daemon=True).start()
    # A killed trainer's uploader must finish before that of the resumed run begins.
    with FileLock(Path(job["folder"], ".tracking.lock")):
        outcome = _sync_until_end(job, ended, send)
    send(outcome)
    _exit(job)


def _end_after_trainer(job: dict[str, Any], ended: threading.Event) -> None:
    """Once the trainer is dead, allows a last sync, but does not wait for a store that hangs."""
    while os.getppid() == job["trainer"]:
        time.sleep(0.5)
    ended.set()
    time.sleep(_SECONDS_AFTER_TRAINER)
    _exit(job)


def _exit(job: dict[str, Any]) -> NoReturn:
    shutil.rmtree(job["scratch"], ignore_errors=True)  # A killed trainer cannot.
    os._exit(0)


def _import_ahead(target: TrackingTarget) -> None:
    import_mlflow()
    importlib.import_module("orchestrator.tracking.mlflow_model")
    if target.database is not None:
        importlib.import_module("mlflow.store.tracking.sqlalchemy_store")


class _Failures:
    """Counts failures in a row, and warns once when they last."""

    def __init__(self, consequence: str, send: Send) -> None:
        self._consequence, self._send = consequence, send
        self._count, self._has_warned = 0, False

    def record(self, error: BaseException | None) -> None:
        self._count = 0 if error is None else self._count + 1
        lasts = self._count >= _FAILURES_BEFORE_WARNING or isinstance(error, ImportError)
        if error is not None and lasts and not self._has_warned:
            self._send({"warning": f"{self._consequence}: {describe_error(error)}"})
            self._has_warned = True


def _sync_until_end(job: dict[str, Any], ended: threading.Event, send: Send) -> dict[str, str]:
    log, upload, is_niced = None, None, False
    # Artifacts have a thread of their own, so that their store cannot hold up the metrics.
    uploader = ThreadPoolExecutor(1)
    syncs, uploads = _Failures("is failing", send), _Failures("takes no artifacts", send)
    while True:
        last = ended.is_set()
        try:
            if log is None:
                client, experiment = open_store(TrackingTarget(**job["target"]), job["verbose"])
                log = RunLog(client, experiment, Path(job["folder"]))
            last = ended.is_set()
            log.sync(abandoned=last, again=last and job["again"])
        except Exception as error:  # Whatever the store does, the next round tries again.
            if last:
                return {"error": describe_error(error)}
            syncs.record(error)
        else:
            syncs.record(None)
            if last:
                outcome = {"experiment_id": experiment, "run_id": log.run_id}
                failure = uploader.submit(log.upload_artifacts).exception()
                return outcome | ({"artifact_error": describe_error(failure)} if failure else {})
            if upload is None or upload.done():
                upload = uploader.submit(log.upload_artifacts)
                upload.add_done_callback(lambda done: uploads.record(done.exception()))
        if not is_niced:  # Only now, or a busy machine would show the run half a minute late.
            os.nice(10)
            is_niced = True
        ended.wait(_SECONDS_BETWEEN_SYNCS)
