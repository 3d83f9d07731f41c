"""`ensemblage train quickstart`, installed from a wheel and watched from outside."""

import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient

from orchestrator.machine import available_cpus

PROJECT = Path(__file__).resolve().parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(available_cpus() < 2, reason="two Ray workers need two cores"),
]


def install(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder]
    subprocess.run([*build, PROJECT], check=True, capture_output=True)
    subprocess.run([*pip, "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def watch(process, seen):
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        for child in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                seen.processes.add(child)
                if child.name() == "gcs_server":
                    home = Path(child.environ()["HOME"])
                    seen.shielded |= home != Path.home() and any(home.glob("ray_bootstrap_*"))
        # One call for all: each reads the machine's whole table of sockets.
        ours = {child.pid for child in seen.processes}
        seen.hosts.update(link.laddr.ip for link in psutil.net_connections() if link.pid in ours)
        time.sleep(1)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    site, folder = install(tmp_path_factory.mktemp("wheel")), tmp_path_factory.mktemp("work")
    for name in ("analysis", "members"):
        (folder / f"{name}.py").write_text("raise SystemExit('the user file was imported')")
    seen = SimpleNamespace(folder=folder, processes=set(), hosts=set(), shielded=False)
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = psutil.Popen(
            [sys.executable, site / "bin/ensemblage", "train", "quickstart", "--out", "run"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(site)},
            stdout=out,
            stderr=err,
        )
        watch(process, seen)
    seen.out, seen.err = (folder / "out").read_text(), (folder / "err").read_text()
    assert process.wait(10) == 0, seen.err
    return seen


def test_it_reaches_96_percent_and_says_so(demo):
    facts = json.loads((demo.folder / "run/analysis.json").read_text())
    assert facts["metrics"]["ensemble"]["accuracy"] >= 0.96
    assert f"{facts['losses']['cross_entropy']['bound']:.4f}" in demo.out
    assert "mlflow ui --backend-store-uri" in demo.err


def test_ray_and_mlflow_keep_quiet(demo):
    ours = (
        "Classification",
        "Numbers",
        "Examples",
        "Starting 2 Ray workers",
        "epoch",
        "MLflow run",
    )
    assert [line for line in demo.err.splitlines() if not line.startswith(ours)] == []


def test_the_embedded_ray_stays_on_loopback_and_leaves_nothing(demo):
    addresses = [ipaddress.ip_address(host) for host in demo.hosts]
    assert addresses
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []
    assert demo.shielded
    left = [p for p in demo.processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert left == []


def test_pandas_reads_every_example_once(demo):
    files = (demo.folder / "run/predictions").glob("*.parquet")
    assert sorted(pd.concat(map(pd.read_parquet, files))["row"]) == list(range(1797))


def test_mlflow_holds_parameters_curves_and_files(demo):
    client = MlflowClient(f"sqlite:///{demo.folder}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("ensemblage").experiment_id])
    assert (run.info.status, run.data.params["ensemble.size"]) == ("FINISHED", "4")
    lines = (demo.folder / "run/history.jsonl").read_text().splitlines()
    for split in ("train", "validation"):
        for name in ("ensemble", "diversity"):
            curve = client.get_metric_history(run.info.run_id, f"{split}/{name}")
            assert [point.value for point in curve] == [json.loads(e)[split][name] for e in lines]
        assert f"{split}/member_3" in run.data.metrics
    stored = Path(client.download_artifacts(run.info.run_id, ""))
    for name in ("config.yaml", "report.html", "predictions/test.parquet"):
        assert (stored / name).read_bytes() == (demo.folder / "run" / name).read_bytes()
    assert len(list(stored.rglob("member-*.safetensors"))) == 4
