"""The default ensemble for tables beside CatBoost and LightGBM, on the same splits of 15 tables.

Choose settings with `--seeds 0 1 --show validation`: the test split must choose nothing.
Results are added to a file, and what it holds already is not run again.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from turns import DATA, Figures

import ensemblage
from members.data.loading import load_data
from members.data.settings import DataSettings

OURS: dict[str, dict[str, Any]] = {
    "default": {},
    "diversity=0": {"objective.diversity": 0},
    "folds=5": {"ensemble.folds": 5},
}
PATIENCE = 100


def tables(data: Path) -> dict[str, dict[str, Any]]:
    """The `data` section of each."""
    listed = json.loads((data / "tables/index.json").read_text())
    found = [(t["name"], f"tables/{t['name']}.csv", t["target"], t["task"]) for t in listed] + [
        ("adult", "tabular/adult-test.csv", -1, "classification"),
        ("titanic", "tabular/titanic.csv", "Survived", "classification"),
        ("california", "tabular/california_housing.csv", "median_house_value", "regression"),
        ("wine", "tabular/winequality-white.csv", "quality", "regression"),
    ]
    return {
        name: {"source": str(data / file), "target": target, "task": task, "limit": 8000}
        for name, file, target, task in found
    }


def ours(data: dict[str, Any], overrides: dict[str, Any]) -> Figures:
    """Log loss or RMSE by split, and CPU seconds of the whole run, with baselines and report."""
    with tempfile.TemporaryDirectory() as folder:
        config, began = {"data": data, "tracking.uri": "none"}, time.process_time()
        run = ensemblage.train(config, overrides, out=folder, quiet=True)
        figures = {"seconds": time.process_time() - began}
        for analysis in (run.analysis, ensemblage.analyze(run, "validation")):
            loss = analysis.losses[analysis.loss]["ensemble"]
            figures[analysis.split] = loss**0.5 if analysis.loss == "squared" else loss
    return figures


def boosted(data: dict[str, Any], library: str) -> Figures:
    """The same for trees, on unscaled columns with their own categories and missing values."""
    import catboost
    import lightgbm

    loaded, classes = load_data(DataSettings(**data, scaling="none")), data["task"] != "regression"

    def examples(name: str) -> tuple[pd.DataFrame, np.ndarray]:
        features, frame = loaded.splits[name].features, {}
        for at, column in enumerate(loaded.preprocessor.encoder.columns):
            own, features = features[:, : column.width], features[:, column.width :]
            if column.kind == "category":
                codes = np.where(own.any(1), own.argmax(1) + 1, 0)
                frame[f"c{at}"] = pd.Categorical(codes, range(column.width + 1))
            else:
                frame[f"c{at}"] = np.where(own[:, 1:].any(1), np.nan, own[:, 0])
        return pd.DataFrame(frame), loaded.splits[name].targets.ravel()

    train, validation, test = map(examples, ("train", "validation", "test"))
    began = time.process_time()
    if library == "catboost":
        kind = catboost.CatBoostClassifier if classes else catboost.CatBoostRegressor
        model = kind(thread_count=1, verbose=0, allow_writing_files=False)
        categories = list(train[0].select_dtypes("category"))
        model.fit(
            *train, cat_features=categories, eval_set=validation, early_stopping_rounds=PATIENCE
        )
    else:
        kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
        model = kind(n_estimators=2000, learning_rate=0.05, n_jobs=1, verbose=-1)
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        model.fit(*train, eval_set=[validation], callbacks=[stopping])
    figures = {"seconds": time.process_time() - began}
    for split, (x, y) in {"validation": validation, "test": test}.items():
        if classes:
            figures[split] = float(-np.log(model.predict_proba(x)[np.arange(len(y)), y]).mean())
        else:
            figures[split] = float(np.sqrt(np.mean((model.predict(x) - y) ** 2)))
    return figures


def summarise(results: pd.DataFrame, split: str) -> None:
    """A table's ratio is the geometric mean over the seeds."""
    losses = results.pivot(index=["table", "seed"], columns="method", values=split)
    ratios = np.exp(np.log(losses.div(losses["catboost"], axis=0)).groupby("table").mean())
    seconds = results.groupby("method").seconds.sum()
    totals = {
        "geometric mean": np.exp(np.log(ratios).mean()),
        "median": ratios.median(),
        "wins": (ratios < 1).sum(),
        "CPU seconds": seconds,
    }
    print("Mean loss", losses.groupby("table").mean().to_string(float_format="%.5g"), sep="\n")
    print("\nLoss over CatBoost's", ratios.to_string(float_format="%.3f"), sep="\n")
    print(pd.DataFrame(totals).T.to_string(float_format="%.3f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a .jsonl file")
    parser.add_argument("--methods", nargs="+", default=["catboost", "lightgbm", *OURS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--show", choices=["validation", "test"], default="test")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/speed.md")
    given = parser.parse_args()
    sources = tables(given.data.resolve())

    def stored() -> pd.DataFrame:
        lines = given.results.read_text().splitlines() if given.results.exists() else []
        columns = ["method", "seed", "table", "validation", "test", "seconds"]
        rows = pd.DataFrame(map(json.loads, lines), columns=columns)
        return rows[rows.seed.isin(given.seeds)]

    torch.set_num_threads(1)
    threadpool_limits(1)
    for method, seed, table in itertools.product(
        given.methods, given.seeds, given.tables or sources
    ):
        if [method, seed, table] in stored().values[:, :3].tolist():
            continue
        data = sources[table] | {"split_seed": seed}
        figures = ours(data, OURS[method]) if method in OURS else boosted(data, method)
        with given.results.open("a") as file:
            print(
                json.dumps({"method": method, "seed": seed, "table": table, **figures}), file=file
            )
    summarise(stored(), given.show)


if __name__ == "__main__":
    main()
