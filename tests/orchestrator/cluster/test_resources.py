"""What workers ask for, and what happens when the cluster lacks it."""

import pytest

from orchestrator.cluster.resources import capacity, usable, worker_needs
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import ConfigError, RunError
from orchestrator.machine import available_cpus

HEAD, GPU_NODE = {"CPU": 4}, {"CPU": 8, "GPU": 2}


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({"workers": 3}, 1),
        ({"workers": 4}, 1),
        ({"workers": 5}, 0.5),
        ({"workers": 12}, 0.3333),
        ({"workers": 2, "gpus_per_worker": 0.25}, 0.25),
        ({"workers": 8, "wait": 60}, 1),
        ({"workers": 2, "device": "cpu"}, None),
    ],
)
def test_gpus_are_found_and_shared_out(settings, gpus):
    nodes = [HEAD, GPU_NODE, GPU_NODE]

    needs = worker_needs(ClusterSettings(**settings), nodes, alone=False)

    assert needs.get("GPU") == gpus
    assert capacity(needs, nodes) >= settings["workers"] or settings.get("wait")


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        ({"workers": 2}, 4),
        ({"workers": 4}, 2),
        ({"workers": 2, "cpus_per_worker": 3}, 3),
        ({"workers": 2, "device": "cpu"}, 1),
    ],
)
def test_a_gpu_worker_gets_its_part_of_the_cores(settings, cores):
    assert worker_needs(ClusterSettings(**settings), [HEAD, GPU_NODE], alone=False)["CPU"] == cores


def test_after_a_loss_members_keep_their_workers_while_any_can():
    cluster = ClusterSettings(workers=12, workers_per_member=4)
    assert [usable(cluster, left) for left in (20, 11, 8, 7, 3)] == [12, 8, 8, 4, 3]


@pytest.mark.parametrize(
    ("given", "ports"), [("20000-20010", [20000, 20010]), (20000, [20000] * 2), ([1, 2], [1, 2])]
)
def test_ports_are_a_range_or_one(given, ports):
    assert ClusterSettings(ports=given).ports == ports


@pytest.mark.parametrize(
    "wrong",
    [
        {"ports": "9-1"},
        {"ports": 70000},
        {"workers_per_member": 2},
        {"workers": 3, "workers_per_member": 2},
    ],
    ids=str,
)
def test_settings_that_make_no_cluster_are_refused(wrong):
    with pytest.raises(ValueError, match=list(wrong)[-1]):
        ClusterSettings(**wrong)


def test_fraction_does_not_span_devices_nor_a_worker_nodes():
    assert capacity({"CPU": 1, "GPU": 0.6}, [GPU_NODE]) == 2
    assert capacity({"CPU": 6}, [HEAD, HEAD, GPU_NODE]) == 1


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"jobs/cpu.max": "400000 100000", "jobs/7/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_container_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"membership": "0::/jobs/7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert available_cpus(tmp_path, tmp_path / "membership") == cores


def test_request_that_cannot_be_met_fails_at_once(ray_cluster, project):
    with pytest.raises(
        ConfigError, match=r"needs 9999 CPU each, .* enough for 0\. .* cluster\.wait"
    ):
        project.train_here(overrides={"cluster.workers": 1, "cluster.cpus_per_worker": 9999})


def test_wait_for_an_autoscaler_has_a_deadline(ray_cluster, project, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.resources._GRACE_SECONDS", 0)
    waiting = {"cluster.workers": 1, "cluster.cpus_per_worker": 9999, "cluster.wait": 0.5}

    with pytest.raises(RunError, match=r"did not come free within 0\.5 s"):
        project.train_here(overrides=waiting)
