import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.orchestrator.cluster.project import Project
from tests.orchestrator.cluster.servers import Server, TwoNodes, answers, free_port


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The outputs of the project's run in one process."""
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.train_here()
    return project.outputs()


@pytest.fixture(scope="package")
def _nodes():
    if sys.platform != "linux":
        pytest.skip("two nodes on one machine need Linux's 127.0.0.2 and 127.0.0.3")
    # Short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder:
        nodes = TwoNodes(Path(folder))
        yield nodes
        nodes.end_second()
        nodes.head.end()


@pytest.fixture
def two_nodes(_nodes, project):
    _nodes.complete()
    project.env |= _nodes.token
    return _nodes


@pytest.fixture(scope="package")
def mlflow_server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    words = ["mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    words += ["--backend-store-uri=sqlite:///mlflow.db", "--artifacts-destination=artifacts"]
    server = Server(words, folder / "mlflow.log", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
    try:
        server.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"
    finally:
        server.end()


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """Gives the URI of a path in a local S3 server, which has the bucket `results`."""
    from pyarrow import fs

    port = free_port()
    words = ["moto.server", "-H", "127.0.0.1", "-p", port]
    server = Server(words, tmp_path_factory.mktemp("s3") / "s3.log", {})
    # With a region and keys, the client has nothing to ask anybody else for.
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"

    def uri(path):
        return f"s3://key:s3cret@{path}?{options}"

    try:
        server.wait_for(lambda: answers(f"http://127.0.0.1:{port}/"))
        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        store, bucket = fs.FileSystem.from_uri(uri("results") + "&allow_bucket_creation=true")
        store.create_dir(bucket)
        yield uri
    finally:
        server.end()
