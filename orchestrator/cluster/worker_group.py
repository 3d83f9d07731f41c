"""Starts Ray Train workers and their parameter server, and calls them with deadlines."""

import math
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing import connection
from typing import Any

import ray
from ray import cloudpickle
from ray._private import auto_init_hook
from ray.train import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.errors import InputError
from orchestrator.cluster.connections import Address, Link, Listener, set_timeout
from orchestrator.cluster.parameter_server import ParameterServer
from orchestrator.cluster.remote_worker import Assignment, work
from orchestrator.cluster.resources import (
    describe,
    live_nodes,
    room_that_is_left,
    wait_for_room,
    worker_needs,
)
from orchestrator.cluster.session import started_here
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef, ship
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError, WorkerLostError
from orchestrator.progress import Reporter
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker_group import Call, R, WorkerGroup

# Starting processes and importing torch may take this long, however short cluster.timeout is.
_START_SECONDS = 180.0
_STOP_SECONDS, _INTERRUPTED_SECONDS = 30.0, 3.0


class RayWorkerGroup(WorkerGroup):
    """Ray Train places and supervises the workers; calls go over sockets, for their speed."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.places = size, []
        self._timeout = timeout
        self._links: dict[int, Link] = {}
        self._actors: list[Any] = []
        self._idle = True

    def gather(self, count: int, listener: Listener, fitting: Future[Any]) -> None:
        """Waits for every worker to report and to build its members."""
        places: dict[int, dict[str, Any]] = {}
        patience = max(self._timeout, _START_SECONDS)
        deadline, self._idle = time.monotonic() + patience, False
        while len(places) < count:
            if fitting.done():
                cause = str(fitting.exception()).strip().splitlines()[-1]
                raise WorkerLostError(f"The workers did not start: {cause}")
            if time.monotonic() > deadline:
                missing = ", ".join(str(rank) for rank in range(count) if rank not in places)
                raise WorkerLostError(f"Worker {missing} did not start within {patience:g} s.")
            if arrival := listener.accept(patience=0.2):
                rank, self._links[rank] = arrival
                try:
                    places[rank] = self._links[rank].recv()
                except (OSError, EOFError):
                    raise WorkerLostError(f"Worker {rank} died as it started.") from None
                self._actors.append(cloudpickle.loads(places[rank].pop("actor")))
                places[rank]["members"] = list(range(rank, self.size, count))
                set_timeout(self._links[rank], patience)
        self.places = [places[rank] for rank in range(count)]
        devices = self._ask(dict.fromkeys(range(count), "build"), patience)
        for place, device in zip(self.places, devices, strict=True):
            place["device"] = device

    def execute_each(self, calls: Sequence[Call[R]]) -> list[R]:
        return self._ask(dict(enumerate(calls)), self._timeout)

    def shutdown(self) -> None:
        """Idle workers leave when told. Others may hang, and are killed."""
        for link in self._links.values():
            if self._idle:
                with suppress(OSError):
                    link.send(None)
            link.close()
        if not self._idle:
            for actor in self._actors:
                ray.kill(actor)

    def _ask(self, messages: Mapping[int, Any], timeout: float) -> list[Any]:
        self._idle = False
        for rank, message in messages.items():
            try:
                self._links[rank].send(message)
            except OSError as error:
                raise self._lost(rank, error) from None
        # Those who wait for a hung worker give up first, which leaves it the only silent one.
        limit = timeout + 2 + 4 * min(timeout, 1)
        heard = dict.fromkeys(messages, time.monotonic())
        answers, stranded = {}, False
        while heard:
            ready = connection.wait([self._links[rank] for rank in heard], timeout=0.5)
            for rank in [rank for rank in heard if self._links[rank] in ready]:
                kind, content = self._receive(rank)
                heard[rank] = time.monotonic()
                if kind != "busy":
                    answers[rank], stranded = content, stranded or kind == "stranded"
                    del heard[rank]
            if heard and time.monotonic() - min(heard.values()) > limit and not ready:
                silent = [r for r, last in heard.items() if time.monotonic() - last > timeout]
                names = " and ".join(map(self._name, silent))
                raise WorkerLostError(f"{names} hung: silent for {timeout:g} s (cluster.timeout).")
        if stranded:
            broken = "parameter server died or hung" if self.server else "collective broke down"
            raise WorkerLostError(f"The {broken}.")
        self._idle = True
        return [answers[rank] for rank in sorted(answers)]

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            kind, content = self._links[rank].recv()
        except (OSError, EOFError) as error:
            raise self._lost(rank, error) from None
        if kind == "refused":
            raise InputError(content)
        if kind == "raised":
            raise RunError(f"{self._name(rank)} raised an error.\n{content.rstrip()}")
        return kind, content

    def _lost(self, rank: int, error: Exception) -> WorkerLostError:
        fate = "hung" if isinstance(error, BlockingIOError) else "died"
        return WorkerLostError(f"{self._name(rank)} {fate}.")

    def _name(self, rank: int) -> str:
        place = self.places[rank]
        return f"Worker {rank} (process {place['pid']} on {place['node']})"


def ray_workers(
    job: TrainingSpec, cluster: ClusterSettings, reporter: Reporter
) -> Callable[[bool], AbstractContextManager[WorkerGroup]]:
    """A function that starts one crew after another."""
    # Settled once, so that a run that loses its last GPU does not go on without one.
    needs, parcel = worker_needs(cluster, live_nodes(), alone=started_here()), ship(job)

    def start(recovering: bool) -> AbstractContextManager[WorkerGroup]:
        if not recovering:
            wait_for_room(cluster, needs, reporter)
        count = room_that_is_left(cluster, needs, reporter) if recovering else cluster.workers
        return _crew(job, parcel, cluster, count, needs, reporter)

    return start


@contextmanager
def _crew(
    job: TrainingSpec,
    parcel: SharedRef,
    cluster: ClusterSettings,
    count: int,
    needs: dict[str, float],
    reporter: Reporter,
) -> Iterator[WorkerGroup]:
    exchanging = job.is_joint and count > 1
    via = f", through the {cluster.exchange.replace('_', ' ')}" if exchanging else ""
    each = f" with {describe(needs)}{' each' * (count > 1)}"
    reporter.note(f"Starting {count} Ray worker{'s' * (count > 1)}{each}{via}.")
    host, crew = ray.util.get_node_ip_address(), RayWorkerGroup(len(job.members), cluster.timeout)
    with ExitStack() as stack:
        storage = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        fitting: Future[Any] = Future()
        stack.push(lambda _, error, __: _await_end(fitting, error))
        listener = Listener(host)
        stack.callback(listener.close)
        server = None
        if exchanging and cluster.exchange == "parameter_server":
            server, pid = stack.enter_context(_parameter_server(job, count, host))
            crew.server = {"node": host, "pid": pid}
        stack.callback(crew.shutdown)
        assignment = Assignment(
            parcel, CodeSnapshot(), cluster, int(needs["CPU"]), listener.address, server
        )
        trainer = _trainer(assignment, count, needs, storage, exchanging and server is None)
        threading.Thread(target=_fit, args=(trainer, fitting), daemon=True).start()
        crew.gather(count, listener, fitting)
        yield crew


@contextmanager
def _parameter_server(job: TrainingSpec, workers: int, host: str) -> Iterator[tuple[Address, int]]:
    # Beside the driver: a node that it shares with nobody else is one more that could fail.
    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(ParameterServer)
    actor = actor_class.remote(job.objective.term, len(job.members), workers)
    try:
        try:
            listening = ray.get(actor.listen.remote(host), timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise WorkerLostError(f"The parameter server did not start: {cause}") from None
        actor.serve.remote()
        yield listening
    finally:
        ray.kill(actor)


def _trainer(
    assignment: Assignment, count: int, needs: dict[str, float], storage: str, collective: bool
) -> Any:
    options: dict[str, Any] = {
        "train_loop_config": {"assignment": assignment},
        "scaling_config": ScalingConfig(
            num_workers=count,
            use_gpu="GPU" in needs,
            resources_per_worker=needs,
            placement_strategy="SPREAD",
        ),
        # Ray Train stores nothing of ours: the driver writes every file.
        "run_config": RunConfig(name=f"ensemblage-{uuid.uuid4().hex}", storage_path=storage),
    }
    if not collective:
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        return DataParallelTrainer(work, **options)
    from ray.train.torch import TorchConfig, TorchTrainer

    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if needs.get("GPU") == 1 else "gloo"
    group = TorchConfig(backend=backend, timeout_s=math.ceil(assignment.cluster.timeout))
    return TorchTrainer(work, torch_config=group, **options)


def _await_end(fitting: Future[Any], error: BaseException | None) -> None:
    """Ray Train frees the workers' resources as it ends, and a restart needs them."""
    patience = _INTERRUPTED_SECONDS if isinstance(error, KeyboardInterrupt) else _STOP_SECONDS
    if fitting.running() and wait([fitting], patience).not_done:
        # Once this Ray is shut down, any call from that thread would start a new one.
        usual, auto_init_hook.enable_auto_connect = auto_init_hook.enable_auto_connect, False
        fitting.add_done_callback(lambda _: setattr(auto_init_hook, "enable_auto_connect", usual))


def _without_ray_data(trainer: Any) -> Any:
    """Spares every start an actor and seconds of imports, for datasets that we never pass."""
    if usual := getattr(trainer, "_create_default_callbacks", None):
        trainer._create_default_callbacks = lambda: [
            callback for callback in usual() if type(callback).__name__ != "DatasetsCallback"
        ]
    return trainer


def _fit(trainer: Any, fitting: Future[Any]) -> None:
    fitting.set_running_or_notify_cancel()
    try:
        fitting.set_result(_without_ray_data(trainer).fit())
    except BaseException as error:
        fitting.set_exception(error)
