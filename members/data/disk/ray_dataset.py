"""Reads a `ray.data.Dataset` for training, through its own methods alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from analysis.io.columnar import ColumnarSource
from analysis.io.errors import InputError
from analysis.io.file import File
from analysis.io.progress import progress
from analysis.io.source import CHUNK_ROWS
from members.data.source_identity import TemporaryCopy
from members.data.store_folders import scratch_folder


class _CopiedDataset(ColumnarSource, TemporaryCopy):
    pass


@contextmanager
def ray_datasets_as_sources(found: Mapping[str, Any], cache: Path) -> Iterator[dict[str, Any]]:
    """Replaces each Dataset with temporary Parquet files of its rows.

    Training reads its data several times, and a second run of a Dataset may give other rows.
    """
    with ExitStack() as stack:
        sources = dict(found)
        for split, each in found.items():
            if type(each).__module__.startswith("ray.data"):
                name = "the Ray Dataset" if len(found) == 1 else f"the Ray Dataset ({split})"
                folder = stack.enter_context(scratch_folder(cache))
                sources[split] = _CopiedDataset(_write(each, folder, name), name)
        yield sources


def _write(dataset: Any, folder: Path, name: str) -> list[File]:
    from pyarrow import parquet

    files: list[File] = []
    # Otherwise the split, and so a resume, would depend on which task ends first.
    options = dataset.context.execution_options
    usual, options.preserve_order = options.preserve_order, True
    try:
        with progress(f"Reading {name}") as advance:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                if len(block):
                    path = folder / f"{len(files)}.parquet"
                    parquet.write_table(block, path, CHUNK_ROWS, write_statistics=False)
                    files.append(File(path))
                    advance(len(block))
    finally:
        options.preserve_order = usual
    if not files:
        raise InputError(f"There is nothing in {name}.")
    return files
