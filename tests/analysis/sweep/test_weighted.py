"""A sweep compares its trials by the loss that they trained on, as far as they share it."""

from dataclasses import replace

import numpy as np
import pytest

import ensemblage
from analysis.io.run_folder import predictions_file, read_record
from analysis.storage import read_predictions, write_predictions
from analysis.sweep.metrics import split_metrics
from analysis.sweep.stored import epoch_loss, shared_loss_keys
from orchestrator.storage.run_folder import RunFolder

POINTS = [{"objective.diversity": weight, "errors": (1 + weight,) * 2} for weight in (0.0, 0.5)]


def rewrite(folder, swept, change):
    RunFolder(folder).update(
        sweep=read_record(folder)["sweep"] | {"loss_keys": shared_loss_keys(swept)}
    )
    for point, trial in enumerate(sorted(folder.glob("trials/*"))):
        for file in (predictions_file(trial, split) for split in ("validation", "test")):
            write_predictions(file, change(read_predictions(file), point))


@pytest.mark.parametrize(("swept", "winner"), [([], 1), (["data.weight"], 0)])
def test_rows_without_weight_choose_nothing(stored_sweep, swept, winner):
    def exact_where_it_counts(stored, point):
        counts, outputs = stored.rows < 10, stored.outputs()
        if point:
            outputs[:, counts] = stored.labels[counts]
        return replace(stored, sample_weights=counts * 2.0, blocks=lambda: iter([outputs]))

    folder = stored_sweep(POINTS, seeds=1)
    rewrite(folder, swept, exact_where_it_counts)
    found = ensemblage.analyze(folder)
    assert (found.winner, found.weighted) == (winner, not swept)
    assert (found.trials[1]["validation_loss"] == 0) == (not swept)


@pytest.mark.parametrize(("swept", "winner"), [([], 1), (["objective.loss"], 0)])
def test_an_own_loss_chooses_the_winner(stored_sweep, tmp_path, swept, winner):
    folder = stored_sweep(POINTS, seeds=1, task="classification")
    rewrite(folder, swept, lambda old, point: replace(old, own_losses=np.full(300, 7.0 - point)))
    found = ensemblage.analyze(folder)
    assert (found.winner, found.loss) == (winner, "cross_entropy" if swept else "own")
    assert found.against_best_member["loss"]["reference"] < 3  # Still in cross-entropy.
    assert ("objective.loss" in found.write_report(tmp_path / "r.html").read_text()) == (not swept)
    epoch = {"validation": {"ensemble": 0, "loss": 1}}
    assert epoch_loss(epoch, shared_loss_keys(swept)) == winner


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_whole_weight_counts_as_that_many_copies(stored_sweep, task):
    trial = stored_sweep(POINTS[:1], seeds=1, task=task) / "trials/p000-s0"
    stored = read_predictions(predictions_file(trial, "test"))
    counts = stored.rows % 4
    rows = np.repeat(stored.rows, counts)
    copies = replace(
        stored, labels=stored.labels[rows], blocks=lambda: iter([stored.outputs()[:, rows]])
    )
    found = split_metrics(replace(stored, sample_weights=counts)).figures
    assert found == pytest.approx(split_metrics(copies).figures)
