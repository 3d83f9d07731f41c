"""What `explain` costs beside training, and one row's reasons beside its prediction."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from turns import options, time_in_turns

import ensemblage

CONFIGS = {"default": {}, "tables": "tables"}


def measure(name: str, file: Path, folder: Path) -> None:
    settings = {"data.source": str(file), "data.target": "is_canceled", "tracking.uri": "none"}
    began = time.perf_counter()
    run = ensemblage.train(CONFIGS[name], settings, out=folder, quiet=True)
    trained = time.perf_counter()
    ensemblage.explain(run)
    training, explaining = trained - began, time.perf_counter() - trained
    ensemble, row = ensemblage.load(run), pd.read_parquet(file).iloc[0].to_dict()
    contenders = {
        "prediction": lambda: ensemble.predict(row),
        "reasons": lambda: ensemble.predict(row, reasons=3),
    }
    seconds = time_in_turns(contenders, turns=200, warm_up=5)
    rows = ", ".join(f"{key} {1000 * np.median(each):.1f} ms" for key, each in seconds.items())
    print(
        f"{name}: train {training:.1f} s, explain {explaining:.1f} s "
        f"({explaining / training:.2f}); one row's {rows}"
    )


if __name__ == "__main__":
    arguments = options(__doc__, *CONFIGS)
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            measure(case, arguments.data / "large/hotel_bookings.parquet", Path(scratch, "run"))
