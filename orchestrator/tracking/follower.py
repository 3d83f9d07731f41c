"""The process that logs a folder to MLflow while another one trains in it.

It reads one line of JSON and waits for a second line. Then it follows the folder until more input
comes or the trainer dies, and answers with one line of JSON.
"""

import importlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.config_files import without_password
from orchestrator.tracking.destination import Destination
from orchestrator.tracking.run_log import RunLog
from orchestrator.tracking.store import import_mlflow, open_store

_SECONDS_BETWEEN_SYNCS = 3.0


def main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not spoil the answer.
    # Unbuffered, so that reading the order does not swallow what follows it.
    orders = os.fdopen(0, "rb", buffering=0)
    order = json.loads(orders.readline())
    with suppress(Exception):  # It will fail again where the cause is reported.
        _import_ahead(Destination(**order["to"]))
    if not orders.readline():
        os._exit(0)
    ended = threading.Event()

    def wait_for_end() -> None:
        orders.read(1)
        ended.set()

    threading.Thread(target=wait_for_end, daemon=True).start()
    # A killed trainer's follower must finish before that of the resumed run begins.
    with FileLock(Path(order["folder"], ".tracking.lock")):
        outcome = _follow(order, ended)
    with suppress(OSError):
        print(json.dumps(outcome), file=answer, flush=True)
    os._exit(0)


def _import_ahead(destination: Destination) -> None:
    import_mlflow()
    importlib.import_module("orchestrator.mlflow_model")
    if destination.database is not None:
        importlib.import_module("mlflow.store.tracking.sqlalchemy_store")


def _follow(order: dict[str, Any], ended: threading.Event) -> dict[str, str]:
    log, has_yielded = None, False
    while True:
        last = ended.is_set()
        try:
            if log is None:
                client, experiment = open_store(Destination(**order["to"]), order["verbose"])
                log = RunLog(client, experiment, Path(order["folder"]))
            last = ended.is_set()
            log.sync(abandoned=last, again=last and order["again"])
            if last:
                return {"experiment_id": experiment, "run_id": log.run_id}
        except Exception as error:  # Whatever the store does, the next round tries again.
            if last:
                return {"error": without_password(" ".join(str(error).split()))[:300]}
        if not has_yielded:  # Only now, or a busy machine would show the run half a minute late.
            os.nice(10)
            has_yielded = True
        ended.wait(_SECONDS_BETWEEN_SYNCS)
