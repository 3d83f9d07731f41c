"""Seeded ensembles and run folders for the tests."""

import json

import numpy as np
from scipy.special import expit, softmax

from analysis.storage import PredictionWriter


def classifiers(size=4, examples=300, classes=3, seed=0, skill=2.5):
    """[M, N, C] probabilities, whose noise is partly shared and partly their own, and labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    shared = skill * np.eye(classes)[labels] + rng.normal(size=(examples, classes))
    own = rng.normal(size=(size, examples, classes)) * np.linspace(0.7, 1.3, size)[:, None, None]
    return softmax(shared + own, axis=2), labels


def regressors(size=4, examples=300, targets=1, seed=0):
    """[M, N, D] values, and [N, D] targets that lie in [0, 10]."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform(0, 10, size=(examples, targets))
    shared = truth + rng.normal(size=truth.shape)
    return shared + 0.7 * rng.normal(size=(size, examples, targets)), truth


def gaussians(size=4, examples=300, targets=1, seed=0):
    """[M, N, 2D] means and standard deviations, and [N, D] targets whose noise grows with them."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, 10, size=(examples, targets))
    noise = 0.2 + centres / 5
    means = centres + 0.3 * noise * rng.normal(size=(size, examples, targets))
    stds = noise * rng.lognormal(0, 0.1, size=means.shape)
    return np.concatenate([means, stds], axis=2), rng.normal(centres, noise)


def taggers(size=4, examples=300, labels=5, seed=0):
    """[M, N, L] logits, and [N, L] labels that depend on each other, from common to rare."""
    rng = np.random.default_rng(seed)
    known = 1.5 * rng.normal(size=(examples, labels)) + np.linspace(0.5, -2.5, labels)
    truth = rng.random(known.shape) < expit(known + 1.5 * rng.normal(size=(examples, 1)))
    own = rng.normal(size=(size, examples, labels)) * np.linspace(0.5, 1.3, size)[:, None, None]
    return known + own, truth.astype(np.int8)


def store(path, outputs, labels, kind="probs", **header):
    header = {
        "members": [f"member {index}" for index in range(len(outputs))],
        "names": [f"name {index}" for index in range(outputs.shape[-1])],
        "split": "test",
    } | header
    with PredictionWriter(path, kind=kind, **header) as writer:
        writer.write(np.arange(len(labels)), labels, outputs)
    return path


def run_folder(folder, size=3, counts=(200, 60, 100), targets=None, classes=3, **header):
    """What training leaves: regression if `targets` is given, and no file for an empty split."""
    header = {"weight_norms": [50.0] * size, "l2": 2e-4} | header
    for seed, split in enumerate(("train", "validation", "test")):
        path, count = folder / "predictions" / f"{split}.parquet", counts[seed]
        if count and targets:
            store(path, *regressors(size, count, targets, seed), "values", split=split, **header)
        elif count:
            probs, labels = classifiers(size, count, classes, seed)
            logs = np.log(probs).astype(np.float32)
            store(path, logs, labels, "log_probs", split=split, **header)
    lines = []
    for epoch in range(1, 13):
        loss = 0.3 + 1 / epoch
        train = {"ensemble": loss - 0.2, "member_mean": loss - 0.1, "diversity": 0.06}
        held_out = {"ensemble": loss, "member_mean": loss + 0.15, "diversity": 0.08}
        held_out |= {} if targets else {"accuracy": 0.9 - 0.4 / epoch}
        lines.append(
            {"epoch": epoch, "train": train} | ({"validation": held_out} if counts[1] else {})
        )
    (folder / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    shares = {"data_share": 0.12, "compute_share": 0.81, "exchange_share": 0.07}
    timing = {"seconds": 3.5, "examples_per_second": 12345.0, **shares}
    (folder / "run.json").write_text(json.dumps({"format": 1, "name": "demo", "timing": timing}))
    return folder
