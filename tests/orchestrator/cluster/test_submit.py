"""What `submit` uploads, and what it refuses before it needs a cluster."""

import io
import json
import os
import shlex
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from orchestrator.cli.app import app
from orchestrator.cluster.jobs.bundle import ENTRYPOINT, write_bundle
from orchestrator.cluster.jobs.user_files import UserFiles
from orchestrator.config.files import dump_config, load_config, parse_overrides
from tests.orchestrator.cluster.servers import free_port


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Writes files from the working folder, which is tmp_path/my project."""
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")

    def write(files):
        for name, text in files.items():
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            (tmp_path / "my project" / name).write_text(text)

    return write


def uploaded(config):
    files = UserFiles()
    rewritten = files.take_from(config)
    return {os.path.relpath(file) for file in files.files}, rewritten


def test_code_travels_with_what_it_imports_and_nothing_else(here):
    here(
        {
            "nets/model.py": "import torch, blocks\ndef make():\n    from lib.deep import x",
            "nets/blocks.py": "import model",
            "lib/__init__.py": "",
            "lib/deep.py": "from . import other\nimport loader",
            "lib/big.bin": "",
            "loader.py": "this is no Python",
            "unrelated.py": "",
            ".env": "SECRET=1",
        }
    )

    files, config = uploaded({"ensemble": {"model": f"{os.getcwd()}/nets/model.py:make"}})

    assert files == {
        "nets/model.py",
        "nets/blocks.py",
        "lib/__init__.py",
        "lib/deep.py",
        "loader.py",
    }
    assert config == {"ensemble": {"model": "nets/model.py:make"}}


def test_package_of_an_editable_install_travels(here, tmp_path, monkeypatch):
    here({"../src/lab_nets/__init__.py": "", "../src/lab_nets/wide.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "src")

    files, _ = uploaded({"ensemble": {"model": "lab_nets.wide:Net"}})

    assert files == {"lab_nets/__init__.py", "lab_nets/wide.py"}


def test_relative_paths_travel_and_absolute_ones_stay(here):
    here(dict.fromkeys(["../a.csv", "b.csv", "pics/cat/1.png", "w.pt", "m.py", "digits"], ""))
    os.symlink("..", "pics/cat/loop")
    config = {
        "data": {"source": "../a.csv", "test": os.path.abspath("b.csv"), "validation": 0.1},
        "ensemble": {"members": [{"weights": "w.pt", "model_args": {"model": "x.py:y"}}]},
        "sweep": {
            "space": {"ensemble.model": ["mlp", "m.py:Net"], "data.source": ["digits", "pics"]}
        },
    }

    assert uploaded(config) == ({"../a.csv", "w.pt", "m.py", "pics/cat/1.png"}, config)


def test_a_backbones_weights_travel_unless_they_are_a_name(here):
    here({"a.pth": "", "b.pt": ""})
    config = {
        "ensemble": {"members": [{"backbone_args": {"weights": "a.pth"}}]},
        "sweep": {"space": {"ensemble.backbone_args.weights": ["b.pt", "IMAGENET1K_V1", None]}},
    }

    assert uploaded(config) == ({"a.pth", "b.pt"}, config)
    with pytest.raises(ValueError, match=r"c\.pth does not exist here"):
        uploaded({"ensemble": {"backbone_args": {"weights": "c.pth"}}})


def test_own_loss_and_diversity_terms_travel(here):
    here(dict.fromkeys(["loss.py", "term.py", "tight"], ""))
    space = {"objective.measure": ["tight", "gap", "term.py:spread"]}
    config = {"objective": {"loss": "loss.py:huber"}, "sweep": {"space": space}}

    assert uploaded(config) == ({"loss.py", "term.py"}, config)


def test_bundle_runs_the_shipped_packages_among_the_users_files(here, tmp_path):
    here({"../data/t.csv": "", "analysis.py": "raise SystemExit('hides our package')"})
    files = UserFiles()
    config = load_config(files.take_from({"data": {"source": "../data/t.csv"}}))
    files.add(tmp_path / "my project" / "analysis.py", "--include")
    archives = [tmp_path / "1.zip", tmp_path / "2.zip"]
    for archive in archives:
        write_bundle(archive, files.files, ["--version"], dump_config(config))
    zipfile.ZipFile(archives[0]).extractall(job := tmp_path / "job")
    (job / "orchestrator" / "machine.py").write_text("def version_of(_): return 'as shipped'")

    result = subprocess.run(
        ["sh", "-c", ENTRYPOINT],
        cwd=job,
        env=os.environ | {"PYTHONPATH": str(job)},
        capture_output=True,
        text=True,
    )

    assert result.stdout == "ensemblage as shipped\n", result.stderr
    inside = job / "user-files" / "my project"
    assert (inside / load_config(job / "job.yaml").data.source).exists()
    assert archives[0].read_bytes() == archives[1].read_bytes()


@pytest.fixture
def sent(here, ensemblage_command):
    """Submits to a local server that records the requests, as a cluster's proxy sees them."""
    seen = {"headers": []}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            seen["headers"].append(self.headers)
            seen[self.command] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(404 if self.command == "GET" and "packages" in self.path else 200)
            self.end_headers()
            job = {"job_id": "job", "submission_id": "job"}
            reply = job if self.command == "POST" else {"ray_version": "2.61.0"}
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PUT = answer

    def sent(*words):
        address = f"127.0.0.1:{server.server_port}"
        # In a process of its own, since Ray reads this variable only once.
        env = os.environ | {"RAY_AUTH_MODE": "disabled"}
        words = "submit", "--detach", "--address", address, *words
        result = ensemblage_command(*words, cwd=".", env=env)
        assert result.returncode == 0, result.stderr
        variables = json.loads(seen["POST"])["runtime_env"]["env_vars"]
        return seen["headers"], variables, zipfile.ZipFile(io.BytesIO(seen["PUT"]))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield sent
        server.shutdown()


def test_every_request_carries_the_headers_and_bad_ones_are_not_shown(sent, monkeypatch):
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"X-Team": "blue"}')
    headers, _, _ = sent("--", "train", "quickstart")
    assert {each["X-Team"] for each in headers} == {"blue"}

    for wrong in ("X: s3cret", '["s3cret"]', '{"X": 1}', '{"X": "s3cret\\n"}'):
        monkeypatch.setenv("RAY_JOB_HEADERS", wrong)
        line = refusal("--", "train", "quickstart")
        assert "RAY_JOB_HEADERS must be JSON" in line and "s3cret" not in line


@pytest.mark.parametrize(
    "uri",
    ["databricks", "databricks://team", "arn:aws:sagemaker:eu-west-1:1:mlflow-tracking-server/a"],
)
def test_managed_tracking_servers_reach_the_job(sent, monkeypatch, uri):
    assert sent("--", "train", "quickstart", f"tracking.uri={uri}")[1]["MLFLOW_TRACKING_URI"] == uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert sent("--", "train", "quickstart")[1]["MLFLOW_TRACKING_URI"] == uri


def test_the_experiment_reaches_the_job_and_a_local_store_does_not(sent, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///here.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "here")
    _, variables, bundle = sent("--", "train", "quickstart")
    assert "MLFLOW_TRACKING_URI" not in variables and b"experiment: here" in bundle.read("job.yaml")

    _, _, bundle = sent("--env", "MLFLOW_EXPERIMENT_NAME=there", "--", "train", "quickstart")
    assert b"experiment: there" in bundle.read("job.yaml")


def test_a_job_that_starts_from_a_run_gets_only_the_keys_that_were_given(sent, here):
    here({"more.yaml": "data: {source: new.csv}", "new.csv": "", "f.py": "", "old/run.json": ""})
    words = "more.yaml", f"objective.loss={os.path.abspath('f.py')}:f", "train.lr=1e-5"

    _, _, bundle = sent("--", "train", *words, "--from", "old")

    assert json.loads(bundle.read("job.yaml")) == {"data": {"source": "new.csv"}}
    for name in ("new.csv", "f.py", "old/run.json"):
        assert f"user-files/{name}" in bundle.namelist()
    command = bundle.read("start.sh").decode().partition("-m ensemblage ")[2].splitlines()[0]
    name, config, *overrides, start = shlex.split(command)
    assert (name, config, start) == ("train", "../job.yaml", "--from=old")
    assert parse_overrides(overrides) == {"objective.loss": "f.py:f", "train.lr": 1e-5}
    assert b"--from=runs:/1a" in sent("--", "train", "--from", "runs:/1a")[2].read("start.sh")


def refusal(*words):
    result = CliRunner().invoke(app, ["submit", "--address", f"127.0.0.1:{free_port()}", *words])
    assert result.exit_code == 2, result.output
    [line] = result.stderr.splitlines()
    return line


def test_upload_past_rays_limit_names_the_file(here, monkeypatch):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    from orchestrator.cluster.jobs import bundle

    assert bundle.RAY_UPLOAD_LIMIT == DASHBOARD_CLIENT_MAX_SIZE
    monkeypatch.setattr(bundle, "RAY_UPLOAD_LIMIT", 2**20)
    with open("big.npz", "wb") as file:
        file.write(os.urandom(2**21))

    line = refusal("--", "train", "data.source=big.npz")

    assert "limit of 1 MiB: 2 MiB in all, 2 of them in big.npz" in line


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "analyze", "run"], "runs train, sweep or predict"),
        (["--", "predict", "run", "new.csv", "--out", "out"], "no run at run"),
        (["--", "train", "quickstart", "train.epoch=1"], "train.epochs"),
        (["--", "train", "data.source=absent.csv"], "absent.csv does not exist here"),
        (["--", "train", "quickstart", "--resume"], "needs --out"),
        (["--include", "absent", "--", "train", "quickstart"], "--include: absent"),
        (["--env", "NOT_SET_HERE", "--", "train", "quickstart"], "no such variable"),
        (["--runtime-env", "list.yaml", "--", "train", "quickstart"], "not a Ray runtime"),
        (["--runtime-env", "pip.yaml", "--", "train", "quickstart"], "pip.yaml: "),
        (["--address", "ray://127.0.0.1:0", "--", "train", "quickstart"], "not a dashboard's"),
    ],
)
def test_wrong_input_is_refused_in_one_line(here, words, cause):
    here({"list.yaml": "[1]", "pip.yaml": "pip: 3"})

    assert cause in refusal(*words)


def test_address_that_nobody_answers_at_is_named(ensemblage_command):
    address = f"127.0.0.1:{free_port()}"
    env = os.environ | {"RAY_AUTH_TOKEN": "any"}

    result = ensemblage_command(
        "submit", "--address", address, "--", "train", "quickstart", env=env
    )

    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: No Ray Jobs server answers at http://{address}.")
