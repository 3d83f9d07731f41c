"""Real servers on loopback, each ended by its process ids."""

import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

HEAD, SECOND = "127.0.0.2", "127.0.0.3"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return result


class Server:
    def __init__(self, words, log, env):
        self.log = log
        with log.open("w") as stream:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, words)],
                cwd=log.parent,
                env=os.environ | env,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_for(self, condition):
        def ready():
            assert self._process.poll() is None, self.log.read_text()
            return condition()

        wait_until(ready, self.log.stem)

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def end(self):
        if self._process.returncode is None:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def answers(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(url, timeout=5).status == 200
    except OSError:
        return False


class TwoNodes:
    """A head with the Jobs server and a second node, each with 2 CPUs and 1 logical GPU."""

    def __init__(self, folder):
        self._folder, self.second = folder, None
        port, dashboard = free_port(), free_port()
        self.address, self.url = f"{HEAD}:{port}", f"http://127.0.0.1:{dashboard}"
        self.token = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_AUTH_MODE": "token"}
        assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "Ray would call out"
        self.head = self._start(
            HEAD,
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={folder}",
        )

    def complete(self):
        """Starts the second node, unless it runs."""
        self.head.wait_for(lambda: "started" in self.head.log.read_text())
        if self.second is None:
            joining = f"--address={self.address}", "--dashboard-agent-listen-port=0"
            self.second = self._start(SECOND, *joining, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
            self.second.wait_for(lambda: "started" in self.second.log.read_text())

    def end_second(self):
        if self.second is not None:
            self.second.end()
        self.second = None

    def _start(self, host, *options, **env):
        words = ["ray.scripts.scripts", "start", "--block", f"--node-ip-address={host}", *options]
        words += ["--num-cpus=2", "--num-gpus=1", f"--object-store-memory={100 * 2**20}"]
        words += ["--min-worker-port=0", "--max-worker-port=0"]
        env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_health_check_period_ms": "300",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
        }
        return Server(words, self._folder / f"node-{host}.log", self.token | env)
