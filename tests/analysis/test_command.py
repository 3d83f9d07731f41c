"""`ensemblage analyze`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from orchestrator.cli.app import app
from tests.analysis.synthetic import classifiers, run_folder


def run(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def test_json_is_one_object_and_needs_no_heavy_library(tmp_path):
    probs, labels = classifiers()
    np.savez(tmp_path / "p.npz", probs=probs[[0, 0, 1]], labels=labels)
    script = (
        "import sys; from ensemblage.__main__ import main\n"
        "try: main()\n"
        "finally: assert not {'torch', 'ray', 'mlflow', 'matplotlib'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "analyze", "p.npz", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert (found["size"], found["examples"]) == (3, 300)
    assert {"ensemble", "member_mean", "diversity", "bound"} < set(found["losses"]["zero_one"])
    assert set(found["certificates"]["tandem"]) == {"uniform", "optimized"}
    assert done.stderr.startswith("Warning: Identical predictions")


def test_tables_show_names_as_text_and_the_run_is_left_alone(tmp_path):
    folder = run_folder(tmp_path, members=["[bold]a", "[/b] :smile:", "c\x1b[2J"])
    before = sorted(folder.rglob("*"))
    done = run(folder, "--weights", "2,1,1")
    assert done.exit_code == 0 and "\x1b" not in done.stdout
    for text in ("[bold]a", "[/b] :smile:", "your weights", "tandem", "no guarantee", "at most"):
        assert text in done.stdout
    assert sorted(folder.rglob("*")) == before


def test_save_certifies_a_regression_run_afterwards(tmp_path):
    done = run(run_folder(tmp_path, targets=1), "--range", -1, 10, "--delta", 0.01, "--save")
    assert "With 99% confidence" in done.stdout
    saved = json.loads((tmp_path / "analysis.json").read_bytes())
    assert saved["predictors"]["uniform_clipped"]["clip"] == [-1, 10]


def test_member_files_and_a_report(tmp_path):
    probs, labels = classifiers(2)
    for name, array in (("a", np.log(probs[0])), ("b", np.log(probs[1])), ("y", labels)):
        np.save(tmp_path / f"{name}.npy", array)
    files = [tmp_path / "a.npy", tmp_path / "b.npy", "--labels", tmp_path / "y.npy"]
    refused = run(*files)
    assert refused.exit_code == 2 and "Are these logits?" in refused.stderr
    done = run(*files, "--kind", "logits", "--report", tmp_path / "new" / "r.html")
    assert "2 members on 300 test examples" in done.stdout
    assert (tmp_path / "new" / "r.html").read_text(encoding="utf-8").startswith("<!doctype")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "no file or folder absent"),
        ([".", "--weights", "a,b"], "numbers like"),
        ([".", "--save", "--split", "train"], "--save"),
        ([".", "--report", "run.json"], "would overwrite"),
    ],
)
def test_wrong_input_exits_2_with_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(run_folder(tmp_path))
    done = run(*arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
