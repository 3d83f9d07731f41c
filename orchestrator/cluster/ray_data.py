"""Streams Python objects through Ray Data, in order. Imports no torch: readers load it too."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from analysis.io.errors import InputError
from orchestrator.cluster.session import restore_home

Reader = Callable[[], Iterable[Any]]
# What may wait for each worker in Ray's object store, read or predicted.
_BYTES_PER_WORKER = 256 << 20


def read_objects(readers: Sequence[Reader], on_this_node: bool, workers: int) -> ray.data.Dataset:
    """One row for each object that the readers yield, to feed so many `workers`."""
    logging.getLogger("ray.data").setLevel(logging.getLogger("ray").level)
    dataset = ray.data.read_datasource(
        _Objects(readers, on_this_node),
        override_num_blocks=len(readers),
        # Reading takes little beside predicting, and must start even where workers hold every CPU.
        num_cpus=0,
        concurrency=1 + workers // 8,
    )
    context = dataset.context
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=(1 + workers) * _BYTES_PER_WORKER
    )
    # Each object is a block of its own, and so goes to whichever worker is free.
    context.target_max_block_size = context.target_min_block_size = 1
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


def iterate_objects(dataset: ray.data.Dataset) -> Iterator[Any]:
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from from_block(block)


def to_blocks(objects: Reader) -> Iterator[pa.Table]:
    """Bad input travels as a last object, so that the driver reports it in its place."""
    try:
        for each in objects():
            yield _block(each)
    except InputError as error:
        yield _block(InputError(str(error)))


def from_block(block: pa.Table) -> Iterator[Any]:
    for cell in block["object"] if len(block) else ():
        found = pickle.loads(cell.as_buffer())
        if isinstance(found, InputError):
            raise found
        yield found


def _block(content: Any) -> pa.Table:
    return pa.table({"object": pa.array([pickle.dumps(content, 5)], pa.large_binary())})


def _read(reader: Reader) -> Iterator[pa.Table]:
    restore_home()
    return to_blocks(reader)


class _Objects(ray.data.Datasource):
    def __init__(self, readers: Sequence[Reader], on_this_node: bool) -> None:
        super().__init__()
        self._readers, self._on_this_node = readers, on_this_node

    @property
    def supports_distributed_reads(self) -> bool:
        return not self._on_this_node

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(partial(_read, reader), unknown) for reader in self._readers]
