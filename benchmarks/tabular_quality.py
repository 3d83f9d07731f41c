"""Our ensembles for tables beside CatBoost and LightGBM, on the same splits.

The `small` suite is 15 tables against CatBoost. The `large` one is 4 tables, split by time where
they have it, against LightGBM with calendar features. One recipe serves all.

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

OURS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "tables": ("tables", {}),
    "networks": (None, {}),
    "diversity=0": (None, {"objective.diversity": 0}),
    "folds=5": (None, {"ensemble.folds": 5}),
}
REFERENCE = {"small": "catboost", "large": "lightgbm"}
LIGHTGBM = {
    "n_estimators": 3000,
    "learning_rate": 0.05,
    "num_leaves": 63,
    "colsample_bytree": 0.7,
    "subsample": 0.8,
    "subsample_freq": 1,
    "reg_lambda": 1,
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


def large_tables(data: Path) -> dict[str, dict[str, Any]]:
    """The same. flights_3m has too weak a signal to tell models apart."""
    return {
        each["name"]: {key: each[key] for key in ("target", "task", "time")}
        | {"source": str(data / f"large/{each['name']}.parquet"), "limit": 150_000}
        for each in json.loads((data / "large/index.json").read_text())
        if each["name"] != "flights_3m"
    }


def ours(data: dict[str, Any], config: str | None, overrides: dict[str, Any]) -> Figures:
    """Log loss or RMSE by split, and CPU seconds of the whole run, with baselines and report."""
    given = {f"data.{key}": value for key, value in data.items()} | {"tracking.uri": "none"}
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        run = ensemblage.train(config, given | overrides, out=folder, quiet=True)
        figures = {"seconds": time.process_time() - began}
        for analysis in (run.analysis, ensemblage.analyze(run, "validation")):
            loss = analysis.losses[analysis.loss]["ensemble"]
            figures[analysis.split] = loss**0.5 if analysis.loss == "squared" else loss
    return figures


def as_frame(columns: list[Any], values: np.ndarray) -> pd.DataFrame:
    """Unscaled columns with categories and missing values; a date becomes its calendar's fields."""
    frame = {}
    for place, (column, own) in enumerate(zip(columns, values.T, strict=True)):
        if column.kind in ("category", "embedded"):
            codes = np.nan_to_num(own, nan=-1).astype(int) + 1
            frame[f"c{place}"] = pd.Categorical(codes, range(len(column.categories) + 1))
        elif column.kind == "date":
            dates = pd.to_datetime(np.round(own * 86_400), unit="s")
            for field in ("hour", "day_of_week", "day", "month"):
                frame[f"c{place}_{field}"] = getattr(dates, field)
        else:
            frame[f"c{place}"] = own
    return pd.DataFrame(frame)


def boosted(data: dict[str, Any], library: str, all_categories: bool) -> Figures:
    """The same for trees, whose seconds are those of their fit alone."""
    import catboost
    import lightgbm

    loaded = load_data(DataSettings(**data), embed=all_categories)
    classes = data["task"] != "regression"
    train, validation, test = (
        (as_frame(loaded.preprocessor.encoder.columns, split.values), split.targets.ravel())
        for split in map(loaded.splits.get, ("train", "validation", "test"))
    )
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
        model = kind(**LIGHTGBM, n_jobs=1, verbose=-1)
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        model.fit(*train, eval_set=[validation], callbacks=[stopping])
    figures = {"seconds": time.process_time() - began}
    for split, (x, y) in {"validation": validation, "test": test}.items():
        if classes:
            figures[split] = float(-np.log(model.predict_proba(x)[np.arange(len(y)), y]).mean())
        else:
            figures[split] = float(np.sqrt(np.mean((model.predict(x) - y) ** 2)))
    return figures


def summarise(results: pd.DataFrame, split: str, reference: str) -> None:
    """A table's ratio is the geometric mean over the seeds."""
    losses = results.pivot(index=["table", "seed"], columns="method", values=split)
    ratios = np.exp(np.log(losses.div(losses[reference], axis=0)).groupby("table").mean())
    seconds = results.groupby("method").seconds.sum()
    totals = {
        "geometric mean": np.exp(np.log(ratios).mean()),
        "median": ratios.median(),
        "worst": ratios.max(),
        "wins": (ratios < 1).sum(),
        "CPU seconds": seconds,
    }
    print("Mean loss", losses.groupby("table").mean().to_string(float_format="%.5g"), sep="\n")
    print(f"\nLoss over {reference}'s", ratios.to_string(float_format="%.3f"), sep="\n")
    print(pd.DataFrame(totals).T.to_string(float_format="%.3f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a .jsonl file")
    parser.add_argument("--methods", nargs="+", choices=["catboost", "lightgbm", *OURS])
    parser.add_argument("--suite", choices=list(REFERENCE), default="small")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 2 3, or 2 for large tables")
    parser.add_argument("--show", choices=["validation", "test"], default="test")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    given = parser.parse_args()
    is_large, reference = given.suite == "large", REFERENCE[given.suite]
    sources = (large_tables if is_large else tables)(given.data.resolve())
    methods = given.methods or [reference, "networks", "tables"]
    seeds = given.seeds or ([2] if is_large else [2, 3])

    def stored() -> pd.DataFrame:
        lines = given.results.read_text().splitlines() if given.results.exists() else []
        columns = ["method", "seed", "table", "validation", "test", "seconds"]
        rows = pd.DataFrame(map(json.loads, lines), columns=columns)
        return rows[rows.seed.isin(seeds) & rows.table.isin(sources)]

    torch.set_num_threads(1)
    threadpool_limits(1)
    for method, seed, table in itertools.product(methods, seeds, given.tables or sources):
        if [method, seed, table] in stored().values[:, :3].tolist():
            continue
        data = sources[table] | {"split_seed": seed}
        figures = ours(data, *OURS[method]) if method in OURS else boosted(data, method, is_large)
        with given.results.open("a") as file:
            print(
                json.dumps({"method": method, "seed": seed, "table": table, **figures}), file=file
            )
    if reference in set(stored().method):
        summarise(stored(), given.show, reference)


if __name__ == "__main__":
    main()
