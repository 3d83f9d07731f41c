import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from analysis import analyze
from analysis.io.errors import InputError
from analysis.storage import PredictionWriter, read_predictions
from orchestrator.cli.app import app

DIVERSITY = "objective.diversity"


def point(diversity, validation, test, **more):
    return {DIVERSITY: diversity, "errors": (validation, test), **more}


def outputs(folder, trial, split):
    stored = read_predictions(folder / "trials" / trial / "predictions" / f"{split}.parquet")
    return stored.outputs(), stored.labels


@pytest.mark.parametrize(
    ("joint", "winner", "opening", "words"),
    [
        ((0.8, 0.8), 1, "Yes.", "better by more than noise"),
        ((0.8, 1.0), 1, "Not measurably.", "within noise"),
        ((0.8, 1.3), 1, "No.", "worse by more than noise"),
        ((1.2, 1.3), 0, "No: independent training won", "worse by more than noise"),
        ((1.2, 1.0), 0, "Not measurably: independent training won", "within noise"),
        ((1.2, 0.7), 0, "Unclear: independent training won", "better by more than noise"),
        ((1.0, 1.0), 0, "Not measurably: independent training won", "within noise"),
    ],
)
def test_validation_chooses_and_test_evaluates(stored_sweep, joint, winner, opening, words):
    result = analyze(stored_sweep([point(0.0, 1, 1), point(0.5, *joint)]))
    assert (result.winner, result.control) == (winner, 0)
    assert result.verdict["diversity"].startswith(opening)
    assert words in result.verdict["diversity"]


def test_changing_the_test_labels_cannot_change_any_choice(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 0.8), point(1.0, 1.5, 3)])
    before = analyze(folder)
    # The labels become what the worst point predicts, which makes it the best on test.
    flattering = outputs(folder, "p002-s0", "test")[0].mean(axis=0)
    for file in folder.glob("trials/*/predictions/test.parquet"):
        old = read_predictions(file)
        with PredictionWriter(file, kind="values", members="abc", names="y", split="test") as new:
            new.write(old.rows, flattering, old.outputs())
    after = analyze(folder)

    assert after.points_table().test_loss.idxmin() == 2
    assert after.winner == before.winner == 1
    assert after.best_trial == before.best_trial
    assert after.against_best_member["members"] == before.against_best_member["members"]


def test_the_tables_hold_what_the_predictions_say(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 0.9)])
    analyze(folder).save(folder)
    trials, points = (pd.read_parquet(folder / f"{name}.parquet") for name in ("trials", "points"))

    def losses(trial):
        values, labels = outputs(folder, trial, "test")
        return [
            ((values.mean(0) - labels) ** 2).mean(),
            ((values - labels) ** 2).mean(),
            values.var(0).mean(),
        ]

    expected = np.array([losses(name) for name in trials.trial])
    names = ["test_loss", "test_member_loss", "test_diversity"]
    np.testing.assert_allclose(trials[names], expected)
    np.testing.assert_allclose(points[names], expected.reshape(2, 3, 3).mean(axis=1))
    assert points.loss_change[1] == pytest.approx(points.test_loss[1] - points.test_loss[0])
    assert (points.test_loss_low < points.test_loss).all()
    assert list(trials[DIVERSITY]) == [0] * 3 + [0.5] * 3
    assert list(trials.seconds) == [3] * 6  # The slow first epoch counts as any other.


def test_the_control_has_the_winners_other_settings(stored_sweep):
    grid = [(0.1, 0.0, 0.9), (0.1, 0.5, 1.0), (0.2, 0.0, 1.2), (0.2, 0.5, 0.8)]
    result = analyze(stored_sweep([point(d, e, e, **{"objective.l2": l2}) for l2, d, e in grid]))
    assert (result.winner, result.control) == (3, 2)


def test_the_single_baseline_is_the_best_member_on_validation(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 2)], seeds=1)
    values, labels = outputs(folder, "p001-s0", "validation")
    best = int(((values - labels) ** 2).mean(axis=(1, 2)).argmin())
    values, labels = outputs(folder, "p001-s0", "test")
    against = analyze(folder).against_best_member
    assert against["members"] == [{"trial": "p001-s0", "member": best}]
    assert against["loss"]["reference"] == pytest.approx(((values[best] - labels) ** 2).mean())


@pytest.mark.parametrize("status", ["failed", "stopped", "interrupted"])
def test_a_point_that_lacks_a_seed_cannot_win(stored_sweep, status):
    result = analyze(stored_sweep([point(0.0, 1, 1), point(0.5, 0.5, 0.5, status={1: status})]))
    assert result.winner == 0
    assert list(result.trials_table().status).count(status) == 1


def test_a_failed_control_leaves_the_question_open(stored_sweep):
    result = analyze(stored_sweep([point(0.0, 1, 1, status={0: "failed"}), point(0.5, 1, 1)]))
    assert result.verdict["diversity"].startswith("Unknown")
    assert "DivergedError" in result.warnings[0]["message"]


def test_the_certificate_is_that_of_the_best_seed(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 0.8)], task="classification")
    result = analyze(folder, delta=0.01)
    winners = result.trials_table().query("point == 1").set_index("trial")
    assert result.best_trial == winners.validation_loss.idxmin()
    alone = analyze(folder / "trials" / result.best_trial, delta=0.01)
    assert result.lead_certificate == alone.lead_certificate
    assert winners.test_accuracy[result.best_trial] == alone.metrics["ensemble"]["accuracy"]


def test_without_a_test_split_nothing_is_certified(stored_sweep):
    folder = stored_sweep(
        [point(0.0, 1, 1), point(0.5, 0.8, 1)], 1, "classification", ["validation"]
    )
    result = analyze(folder)
    assert result.lead_certificate is None
    assert {"no_test", "one_seed"} <= {warning["code"] for warning in result.warnings}


def test_analyze_rebuilds_the_report_and_keeps_text_as_text(stored_sweep):
    models = [{"ensemble.model_args.hidden": value} for value in ([8, 8], "<i>$x$")]
    points = [point(d, 1 - d / 9, 1, **model) for model in models for d in (0.0, 0.5)]
    points += [point(n / 11, 1, 1, **models[0]) for n in range(1, 10)]
    points.append(point(1.0, 1, 1, status={0: "failed"}, **models[1]))
    folder = stored_sweep(points, seeds=1, task="classification", name="<script>")

    answer = CliRunner().invoke(app, ["analyze", str(folder)])

    assert answer.exit_code == 0, answer.output
    assert "Did diversity help?" in answer.stdout
    page = (folder / "report.html").read_text()
    for title in ("against the gap", "Member loss", "Size against diversity", "against compute"):
        assert title in page
    assert not any(tag in page for tag in ("<script>", "<i>", "<b>"))
    assert "&lt;b&gt;NaN" in page
    assert "[8, 8]" in set(pd.read_parquet(folder / "trials.parquet")["ensemble.model_args.hidden"])


def test_a_uri_gives_the_same_verdict(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 0.8)])
    assert analyze(folder.as_uri()).to_dict() == analyze(folder).to_dict()


def test_a_sweep_that_cannot_be_read_is_refused_with_the_cause(stored_sweep):
    folder = stored_sweep([point(0.0, 1, 1), point(0.5, 0.8, 0.8)], seeds=1)
    with pytest.raises(InputError, match="takes no --split"):
        analyze(folder, "validation")
    (folder / "trials/p000-s0/predictions/test.parquet").unlink()
    with pytest.raises(InputError, match="p000-s0 are missing"):
        analyze(folder)
    (folder / "trials/p000-s0/run.json").write_text("{")
    with pytest.raises(InputError, match=r"p000-s0.run\.json is damaged"):
        analyze(folder)
    shutil.rmtree(folder / "trials")
    with pytest.raises(InputError, match="No point of this sweep has finished"):
        analyze(folder)
    (folder / "run.json").write_text(json.dumps({"sweep": {"format": 2}}))
    with pytest.raises(InputError, match="newer Ensemblage"):
        analyze(folder)


def test_several_labels_are_compared_by_their_hamming_loss(stored_sweep, tmp_path):
    points = [
        {"objective.diversity": 0, "errors": (2, 2)},
        {"objective.diversity": 1, "errors": (1, 1)},
    ]
    result = analyze(stored_sweep(points, task="multilabel"))
    control, winner = (each["figures"]["test_hamming_loss"]["mean"] for each in result.points)
    assert result.points[1]["against_control"]["error"]["mean"] == pytest.approx(winner - control)
    assert f"a Hamming loss of {winner:.2%}" in result.verdict["winner"]
    assert result.lead_certificate["name"] == "test_set_hamming"
    page = result.write_report(tmp_path / "report.html").read_text()
    assert "Hamming loss" in page and "accuracy" not in page and "error rate" not in page
