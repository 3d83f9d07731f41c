"""Checks that `train.time_limit` bounds the whole command, and that more time gives a lower loss.

    python benchmarks/time_limit.py covertype.parquet TARGET [--limits 30 120] [key=value ...]

Run it on an otherwise idle machine. Exits with 1 if a check fails.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOLERANCE = 0.1


def train(words: list[str], limit: float) -> tuple[float, int, float]:
    """The command's seconds, with logging to MLflow, and the run's steps and test loss."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "ensemblage", "train", *words, f"train.time_limit={limit}"]
        began = time.perf_counter()
        done = subprocess.run(
            [*command, "--out", "run"], cwd=scratch, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stderr)
        record, analysis = (
            json.loads(Path(scratch, "run", name).read_text())
            for name in ("run.json", "analysis.json")
        )
    return seconds, record["steps"], analysis["losses"][analysis["loss"]]["ensemble"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("target")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", help="a shipped config, such as tables")
    parser.add_argument("--limits", type=float, nargs="+", default=[30, 120])
    given = parser.parse_args()
    words = [given.config] if given.config else []
    words += [
        f"data.source={given.table.resolve()}",
        f"data.target={given.target}",
        *given.overrides,
    ]

    failures, losses = [], []
    print(f"{'limit':>7} {'seconds':>8} {'of limit':>9} {'steps':>8} {'test loss':>10}")
    for limit in sorted(given.limits):
        seconds, steps, loss = train(words, limit)
        print(
            f"{limit:7g} {seconds:8.1f} {seconds / limit:9.0%} {steps:8,} {loss:10.4f}", flush=True
        )
        losses.append(loss)
        if seconds > (1 + TOLERANCE) * limit:
            failures.append(f"The limit of {limit:g} s was missed by over {TOLERANCE:.0%}.")
    if any(longer >= shorter for shorter, longer in itertools.pairwise(losses)):
        failures.append("A longer limit gave no lower loss.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
