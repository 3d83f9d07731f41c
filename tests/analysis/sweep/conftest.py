import json

import numpy as np
import pytest

from analysis.io.run_folder import trial_name
from analysis.storage import PredictionWriter

EXAMPLES = 300


def _write_split(run, split, errors, seed, task):
    """Members whose mistakes have the size `errors`, on examples that all trials share."""
    shared, own = np.random.default_rng(len(split)), np.random.default_rng([seed, len(split)])
    if task == "regression":
        labels = shared.normal(size=(EXAMPLES, 1))
        noise = shared.normal(size=(EXAMPLES, 1)) + own.normal(size=(3, EXAMPLES, 1))
        kind, names, outputs = "values", ["y"], labels + errors * noise
    elif task == "multilabel":
        labels = shared.integers(2, size=(EXAMPLES, 3))
        noise = shared.normal(size=(EXAMPLES, 3)) + own.normal(size=(3, EXAMPLES, 3))
        kind, names, outputs = "multilabel", [0, 1, 2], 2 * labels - 1 + errors * noise
    else:
        labels = shared.integers(3, size=EXAMPLES)
        noise = shared.normal(size=(EXAMPLES, 3)) + own.normal(size=(3, EXAMPLES, 3))
        odds = np.exp(2 * np.eye(3)[labels] + errors * noise)
        kind, names, outputs = "probs", [0, 1, 2], odds / odds.sum(axis=2, keepdims=True)
    file = run / "predictions" / f"{split}.parquet"
    with PredictionWriter(file, kind=kind, members="abc", names=names, split=split) as writer:
        writer.write(np.arange(EXAMPLES), labels, outputs)


@pytest.fixture
def stored_sweep(tmp_path):
    """Writes a sweep folder in format 1, by hand, so that later releases must still open it.

    A point is its settings, with `errors` as (validation, test) and `status` by seed.
    """

    def write(points, seeds=3, task="regression", splits=("validation", "test"), name="made"):
        folder, stored = tmp_path / "sweep", []
        for number, point in enumerate(map(dict, points)):
            errors, statuses = point.pop("errors"), point.pop("status", {})
            settings = {"ensemble.size": 3, "objective.l2": 0.001} | point
            stored.append(
                settings | ({"objective.measure": "tight"} if point["objective.diversity"] else {})
            )
            for seed in range(seeds):
                run, status = (
                    folder / "trials" / trial_name(number, seed),
                    statuses.get(seed, "finished"),
                )
                run.mkdir(parents=True)
                error = "DivergedError: <b>NaN</b>" if status == "failed" else None
                record = {"format": 1, "status": status, "error": error, "epochs": 3}
                (run / "run.json").write_text(json.dumps(record))
                lines = [json.dumps({"seconds": clock}) + "\n" for clock in (9, 10, 11)]
                (run / "history.jsonl").write_text("".join(lines))
                for split, size in zip(splits, errors, strict=False):
                    if status in ("finished", "stopped"):
                        _write_split(run, split, size, seed, task)
        keys = [key for key in points[0] if "." in key]
        sweep = {"format": 1, "keys": keys, "seeds": list(range(seeds)), "points": stored}
        record = {"format": 1, "name": name, "status": "finished", "sweep": sweep}
        (folder / "run.json").write_text(json.dumps(record))
        return folder

    return write
