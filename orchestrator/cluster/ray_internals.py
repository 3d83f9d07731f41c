"""Every name of Ray's that is private or a DeveloperAPI, each with the reason for using it.

Run tests/orchestrator/cluster/test_ray_internals.py before raising the cap on Ray's version.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from ray._private import auto_init_hook, ray_constants, worker
from ray._private.node import Node

A = TypeVar("A")
R = TypeVar("R")


def call_on(actor: Any, function: Callable[[A], R], argument: A) -> Future[R]:
    """Runs a function in an actor. The class of Ray Train's workers cannot be given methods."""
    return actor.__ray_call__.remote(_apply, function, argument).future()


def _apply(_actor: object, function: Callable[[A], R], argument: A) -> R:
    return function(argument)


def trainer_without_process_group(*args: Any, **options: Any) -> Any:
    """TorchTrainer's base class, since TorchTrainer always opens a process group of its own."""
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class SharedGpus(Backend):
        share_cuda_visible_devices = True  # For NCCL to copy directly between a node's GPUs.

    class Config(BackendConfig):
        backend_cls = SharedGpus

    return DataParallelTrainer(*args, backend_config=Config(), **options)


def skip_ray_data(trainer: Any) -> None:
    """Spares every start an actor and seconds of imports, for datasets that we never pass."""
    usual = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [
        callback for callback in usual() if type(callback).__name__ != "DatasetsCallback"
    ]


def prevent_auto_init(until: Future[Any]) -> None:
    """Keeps a thread that outlives its Ray from starting another with its next call.

    RAY_ENABLE_AUTO_CONNECT is read once, so it would last for the rest of the user's process.
    """
    usual, auto_init_hook.enable_auto_connect = auto_init_hook.enable_auto_connect, False
    until.add_done_callback(lambda _: setattr(auto_init_hook, "enable_auto_connect", usual))


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes a new Ray listen on loopback. Ray reads the variable for that only on import."""
    usual, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = usual


@contextmanager
def lean_start(meanwhile: Callable[[], None], shows_logs: bool) -> Iterator[None]:
    """Starts a head without the processes that one machine has no use for, a second of CPU each.

    `meanwhile` runs once the others are spawned. `ray.init` would wait for them in a busy loop,
    and cannot be left to a thread, since the working folder and environment are the process's.
    """
    unused = ["start_monitor", "start_api_server"] + ([] if shows_logs else ["start_log_monitor"])
    usual = {name: getattr(Node, name) for name in (*unused, "start_ray_processes")}

    def spawn(node: Any) -> None:
        usual["start_ray_processes"](node)
        meanwhile()

    for name in usual:
        setattr(Node, name, spawn if name not in unused else lambda *_, **__: None)
    try:
        yield
    finally:
        for name, method in usual.items():
            setattr(Node, name, method)


@contextmanager
def hiding_error_notices() -> Iterator[None]:
    """Whatever its options, Ray prints a paragraph to stdout for each process that dies."""

    def show(data: Mapping[str, Any], ignore_prefix: bool) -> None:
        if any("killed due to memory pressure" in line for line in data["lines"]):
            print("Warning: Ray killed a process, as its node ran out of memory.", file=sys.stderr)

    usual, worker.print_to_stdstream = worker.print_to_stdstream, show
    try:
        yield
    finally:
        worker.print_to_stdstream = usual


def actor_of(trial: Any) -> Any:
    """A Tune trial's actor. Asking it directly spares a process that would pass messages on."""
    return trial.temporary_state.ray_actor


def trial_beside(trial: Any, trial_id: str, config: dict[str, Any]) -> Any:
    """A trial of the same experiment. Tune has no notion of several trials in one actor."""
    from ray.tune.experiment import Trial

    beside = Trial(
        trial.trainable_name,
        config=config,
        trial_id=trial_id,
        storage=trial.storage,
        evaluated_params=config,
        trial_name_creator=trial.trial_name_creator,
        trial_dirname_creator=trial.trial_dirname_creator,
    )
    beside.init_local_path()
    return beside


def add_ended_trial(controller: Any, trial: Any) -> None:
    """Enters such a trial into the experiment's state, as Tune does for those that it restores."""
    trial.set_status(trial.TERMINATED)
    controller.add_trial(trial)


def job_client(
    url: str, timeout: Callable[[str], tuple[float, float]], headers: dict[str, str] | None = None
) -> Any:
    """A JobSubmissionClient with a timeout for each HTTP method. Ray's own waits for ever."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return super()._do_request(method, endpoint, timeout=timeout(method), **options)

    return Client(url, headers=headers)
