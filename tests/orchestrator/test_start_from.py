"""`train --from RUN`."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import ensemblage
from orchestrator.config.files import load_config

QUIET = {"tracking.uri": "none", "train.baselines": False}
UNCHANGED = {"train": {"epochs": 1, "lr": 1e-9}}


def table(rows, seed, shift=0.0):
    x = np.random.default_rng(seed).normal(size=(rows, 2)) + shift
    kind = np.select([x[:, 0] > 0.5, x[:, 1] > 0], ["oak", "elm"], "ash")
    return pd.DataFrame({"a": 100 * x[:, 0], "b": x[:, 1], "kind": kind})


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    table(500, 0).to_csv(folder / "old.csv", index=False)
    given = {"data": {"source": str(folder / "old.csv"), "target": "kind"}, "ensemble.size": 2}
    return ensemblage.train(given | QUIET | {"train.epochs": 12}, out=folder / "run", quiet=True)


@pytest.fixture
def go_on(first, tmp_path):
    def go_on(given=None, data=None, start_from=first, out="next"):
        options = {"data": data, "out": tmp_path / out, "start_from": start_from, "quiet": True}
        return ensemblage.train(QUIET | (given or {}), **options)

    return go_on


def certificate(run):
    return run.analysis.verdict["risk"]


def test_continuing_keeps_the_members_the_config_and_the_certificate(first, go_on):
    run, rows = go_on(UNCHANGED), table(50, 9)

    before, after = (ensemblage.load(each).outputs(rows) for each in (first, run))
    np.testing.assert_allclose(after, before, atol=1e-4)
    assert certificate(run) == certificate(first)
    assert "at most" in certificate(run)
    assert load_config(f"{run.folder}/config.yaml").ensemble.start_from == first.folder


def test_new_rows_keep_the_scaling_and_the_classes(first, go_on):
    shifted = table(300, 1, shift=1.5).query("kind != 'ash'")
    run, rows = go_on({"train.epochs": 3}, shifted), table(400, 9)

    assert ensemblage.load(run).names == ["ash", "elm", "oak"]
    assert (ensemblage.predict(run, rows).prediction == rows.kind).mean() > 0.85
    assert "No certificate" not in certificate(run)


def test_added_members_learn_and_a_third_run_keeps_both_scalings(first, go_on):
    grown, rows = go_on({"ensemble.size": 3}, table(500, 2, shift=0.3)), table(200, 9)
    third = go_on(UNCHANGED, table(100, 3), start_from=grown, out="third")

    outputs = ensemblage.load(grown).outputs(rows)
    right = np.array(["ash", "elm", "oak"])[outputs.argmax(2)] == rows.kind.to_numpy(str)
    assert right.mean(1).min() > 0.9 and len(right) == 3
    np.testing.assert_allclose(ensemblage.load(third).outputs(rows), outputs, atol=1e-4)


def test_certificate_is_withheld_where_an_earlier_run_trained_on_the_test_rows(go_on):
    second = go_on(UNCHANGED, table(200, 1))
    third = go_on(UNCHANGED | {"data.split_seed": 1}, table(500, 0), second, "third")

    assert "No certificate: the run that this one started from" in certificate(third)
    assert "of the 75 test examples" in certificate(third)


def test_certificate_is_withheld_where_that_is_unknown(first, go_on, tmp_path):
    released = shutil.copytree(first, tmp_path / "released")
    (released / "seen_inputs.npy").unlink()

    assert certificate(go_on(UNCHANGED, start_from=released)) == certificate(first)
    assert "may have trained" in certificate(go_on(UNCHANGED, table(200, 1), released, "other"))


def test_regression_keeps_the_scaling_of_its_targets(go_on, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    given = {"ensemble.members": [{"model": "mlp"}], "train.epochs": 2} | QUIET
    before = ensemblage.train(given, data=(x, 50 * x[:, 0]), out=tmp_path / "a", quiet=True)

    after = go_on(UNCHANGED | {"ensemble.members.0.count": 2}, (x + 5, x[:, 0] + 900), before)

    old, new = (ensemblage.load(each).outputs(x) for each in (before, after))
    np.testing.assert_allclose(new[:1], old, atol=1e-3)


@pytest.mark.parametrize(
    ("given", "data", "cause"),
    [
        ({"ensemble.size": 1}, None, "at least 2 of tabular"),
        ({"ensemble.model": "mlp"}, None, "at least 2 of tabular"),
        ({"ensemble.folds": 2}, None, "that run's ensemble.folds"),
        ({"ensemble.model_args.width": 7}, None, "do not fit tabular-1"),
        ({}, table(99, 1).replace("oak", "fir"), "of a class that the earlier run lacks"),
        ({}, table(99, 1).drop(columns="b"), "lacks the column 'b'"),
    ],
)
def test_what_would_lose_or_misread_something_is_refused(go_on, given, data, cause):
    with pytest.raises(ValueError, match=cause):
        go_on(given, data)


def test_a_runs_weight_file_gets_a_warning_where_the_scaling_is_refitted(fit, tmp_path):
    given = {"data.target": "kind", "train.epochs": 1}
    weights = {
        "ensemble.weights": str(fit(given, table(99, 0)).path / "model/member-0.safetensors")
    }

    same, other = (fit(given | weights, table(99, seed)).record()["warnings"] for seed in (0, 1))

    assert same == []
    assert f"--from {tmp_path / 'run-0'} in place" in other[0]


def test_validation_rows_that_the_members_trained_on_get_a_warning(go_on):
    def warned(run):
        return [w["message"] for w in run.analysis.warnings if "validation ex" in w["message"]]

    again = go_on(UNCHANGED | {"data.split_seed": 1})

    assert "of the 75 validation examples" in warned(again)[0]
    assert warned(go_on(UNCHANGED, start_from=again, out="third")) == warned(again)
    assert not warned(go_on(UNCHANGED, out="same")) + warned(
        go_on(UNCHANGED, table(99, 1), out="new")
    )


def test_starting_weights_are_checked_where_their_run_is_known(fit, tmp_path):
    given = {"data.target": "kind", "train.epochs": 1}
    member = fit(given, table(99, 0)).path / "model/member-0.safetensors"
    copy, foreign = shutil.copy(member, tmp_path / "start.safetensors"), tmp_path / "foreign.pt"
    torch.save(load_file(member), foreign)

    def risk(weights, rows, **more):
        run = fit(given | {"ensemble.weights": str(weights)} | more, rows)
        return ensemblage.analyze(run.path).verdict["risk"]

    assert "of the 15 test examples" in risk(member, table(99, 0), **{"data.split_seed": 1})
    assert "at most" in risk(member, table(99, 1))
    assert "may have trained on the test examples" in risk(copy, table(99, 0))
    assert "assumes that the starting weights" in risk(foreign, table(99, 0))


def test_a_truncated_member_file_is_named(first, go_on, tmp_path):
    file = shutil.copytree(first, tmp_path / "cut") / "model/member-1.safetensors"
    file.write_bytes(file.read_bytes()[:-9])

    with pytest.raises(ValueError, match=r"member-1\.safetensors is missing, truncated"):
        go_on(start_from=tmp_path / "cut")


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"ensemble.size": [1, 2]}, "at least 2 of tabular"),
        ({"ensemble.start_from": ["a", "b"]}, "cannot hold ensemble.start_from"),
        ({"data.scaling": ["none", "standard"]}, "start_from keeps that run's"),
    ],
)
def test_a_sweep_refuses_points_that_would_not_start_from_the_run(first, tmp_path, space, cause):
    given = {"data.target": "kind", "ensemble.start_from": first.folder, "sweep": {"space": space}}

    with pytest.raises(ValueError, match=cause):
        ensemblage.sweep(QUIET | given, data=table(99, 1), out=tmp_path / "sweep", quiet=True)


def test_the_command_needs_nothing_but_the_run(first, ensemblage_command):
    done = ensemblage_command("train", "--from", first.folder, "--out", "next")

    assert done.returncode == 0, done.stderr
    assert "Starting from 2 trained members" in done.stderr
