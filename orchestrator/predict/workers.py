"""Predicts on Ray Data: a pool of actors, each with its own copy of the model."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.temporary import TemporaryFolder
from members import references
from members.data.chunked import ChunkedInput
from members.ensemble import read_description
from orchestrator.cluster import resources
from orchestrator.cluster.session import environment, ray_session
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError
from orchestrator.machine import keep_freed_memory
from orchestrator.predict.chunks import ChunkPredictor, ChunkResult, ChunkTask, Request
from orchestrator.predict.model import LoadedModel
from orchestrator.predict.run_analysis import RunAnalysis

if TYPE_CHECKING:  # Ray is imported within its session, which first sets what Ray reads then.
    from orchestrator.cluster.shipping import CodeSnapshot, SharedRef


@dataclass(frozen=True)
class ShippedPredictor:
    """All that makes a ChunkPredictor on a node that sees none of the driver's files."""

    files: dict[str, bytes]
    factories: dict[str, Callable[..., Any]]
    """The models that were defined in a notebook or script."""
    code: "CodeSnapshot"
    analysis: RunAnalysis
    request: Request
    device: str

    @classmethod
    def of(cls, predictor: ChunkPredictor, device: str) -> "SharedRef[ShippedPredictor]":
        from orchestrator.cluster.shipping import CodeSnapshot, ship

        model, factories = predictor.model, {}
        description = read_description(model.model_folder)
        named = [member["model"] for member in description["members"]]
        named += [about["name"] for about in description.get("backbones", {}).values()]
        for text in named:
            reference = references.parse(text)
            if reference is not None and reference.place == references.LOCAL:
                factories[reference.name] = references.resolve(text)
        files, kind = dict(model.files()), device.partition(":")[0]
        analysis, request = predictor.analysis, predictor.request
        return ship(cls(files, factories, CodeSnapshot(), analysis, request, kind))

    def restore(self, folder: Path) -> ChunkPredictor:
        keep_freed_memory()
        self.code.activate()
        for name, factory in self.factories.items():
            references.register(factory, name)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        with warnings.catch_warnings(action="ignore"):  # The driver has given them.
            model = LoadedModel(folder, device=self.device)
            return ChunkPredictor(model, self.analysis, self.request)


class Worker:
    """What the actors of the pool share."""

    def __init__(self, shipped: "SharedRef[ShippedPredictor]") -> None:
        self._shipped, self._said = shipped, Diagnostics()
        self._folder = TemporaryFolder()

    @cached_property
    def _predictor(self) -> ChunkPredictor:
        """Made in the first call, since Ray would restart for ever an actor that fails to start."""
        return self._shipped.get().restore(self._folder.path)


class _ChunkWorker(Worker):
    def __init__(
        self, shipped: "SharedRef[ShippedPredictor]", task: "SharedRef[ChunkTask]"
    ) -> None:
        super().__init__(shipped)
        self._shipped_task = task

    @cached_property
    def _task(self) -> ChunkTask:
        return self._shipped_task.get()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        from orchestrator.cluster.ray_data import to_blocks

        yield from to_blocks(partial(self._results, block))

    def _results(self, block: pa.Table) -> Iterator[ChunkResult]:
        from orchestrator.cluster.ray_data import from_block

        predictor = self._predictor
        for chunk, of_reading in from_block(block):
            self._said.merge(of_reading)
            yield self._task.run(predictor, chunk, self._said)


def on_workers(
    predictor: ChunkPredictor,
    task: ChunkTask,
    chunked: ChunkedInput,
    workers: int,
    device: str,
    address: str | None,
) -> Generator[ChunkResult, None, None]:
    """The results in the input's order. Ray Data replaces a lost worker, and repeats its chunks."""
    # Otherwise Ray's core prints an error about the way in which Ray Data starts every actor.
    quiet = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    with environment(quiet), ray_session(ClusterSettings(address=address)):
        import ray

        from orchestrator.cluster import ray_data
        from orchestrator.cluster.shipping import ship

        pool = pool_options(workers, device)
        is_shared = bool(chunked.files) and all(each.filesystem for each in chunked.files)
        chunks = ray_data.read_objects(chunked.readers, not is_shared, workers)
        results = map_on_pool(
            chunks,
            _ChunkWorker,
            fn_constructor_args=(ShippedPredictor.of(predictor, device), ship(task)),
            batch_size=None,
            batch_format="pyarrow",
            zero_copy_batch=True,
            **pool,
        )
        try:
            yield from ray_data.iterate_objects(results)
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().rpartition("\n")[2][:300]
            raise RunError(f"A worker failed: {cause}") from error


def map_on_pool(dataset: Any, worker: type[Worker], **options: Any) -> Any:
    """`map_batches`, except that a chunk which ends every worker is not tried for ever."""
    with warnings.catch_warnings():
        # Ray has no other way yet to limit the retries.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(worker, max_task_retries=5, **options)


def pool_options(workers: int | None, device: str, spare_cpus: int = 0) -> dict[str, Any]:
    """For `map_batches`. A worker takes one CPU, or a GPU's share and the CPUs that go with it.

    Args:
        workers: None for as many as fit.
        spare_cpus: So many stay free for the steps that feed the workers.
    """
    import ray.data

    kind, nodes = device.partition(":")[0], resources.live_nodes()
    if kind not in ("cpu", "cuda"):
        raise InputError(f"Workers run on cpu or cuda, not on {device!r}.")
    cluster = ClusterSettings.model_validate({"workers": workers or 1, "device": kind})
    needs = resources.worker_needs(cluster, nodes, alone=False)
    fitting = resources.capacity(needs, nodes)
    if not fitting:
        raise InputError(f"A worker needs {resources.describe(needs)}, which no node has.")
    most = workers or fitting
    if fitting < most:
        message = f"There is room for {fitting} of the {most} workers, unless nodes are added."
        warnings.warn(message, stacklevel=2)
    least = min(most, fitting) if workers else 1
    cpus = sum(node.get("CPU", 0) for node in nodes) - spare_cpus
    return {
        "compute": ray.data.ActorPoolStrategy(min_size=least, max_size=most),
        "num_cpus": min(needs["CPU"], int(100 * cpus / min(most, fitting)) / 100),
        "num_gpus": needs.get("GPU", 0),
    }
