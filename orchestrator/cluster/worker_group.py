"""Starts Ray Train workers and their parameter server, and calls them with deadlines.

Ray Train places the workers, assigns their GPUs and opens their process group. The driver then
calls them as actors: `ray.train.report` only leads from workers to Ray Train's controller, once per
poll, and Ray Train's own checkpoints need storage that all nodes share.
"""

import math
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.train import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.errors import InputError
from orchestrator.cluster import ray_internals
from orchestrator.cluster.parameter_server import ParameterServer, ServerAddress
from orchestrator.cluster.registry import WorkerRegistry, train_loop_per_worker
from orchestrator.cluster.remote_worker import build, execute, result_or_error
from orchestrator.cluster.resources import (
    describe,
    live_nodes,
    wait_for_resources,
    worker_needs,
    workers_after_failure,
)
from orchestrator.cluster.session import started_here
from orchestrator.cluster.shipping import CodeSnapshot, ship
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError, WorkerLostError
from orchestrator.progress import Reporter
from orchestrator.training.exchange import PeerLostError
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker_group import Call, R, WorkerGroup

# Starting processes and importing torch may take this long, however short cluster.timeout is.
_START_SECONDS = 180.0
_STOP_SECONDS, _INTERRUPTED_SECONDS = 30.0, 3.0
_POLL_SECONDS = 0.5


def ray_workers(
    spec: TrainingSpec, cluster: ClusterSettings, reporter: Reporter
) -> Callable[[bool], AbstractContextManager[WorkerGroup]]:
    """A function that starts the workers, given whether earlier ones were lost."""
    # Decided once, so that a run that loses its last GPU does not go on without one.
    needs = worker_needs(cluster, live_nodes(), alone=started_here())
    build_worker = partial(build, ship(spec), CodeSnapshot(), cluster, int(needs["CPU"]))

    @contextmanager
    def start(recovering: bool) -> Iterator[WorkerGroup]:
        if not recovering:
            wait_for_resources(cluster, needs, reporter)
        count = workers_after_failure(cluster, needs, reporter) if recovering else cluster.workers
        exchange = cluster.exchange if spec.is_joint and count > 1 else None
        via = f", through the {exchange.replace('_', ' ')}" if exchange else ""
        each = f" with {describe(needs)}{' each' * (count > 1)}"
        reporter.note(f"Starting {count} Ray worker{'s' * (count > 1)}{each}{via}.")
        size = len(spec.members)
        with ExitStack() as stack:
            storage = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            fitting: Future[Any] = Future()
            stack.push(lambda _, error, __: _await_end(fitting, error))
            registry = stack.enter_context(_actor_on_this_node(WorkerRegistry))
            server = None
            if exchange == "parameter_server":
                actor = _actor_on_this_node(ParameterServer, spec.objective.term, size, count)
                server = stack.enter_context(actor)
            timeout = cluster.timeout if exchange == "collective" else None
            trainer = _ray_trainer(registry, count, needs, storage, timeout)
            threading.Thread(target=_fit, args=(trainer, fitting), daemon=True).start()
            group = RayWorkerGroup(size, cluster.timeout, registry)
            stack.callback(group.shutdown)
            address = group.start_server(server) if server else None
            group.start(count, fitting, partial(build_worker, address, registry))
            yield group

    return start


class RayWorkerGroup(WorkerGroup):
    """Raises WorkerLostError if a process dies or hangs, and RunError if the user's code raises."""

    def __init__(self, size: int, timeout: float, registry: Any) -> None:
        self.size, self.places = size, []
        self._timeout, self._registry = timeout, registry
        self._actors: list[Any] = []
        self._idle = True

    def start_server(self, server: Any) -> ServerAddress:
        host = ray.util.get_node_ip_address()
        address, pid = _get(server.listen.remote(host), "The parameter server did not start")
        server.serve.remote()
        self.server = {"node": host, "pid": pid}
        return address

    def start(self, count: int, fitting: Future[Any], build_worker: Callable[[], str]) -> None:
        """Waits for every worker to register and to build its members."""
        timeout = max(self._timeout, _START_SECONDS)
        deadline = time.monotonic() + timeout
        registered = [self._registry.worker.remote(rank).future() for rank in range(count)]
        while wait(registered, _POLL_SECONDS).not_done and not fitting.done():
            if time.monotonic() > deadline:
                missing = ", ".join(str(r) for r in range(count) if not registered[r].done())
                raise WorkerLostError(f"Worker {missing} did not start within {timeout:g} s.")
        for future in [fitting] if fitting.done() else registered:
            if future is fitting or future.exception():
                cause = _last_line(future.exception())
                raise WorkerLostError(f"The workers did not start: {cause}")
        for rank, (actor, place) in enumerate(future.result() for future in registered):
            self._actors.append(actor)
            self.places.append(place | {"members": list(range(rank, self.size, count))})
        devices = self._run([build_worker] * count, timeout)
        for place, device in zip(self.places, devices, strict=True):
            place["device"] = device

    def execute_each(self, calls: Sequence[Call[R]]) -> list[R]:
        return self._run([partial(execute, call) for call in calls], self._timeout)

    def shutdown(self) -> None:
        """Kills workers that may hang. Idle ones end with the registry."""
        for actor in [] if self._idle else self._actors:
            ray.kill(actor)

    def _run(self, functions: Sequence[Callable[[], R]], timeout: float) -> list[R]:
        self._idle, began = False, time.monotonic()
        pending = {
            ray_internals.call_on(self._actors[rank], result_or_error, function): rank
            for rank, function in enumerate(functions)
        }
        results: dict[int, Any] = {}
        # Those who wait for a hung worker give up first, which leaves it the only silent one.
        limit = timeout + 2 + 4 * min(timeout, 1)
        while pending:
            done = wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done
            for future in sorted(done, key=pending.__getitem__):
                rank = pending.pop(future)
                results[rank] = self._result(rank, future)
            if not done and time.monotonic() - began > limit:
                self._check_heartbeats(pending.values(), timeout, limit)
        if any(isinstance(result, PeerLostError) for result in results.values()):
            broken = "parameter server died or hung" if self.server else "collective broke down"
            raise WorkerLostError(f"The {broken}.")
        self._idle = True
        return [results[rank] for rank in sorted(results)]

    def _result(self, rank: int, future: Future[Any]) -> Any:
        try:
            result = future.result()
        except RayTaskError as error:  # The worker could not read the call, or send its result.
            result = RunError(error.traceback_str.rstrip())
        except RayError:
            raise WorkerLostError(f"{self._name(rank)} died.") from None
        if isinstance(result, InputError):
            raise result
        if isinstance(result, RunError):
            raise RunError(f"{self._name(rank)} raised an error.\n{result}")
        return result

    def _check_heartbeats(self, ranks: Collection[int], timeout: float, limit: float) -> None:
        seconds = _get(self._registry.seconds_since_heartbeats.remote(), "The heartbeats were lost")
        silence = {rank: seconds.get(rank, math.inf) for rank in ranks}
        if max(silence.values()) > limit:
            names = " and ".join(self._name(rank) for rank in ranks if silence[rank] > timeout)
            raise WorkerLostError(f"{names} hung: silent for {timeout:g} s (cluster.timeout).")

    def _name(self, rank: int) -> str:
        place = self.places[rank]
        return f"Worker {rank} (process {place['pid']} on {place['node']})"


@contextmanager
def _actor_on_this_node(cls: type, *args: Any) -> Iterator[Any]:
    # Beside the driver: a node that it shares with nobody else is one more that could fail.
    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(cls)
    actor = actor_class.remote(*args)
    try:
        yield actor
    finally:
        ray.kill(actor)


def _get(reference: Any, failure: str) -> Any:
    # Unlike ray.get, a future passes on what our signal handler raises.
    try:
        return reference.future().result(_START_SECONDS)
    except (RayError, TimeoutError) as error:
        raise WorkerLostError(f"{failure}: {_last_line(error)}") from None


def _last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2] or "it did not answer."


def _ray_trainer(
    registry: Any, count: int, needs: dict[str, float], storage: str, group_timeout: float | None
) -> Any:
    """Its workers get a process group if there is a timeout for one."""
    options: dict[str, Any] = {
        "train_loop_config": {"registry": registry},
        "scaling_config": ScalingConfig(
            num_workers=count,
            use_gpu="GPU" in needs,
            resources_per_worker=needs,
            placement_strategy="SPREAD",
        ),
        # Ray Train stores nothing of ours: the driver writes every file.
        "run_config": RunConfig(name=f"ensemblage-{uuid.uuid4().hex}", storage_path=storage),
    }
    if group_timeout is None:
        return ray_internals.trainer_without_process_group(train_loop_per_worker, **options)
    from ray.train.torch import TorchConfig, TorchTrainer

    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if needs.get("GPU") == 1 else "gloo"
    group = TorchConfig(backend=backend, timeout_s=math.ceil(group_timeout))
    return TorchTrainer(train_loop_per_worker, torch_config=group, **options)


def _fit(trainer: Any, fitting: Future[Any]) -> None:
    fitting.set_running_or_notify_cancel()
    try:
        ray_internals.skip_ray_data(trainer)
        fitting.set_result(trainer.fit())
    except BaseException as error:
        fitting.set_exception(error)


def _await_end(fitting: Future[Any], error: BaseException | None) -> None:
    """Ray Train frees the workers' resources as it ends, and a restart needs them."""
    timeout = _INTERRUPTED_SECONDS if isinstance(error, KeyboardInterrupt) else _STOP_SECONDS
    if fitting.running() and wait([fitting], timeout).not_done:
        ray_internals.prevent_auto_init(until=fitting)
