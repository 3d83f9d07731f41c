"""Times the loading of million-row CSV files, beside another checkout and pandas.read_csv.

    python benchmarks/table_loading.py [OTHER_CHECKOUT] [--rounds 3]

Each load runs in a fresh process, in turns. Ensemblage's figures cover all of `load_data`:
reading, typing, splitting, scaling and the search for repeated rows. Those of pandas cover
reading alone. Imports are left out of both, and memory is the rise of the peak resident size.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]


def write_tables(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    mixed = pd.DataFrame({f"x{n}": rng.normal(size=rows).round(4) for n in range(5)})
    mixed["count"] = rng.integers(0, 5000, rows)
    mixed["income"] = np.where(rng.random(rows) < 0.05, np.nan, rng.lognormal(10, 1, rows).round(2))
    mixed["city"] = rng.choice(["Oslo", "Lima", "Köln", "São Paulo"], rows)
    mixed["day"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)
    mixed["y"] = rng.choice(["no", "yes"], rows)
    bits = pd.DataFrame(
        rng.integers(0, 2, (rows, 30)), columns=[*map("x{}".format, range(29)), "y"]
    )
    for name, frame in (("mixed", mixed), ("bits", bits)):
        frame.to_csv(folder / f"{name}.csv", index=False)


def measure(reader: str, file: str) -> None:
    """Loads the file once, and prints wall seconds, CPU seconds and megabytes."""
    import psutil

    if reader != "pandas":
        from members.data.loading import load_data
        from members.data.settings import DataSettings
    resident, wall, cpu = psutil.Process().memory_info().rss, time.time(), time.process_time()
    if reader == "pandas":
        pd.read_csv(file)
    else:
        load_data(DataSettings(source=file, target="y"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([time.time() - wall, time.process_time() - cpu, (peak - resident) / 1e6]))


def run(*words: object, root: Path = ROOT) -> str:
    command = [sys.executable, __file__, *map(str, words)]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)}, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="a checkout of another commit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_tables(options.write, options.rows)
    if options.measure:
        return measure(*options.measure)
    roots = {"this": ROOT, "other": options.other, "pandas": ROOT}
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child inherits its parent's peak.
        run("--write", folder, "--rows", options.rows)
        for file in sorted(Path(folder).iterdir()):
            found: dict[str, list] = {reader: [] for reader, root in roots.items() if root}
            for _ in range(options.rounds):
                for reader, results in found.items():
                    results.append(json.loads(run("--measure", reader, file, root=roots[reader])))
            size = file.stat().st_size / 1e6
            print(f"{file.name}, {options.rows:,} rows, {size:.0f} MB; medians of {options.rounds}")
            for reader, results in found.items():
                wall, cpu, peak = map(statistics.median, zip(*results, strict=True))
                print(
                    f"  {reader:7}{wall:6.2f} s wall {cpu:6.2f} s CPU {peak:6.0f} MB "
                    f"({peak / size:.1f} times the file)"
                )
    return None


if __name__ == "__main__":
    main()
