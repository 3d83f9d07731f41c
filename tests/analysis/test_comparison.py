"""Several runs on one split, and their union."""

import json

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

from analysis import analyze, storage
from analysis.io.errors import InputError
from analysis.storage import PredictionWriter
from orchestrator.cli.app import app
from tests.analysis.synthetic import classifiers, gaussians

PROBS = {split: classifiers(6, 200, seed=n) for n, split in enumerate(("validation", "test"))}


@pytest.fixture
def write(tmp_path):
    """Writes a run that holds some of the members of `splits`."""

    def write(name, members, splits=PROBS, record=None, rows=None, **header):
        folder, header = tmp_path / name, {"kind": "probs", "names": [0, 1, 2]} | header
        for split, (outputs, labels) in splits.items():
            file = folder / "predictions" / f"{split}.parquet"
            with PredictionWriter(file, members=members, split=split, **header) as writer:
                writer.write(np.arange(200) if rows is None else rows, labels, outputs[members])
        (folder / "run.json").write_text(json.dumps({"format": 1} | (record or {})))
        return folder

    return write


def test_the_union_is_one_run_of_all_members_and_differences_are_paired(write, monkeypatch):
    monkeypatch.setattr(storage, "ROW_GROUP_BYTES", 1000)  # The files' blocks then differ in size.
    first, second = write("a", [0, 1]), write("b", [2, 3, 4])
    result, whole = analyze([first, second.as_uri()]), analyze(write("c", [0, 1, 2, 3, 4]))
    for key in ("losses", "certificates", "decisions", "predictors"):
        assert getattr(result, key) == getattr(whole, key)
    assert result.members == ["a/0", "a/1", "b/2", "b/3", "b/4"]
    assert result.runs["b"]["metrics"] | {"disagreement": 0} == pytest.approx(
        analyze(second).metrics["ensemble"] | {"disagreement": 0}
    )

    probs, labels = PROBS["test"]
    a, b, both = (
        -np.log(probs[own].mean(0)[np.arange(200), labels])
        for own in (slice(2), slice(2, 5), slice(5))
    )
    found = result.runs["b"]["against"]["a"], result.runs["a"]["union"]
    for change, losses in zip(found, (b, both), strict=True):
        expected = stats.ttest_rel(losses, a).confidence_interval()
        assert change["loss"]["interval"] == pytest.approx(list(expected))


def test_the_command_names_the_better_run_and_keeps_names_as_text(write, tmp_path):
    worse = {split: (probs[::-1, :, ::-1], labels) for split, (probs, labels) in PROBS.items()}
    runs = [str(write("<b>", [0, 1], worse)), str(write("good", [2, 3]))]
    answer = CliRunner().invoke(app, ["analyze", *runs, "--report", str(tmp_path / "r.html")])
    assert answer.exit_code == 0, answer.output
    assert "good beats <b>: cross-entropy" in answer.stdout
    assert "Their union of 4 members is worse than good" in answer.stdout
    assert "good beats &lt;b&gt;" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rows": np.arange(200) + 50}, "200 rows and 200, with 150 in both"),
        ({"rows": np.arange(200)[::-1]}, "test splits differ"),
        ({"splits": {"test": PROBS["validation"]}}, "different labels"),
        ({"names": [0, 2, 1]}, "one predicts probs for '0', '1', '2'"),
        ({"splits": {"validation": PROBS["validation"]}}, "b: This run has no test"),
    ],
)
def test_runs_on_other_examples_are_refused(write, other, message):
    with pytest.raises(InputError, match=message):
        analyze([write("a", [0, 1]), write("b", [2, 3], **other)])


def test_labels_vouch_for_other_data_unless_they_are_sorted(write):
    def pair(name, splits):
        return [write(f"{name}{n}", [n], splits, {"fingerprint": n}) for n in (0, 1)]

    assert "are taken to be the same" in analyze(pair("mixed", PROBS)).warnings[0]["message"]
    runs = pair("sorted", {"test": (PROBS["test"][0], np.sort(PROBS["test"][1]))})
    with pytest.raises(InputError, match="sorted by class"):
        analyze(runs)
    for run in runs:
        (run / "config.yaml").write_text("data: {source: /pictures}")
    assert analyze(runs).size == 2


def test_only_distinct_runs_are_compared(write, tmp_path):
    run = write("a", [0, 1])
    with pytest.raises(InputError, match="given twice"):
        analyze([run, run])
    with pytest.raises(InputError, match="is no run"):
        analyze([run, tmp_path / "typo"])
    assert list(analyze([run, write("other/a", [2])]).runs) == [str(run), f"{tmp_path}/other/a"]


def test_the_union_fits_on_validation_only_if_the_runs_share_it(write):
    other = PROBS | {"validation": classifiers(6, 200, seed=5)}
    result = analyze([write("a", [0, 1]), write("b", [2, 3], other)])
    assert result.decisions["fitted_on"] == "fifth"
    assert "differ in their validation" in result.warnings[0]["message"]


def test_folds_stay_together(write):
    a, b = (write(n, m, record={"folds": 2}) for n, m in (("a", [0, 1]), ("b", [2, 3, 4, 5])))
    result = analyze([a, b])
    whole = analyze(write("c", [0, 2, 3, 1, 4, 5], record={"folds": 2}))
    assert (result.folds, result.decisions) == (2, whole.decisions)
    assert result.runs["a"]["members"] == [0, 3]
    assert analyze([a, b], "validation").size == 3
    assert analyze([a, write("d", [2, 3])]).decisions["fitted_on"] == "fifth"


def test_what_withholds_one_runs_certificate_withholds_the_unions(write):
    first = write("a", [0], input_ids=np.arange(200))
    assert analyze([first, write("b", [1], not_held_out="Seen.")]).certificates_withheld == "seen."
    ids = np.where(np.arange(200) < 50, -1, np.arange(200))
    assert analyze([first, write("c", [1], input_ids=ids)]).lead_certificate["examples"] == 150


def test_gaussian_members_beside_plain_ones_give_their_means(write):
    outputs, targets = gaussians(4, 200)
    a = write("a", [0, 1], {"test": (outputs, targets)}, kind="gaussian", names=["y"])
    b = write("b", [2, 3], {"test": (outputs[:, :, :1], targets)}, kind="values", names=["y"])
    expected = np.mean((outputs[:, :, :1].mean(0) - targets) ** 2)
    assert analyze([a, b]).losses["squared"]["ensemble"] == pytest.approx(expected)
