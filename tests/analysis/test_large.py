"""Many examples go block by block through files, and give the figures that memory would."""

import tracemalloc

import numpy as np
import pytest

from analysis.api import analyze
from analysis.io.errors import InputError
from tests.analysis.synthetic import classifiers, gaussians, regressors, store, taggers


def as_if_large(monkeypatch, values):
    """Every block and sample is then of about so many values."""
    for name in (
        "scratch.LARGEST_IN_MEMORY",
        "scratch._BYTES_PER_COPY",
        "scores.CHUNK_VALUES",
        "predictions.CHUNK_VALUES",
        "posthoc.subsets._BLOCK_VALUES",
        "uncertainty.calibrating.CHUNK_VALUES",
        "reliability.CHUNK_VALUES",
        "storage.ROW_GROUP_BYTES",
    ):
        monkeypatch.setattr(f"analysis.{name}", values)


def assert_alike(found, expected, place=""):
    if isinstance(expected, dict):
        assert list(found) == list(expected), place
        for key in expected:
            assert_alike(found[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list):
        for own, other in zip(found, expected, strict=True):
            assert_alike(own, other, place)
    elif isinstance(expected, float):
        # The optimisers of the weights stop within about this of each other.
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), place
    else:
        assert found == expected, place


@pytest.mark.parametrize("kind", ["probs", "votes", "values", "gaussian", "multilabel"])
def test_blocks_give_the_figures_of_the_whole(kind, tmp_path, monkeypatch):
    makers = {"values": regressors, "gaussian": gaussians, "multilabel": taggers}
    outputs, labels = makers.get(kind, classifiers)(4, 500, 2)
    order = np.argsort(labels.reshape(500, -1)[:, 0])  # So that the blocks differ.
    outputs = outputs.argmax(axis=2) if kind == "votes" else outputs
    file = store(tmp_path / "test.parquet", outputs[:, order], labels[order], kind, names="ab")
    options = {"target_range": (-20, 30)} if kind in ("values", "gaussian") else {}
    expected = analyze(file, **options).to_dict()

    as_if_large(monkeypatch, 450)

    assert_alike(analyze(file, **options).to_dict(), expected)


@pytest.mark.parametrize(("kind", "labels"), [("probs", 1), ("multilabel", 8)])
def test_memory_is_a_few_numbers_for_each_example_whatever_the_members(
    tmp_path, monkeypatch, kind, labels
):
    examples = 80_000 if kind == "probs" else 30_000
    analyze(store(tmp_path / "small.parquet", *classifiers(classes=2)))  # Imports and caches.
    as_if_large(monkeypatch, 1 << 15)
    monkeypatch.setattr("analysis.posthoc.fitting.TEMPERATURE_VALUES", 1 << 15)
    monkeypatch.setattr("analysis.uncertainty.calibrating._SET_VALUES", 1 << 15)
    made = classifiers(12, examples, 2) if kind == "probs" else taggers(12, examples, labels)
    file = store(tmp_path / "test.parquet", *made, kind)

    tracemalloc.start()
    try:
        analyze(file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    # One float for each member and label would be 96 bytes.
    assert peak < (80 + 24 * (labels - 1)) * examples


def test_an_analysis_that_would_not_fit_is_refused(tmp_path, monkeypatch):
    file = store(tmp_path / "test.parquet", *classifiers())
    monkeypatch.setattr("analysis.io.memory.machine_memory", lambda: 40_000)
    with pytest.raises(InputError, match="Analysing 300 examples needs"):
        analyze(file)
