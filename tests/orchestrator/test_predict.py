import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import ensemblage
from analysis.api import analyze_run
from analysis.io.errors import InputError
from analysis.predictor import Predictor
from analysis.storage import read_predictions
from orchestrator.cli.app import app

LABELS = ["=1+1", "-5", "@home"]
TWO_INPUTS = """
import torch
from sizes_of_two_inputs import WIDTH

class Net(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(5, WIDTH), torch.nn.Linear(WIDTH + 3, outputs)

    def forward(self, x, word):
        return self.head(torch.cat([x, self.words(word)], dim=1))
"""


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    score = rng.normal(size=200)
    frame = pd.DataFrame(
        {
            "id": [f"{n:04}" for n in range(200)],
            "age": rng.integers(18, 80, 200),
            "score": score,
            "city": rng.choice(["Köln", "Oslo", None], 200),
            "plan": np.take(LABELS, np.digitize(score + rng.normal(size=200), [-0.5, 0.5])),
            "spent": 5000 + 900 * score + rng.normal(size=200),
        }
    )
    frame.loc[::9, "score"] = np.nan
    return frame


@pytest.fixture
def run(fit, people):
    model = {"ensemble.model_args": {"hidden": [8], "batch_norm": True, "dropout": 0.2}}
    return fit({"data.target": "plan", "data.drop": "spent", **model}, people).path


def stored(run):
    return read_predictions(run / "predictions" / "test.parquet")


def probabilities(table):
    return table.filter(like="probability_").to_numpy()


def command(*words):
    return CliRunner().invoke(app, ["predict", *map(str, words)])


def test_fresh_process_reproduces_the_stored_predictions(run, people, ensemblage_command, tmp_path):
    test = stored(run)
    members = np.exp(test.outputs())
    rows = people.iloc[test.rows, ::-1].drop(columns="plan")
    (tmp_path / "analysis.py").write_text("raise SystemExit('a file of the user')")
    for count in (len(rows), 1):
        rows[:count].to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
        done = ensemblage_command("predict", run, "new.csv", "--out", "out.parquet", "--keep", "id")
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "", 1), done.stderr
        table, mean = pd.read_parquet(tmp_path / "out.parquet"), members[:, :count].mean(axis=0)
        np.testing.assert_allclose(probabilities(table), mean, atol=1e-6)
        assert table["prediction"].tolist() == np.take(test.names, mean.argmax(axis=1)).tolist()
        dissent = members[:, :count].argmax(axis=2) != mean.argmax(axis=1)
        np.testing.assert_allclose(table["disagreement"], dissent.mean(axis=0))
        assert table["id"].tolist() == rows["id"][:count].tolist()


def test_every_certified_classifier_has_the_loss_that_was_certified(run, people):
    analysis, ensemble, rows = (
        analyze_run(run, report=False),
        ensemblage.load(run),
        stored(run).rows,
    )
    certified = {detail["predictor"] for detail in analysis.certificate_details}
    assert {"weighted", "subset", "calibrated_floored", "vote"} <= certified
    for detail in analysis.certificate_details:
        table = ensemble.predict(people.iloc[rows], detail["predictor"])
        if detail["loss"] == "zero_one":
            losses = table["prediction"] != people["plan"][rows]
        else:
            losses = -np.log(
                [table[f"probability_{y}"][n] for n, y in people["plan"][rows].items()]
            )
        assert np.mean(losses) == pytest.approx(detail["observed"], abs=1e-6), detail


def test_certified_regression_is_in_own_units_and_clipped(fit, people):
    run = fit({"data.target": "spent"}, people).path
    analysis = analyze_run(run, report=False, target_range=(0, 10_000))
    test = people.iloc[stored(run).rows]
    for detail in analysis.certificate_details:
        table = ensemblage.predict(run, test, detail["predictor"])
        error = np.mean((table["prediction"] - test["spent"]) ** 2)
        assert error == pytest.approx(detail["observed"], rel=1e-5)
    far = test.assign(score=1e6)
    clipped = ensemblage.predict(run, far, analysis.predictor("uniform_clipped"))["prediction"]
    assert clipped.between(0, 10_000).all()
    assert not ensemblage.predict(run, far)["prediction"].between(0, 10_000).any()


def test_several_targets(fit, people):
    run = fit({"data.target": ["spent", "age"]}, people).path
    table, members = ensemblage.predict(run, people.iloc[stored(run).rows]), stored(run).outputs()
    for what, expected in (("prediction", members.mean(0)), ("disagreement", members.std(0))):
        np.testing.assert_allclose(table[[f"{what}_spent", f"{what}_age"]], expected, rtol=1e-4)


def test_members_outside_the_subset_are_not_run(run, people):
    ensemble = ensemblage.load(run)
    expected = np.exp(ensemble.outputs(people)[[0, 2]]).mean(axis=0)
    ensemble.members["mlp-1"].register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    table = ensemble.predict(people, Predictor("classification", (0.5, 0, 0.5, 0)))
    np.testing.assert_allclose(probabilities(table), expected, atol=1e-6)


def test_unseen_category_and_blanks_work_with_a_warning(run):
    with pytest.warns(UserWarning, match="'Lima'"):
        table = ensemblage.predict(run, {"age": None, "score": "?", "city": "Lima"})
    assert probabilities(table).sum() == pytest.approx(1)


def test_more_rows_than_a_batch_keep_their_order(run, people):
    once, often = (ensemblage.predict(run, pd.concat([people] * count)) for count in (1, 21))
    pd.testing.assert_frame_equal(often[-200:], once, atol=1e-6)


def test_arrays(fit, tmp_path):
    x = np.random.default_rng(0).normal(3, 2, (60, 2, 4))
    run = fit(data=(x, x[:, 0, 0] > 3)).path
    ensemble, test = ensemblage.load(run), stored(run)
    np.savez(tmp_path / "new.npz", X=x[test.rows], y=test.labels)
    np.testing.assert_allclose(ensemble.outputs(tmp_path / "new.npz"), test.outputs(), atol=1e-5)
    np.testing.assert_allclose(ensemble.outputs(x[test.rows[0]]), test.outputs()[:, :1], atol=1e-5)
    assert ensemble.predict(x)["prediction"].dtype == bool


def test_images_are_named_and_not_augmented(fit, tmp_path):
    rng, files = np.random.default_rng(0), []
    for n in range(30):
        files.append(f"{'cat' if n < 15 else 'dog'}/{n:02}.png")
        (tmp_path / "pets" / files[-1]).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (16 + n % 3, 18, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "pets" / files[-1])
    run = fit({"data.source": str(tmp_path / "pets"), "data.augment": ["crop", "flip"]}).path
    test, table = stored(run), ensemblage.predict(run, tmp_path / "pets")
    expected = np.exp(test.outputs()).mean(axis=0)
    assert table["file"].tolist() == files
    np.testing.assert_allclose(probabilities(table)[test.rows], expected, atol=1e-5)
    one = ensemblage.predict(run, tmp_path / "pets" / files[test.rows[0]])
    np.testing.assert_allclose(probabilities(one), expected[:1], atol=1e-5)


def test_own_model_travels_with_the_run(fit, ensemblage_command, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "net.py").write_text(TWO_INPUTS)
    (code / "sizes_of_two_inputs.py").write_text("WIDTH = 2")
    x, word = torch.randn(40, 3), torch.arange(40) % 5
    dataset = torch.utils.data.TensorDataset(x, word, word % 2)
    run = fit({"ensemble.model": f"{code / 'net.py'}:Net"}, dataset).path.rename(tmp_path / "moved")
    shutil.rmtree(code)
    test = stored(run)
    np.savez(tmp_path / "new.npz", x.numpy()[test.rows], word.numpy()[test.rows])
    done = ensemblage_command("predict", run, "new.npz", "--out", "out.csv")
    assert done.returncode == 0, done.stderr
    found = probabilities(pd.read_csv(tmp_path / "out.csv"))
    np.testing.assert_allclose(found, np.exp(test.outputs()).mean(axis=0), atol=1e-6)
    Image.new("L", (3, 3)).save(tmp_path / "new.png")
    with pytest.raises(InputError, match="trained on a Dataset"):
        ensemblage.predict(run, tmp_path / "new.png")


@pytest.mark.parametrize("inside", ["", "best"], ids=["run", "sweep"])
@pytest.mark.parametrize("place", [str, lambda path: path.as_uri()], ids=["folder", "uri"])
def test_run_or_sweep_in_a_folder_or_at_a_uri(run, people, tmp_path, inside, place):
    analyze_run(run, report=False)
    shutil.copytree(run, tmp_path / "kept" / inside)
    found = ensemblage.predict(place(tmp_path / "kept"), people, "weighted")
    pd.testing.assert_frame_equal(found, ensemblage.predict(run, people, "weighted"))


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_formulas_stay_text(run, people, tmp_path, suffix, separator):
    texts = ["=cmd()", " +A1", "\t=1", "-2+3", "-1.5", "a;=1", "a\r=1", "plain"]
    people[:8].assign(**{"=id": texts}).to_parquet(tmp_path / "new.parquet")
    people.to_parquet(tmp_path / "all.parquet")

    def written(*words):
        assert command(run, *words, "--out", tmp_path / f"out.{suffix}").exit_code == 0
        with (tmp_path / f"out.{suffix}").open(newline="") as file:
            return list(csv.reader(file, delimiter=separator))

    kept = [row[0] for row in written(tmp_path / "new.parquet", "--keep", "=id")]
    assert kept == ["'=id", *(f"'{text}" for text in texts[:4]), *texts[4:]]
    assert '"a;=1"' in (tmp_path / f"out.{suffix}").read_text()
    labels = ensemblage.predict(run, people)["prediction"]
    expected = labels.replace({"=1+1": "'=1+1", "@home": "'@home"}).tolist()
    assert [row[0] for row in written(tmp_path / "all.parquet")[1:]] == expected


def test_bad_input_gets_one_line_and_costs_no_file(run, people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    analyze_run(run, report=False)
    people.assign(prediction=1).to_csv("new.csv")
    people.drop(columns="age").to_csv("short.csv")
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("model"))
    shutil.copytree(run, "cut")
    (tmp_path / "cut" / "model" / "member-1.safetensors").write_bytes(b"cut")
    shutil.copytree(run, "mixed")
    other = {"format": 1, "predictors": {"subset": {"task": "regression", "weights": [1]}}}
    (tmp_path / "mixed" / "analysis.json").write_text(json.dumps(other))
    (tmp_path / "out.csv").write_text("earlier")
    cases = {
        "lacks the column 'age'": [run, "short.csv"],
        "none.csv does not exist": [run, "none.csv"],
        "no run at nowhere": ["nowhere", "new.csv"],
        "is not a run folder": ["new.csv", run],
        "no trained model at": [(tmp_path / "nowhere").as_uri(), "new.csv"],
        "Finish it with --resume": ["unfinished", "new.csv"],
        "member-1.safetensors does not load": ["cut", "new.csv"],
        "no predictor 'best'. There are: uniform": [run, "new.csv", "--predictor", "best"],
        "is for regression with 1": ["mixed", "new.csv", "--predictor", "subset"],
        "no column 'ids'. Did you mean 'id'": [run, "new.csv", "--keep", "ids"],
        "Cannot keep 'prediction'": [run, "new.csv", "--keep", "prediction"],
        "Cannot use the device 'gpu'": [run, "new.csv", "--device", "gpu"],
        "must end in .csv": [run, "new.csv", "--out", "out.xlsx"],
        "would overwrite the input": [run, "out.csv"],
        "a run's own results": [run, "new.csv", "--out", run / "predictions" / "test.parquet"],
        "Cannot write": [run, "new.csv", "--out", "new.csv/out.csv"],
    }
    for cause, words in cases.items():
        done = command("--out", "out.csv", *words)
        assert (done.exit_code, done.stderr.count("\n")) == (2, 1), (cause, done.output)
        assert cause in done.stderr
    assert (tmp_path / "out.csv").read_text() == "earlier"


@pytest.fixture
def customers():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "tenure": rng.integers(0, 72, 1500),
            "charges": rng.uniform(20, 120, 1500),
            "plan": rng.choice(["month", "year"], 1500),
        }
    )
    frame["left"] = np.where(rng.normal(frame["tenure"], 20) < 25, "yes", "no")
    frame["spent"] = rng.normal(10 * frame["charges"], frame["charges"])
    return frame


def fit_customers(fit, customers, target):
    other = {"left": "spent", "spent": "left"}[target]
    settings = {"data.target": target, "data.drop": other, "data.limit": 800, "train.epochs": 5}
    return fit(settings, customers[:800]).path


@pytest.mark.parametrize("target", ["left", "spent"])
def test_options_add_columns_that_keep_their_promises(fit, customers, target):
    run, fresh = fit_customers(fit, customers, target), customers[800:]
    options = {"coverage": 0.8, "uncertainty": True, "abstain": 0.2}
    unsaved = ensemblage.predict(run, fresh, **options)
    analyze_run(run, report=False)
    shutil.rmtree(run / "predictions")
    ensemble = ensemblage.load(run)
    plain, table = ensemble.predict(fresh), ensemble.predict(fresh, **options)
    pd.testing.assert_frame_equal(table, unsaved)
    pd.testing.assert_frame_equal(table[plain.columns], plain)
    added = ["set", "entropy"] if target == "left" else ["lower", "upper", "std"]
    assert list(table)[plain.shape[1] :] == [*added, "epistemic", "novelty_p", "abstained"]
    if target == "left":
        covered = [label in each for label, each in zip(fresh[target], table["set"], strict=True)]
    else:
        covered = fresh[target].between(table["lower"], table["upper"])
    assert 0.7 < np.mean(covered) < 0.9 and 0.1 < table["abstained"].mean() < 0.3
    assert (table["novelty_p"] <= 0.1).mean() < 0.18
    of_subset = ensemble.predict(fresh, "subset", **options)
    pd.testing.assert_frame_equal(of_subset[added], table[added])

    odd = fresh[:2].assign(tenure=[10_000, 30], plan=["year", "lifetime"])
    with pytest.warns(UserWarning, match="lifetime"):
        flagged = ensemble.predict(odd, uncertainty=True, abstain=0.01)
    assert flagged["abstained"].all()
    assert flagged["novelty_p"].tolist() == [1 / (ensemble.calibration.examples + 1)] * 2


def test_the_command_writes_sets_and_uses_the_threshold(fit, customers, tmp_path):
    run, inputs, out = fit_customers(fit, customers, "left"), tmp_path / "a.csv", tmp_path / "b.csv"
    found = analyze_run(run, report=False, costs=(1, 5)).threshold
    customers[:800].iloc[stored(run).rows].to_csv(inputs, index=False)
    words = run, inputs, "--out", out, "--keep", "left"
    done = command(*words, "--predictor", "threshold", "--coverage", 0.95, "--abstain", 0.1)
    assert done.exit_code == 0 and "at most" in done.stderr
    table = pd.read_csv(out)
    assert (table["prediction"] == "yes").equals(table["probability_yes"] >= found["value"])
    recall = (table["prediction"][table["left"] == "yes"] == "yes").mean()
    assert found["value"] < 0.4 and recall == pytest.approx(found["recall"]["observed"])
    assert ["no", "yes"] in [json.loads(cell) for cell in table["set"]]
    for level, cause in ((0.999, "needs at least 999 test examples"), (90, "between 0 and 1")):
        refused = command(*words, "--coverage", level)
        assert refused.exit_code == 2 and cause in refused.stderr


def test_a_released_run_is_calibrated_from_its_stored_predictions():
    released = Path(__file__).parents[1] / "released/5b2c1d0"
    before = (released / "images/analysis.json").read_bytes()
    for source in (released / "images", (released / "images").as_uri()):
        table = ensemblage.predict(source, released / "pictures", coverage=0.5, uncertainty=True)
        assert table["novelty_p"].between(0, 1).all() and len(table["set"]) == 12
    assert (released / "images/analysis.json").read_bytes() == before
    with pytest.raises(InputError, match="no calibration"):
        ensemblage.predict(released / "mlflow_model", released / "table.csv", coverage=0.5)
