"""Faults that hit only processes of the run itself, or of the test's own cluster."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def suffer(plan):
    fired = plan.with_suffix(".fired")
    try:
        plan.rename(fired)  # Only one member gets to do so.
    except FileNotFoundError:
        return
    fault = json.loads(fired.read_text())
    ray = sys.modules.get("ray")
    node = ray.util.get_node_ip_address() if ray and ray.is_initialized() else None
    fired.write_text(json.dumps(fault | {"pid": os.getpid(), "node": node}))
    if "after" in fault:
        _meet(fault.pop("after"))
    _FAULTS[fault.pop("kind")](**fault)


def _signal(name, victim="self", run=None):
    record = json.loads(Path(run, "run.json").read_text()) if run else {}
    os.kill(os.getpid() if victim == "self" else record[victim]["pid"], signal.Signals[name])


def _kill_tree(root):
    """A node vanishes: all of its processes at once, this one last."""
    tree = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    for process in sorted(tree, key=lambda process: process.pid == os.getpid()):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _await_signal(name):
    """Holds training until the signal comes, and then passes it on to the product's handler."""
    came = threading.Event()
    handler = signal.signal(signal.Signals[name], lambda *_: came.set())
    came.wait(120)
    signal.signal(signal.Signals[name], handler)
    _signal(name)


def _meet(other):
    deadline = time.monotonic() + 120
    while not os.path.exists(other) and time.monotonic() < deadline:
        time.sleep(0.05)


def _die_opening(file):
    def watch(event, arguments):
        if event == "open" and file in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def _raise():
    raise ZeroDivisionError("a bug of the user's")


def _device_fault():
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def _command(words):
    subprocess.run(words, check=True)


_FAULTS = {
    "signal": _signal,
    "kill_tree": _kill_tree,
    "await_signal": _await_signal,
    "meet": _meet,
    "die_opening": _die_opening,
    "limit_files": _limit_files,
    "raise": _raise,
    "device_fault": _device_fault,
    "command": _command,
}
