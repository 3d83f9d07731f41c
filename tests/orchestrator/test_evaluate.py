import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import ensemblage
from analysis.api import analyze_run
from analysis.io.errors import InputError
from orchestrator.cli.app import app
from orchestrator.evaluate import evaluate

RELEASED = Path(__file__).parents[1] / "released"
QUICK = {"data.limit": None, "train.epochs": 4, "train.lr": 0.02, "ensemble.size": 3}


def table(rows, seed, shift=0.0, names=("cat", "dog")):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows))
    amount = a + b + shift + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"a": a, "b": b, "y": np.take(names, amount > 0) if names else amount})


@pytest.fixture
def train(fit):
    def train(frame, **overrides):
        return fit(QUICK | {"data.target": "y"} | overrides, frame).path

    return train


@pytest.fixture
def run(train):
    return train(table(600, 0))


def messages(result):
    return " ".join(warning["message"] for warning in result.warnings)


def test_new_rows_get_the_runs_own_choices_and_what_predict_gives(run):
    new = table(300, 1)
    result, stored = evaluate(run, new[["y", "b", "a"]]), ensemblage.analyze(run)
    predicted = ensemblage.predict(run, new, coverage=0.9, uncertainty=True)

    accuracy = (predicted.prediction == new.y).mean()
    assert result.metrics["ensemble"]["accuracy"] == pytest.approx(accuracy)
    assert (result.lead_certificate["examples"], result.warnings) == (300, [])
    for name in ("weighted", "calibrated", "subset", "threshold"):
        assert result.predictors[name] == stored.predictors[name]
    changes = result.drift["changes"]
    now = {name: each["reference"] + each["mean"] for name, each in changes.items()}
    covered = np.mean([label in each for label, each in zip(new.y, predicted["set"], strict=True)])
    assert now["error"] == pytest.approx(1 - accuracy)
    assert now["coverage"] == pytest.approx(covered)
    assert now["novel"] == pytest.approx((predicted.novelty_p <= 0.05).mean())
    assert changes["loss"]["reference"] == pytest.approx(stored.metrics["ensemble"]["nll"])
    assert result.verdict["drift"].startswith("Within noise")


@pytest.mark.parametrize("overrides", [{}, {"objective.loss": "gaussian", "ensemble.folds": 2}])
def test_a_shift_shows_in_the_loss_and_in_the_runs_intervals(train, overrides):
    frame = table(600, 0, names=None)
    run = train(frame, **overrides)
    result = evaluate(run, table(200, 1, shift=1.5, names=None), target_range=(-20, 20))
    changes = result.drift["changes"]
    assert changes["loss"]["interval"][0] > 0 > changes["coverage"]["interval"][1]
    assert ("squared" in changes) == bool(overrides)
    assert result.verdict["drift"].startswith("Worse than")
    assert result.verdict["coverage"].startswith("Calibrated again")
    assert result.predictors["weighted"] == ensemblage.analyze(run).predictors["weighted"]
    assert evaluate(run, frame).repeats["seen"] == 510


def test_rows_that_the_run_trained_on_are_not_certified_or_compared(run):
    result = evaluate(run, table(600, 0))
    assert result.repeats["seen"] == 510
    assert result.lead_certificate["examples"] == result.drift["examples"] == 90
    assert result.drift["changes"]["loss"]["mean"] == pytest.approx(0, abs=1e-6)
    assert "510 of the 600 examples have inputs that the run trained" in messages(result)
    assert "90 of the 600 examples have inputs of the run's own test" in messages(result)

    rows = pd.read_parquet(run / "predictions/train.parquet")["row"]
    result = evaluate(run, table(600, 0).iloc[rows])
    assert result.lead_certificate is None
    assert result.verdict["drift"] == "The drift is unknown: no example has unseen inputs."


def test_unknown_labels_count_as_errors_and_missing_ones_not_at_all(run):
    new = table(300, 1)
    right = (ensemblage.predict(run, new).prediction == new.y)[100:].sum()
    new["y"] = ["bird"] * 60 + [None] * 40 + [label.upper() for label in new.y[100:]]
    result = evaluate(run, new)
    error = result.drift["changes"]["error"]
    assert (result.examples, result.drift["unknown_labels"]) == (200, 60)
    assert error["reference"] + error["mean"] == pytest.approx(1 - right / 260)
    assert result.lead_certificate is None
    assert "60 rows of a class that the model lacks" in messages(result)
    assert "40 rows without a target" in messages(result)


@pytest.mark.parametrize(
    "names", [(False, True), (3, 10), ("007", "12"), ("1.0", "a"), ("EU", "NA")]
)
def test_a_file_with_one_class_names_it_as_training_did(train, tmp_path, names):
    frame = table(200, 0, names=names)
    run = train(frame.astype({"y": "category"}), **{"data.task": "classification"})
    for place, name in enumerate(names):
        frame[frame.y == name].to_csv(tmp_path / "new.csv", index=False)
        counts = evaluate(run, tmp_path / "new.csv").metrics["classes"]["examples"]
        assert counts[place] == sum(counts) == (frame.y == name).sum()


@pytest.mark.parametrize(("key", "reason"), [("time", "time order"), ("group", "groups")])
def test_what_withheld_the_runs_certificate_withholds_the_new_one(train, key, reason):
    frame = table(300, 0).assign(column=np.arange(300) // 2, weight=1.0)
    run = train(frame, **{f"data.{key}": "column", "data.weight": "weight"})
    result = evaluate(run, table(100, 1))
    assert reason in result.certificates_withheld
    assert "so each counts once" in messages(result)
    assert "loss" in result.drift["changes"]


@pytest.mark.parametrize("folds", [None, 2])
def test_a_run_without_a_test_split_is_certified_on_the_new_rows(train, folds):
    run = train(table(300, 0), **{"data.test": 0, "ensemble.folds": folds})
    result = evaluate(run, table(100, 1))
    assert (result.lead_certificate["examples"], result.drift["changes"]) == (100, {})
    assert result.decisions["fitted_on"] == "validation"
    assert len(result.predictors["uniform"]["weights"]) == len(ensemblage.load(run).members)


def test_arrays_and_datasets_give_their_labels_in_any_form(fit, tmp_path):
    def arrays(rows, seed):
        frame = table(rows, seed, names=(0, 1))
        return frame[["a", "b"]].to_numpy(np.float32), frame.y.to_numpy()

    x, y = arrays(60, 1)
    np.savez(tmp_path / "new.npz", x_test=x, y_test=y)
    np.save(tmp_path / "x.npy", x)
    pd.DataFrame({"y": y}).to_csv(tmp_path / "y.csv", index=False)
    forms = [((x, y), None), (x, list(y)), (tmp_path / "new.npz", None)]
    forms.append((tmp_path / "x.npy", tmp_path / "y.csv"))
    dataset = TensorDataset(*map(torch.tensor, arrays(200, 0)))
    own = (TensorDataset(torch.tensor(x), torch.tensor(y)), None)
    for data, more in ((arrays(200, 0), []), (dataset, [own])):
        run = fit(QUICK, data).path
        expected = (ensemblage.predict(run, x).prediction == y).mean()
        for new, labels in forms + more:
            found = evaluate(run, new, labels=labels).metrics["ensemble"]["accuracy"]
            assert found == pytest.approx(expected)
    with pytest.raises(InputError, match="have no labels"):
        evaluate(run, x)
    with pytest.raises(InputError, match="60 examples, but 59 labels"):
        evaluate(run, (x, y[1:]))


def test_a_table_without_a_header_has_its_target_where_training_had_it(fit, tmp_path):
    for name, seed in (("old", 0), ("new", 1)):
        frame = table(200, seed, names=None)[["a", "y", "b"]]
        frame.to_csv(tmp_path / f"{name}.csv", header=False, index=False)
    run = fit(QUICK | {"data.source": str(tmp_path / "old.csv"), "data.target": 1}).path
    errors = ensemblage.predict(run, tmp_path / "new.csv").prediction - frame.y
    found = evaluate(run, tmp_path / "new.csv").metrics["ensemble"]["rmse"]
    assert found == pytest.approx(np.sqrt((errors**2).mean()))
    with pytest.raises(InputError, match="needs all 3 columns"):
        evaluate(run, frame[["a", "b"]].to_numpy())


@pytest.mark.parametrize(
    ("run", "data"),
    [("5b2c1d0/images", "5b2c1d0/pictures"), ("f1a988a/tabular", "f1a988a/table.csv")],
)
def test_a_stored_run_finds_its_own_training_examples(run, data):
    result = evaluate((RELEASED / run).as_uri(), RELEASED / data)
    test = pd.read_parquet(RELEASED / run / "predictions/test.parquet")
    assert result.examples - result.repeats["seen"] == len(test)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.drop(columns="y"), "has no column 'y'"),
        (lambda new: new.assign(y=None), "Every target in the DataFrame is missing"),
        (lambda new: new.assign(y=1), "unlike all the model's classes"),
        (lambda new: new.drop(columns="a"), "lacks the column 'a'"),
    ],
)
def test_bad_data_is_refused_with_the_cause(run, change, message):
    with pytest.raises(InputError, match=message):
        evaluate(run, change(table(20, 1)))


def test_the_command_leaves_the_run_alone_unless_told_to_save(run, tmp_path):
    analyze_run(run, report=False)
    before = (run / "analysis.json").read_text()
    file, report = tmp_path / "new.csv", tmp_path / "new.html"
    table(300, 1, shift=2).to_csv(file, index=False)
    command = ["evaluate", str(run), str(file), "--delta", "0.01"]

    answer = CliRunner().invoke(app, [*command, "--report", str(report)])
    assert answer.exit_code == 0, answer.output
    for text in (answer.stdout, report.read_text()):
        assert "Drift from the stored test result" in text
        assert "Worse than the stored test result" in text
    assert (run / "analysis.json").read_text() == before

    answer = CliRunner().invoke(app, [*command, "--json", "--save"])
    assert json.loads(answer.stdout)["delta"] == 0.01
    assert ensemblage.load(run).calibration.examples == 300

    shutil.rmtree(run / "predictions")
    answer = CliRunner().invoke(app, command)
    assert (answer.exit_code, "no stored predictions" in answer.stderr) == (2, True)


def test_chunks_give_the_analysis_of_the_whole_file(run, tmp_path, monkeypatch):
    new = pd.concat([table(200, 1), table(600, 0)[:100]], ignore_index=True)
    new.loc[30:69, "y"] = None  # Whole chunks without a row to score.
    new.loc[[5, 250], "y"] = "fox"
    new.to_csv(tmp_path / "new.csv", index=False)
    whole = evaluate(run, tmp_path / "new.csv")
    monkeypatch.setattr("orchestrator.predict.model.CHUNK_ROWS", 16)

    found = evaluate(run, tmp_path / "new.csv")

    assert (found.examples, found.repeats, found.warnings) == (258, whole.repeats, whole.warnings)
    for key in ("accuracy", "nll", "roc_auc"):
        assert found.metrics["ensemble"][key] == pytest.approx(whole.metrics["ensemble"][key])
    for count in (299, 301):
        with pytest.raises(InputError, match=f"300 examples, but {count} labels"):
            evaluate(run, tmp_path / "new.csv", labels=["cat"] * count)


def test_progress_is_shown_unless_the_caller_is_quiet(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("analysis.io.progress.SILENT_SECONDS", 0)
    monkeypatch.setattr("orchestrator.predict.model.CHUNK_ROWS", 16)
    config = QUICK | {"data.target": "y", "tracking.uri": "none", "train.baselines": False}
    run = ensemblage.train(config, data=table(200, 0), out=tmp_path / "run", quiet=True)
    assert capsys.readouterr().err == ""
    evaluate(run, table(100, 1))
    shown = capsys.readouterr().err
    assert "Predicting: 16 of 100 rows" in shown and "Analysing: 1 of" in shown
