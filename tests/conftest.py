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
SLOW_FIXTURES = {"ray_cluster", "two_nodes", "ensemblage_command", "mlflow_server", "serve", "s3"}
SHARED_RAY = ExitStack()


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="home-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    # Without this file in its home, a Ray head asks cloud metadata addresses where it runs.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(STAY_HOME, PYTHONUSERBASE=site.getuserbase(), HOME=home.name)
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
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
