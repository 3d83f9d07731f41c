"""Gaussian members on the UCI sets, and what unlabelled inputs add to novelty detection."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import norm, sem
from sklearn.metrics import roc_auc_score
from turns import options

import ensemblage
from members.data.loading import load_data
from members.data.settings import DataSettings

# Lakshminarayanan, Pritzel and Blundell 2017, over 20 splits.
DEEP_ENSEMBLES = {"concrete": 3.06, "energy": 1.38, "kin8nm": -1.2, "power": 2.79}
DEEP_ENSEMBLES |= {"wine-red": 0.94, "yacht": 1.18}
SPLITS = 5
Examples = tuple[np.ndarray, np.ndarray]


def trained(config: dict[str, Any], data: Any, folder: str) -> Any:
    config = {"tracking.uri": "none", "train.baselines": False} | config
    return ensemblage.load(ensemblage.train(config, data=data, out=folder, quiet=True))


def gaussian(data: Path) -> None:
    """The mixture's NLL on each standard test split. A tenth of the rest picks the epoch."""
    for entry in json.loads((data / "uci/index.json").read_text()):
        name, target, found = entry["name"], entry["target"], []
        table = pd.read_csv(data / "uci" / entry["file"])
        config = {"data": {"target": target, "task": "regression", "validation": 0.1, "test": 0}}
        config |= {"ensemble.size": 5, "objective.loss": "gaussian"}
        for rows in np.load(data / f"uci/{name}.test_rows.npy")[:SPLITS]:
            with tempfile.TemporaryDirectory() as folder:
                ensemble = trained(config, table.drop(index=rows), folder)
                mean, std = ensemble.outputs(table.iloc[rows]).transpose(2, 0, 1)
            densities = norm.logpdf(table[target].to_numpy()[rows], mean, std)
            found.append(-logsumexp(densities, axis=0, b=1 / len(mean)).mean())
        published = f"Deep Ensembles {DEEP_ENSEMBLES[name]}"
        print(f"{name:10} NLL {np.mean(found):.2f} +- {sem(found):.2f}  {published}", flush=True)


def novelty(examples: Examples, withheld: int, config: dict[str, Any], seeds: int) -> None:
    """Rows are labelled (50%), unlabelled (30%) or fresh; some classes lose their labelled rows.

    In the last case, the unlabelled rows hold half of those classes, and the fresh rows the others.
    """
    (x, y), results = examples, []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        novel = rng.permutation(np.unique(y))[:withheld]
        part = rng.choice(["labelled", "unlabelled", "fresh"], len(y), p=[0.5, 0.3, 0.2])
        known, half = ~np.isin(y, novel), np.isin(y, novel[: withheld // 2])
        labelled = x[(part == "labelled") & known], y[(part == "labelled") & known]
        cases = {
            "independent": (None, [("all", known | ~known), ("other half", ~half)]),
            "unlabelled": (part == "unlabelled", [("all", known | ~known)]),
            "unlabelled, half": ((part == "unlabelled") & (known | half), [("other half", ~half)]),
        }
        for case, (unlabelled, scored) in cases.items():
            given = {"train": labelled} | (
                {} if unlabelled is None else {"unlabelled": x[unlabelled]}
            )
            with tempfile.TemporaryDirectory() as folder:
                ensemble = trained(config | {"seed": seed, "objective.diversity": 0}, given, folder)
                table = ensemble.predict(x[part == "fresh"], uncertainty=True)
            truth, usual = y[part == "fresh"], known[part == "fresh"]
            chances = [table.at[row, f"probability_{truth[row]}"] for row in np.flatnonzero(usual)]
            for classes, kept in scored:
                own = kept[part == "fresh"]
                results.append(
                    {
                        "training": case,
                        "novel classes": classes,
                        "AUROC, novelty_p": roc_auc_score(~usual[own], -table.novelty_p[own]),
                        "AUROC, epistemic": roc_auc_score(~usual[own], table.epistemic[own]),
                        "accuracy": np.mean(table.prediction[usual] == truth[usual]),
                        "NLL": -np.log(chances).mean(),
                    }
                )
    means = pd.DataFrame(results).groupby(["novel classes", "training"]).mean()
    print(means.to_string(float_format="%.3f"), flush=True)


def letter(data: Path) -> Examples:
    entry = next(
        t for t in json.loads((data / "tables/index.json").read_text()) if t["name"] == "letter"
    )
    table = pd.read_csv(data / "tables/letter.csv")
    labels = table.pop(entry["target"])
    return table.to_numpy(float), labels.to_numpy(str)


def fashion_mnist() -> Examples:
    """20,000 of its training images, flat."""
    train = load_data(DataSettings(source="fashion_mnist", limit=20_000)).splits["train"]
    return np.asarray(train.inputs(np.arange(len(train))).flatten(1)), train.targets


if __name__ == "__main__":
    arguments = options(__doc__, "gaussian", "letter", "fashion_mnist")
    if "gaussian" in arguments.cases:
        gaussian(arguments.data)
    if "letter" in arguments.cases:
        novelty(letter(arguments.data), 6, {}, arguments.rounds)
    if "fashion_mnist" in arguments.cases:
        mlp = {"ensemble.model_args.hidden": [128, 128], "train": {"epochs": 12, "lr": 2e-3}}
        novelty(
            fashion_mnist(),
            2,
            mlp | {"data": {"task": "classification", "scaling": "none"}},
            arguments.rounds,
        )
