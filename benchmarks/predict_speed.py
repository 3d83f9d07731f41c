"""`predict` and `evaluate` on many rows: memory and time as they grow, and rows per second.

    python benchmarks/predict_speed.py [growth] [throughput] [workers] [--rows 2000000 20000000]

`growth` runs both commands on generated Parquet of 26 columns, and needs 1,000 bytes a row in
$TMPDIR. `throughput` predicts flights_3m from Parquet to a file, beside the members' bare forward
pass on rows that are encoded already. `workers` compares one Ray worker with two, once they have
started. The model is the default one, trained briefly: its speed does not depend on its weights.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from large_table import TARGET, peak_anonymous, write_table
from turns import DATA, time_in_turns

import ensemblage
from orchestrator.machine import keep_freed_memory

_TRAINING_ROWS = 20_000
_BARE_BATCHES = (512, 4096)


def train(rows: pd.DataFrame, target: str, out: Path) -> Path:
    config = {"data.target": target, "train.epochs": 1, "train.baselines": False}
    ensemblage.train(config | {"tracking.uri": "none", "cluster.device": "cpu"}, data=rows, out=out)
    return out


def command(*words: object) -> list[object]:
    return [sys.executable, "-m", "ensemblage", *words]


def growth(options: argparse.Namespace, folder: Path) -> None:
    sample = pd.read_parquet(write_table(folder / "train.parquet", _TRAINING_ROWS, options.classes))
    run, file = train(sample, TARGET, folder / "run"), folder / "new.parquet"
    commands = {
        "predict": command("predict", run, file, "--out", folder / "out.parquet"),
        "evaluate": command("evaluate", run, file, "--json"),
    }
    found: dict[str, list[tuple[int, float]]] = {name: [] for name in commands}
    for rows in options.rows:
        write_table(file, rows, options.classes, seed=1)
        for name, words in commands.items():
            peak, seconds = peak_anonymous(words)
            found[name].append((peak, seconds))
            print(f"{name}, {rows:,} rows: {peak / 1e6:,.0f} MB, {seconds:.1f} s", flush=True)
    few, many = options.rows
    for name, (small, large) in found.items():
        print(
            f"{name}: {(large[0] - small[0]) / (many - few):.1f} bytes a row more, and "
            f"{large[1] / small[1]:.1f} times the time for {many / few:g} times the rows"
        )


def flights(options: argparse.Namespace, folder: Path) -> tuple[Path, Path]:
    """A trained run, and the file to predict."""
    file = options.data / "large" / "flights_3m.parquet"
    table = pq.read_table(file)
    run = train(table.to_pandas().sample(_TRAINING_ROWS, random_state=0), "delayed", folder / "run")
    if options.flights is not None:
        file = folder / "flights.parquet"
        pq.write_table(table.slice(0, options.flights), file)
    return run, file


def throughput(options: argparse.Namespace, folder: Path) -> None:
    keep_freed_memory()  # As the command does.
    run, file = flights(options, folder)
    ensemble = ensemblage.load(run)
    split = ensemble.trained.preprocessor.prepare(pd.read_parquet(file)).split
    features = split.inputs(np.arange(len(split)))

    @torch.no_grad()
    def bare(size: int) -> None:
        for batch in features.split(size):
            for member in ensemble.members.values():
                member(batch)

    contenders = {f"bare, batches of {size}": partial(bare, size) for size in _BARE_BATCHES}
    for name in ("out.parquet", "out.csv"):
        contenders[f"predict to {name}"] = partial(ensemble.predict, file, out=folder / name)
    seconds = time_in_turns(contenders, options.rounds, warm_up=0)
    rates = {name: len(split) / np.median(each) for name, each in seconds.items()}
    best = max(rate for name, rate in rates.items() if name.startswith("bare"))
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} rows/s, {rate / best:.0%} of the faster bare pass")


def workers(options: argparse.Namespace, folder: Path) -> None:
    run, file = flights(options, folder)
    rates = []
    for count in (1, 2):
        out = folder / f"parts-{count}"
        _, seconds = peak_anonymous(command("predict", run, file, "--out", out, "--workers", count))
        # The parts' times show the pace. During the first quarter, a worker may still be starting.
        parts = sorted(out.glob("part-*"))
        first, *later = parts[len(parts) // 4 :]
        rows = sum(pq.read_metadata(part).num_rows for part in later)
        rates.append(rows / (later[-1].stat().st_mtime - first.stat().st_mtime))
        print(f"--workers {count}: {rates[-1]:,.0f} rows/s once started, {seconds:.0f} s in all")
    print(f"Two workers gain {rates[1] / rates[0]:.2f} times.")


def main() -> None:
    cases = {"growth": growth, "throughput": throughput, "workers": workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--flights", type=int, help="only so many of its rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()!r}")
    warnings.simplefilter("ignore")  # Of airports that the training sample lacks.
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](options, Path(scratch))


if __name__ == "__main__":
    main()
