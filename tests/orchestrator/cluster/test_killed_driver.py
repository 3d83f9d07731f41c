"""SIGKILL of a driver leaves no process and no temporary folder of its embedded Ray."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

TRAIN = ("train", "cluster.workers=1")
SWEEP = ("sweep", "sweep.space.train.lr=[0.01, 0.02]")


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.parametrize(
    ("words", "sign"),
    [
        (TRAIN, "ray-*/ray/session_*/logs/raylet.out"),
        (TRAIN, "run/history.jsonl"),
        (SWEEP, "run/trials/*/run.json"),
    ],
    ids=["while Ray starts", "train", "sweep"],
)
@pytest.mark.slow
def test_nothing_outlives_a_killed_driver(project, words, sign):
    # Short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="k", dir="/tmp") as name:
        scratch, started = Path(name), []
        endless = ["train.epochs=100000", "train.patience=100000", "--out", scratch / "run"]
        driver = psutil.Popen(
            [sys.executable, "-P", "-m", "ensemblage", words[0], "config.yaml", words[1], *endless],
            cwd=project.folder,
            env=os.environ | {"TMPDIR": name},
            stdout=subprocess.DEVNULL,
        )
        try:
            while not any(scratch.glob(sign)):
                assert driver.poll() is None
                time.sleep(0.1)
            started = driver.children(recursive=True)
            assert any(scratch.glob("ray-*")) and len(started) >= 3
            driver.kill()
            driver.wait()
            deadline = time.monotonic() + 30
            while alive(started) and time.monotonic() < deadline:
                time.sleep(0.2)

            assert [process.cmdline() for process in alive(started)] == []
            # Also those that began between the listing and the kill.
            commands = [p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"])]
            assert [words for words in commands if name in " ".join(words)] == []
            assert list(scratch.glob("ray-*")) == []
        finally:
            if driver.poll() is None:
                started = [*driver.children(recursive=True), driver]
            for process in alive(started):
                with suppress(psutil.Error):
                    process.kill()
