"""A generated Parquet table of any length, and the peak memory of a command that reads it."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

TARGET = "label"
_GROUP_ROWS = 100_000
_NUMBERS, _CATEGORIES = 21, (3, 8, 12, 30)


def write_table(path: Path, rows: int, classes: int = 2, seed: int = 0) -> Path:
    """26 columns: 21 of numbers, 4 of categories, and `label`. The seed changes only the rows."""
    truth, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    slopes = truth.normal(size=(_NUMBERS, classes)) / 3
    effects = [truth.normal(size=(size, classes)) / 2 for size in _CATEGORIES]

    def group(count: int) -> pa.Table:
        numbers = rng.normal(size=(count, _NUMBERS))
        columns = {f"x{place}": values for place, values in enumerate(numbers.T)}
        logits = np.sin(1.5 * numbers) @ slopes + rng.gumbel(size=(count, classes))
        for place, effect in enumerate(effects):
            codes = rng.integers(len(effect), size=count)
            columns[f"c{place}"] = pa.array([f"v{code}" for code in range(len(effect))]).take(codes)
            logits += effect[codes]
        return pa.table(columns | {TARGET: logits.argmax(axis=1)})

    with pq.ParquetWriter(path, group(1).schema) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            writer.write_table(group(min(_GROUP_ROWS, rows - start)))
    return path


def peak_anonymous(command: Sequence[object], cwd: Path | None = None) -> tuple[int, float]:
    """Runs the command, and gives the peak bytes of it and its children, and its seconds.

    Anonymous memory leaves out mapped files, whose pages the kernel can drop. Needs Linux.
    """
    with tempfile.TemporaryFile("w+") as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), cwd=cwd, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(_anonymous(each.pid) for each in family))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return peak, time.perf_counter() - began


def _anonymous(pid: int) -> int:
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return 0
