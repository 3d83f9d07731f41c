"""Certificates and sets over many data sets, through the real split, records and analysis.

The members memorise their training rows, so any leak or unfair split flatters them at once.
"""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from analysis import analyze
from analysis.io.run_folder import RUN_FILE, SEEN_INPUTS_FILE, predictions_file
from analysis.provenance import Provenance
from analysis.storage import PredictionWriter
from members.data.base import SPLITS
from members.data.loading import load_data
from members.data.settings import MEMORY, DataSettings
from orchestrator.training.seen_before import SeenBefore

TRIALS, DELTA, LEVEL, ROWS = 40, 0.2, 0.7, 400
SETTINGS = DataSettings(source=MEMORY, task="classification", scaling="none", test=0.25)


def draw(rng, rows, tail=0.0):
    """[N, 2] inputs and their labels: two noisy classes, and a `tail` of 600 that inputs reveal."""
    x = rng.normal(size=(rows, 2)).astype(np.float32)
    y = (x[:, 0] + rng.normal(size=rows) > 0).astype(int)
    rare = rng.random(rows) < tail
    y[rare] = 2 + rng.integers(600, size=rare.sum())
    x[rare, 1] = 100 * y[rare]
    return x, y


class Memoriser:
    """Two members: sure of an input that they know, or of a rare class that they have seen."""

    def __init__(self, x, y, names):
        self.known = {row.tobytes(): label for row, label in zip(x, y, strict=True)}
        self.labels, self.codes = set(y), {name: code for code, name in enumerate(names)}

    def __call__(self, x):
        probs = np.full((2, len(x), len(self.codes)), 1e-6)
        second = 1 / (1 + np.exp(-np.outer([1.0, 2.0], x[:, 0])))
        probs[:, :, self.codes[0]], probs[:, :, self.codes[1]] = 1 - second, second
        for place, row in enumerate(x):
            label = self.known.get(row.tobytes(), round(row[1] / 100) or None)
            if label in self.labels and label in self.codes:
                probs[:, place, self.codes[label]] += 100
        return np.log(probs / probs.sum(axis=2, keepdims=True))


def store_run(folder, x, y, data, learnt):
    """Writes what training would, for members that learnt the rows at those positions."""
    model = Memoriser(x[learnt], y[learnt], data.info.names)
    about = {"kind": "log_probs", "members": ["a", "b"], "names": data.info.names}
    for name in SPLITS:
        split, file = data.splits[name], predictions_file(folder, name)
        with PredictionWriter(file, split=name, provenance=data.provenance[name], **about) as out:
            out.write(split.rows, split.targets, model(x[split.rows]))
    np.save(folder / SEEN_INPUTS_FILE, data.seen_inputs)
    (folder / RUN_FILE).write_text(json.dumps({"fingerprint": data.fingerprint}))
    return model


def long_tail(rng, folder, guarded):
    x, y = draw(rng, ROWS, tail=0.2)
    data = load_data(SETTINGS, (x, y), released=not guarded)
    model = store_run(folder, x, y, data, data.splits["train"].rows)
    return model, draw(rng, 1000, tail=0.2)


def copies(rng, folder, guarded):
    x, y = draw(rng, ROWS)
    rows = np.repeat(np.arange(ROWS), rng.choice([1, 1, 1, 1, 2, 6], ROWS))
    x, y = x[rows], y[rows]
    data = load_data(SETTINGS, (x, y))
    if not guarded:
        data = replace(data, provenance=dict.fromkeys(SPLITS, Provenance()))
    return store_run(folder, x, y, data, data.splits["train"].rows), draw(rng, 1000)


def parent_run(rng, folder, guarded):
    """The parent has the same split, or other rows, or the first half of these."""
    x, y = draw(rng, 2 * ROWS)
    end = rng.choice([ROWS, ROWS // 2])
    start = ROWS if end == ROWS and rng.random() < 0.5 else 0
    parent = load_data(SETTINGS, (x[:end], y[:end]))
    store_run(folder / "parent", x, y, parent, parent.splits["train"].rows)
    data = load_data(SETTINGS, (x[start : start + ROWS], y[start : start + ROWS]))
    if guarded:
        data = SeenBefore.read(folder / "parent", "the parent").applied_to(data, folds=False)
    for split in data.splits.values():
        split.rows = split.rows + start
    learnt = np.append(parent.splits["train"].rows, data.splits["train"].rows)
    return store_run(folder, x, y, data, learnt), draw(rng, 1000)


def simulate(scenario, tmp_path, guarded, trials):
    """For each data set that gets guarantees: whether the certificate failed, and the coverage."""
    failed, coverage = [], []
    for trial in range(trials):
        folder = tmp_path / str(trial)
        model, (x, y) = scenario(np.random.default_rng(trial), folder, guarded)
        if not guarded:  # The analysis of a trained run would find the fault by itself.
            (folder / RUN_FILE).unlink()
        result = analyze(folder, delta=DELTA)
        if result.lead_certificate is None:
            assert result.calibration["no_guarantee"]
            continue
        outputs, codes = model(x), np.array([model.codes.get(label, -1) for label in y])
        error = np.mean(result.predictor().combine(outputs).prediction != codes)
        failed.append(error > result.lead_certificate["bound"])
        with warnings.catch_warnings(action="ignore"):
            sets = result.assess(outputs, coverage=LEVEL)["set"]
        coverage.append(np.mean(sets[np.arange(len(y)), codes] & (codes >= 0)))
    return np.array(failed), np.array(coverage)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [long_tail, copies, parent_run])
def test_certificates_and_sets_keep_their_rates(scenario, tmp_path):
    failed, coverage = simulate(scenario, tmp_path, guarded=True, trials=TRIALS)
    print(f"{failed.sum()} of {len(failed)} failed; coverage {coverage.mean():.3f}")

    assert len(failed) >= (TRIALS // 3 if scenario is parent_run else TRIALS)
    assert failed.sum() <= binom.ppf(0.99, len(failed), DELTA)
    noise = 3 * coverage.std() / np.sqrt(len(coverage))
    # Copies make the sets a little larger than they need be.
    assert LEVEL - noise <= coverage.mean() <= LEVEL + noise + 0.02


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [long_tail, copies, parent_run])
def test_without_the_record_the_same_check_fails(scenario, tmp_path):
    failed, coverage = simulate(scenario, tmp_path, guarded=False, trials=8)
    print(f"{failed.sum()} of {len(failed)} failed; coverage {coverage.mean():.3f}")

    assert failed.mean() > 2 * DELTA and coverage.mean() < LEVEL - 0.05
