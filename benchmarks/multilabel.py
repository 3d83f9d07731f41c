"""Several labels at once: data.task=multilabel on yeast, against one LightGBM for each label.

Each split has 55% training, 12.5% validation, 12.5% calibration and 20% new rows. Every model
trains on the first and stops early on the second. The run's test split, which calibrates its tag
sets, is the third. All figures come from the new rows, which no model or calibration has seen.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from turns import DATA

import ensemblage

LABELS = [f"Class{number}" for number in range(1, 15)]
CONFIGS = {"networks": None, "tables": "tables"}
COVERAGES = (0.8, 0.9)
Splits = dict[str, pd.DataFrame]


def split(table: pd.DataFrame, seed: int) -> tuple[Splits, pd.DataFrame]:
    """What a run gets, and the new rows."""
    order = np.random.default_rng(seed).permutation(len(table))
    ends = [round(fraction * len(table)) for fraction in (0.55, 0.675, 0.8)]
    train, validation, test, new = (table.iloc[rows] for rows in np.split(order, ends))
    return {"train": train, "validation": validation, "test": test}, new


def mean_log_loss(new: pd.DataFrame, probabilities: np.ndarray) -> float:
    return float(log_loss(new[LABELS].to_numpy().ravel(), probabilities.ravel()))


def one_lightgbm_per_label(splits: Splits, new: pd.DataFrame, rate: float) -> np.ndarray:
    """[n, L] probabilities, with the library's other defaults."""
    train, validation = (splits[name].drop(columns=LABELS) for name in ("train", "validation"))
    found = []
    for label in LABELS:
        model = lightgbm.train(
            {"objective": "binary", "learning_rate": rate, "verbosity": -1},
            lightgbm.Dataset(train, splits["train"][label]),
            num_boost_round=2000,
            valid_sets=[lightgbm.Dataset(validation, splits["validation"][label])],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        found.append(model.predict(new.drop(columns=LABELS)))
    return np.stack(found, axis=1)


def ours(config: str | None, splits: Splits, new: pd.DataFrame, seed: int) -> dict[str, float]:
    keys = {"data.task": "multilabel", "data.target": LABELS, "seed": seed}
    keys |= {"tracking.uri": "none", "train.baselines": False}
    truth = new[LABELS].to_numpy(bool)
    with tempfile.TemporaryDirectory() as scratch:
        run = ensemblage.train(config, keys, data=splits, out=Path(scratch, "run"), quiet=True)
        model = ensemblage.load(run)
        probabilities = model.predict(new).filter(like="probability_").to_numpy()
        figures = {"log loss": mean_log_loss(new, probabilities)}
        for coverage in COVERAGES:
            sets = model.predict(new, coverage=coverage)["set"]
            chosen = np.array([[label in list(tags) for label in LABELS] for tags in sets])
            missed = (truth & ~chosen).sum(1) / truth.sum(1).clip(1)
            figures[f"true tags in the {coverage} set"] = 1 - missed.mean()
            figures[f"size of the {coverage} set"] = chosen.sum(1).mean()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="one for each split")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = pd.read_parquet(arguments.data / "tabular" / "yeast.parquet")

    results = []
    for seed in arguments.seeds:
        splits, new = split(table, seed)
        frequencies = np.tile(splits["train"][LABELS].mean(), (len(new), 1))
        figures = {"frequencies: log loss": mean_log_loss(new, frequencies)}
        for rate in (0.1, 0.03):
            probabilities = one_lightgbm_per_label(splits, new, rate)
            figures[f"LightGBM at rate {rate}: log loss"] = mean_log_loss(new, probabilities)
        for name, config in CONFIGS.items():
            found = ours(config, splits, new, seed)
            figures |= {f"{name}: {key}": value for key, value in found.items()}
        results.append(figures)
    by_split = pd.DataFrame(results, arguments.seeds).T
    summary = by_split.assign(mean=by_split.mean(axis=1), standard_error=by_split.sem(axis=1))
    print(summary.round(4).to_string())


if __name__ == "__main__":
    main()
