import itertools
import os
import site
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# Ray and MLflow read these on import, and every process that a test starts inherits them.
STAY_HOME = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "DO_NOT_TRACK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
SLOW_FIXTURES = {
    "ray_cluster",
    "two_nodes",
    "hosts",
    "ensemblage_command",
    "mlflow_server",
    "serve",
    "s3",
}
SHARED_RAY = ExitStack()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="never pretend in tests/gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: known even where xdist is absent")
    home = tempfile.TemporaryDirectory(prefix="home-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    # Without this file in its home, a Ray head asks cloud metadata addresses where it runs.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(STAY_HOME, PYTHONUSERBASE=site.getuserbase(), HOME=home.name)
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    on_ray = {item.path for item in items if "ray_cluster" in item.fixturenames}
    for item in items:
        item.shares_ray = item.path in on_ray
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        # Under xdist, a file stays on one worker, and so do all who share the one Ray.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("ray" if item.shares_ray else item.path.stem))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    # A run joins any Ray that is up, so other files' results would depend on their order.
    if nextitem is None or not nextitem.shares_ray:
        SHARED_RAY.close()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets in ../shared/data are absent")
    return SHARED_DATA


@pytest.fixture(scope="module")
def ray_cluster():
    """An embedded Ray, which stays up while the next file uses it too."""
    from orchestrator.cluster.session import ray_session
    from orchestrator.config.schema import ClusterSettings
    from orchestrator.machine import available_cpus

    if available_cpus() < 2:
        pytest.skip("two Ray workers need two cores")
    SHARED_RAY.enter_context(ray_session(ClusterSettings()))


@pytest.fixture
def fit(tmp_path):
    """Trains `mlp` or the model given, without report or tracking, and returns the run's folder."""
    from orchestrator.progress import Reporter
    from orchestrator.run import Run
    from orchestrator.storage.run_folder import open_folder
    from orchestrator.train import prepare
    from orchestrator.training.defaults import load_for

    numbers = itertools.count()
    small = {"data.source": "digits", "data.limit": 200, "train.epochs": 2, "train.batch_size": 32}

    def fit(overrides=None, data=None):
        out = tmp_path / f"run-{next(numbers)}"
        config, _ = prepare(small | {"cluster.device": "cpu"}, overrides, data, out, False)
        for kind in config.model_sections():
            kind.model = "mlp" if kind.model == "auto" and config.prefers_tabular else kind.model
        with open_folder(out, resume=False) as folder:
            list(Run(config, load_for(config, data), folder, Reporter()).epochs())
        return folder

    return fit


@pytest.fixture
def outputs():
    """[M, N, C] stored outputs of a run's members."""
    from analysis.storage import read_predictions

    def outputs(folder, split="test"):
        return read_predictions(folder.path / "predictions" / f"{split}.parquet").outputs()

    return outputs
