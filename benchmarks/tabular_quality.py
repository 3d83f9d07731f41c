"""How well the defaults do on three public tables, with only data.source and data.target set.

    python benchmarks/tabular_quality.py FOLDER [KEY=VALUE ...]

FOLDER holds adult-test.csv, titanic.csv and california_housing.csv. Each figure is a mean over
five splits. Compare settings by the validation column: the test column must choose nothing.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import ensemblage
from members.data.loading import load_data
from members.data.settings import DataSettings
from orchestrator.config.files import parse_overrides

TARGETS: dict[str, str | int] = {
    "adult-test.csv": -1,
    "titanic.csv": "Survived",
    "california_housing.csv": "median_house_value",
}
SPLIT_SEEDS = range(5)


def ensemble_scores(data: dict[str, Any], overrides: dict[str, Any]) -> list[float]:
    """Accuracy or RMSE of the plain average, on validation and on test."""
    with tempfile.TemporaryDirectory() as folder:
        config = {"data": data, "tracking.uri": "none"}
        run = ensemblage.train(config, overrides, out=folder, quiet=True)
        analyses = ensemblage.analyze(run, "validation"), run.analysis
    key = "rmse" if run.analysis.task == "regression" else "accuracy"
    return [analysis.metrics["ensemble"][key] for analysis in analyses]


def boosting_score(data: dict[str, Any]) -> float:
    """The same for scikit-learn's gradient boosting, on the same inputs and test rows."""
    loaded = load_data(DataSettings(**data))
    (x, y), (x_test, y_test) = (
        (np.asarray(split.inputs(np.arange(len(split)))), split.targets.ravel())
        for split in (loaded.splits["train"], loaded.splits["test"])
    )
    if loaded.info.task == "classification":
        return HistGradientBoostingClassifier(random_state=0).fit(x, y).score(x_test, y_test)
    predicted = HistGradientBoostingRegressor(random_state=0).fit(x, y).predict(x_test)
    return float(np.sqrt(np.mean((predicted - y_test) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = parse_overrides(arguments.overrides)

    print(f"{'file':<24}{'validation':>12}{'test':>10}{'test, range':>20}{'boosting, test':>16}")
    for file, target in TARGETS.items():
        rows = []
        for seed in SPLIT_SEEDS:
            data = {"source": str(arguments.folder / file), "target": target, "split_seed": seed}
            rows.append([*ensemble_scores(data, overrides), boosting_score(data)])
        scores = np.array(rows)
        shown = "{:.2%}".format if scores.max() <= 1 else "{:,.0f}".format
        validation, test, boosting = map(shown, scores.mean(axis=0))
        spread = f"{shown(scores[:, 1].min())} to {shown(scores[:, 1].max())}"
        print(f"{file:<24}{validation:>12}{test:>10}{spread:>20}{boosting:>16}", flush=True)


if __name__ == "__main__":
    main()
