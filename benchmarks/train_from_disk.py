"""Training from disk: memory and time as a table grows, and speed and loss beside memory's.

    python benchmarks/train_from_disk.py [growth] [steps] [covertype] [generated] [--rows FEW MANY]

`growth` runs the whole command for one epoch, from an empty cache, on generated Parquet of 26
columns. `steps` times the same workers' steps on both kinds of split, in turns. The last two
compare test losses on a table sorted by its label; only `generated` is long enough to be shuffled
in blocks. The files go to $TMPDIR: 400 bytes a row.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from large_table import TARGET, peak_anonymous, write_table
from turns import DATA, paired_ratio, time_in_turns

MEMORY_GB = {"memory": 1000, "disk": 0}
_STEPS = 25


def command(folder: Path, name: str, keys: dict[str, object]) -> list[object]:
    usual = {"data.cache": folder / "cache", "tracking.uri": "none", "cluster.device": "cpu"}
    words = [f"{key}={value}" for key, value in (usual | keys).items()]
    return [sys.executable, "-m", "ensemblage", "train", *words, "--out", folder / name]


def growth(options: argparse.Namespace) -> None:
    found = []
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            keys = {"data.source": write_table(folder / "table.parquet", rows), "train.epochs": 1}
            keys |= {"data.target": TARGET, "data.memory_gb": 0, "ensemble.model": options.model}
            keys |= {"train.batch_size": 512, "train.baselines": options.baselines}
            peak, seconds = peak_anonymous(command(folder, "run", keys))
            training = json.loads((folder / "run/run.json").read_text())["timing"]["seconds"]
            stored = sum(file.stat().st_size for file in folder.glob("cache/stores/*/*"))
        found.append((rows, peak, seconds))
        print(
            f"{rows:,} rows: {peak / 1e6:,.0f} MB, {seconds:.0f} s of which {training:.0f} s "
            f"train; the store has {stored / rows:.0f} bytes a row"
        )
    (few, low, short), (many, high, long) = found[0], found[-1]
    print(f"Memory grows by {(high - low) / (many - few):.1f} bytes a row (at most 40).")
    print(f"{many / few:g} times the rows take {long / short:.1f} times as long.")


def steps(options: argparse.Namespace) -> None:
    import torch

    from orchestrator.config.files import load_config
    from orchestrator.training.defaults import load_for
    from orchestrator.training.exchange import LocalExchange
    from orchestrator.training.spec import make_spec
    from orchestrator.training.worker import Worker

    def advance(worker: Worker, starts: itertools.count) -> None:
        start = next(starts)
        worker.train(start, start + _STEPS)

    rows = options.rows[0]
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"data.source": write_table(Path(scratch, "table.parquet"), rows)}
        keys |= {"data.target": TARGET, "data.cache": scratch, "train.epochs": 1000}
        for model in ("tabular", "mlp"):
            contenders = {}
            for way, memory_gb in MEMORY_GB.items():
                config = load_config(keys, {"data.memory_gb": memory_gb, "ensemble.model": model})
                began = time.perf_counter()
                data = load_for(config)
                print(f"{model}, {way}: loads {rows / (time.perf_counter() - began):,.0f} rows/s")
                spec, _ = make_spec(config, data)
                exchange = LocalExchange(spec.objective.term) if spec.is_joint else None
                worker = Worker(spec, 0, 1, torch.device("cpu"), exchange)
                contenders[way] = partial(advance, worker, itertools.count(0, _STEPS))
            seconds = time_in_turns(contenders, options.turns, warm_up=2)
            rate = _STEPS * len(seconds["disk"]) / seconds["disk"].sum()
            print(
                f"{model}: {rate:,.0f} steps/s of {spec.sampler.batch_size} rows from disk, "
                f"{paired_ratio(seconds['memory'], seconds['disk']):.2f} of memory's (at least 0.9)"
            )


def covertype(options: argparse.Namespace) -> None:
    compare_sorted(options.data / "large/covertype.parquet", "Cover_Type", options)


def generated(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = write_table(Path(scratch, "generated.parquet"), options.rows[0], classes=5)
        compare_sorted(file, TARGET, options)


def compare_sorted(file: Path, target: str, options: argparse.Namespace) -> None:
    losses = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table = pq.read_table(file).sort_by(target)
        pq.write_table(table, folder / "sorted.parquet")
        keys = {"data.source": folder / "sorted.parquet", "data.target": target}
        keys |= {"data.task": "classification", "train.baselines": False}
        keys |= {"ensemble.model": options.model}
        keys |= {"train.epochs": options.epochs} if options.epochs else {}
        for way, memory_gb in MEMORY_GB.items():
            peak_anonymous(command(folder, way, keys | {"data.memory_gb": memory_gb}))
            analysis = json.loads((folder / way / "analysis.json").read_text())
            losses[way] = analysis["losses"]["cross_entropy"]["ensemble"]
    gap = losses["disk"] / losses["memory"] - 1
    print(
        f"Test loss on sorted {file.stem}: {losses['disk']:.4f} from disk, "
        f"{losses['memory']:.4f} in memory, {gap:+.1%} (at most 2%)."
    )


def main() -> None:
    cases = {"growth": growth, "steps": steps, "covertype": covertype, "generated": generated}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--model", default="tabular", help="but for steps")
    parser.add_argument("--no-baselines", dest="baselines", action="store_false")
    parser.add_argument("--turns", type=int, default=40, help="for steps")
    parser.add_argument("--epochs", type=int, help="for a sorted table; by default the model's own")
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    options = parser.parse_args()
    for case in options.cases:
        cases[case](options)


if __name__ == "__main__":
    main()
