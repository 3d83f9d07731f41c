"""Each private name of Ray's still does what we use it for."""

import os
import re
import socket
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import ray

from members.references import OUR_PACKAGES
from orchestrator.cluster import ray_internals


def test_no_other_module_imports_a_private_part_of_ray():
    root = Path(ray_internals.__file__).parents[2]
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]|v2\b)|from ray\S* import _|__ray_\w+__")
    files = [file for package in OUR_PACKAGES for file in (root / package).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_internals.py"]


def test_a_function_runs_in_an_actor_that_has_no_such_method(ray_cluster):
    @ray.remote(num_cpus=0)
    class Actor:
        def pid(self):
            return os.getpid()

    actor = Actor.remote()
    found = ray_internals.call_on(actor, lambda word: (word, os.getpid()), "in").result(120)
    assert found == ("in", ray.get(actor.pid.remote()))


def test_the_trainer_loses_its_dataset_callback_and_no_other(ray_cluster, tmp_path):
    from ray.train import RunConfig

    config = RunConfig(storage_path=str(tmp_path))
    trainer = ray_internals.trainer_without_process_group(lambda: None, run_config=config)
    before = trainer._create_default_callbacks()
    ray_internals.skip_ray_data(trainer)
    assert len(trainer._create_default_callbacks()) == len(before) - 1


def test_no_ray_starts_by_itself_until_the_future_is_done(monkeypatch):
    from ray._private.auto_init_hook import auto_init_ray

    started, future = [], Future()
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda: started.append(future.done()))
    ray_internals.prevent_auto_init(until=future)
    auto_init_ray()
    future.set_result(None)
    auto_init_ray()
    assert started == [True]


def test_an_imported_ray_keeps_to_loopback(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "the LAN")
    with ray_internals.loopback_only():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert services.get_node_ip_address() == "the LAN"


def test_a_lean_head_starts_no_dashboard_autoscaler_or_log_monitor(ray_cluster):
    commands = " ".join(" ".join(child.cmdline()) for child in psutil.Process().children())
    assert "raylet" in commands
    assert not re.search(r"/(dashboard|monitor|log_monitor)\.py", commands)


def test_notices_are_hidden_except_that_memory_ran_out(capsys):
    from ray._private import worker

    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names
    with ray_internals.hiding_error_notices():
        for line in ("A worker died.", "1 Workers killed due to memory pressure (OOM)"):
            worker.print_to_stdstream({"lines": [line]}, ignore_prefix=False)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("out of memory")) == ("", 1)


def test_the_jobs_client_gives_up_on_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OSError):
        ray_internals.job_client(f"http://127.0.0.1:{silent.getsockname()[1]}", lambda _: (1, 0.1))
