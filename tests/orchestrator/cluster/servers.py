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
    def __init__(self, words, log, env, prefix=()):
        self.log = log
        with log.open("w") as stream:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-m", *map(str, words)],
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
        options += "--num-cpus=2", "--num-gpus=1"
        return _node(host, options, self._folder, self.token | env | {"GLOO_SOCKET_IFNAME": "lo"})


class TwoHosts:
    """Two Ray nodes of 1 CPU, in network namespaces that hold one cable and no route out."""

    ADDRESSES = "10.77.0.1", "10.77.0.2"

    def __init__(self, folder):
        self._folder, self._nodes = folder, [None, None]
        self._names = [f"ensemblage-{secrets.token_hex(4)}" for _ in self.ADDRESSES]
        self.address = f"{self.ADDRESSES[0]}:6379"
        self.env = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_AUTH_MODE": "token"}
        self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"

    def make(self):
        """Raises OSError or CalledProcessError without the right to."""
        commands = [f"netns add {name}" for name in self._names]
        commands += ["-n {} link add eth0 type veth peer name eth0 netns {}".format(*self._names)]
        for name, address in zip(self._names, self.ADDRESSES, strict=True):
            commands += [f"-n {name} address add {address}/24 dev eth0"]
            commands += [f"-n {name} link set {device} up" for device in ("lo", "eth0")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    def on(self, host):
        """What to put before a command."""
        return ["ip", "netns", "exec", self._names[host], "env", "-u", "GLOO_SOCKET_IFNAME"]

    def cache(self, host):
        return self._folder / f"cache-{host}"

    def cable(self, state):
        return ["ip", "-n", self._names[1], "link", "set", "eth0", state]

    def start(self, host):
        assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "Ray would call out"
        if self._nodes[host] is not None:
            self._nodes[host].end()
        subprocess.run(self.cable("up"), check=True)
        head = "--head", "--include-dashboard=false", f"--temp-dir={self._folder}"
        options = *([f"--address={self.address}"] if host else head), "--num-cpus=1"
        # A host that is cut off gives no answer, rather than a refusal.
        env = self.env | {"RAY_health_check_timeout_ms": "1500"}
        env["ENSEMBLAGE_CACHE"] = str(self.cache(host))
        node = _node(self.ADDRESSES[host], options, self._folder, env, self.on(host))
        self._nodes[host] = node
        node.wait_for(lambda: "started" in node.log.read_text())

    def end(self):
        for node in filter(None, reversed(self._nodes)):
            node.end()
        for name in self._names:
            with suppress(OSError):
                subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def _node(host, options, folder, env, prefix=()):
    words = ["ray.scripts.scripts", "start", "--block", f"--node-ip-address={host}", *options]
    words += [f"--object-store-memory={100 * 2**20}", "--min-worker-port=0", "--max-worker-port=0"]
    usual = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "RAY_health_check_period_ms": "300",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_worker_niceness": "0",
    }
    return Server(words, folder / f"node-{host}.log", usual | env, prefix)
