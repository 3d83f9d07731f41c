"""Times whole commands in turns, with Ray's start, MLflow and the reports.

wine:   `sweep_wine` against one run of the same 168 members.
telco:  24 trials of `tabular`, packed against unpacked.
short:  12 one-second trials, packed against unpacked.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from turns import DATA, Figures, in_turns

Command = tuple[list[str], dict[str, Any]]
"""Its first words, and its overrides."""


def cases(data: Path) -> dict[str, dict[str, Command]]:
    """Of each, the first command is compared with the second."""
    wine = {"data.source": str(data / "tabular/winequality-white.csv")}
    short = wine | {
        "sweep.space.ensemble.size": [2, 4],
        "sweep.space.objective.l2": [2e-4],
        "train.epochs": 30,
    }
    telco = {
        "data.source": str(data / "tables/telco_churn.csv"),
        "data.target": "Churn",
        "ensemble.model": "tabular",
        "sweep.space.ensemble.size": [2, 4],
        "sweep.space.objective.diversity": [0, 0.5, 1],
        "sweep.space.train.lr": [0.04, 0.08],
        "sweep.space.ensemble.model_args.dropout": [0.1, 0.3],
    }
    sweep, unpacked = ["sweep", "sweep_wine"], {"sweep.pack": 1}
    return {
        "wine": {
            "sweep": (sweep, wine),
            "one run": (["train", "sweep_wine"], wine | {"ensemble.size": 168}),
        },
        "telco": {"auto": (["sweep"], telco), "unpacked": (["sweep"], telco | unpacked)},
        "short": {"auto": (sweep, short), "unpacked": (sweep, short | unpacked)},
    }


def timed(words: list[str], overrides: dict[str, Any]) -> Figures:
    pairs = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "ensemblage", *words, *pairs, "--out", "out"]
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode or "mlflow" not in json.loads(Path(scratch, "out/run.json").read_text()):
            raise SystemExit(done.stderr)
    return {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(cases(DATA)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    parser.add_argument("--epochs", type=int, help="in place of each case's own")
    arguments = parser.parse_args()
    length = {"train.epochs": arguments.epochs} if arguments.epochs else {}
    for case in arguments.cases:
        contenders = {
            name: functools.partial(timed, words, overrides | length)
            for name, (words, overrides) in cases(arguments.data.resolve())[case].items()
        }
        medians = {n: f["seconds"] for n, f in in_turns(contenders, arguments.rounds).items()}
        first, second = medians.values()
        shown = (f"{name} {seconds:.1f} s" for name, seconds in medians.items())
        print(f"{case:6}", *shown, f"ratio {first / second:.2f}", sep="  ", flush=True)


if __name__ == "__main__":
    main()
