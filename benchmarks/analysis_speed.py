"""Time and memory of `ensemblage analyze --json`, beside those of only reading the same file.

    python benchmarks/analysis_speed.py [real] [wide] [large] [--real FILE]

`large` writes 3.2 GB to the temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import softmax

from analysis.storage import PredictionWriter

REAL = Path(__file__).resolve().parents[2] / "shared/data/predictions/cifar10_8nets.npz"
SHAPES = {"wide": (64, 100_000, 10), "large": (16, 50_000, 1_000)}
READERS = {
    ".npz": "import sys, numpy; numpy.load(sys.argv[1])['probs']",
    ".parquet": "import sys; from analysis.storage import read_predictions\n"
    "for _ in read_predictions(sys.argv[1]).blocks(): pass",
}


def write_synthetic(path: Path, size: int, examples: int, classes: int) -> None:
    """Members whose noise is partly shared, so that they err on some examples and disagree."""
    rng = np.random.default_rng(0)
    members = [f"member {index}" for index in range(size)]
    step = 2_000_000 // (size * classes)
    with PredictionWriter(
        path, kind="probs", members=members, names=range(classes), split="test"
    ) as writer:
        for start in range(0, examples, step):
            rows = np.arange(start, min(start + step, examples))
            labels = rng.integers(classes, size=len(rows))
            shared = rng.standard_normal((len(rows), classes), np.float32)
            shared[np.arange(len(rows)), labels] += 2 + np.log(classes) / 2
            own = rng.standard_normal((size, len(rows), classes), np.float32)
            writer.write(rows, labels, softmax(2 * shared + 1.5 * own, axis=2))


def measure(*arguments: str) -> tuple[float, float]:
    """Seconds and peak resident megabytes of a fresh Python process, imports included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def compare(name: str, path: Path) -> None:
    reading, _ = measure("-c", READERS[path.suffix], str(path))
    seconds, memory = measure("-m", "ensemblage", "analyze", str(path), "--json")
    print(
        f"{name}: {path.stat().st_size / 1e6:,.0f} MB analysed in {seconds:.1f} s "
        f"({seconds / reading:.1f} times reading it), peak memory {memory:,.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["real", *SHAPES])
    parser.add_argument("--real", type=Path, default=REAL, help="an .npz with probs and labels")
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case in SHAPES:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "test.parquet")
                write_synthetic(path, *SHAPES[case])
                compare("M={}, N={:,}, C={:,}".format(*SHAPES[case]), path)
        elif case != "real":
            parser.error(f"there is no case {case!r}")
        elif arguments.real.exists():
            compare(arguments.real.name, arguments.real)
        else:
            print(f"{arguments.real.name}: skipped, as the file is absent")


if __name__ == "__main__":
    main()
