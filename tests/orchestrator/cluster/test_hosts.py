"""Training between hosts that have addresses of their own, one of which is cut off."""

import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.orchestrator.cluster.servers import TwoHosts, wait_until

FIRST, SECOND = TwoHosts.ADDRESSES


@pytest.fixture(scope="module")
def _head():
    # Short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="h", dir="/tmp", ignore_cleanup_errors=True) as folder:
        hosts = TwoHosts(Path(folder))
        try:
            try:
                hosts.make()
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need Linux, iproute2 and root")
            hosts.start(0)
            yield hosts
        finally:
            hosts.end()


@pytest.fixture
def hosts(_head, project):
    _head.start(1)
    project.env, project.prefix = project.env | _head.env, _head.on(0)
    project.plan(8, "command", words=_head.cable("down"))
    return _head


def started(result):
    return re.findall(r"Starting (\d) Ray worker", result.stderr)


def test_a_table_on_disk_reaches_each_host_once_and_outlasts_a_worker(hosts, project):
    rows = np.random.default_rng(0).normal(size=(300_000, 4))  # Enough to be shuffled in blocks.
    frame = pd.DataFrame(rows, columns=list("abcd")).assign(kind=rows[:, :3].argmax(1))
    frame.sort_values("kind").to_parquet(project.folder / "large.parquet", row_group_size=50_000)
    keys = {"data.source": project.folder / "large.parquet", "data.memory_gb": 0}
    keys |= {"data.validation": 0.05, "data.test": 0.05, "train.baselines": False}
    keys |= {"train.batch_size": 54_000, "train.epochs": 2}
    (project.faults / "8").unlink()
    project.train_here("alone", keys | {"data.cache": project.folder / "cache"})
    project.plan(8, "signal", name="SIGKILL", after=project.written(5))
    project.env["ENSEMBLAGE_CACHE"] = str(hosts.cache(0))
    keys |= {"cluster.workers": 2, "cluster.address": hosts.address}

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(project.train, *(f"{key}={value}" for key, value in keys.items()))
        wait_until(lambda: project.fired(8) or training.done(), "a worker to be killed", 400)
        copies = {file: file.stat().st_mtime_ns for file in hosts.cache(1).glob("stores/*/*")}
        result = training.result()

    assert result.returncode == 0, result.stderr
    assert "Encoding on Ray Data, with 2 workers" in result.stderr
    assert started(result) == ["2", "2"] and "Continuing from step" in result.stderr
    assert {worker["node"] for worker in project.record()["workers"]} == {FIRST, SECOND}
    assert copies and all(file.stat().st_mtime_ns == when for file, when in copies.items())
    assert project.record()["fingerprint"] == project.record("alone")["fingerprint"]
    np.testing.assert_allclose(project.outputs(), project.outputs("alone"), atol=1e-5, rtol=0)


def test_parameter_server_goes_on_without_a_host(hosts, project, undisturbed):
    on_ray = "cluster.workers=2", f"cluster.address={hosts.address}", "cluster.ports=23000-23001"

    result = project.train(*on_ray)

    assert result.returncode == 0, result.stderr
    assert "through the parameter server" in result.stderr
    assert re.search(rf"Worker . \(process \d+ on {SECOND}\) died", result.stderr)
    assert started(result) == ["2", "1"]
    np.testing.assert_allclose(project.outputs(), undisturbed, atol=1e-5, rtol=0)


def test_collective_goes_on_without_a_host_and_takes_it_back(hosts, project, undisturbed):
    project.plan(13, "meet", other=str(project.faults / "back"))
    on_ray = "cluster.workers=2", f"cluster.address={hosts.address}", "cluster.exchange=collective"

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(project.train, *on_ray)
        wait_until(lambda: project.fired(13) or training.done(), "the run to go on alone", 300)
        hosts.start(1)
        (project.faults / "back").touch()
        result = training.result()

    assert result.returncode == 0, result.stderr
    assert started(result) == ["2", "1", "2"]
    assert {worker["node"] for worker in project.record()["workers"]} == {FIRST, SECOND}
    np.testing.assert_allclose(project.outputs(), undisturbed, atol=1e-5, rtol=0)
