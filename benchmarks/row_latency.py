"""Times the prediction of one row in process, beside the members' bare forward pass.

    python benchmarks/row_latency.py [hotel] [wide] [categories] [--rounds 3]

The model is the default one, trained for one epoch: its speed does not depend on its weights.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from turns import options, time_in_turns

import ensemblage

CATEGORIES, COLUMNS = 1_000_000, 2_000


def hotel(data: Path) -> tuple[pd.DataFrame, dict[str, object]]:
    frame = pd.read_parquet(data / "large" / "hotel_bookings.parquet")
    return frame.sample(10_000, random_state=0), {"data.target": "is_canceled"}


def wide(data: Path) -> tuple[pd.DataFrame, dict[str, object]]:
    values = np.random.default_rng(0).normal(size=(300, COLUMNS + 1))
    return pd.DataFrame(values).add_prefix("x"), {"data.target": f"x{COLUMNS}"}


def categories(data: Path) -> tuple[pd.DataFrame, dict[str, object]]:
    """Each value comes twice, so that all are kept."""
    rng, rows = np.random.default_rng(0), 2 * CATEGORIES
    names = "user " + pd.Series(np.arange(rows) // 2).astype(str)
    frame = pd.DataFrame({"user": names, "x": rng.normal(size=rows), "y": rng.normal(size=rows)})
    whole = {"data.validation": 0, "data.test": 0, "train.batch_size": 65_536}
    return frame, {"data.target": "y", **whole}


def measure(frame: pd.DataFrame, settings: dict[str, object], turns: int) -> dict[str, np.ndarray]:
    config = {"tracking.uri": "none", "cluster.workers": 0, "train.baselines": False}
    with tempfile.TemporaryDirectory() as folder:
        run = ensemblage.train(
            config | settings | {"train.epochs": 1}, data=frame, out=folder, quiet=True
        )
        model = ensemblage.load(run)
        row = frame.drop(columns=settings["data.target"]).iloc[[0]]
        (record,) = row.to_dict("records")
        features = model.trained.preprocessor.prepare(row).split.inputs(np.arange(1))

        @torch.no_grad()
        def forward() -> None:
            for member in model.members.values():
                member(features)

        contenders = {
            "forward pass": forward,
            "dict": lambda: model.predict(record),
            "DataFrame": lambda: model.predict(row),
        }
        return time_in_turns(contenders, turns, warm_up=5)


def main() -> None:
    cases = {case.__name__: case for case in (hotel, wide, categories)}
    arguments = options(__doc__, *cases)
    for name in arguments.cases:
        seconds = measure(*cases[name](arguments.data), turns=50 * arguments.rounds)
        medians = {form: 1000 * np.median(each) for form, each in seconds.items()}
        for form, median in medians.items():
            ratio = median / medians["forward pass"]
            print(f"{name:11}{form:13}{median:7.2f} ms {ratio:6.1f} times the forward pass")


if __name__ == "__main__":
    main()
