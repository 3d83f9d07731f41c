from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from analysis import analyze, storage
from analysis.io.errors import InputError
from analysis.predictor import named_predictor, stored_analysis
from analysis.storage import PredictionWriter, read_predictions
from tests.analysis.synthetic import classifiers, regressors, store

# Written once by the first release. Every later one must read them, so never regenerate them.
SAMPLES = Path(__file__).parent / "samples" / "format_1"


def test_format_1_classification_still_opens():
    stored = read_predictions(SAMPLES / "classification.parquet")
    assert (stored.members, stored.names, stored.split) == (["a", "b"], ["cat", "dog"], "test")
    assert (stored.weight_norms, stored.l2, stored.rows.tolist()) == ([3, 5], 0.001, [7, 2, 4])
    loss = analyze(SAMPLES / "classification.parquet").losses["cross_entropy"]["ensemble"]
    assert loss == pytest.approx(-np.log([0.8, 0.7, 0.4]).mean())


def test_format_1_regression_and_predictors_still_open():
    assert analyze(SAMPLES / "regression.parquet").losses["squared"]["ensemble"] == 0.5
    with stored_analysis(SAMPLES) as stored:
        combined = named_predictor(stored, "weighted").combine(np.array([[[0.0]], [[20.0]]]))
    assert combined.prediction.item() == 2.5


@pytest.mark.parametrize("kind", ["probs", "votes", "values"])
def test_batches_come_back_exactly_across_row_groups(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(storage, "ROW_GROUP_BYTES", 2000)
    outputs, labels = regressors(targets=3) if kind == "values" else classifiers()
    outputs = outputs.argmax(axis=2) if kind == "votes" else outputs
    path, header = tmp_path / "p.parquet", {"members": "abcd", "names": "xyz", "split": "test"}
    with PredictionWriter(path, kind=kind, **header) as writer:
        for rows in np.array_split(np.arange(300), 7):
            writer.write(rows, labels[rows], outputs[:, rows])
    stored = read_predictions(path)
    assert len(list(stored.blocks())) > 3
    np.testing.assert_array_equal(stored.outputs(), outputs)
    np.testing.assert_array_equal(stored.labels, labels)
    np.testing.assert_array_equal(np.stack(pd.read_parquet(path)["member_3"]), outputs[3])


def test_a_failed_write_keeps_the_old_file(tmp_path):
    probs, labels = classifiers()
    path = store(tmp_path / "p.parquet", probs, labels)
    with pytest.raises(InputError, match="expected outputs"):
        store(path, probs[:, 1:], labels)
    assert list(tmp_path.iterdir()) == [path] and read_predictions(path).examples == 300


def test_newer_foreign_and_damaged_files_are_refused(tmp_path, monkeypatch):
    damaged = store(tmp_path / "damaged.parquet", *classifiers())
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "foreign.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 2)
        store(tmp_path / "newer.parquet", *classifiers())
    for name, cause in (("damaged", "is truncated, d"), ("foreign", "metadata"), ("newer", "Upgr")):
        with pytest.raises(InputError, match=cause):
            analyze(tmp_path / f"{name}.parquet")
