"""Coverage and width of `predict --coverage 0.9` on rows that the run never saw.

Runs are kept in --runs, so that a change to the analysis needs no new training.
"""

import argparse
import json
import math
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from turns import DATA

import ensemblage
from analysis.api import analyze_run
from analysis.storage import read_predictions

LEVEL, MOST_ROWS = 0.9, 8000


def train(table: dict, data: Path, seed: int, run: Path) -> pd.DataFrame:
    """Trains the default on up to three quarters of the rows, and returns the others."""
    frame = pd.read_csv(data / "tables" / f"{table['name']}.csv").sample(frac=1, random_state=seed)
    given = min(MOST_ROWS, 3 * len(frame) // 4)
    if not (run / "analysis.json").exists():
        config = {"data.target": table["target"], "data.task": "regression", "seed": seed}
        settings = {"tracking.uri": "none", "train.baselines": False}
        ensemblage.train(config, settings, data=frame[:given], out=run, resume=True, quiet=True)
    return frame[given:]


def measure(run: Path, fresh: pd.DataFrame, target: str) -> dict[str, float]:
    """Beside ours, constant intervals that are calibrated on the same test rows."""
    analyze_run(run, report=False)
    found, truth = ensemblage.predict(run, fresh, coverage=LEVEL), fresh[target]
    test = read_predictions(run / "predictions/test.parquet")
    errors = np.sort(np.abs(test.outputs().mean(axis=0) - test.labels).ravel())
    margin = errors[math.ceil((len(errors) + 1) * LEVEL) - 1]
    covered = {
        "ours": truth.between(found["lower"], found["upper"]),
        "constant": (truth - found["prediction"]).abs() <= margin,
    }
    quartiles = pd.qcut(found["prediction"], 4, labels=False)
    figures = {"width over constant": (found["upper"] - found["lower"]).mean() / (2 * margin)}
    for name, inside in covered.items():
        figures[name] = inside.mean()
        figures |= {f"{name} q{q + 1}": x for q, x in inside.groupby(quartiles).mean().items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["protein", "ames"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--runs", type=Path, default=Path("runs/intervals"))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--train-only", action="store_true", help="Leave the fresh rows unseen.")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*categories that training did not see")
    index = json.loads((options.data / "tables/index.json").read_text())
    for table in (each for each in index if each["name"] in options.tables):
        rows = []
        for seed in range(options.splits):
            run = options.runs / f"{table['name']}-{seed}"
            fresh = train(table, options.data, seed, run)
            if not options.train_only:
                rows.append(measure(run, fresh, table["target"]))
        if rows:
            print(f"{table['name']}, {len(fresh):,} fresh rows")
            print(pd.DataFrame(rows).mean().round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
