"""Starts Ray Train workers and their parameter server, and calls them with deadlines.

Ray Train places the workers and assigns their GPUs. The driver then calls them as actors:
`ray.train.report` only leads from workers to Ray Train's controller, once per poll, and Ray Train's
own checkpoints need storage that all nodes share.
"""

import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.train import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.errors import InputError
from analysis.io.temporary import TemporaryFolder
from orchestrator.cluster import ray_internals
from orchestrator.cluster.parameter_server import ParameterServer, ServerAddress
from orchestrator.cluster.process_group import Rendezvous, hosting_store
from orchestrator.cluster.registry import WorkerRegistry, train_loop_per_worker
from orchestrator.cluster.remote_worker import (
    UserCodeError,
    WorkerSetup,
    build,
    execute,
    fetch,
    result_or_error,
)
from orchestrator.cluster.resources import (
    describe,
    has_room_to_grow,
    live_nodes,
    placement_strategy,
    wait_for_resources,
    within_free_cores,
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
    needs = within_free_cores(cluster, worker_needs(cluster, live_nodes(), alone=started_here()))
    shipped, code, size = ship(spec.for_workers()), CodeSnapshot(), len(spec.members)
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if needs.get("GPU") == 1 else "gloo"
    exchange = cluster.exchange
    if exchange == "auto":
        exchange = "collective" if backend == "nccl" else "parameter_server"
    uses_sockets = cluster.workers_per_member > 1 or (spec.is_joint and cluster.workers > 1)
    if uses_sockets and os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        what = "Scores and gradients" if cluster.workers_per_member > 1 else "Scores"
        reporter.warn(f"{what} bypass Ray and its TLS, and travel between nodes unencrypted.")

    @contextmanager
    def start(recovering: bool) -> Iterator[WorkerGroup]:
        if not recovering:
            wait_for_resources(cluster, needs, reporter)
        count = workers_after_failure(cluster, needs, reporter) if recovering else cluster.workers
        shards, host = min(count, cluster.workers_per_member), ray.util.get_node_ip_address()
        used = exchange if spec.is_joint and count > shards else None
        reporter.note(
            f"Starting {count} Ray worker{'s' * (count > 1)} with {describe(needs)}"
            + " each" * (count > 1)
            + f", {shards} to a member" * (shards > 1)
            + (f", through the {used.replace('_', ' ')}." if used else ".")
        )
        with ExitStack() as stack:
            storage = str(stack.enter_context(TemporaryFolder()))
            rendezvous = server = None
            if used == "collective" or shards > 1:
                port = stack.enter_context(hosting_store(host, cluster.ports))
                rendezvous = Rendezvous(host, port, backend, _START_SECONDS, cluster.timeout)
            fitting: Future[Any] = Future()
            stack.push(lambda _, error, __: _await_end(fitting, error))
            registry = stack.enter_context(_actor_on_this_node(WorkerRegistry))
            if used == "parameter_server":
                term = spec.sharded_term(shards)
                actor = _actor_on_this_node(ParameterServer, term, size, count, shards)
                server = stack.enter_context(actor)
            trainer = _ray_trainer(registry, count, needs, storage)
            threading.Thread(target=_fit, args=(trainer, fitting), daemon=True).start()
            group = RayWorkerGroup(size, shards, cluster, needs, registry)
            stack.callback(group.shutdown)
            address = group.start_server(server, host) if server else None
            setup = WorkerSetup(
                shipped, code, needs, cluster.timeout, shards, address, rendezvous, registry
            )
            group.start(count, fitting, setup)
            yield group

    return start


class RayWorkerGroup(WorkerGroup):
    """Raises WorkerLostError if a process dies or hangs, and RunError if the user's code raises."""

    def __init__(
        self,
        size: int,
        shards: int,
        cluster: ClusterSettings,
        needs: dict[str, float],
        registry: Any,
    ) -> None:
        self.size, self.shards, self.places = size, shards, []
        self._cluster, self._needs, self._registry = cluster, needs, registry
        self._actors: list[Any] = []
        self._idle = True

    def start_server(self, server: Any, host: str) -> ServerAddress:
        listening = server.listen.remote(host, self._cluster.ports)
        address, pid = _get(listening, "The parameter server did not start")
        server.serve.remote()
        self.server = {"node": host, "pid": pid, "port": address.port}
        return address

    def start(self, count: int, fitting: Future[Any], setup: WorkerSetup) -> None:
        """Waits for every worker to register and to build its members."""
        timeout = max(self._cluster.timeout, _START_SECONDS)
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
            members = range(rank // self.shards, self.size, count // self.shards)
            self.places.append(place | {"members": list(members)})
        if setup.spec.stores is not None:
            self._run(dict.fromkeys(range(count), partial(fetch, setup)), timeout)
        devices = self._run(dict.fromkeys(range(count), partial(build, setup)), timeout)
        for place, device in zip(self.places, devices, strict=True):
            place["device"] = device

    def execute_each(self, calls: Mapping[int, Call[R]]) -> list[R]:
        functions = {rank: partial(execute, call) for rank, call in calls.items()}
        return self._run(functions, self._cluster.timeout)

    def can_grow(self) -> bool:
        return has_room_to_grow(self._cluster, self._needs, len(self.places))

    def shutdown(self) -> None:
        """Kills workers that may hang. Idle ones end with the registry."""
        for actor in [] if self._idle else self._actors:
            ray.kill(actor)

    def _run(self, functions: Mapping[int, Callable[[], R]], timeout: float) -> list[R]:
        self._idle, began = False, time.monotonic()
        pending = {
            ray_internals.call_on(self._actors[rank], result_or_error, function): rank
            for rank, function in functions.items()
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
            where = f" at {self.server['node']}:{self.server['port']}" if self.server else ""
            raise WorkerLostError(f"The {broken}{where}.")
        self._idle = True
        return [results[rank] for rank in sorted(results)]

    def _result(self, rank: int, future: Future[Any]) -> Any:
        try:
            result = future.result()
        except RayTaskError as error:  # The worker could not read the call, or send its result.
            result = UserCodeError(error.traceback_str.rstrip())
        except RayError:
            raise WorkerLostError(f"{self._name(rank)} died.") from None
        if isinstance(result, InputError):
            raise result
        if isinstance(result, UserCodeError):
            raise RunError(f"{self._name(rank)} raised an error.\n{result}")
        if isinstance(result, RunError):
            raise type(result)(f"{self._name(rank)}: {result}")
        if isinstance(result, PeerLostError) and result.args:
            raise WorkerLostError(f"{self._name(rank)} {result}")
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
        if isinstance(cause := getattr(error, "cause", None), RunError):
            raise cause from None
        raise WorkerLostError(f"{failure}: {_last_line(error)}") from None


def _last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2] or "it did not answer."


def _ray_trainer(registry: Any, count: int, needs: dict[str, float], storage: str) -> Any:
    return ray_internals.trainer_without_process_group(
        train_loop_per_worker,
        train_loop_config={"registry": registry},
        scaling_config=ScalingConfig(
            num_workers=count,
            use_gpu="GPU" in needs,
            resources_per_worker=needs,
            placement_strategy=placement_strategy(needs),
        ),
        # Ray Train stores nothing of ours.
        run_config=RunConfig(name=f"ensemblage-{uuid.uuid4().hex}", storage_path=storage),
    )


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
