"""Encodes chunks on Ray Data, and streams the results to the driver's store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from analysis.io.text import counted
from members.data.disk.pieces import map_here
from orchestrator.cluster.session import ray_session
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError
from orchestrator.progress import Reporter

if TYPE_CHECKING:  # Ray is imported within its session, which first sets what Ray reads then.
    from orchestrator.cluster.shipping import SharedRef

# More would only wait for the driver, which writes what they all send.
_MOST_ACTORS = 16


@dataclass(frozen=True)
class RayMapper:
    """A Mapper. It joins the cluster on first use, and stays until `sessions` is closed."""

    cluster: ClusterSettings
    sessions: ExitStack
    reporter: Reporter
    verbose: bool

    def __call__(
        self,
        function: Callable[[Any], Any],
        readers: Sequence[Callable[[], Iterable[Any]]],
        are_local: bool,
        is_network: bool = False,
    ) -> Iterator[Any]:
        self.sessions.enter_context(ray_session(self.cluster, self.verbose))
        import ray

        from orchestrator.cluster import ray_data
        from orchestrator.cluster.shipping import ship

        wants_gpus = is_network and self.cluster.device != "cpu"
        on_gpus = wants_gpus and "GPU" in ray.cluster_resources()
        actors = int(ray.available_resources().get("GPU" if on_gpus else "CPU", 0))
        if not is_network:
            actors = min(actors, _MOST_ACTORS)
        if actors < (1 if on_gpus else 2):
            yield from map_here(function, readers, are_local)
            return
        self.reporter.note(f"Encoding on Ray Data, with {counted(actors, 'worker')}.")
        encoded = ray_data.read_objects(readers, are_local, actors).map_batches(
            _Worker,
            fn_constructor_args=(ship(function),),
            batch_size=None,
            batch_format="pyarrow",
            zero_copy_batch=True,
            compute=ray.data.ActorPoolStrategy(size=actors),
            num_cpus=0 if on_gpus else 1,
            num_gpus=1 if on_gpus else 0,
        )
        try:
            yield from ray_data.iterate_objects(encoded)
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().rpartition("\n")[2][:300]
            raise RunError(f"Encoding failed on the cluster: {cause}") from error


class _Worker:
    def __init__(self, function: "SharedRef[Callable[[Any], Any]]") -> None:
        self._shipped = function

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        """Fetched in the first call, since Ray restarts for ever an actor that fails to start."""
        return self._shipped.get()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        from orchestrator.cluster.ray_data import from_block, to_blocks

        yield from to_blocks(lambda: map(self._function, from_block(block)))
