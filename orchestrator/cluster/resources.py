"""What each worker needs, and whether the cluster has it."""

import math
import time
from collections.abc import Mapping, Sequence

from orchestrator.cluster.session import is_embedded
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import ConfigError, RunError
from orchestrator.machine import available_cpus
from orchestrator.progress import Reporter

Resources = Mapping[str, float]
# Long enough for Ray to hand out resources that are free, or about to be.
_GRACE_SECONDS = 10.0
# Long enough for Ray to notice that a node is gone, and for most clouds to replace it.
_RECOVERY_SECONDS = 600.0


def worker_needs(
    cluster: ClusterSettings, nodes: Sequence[Resources], alone: bool
) -> dict[str, float]:
    """One worker's resources. `alone` means that this run has the machine to itself."""
    cpus, gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    workers = max(1, cluster.workers)
    needs = {"CPU": cluster.cpus_per_worker or (max(1, cpus // workers) if alone else 1)}
    if cluster.gpus_per_worker:
        needs["GPU"] = cluster.gpus_per_worker
    elif cluster.device == "cuda" or (cluster.device == "auto" and gpus):
        sharing = math.ceil(workers / gpus) if gpus and not cluster.wait else 1
        needs["GPU"] = math.floor(1e4 / sharing) / 1e4
    if "GPU" in needs and not (cluster.cpus_per_worker or alone):
        # Cores that read data for this GPU. The rest of a node's are its other GPUs'.
        per_gpu = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
        needs["CPU"] = max(1, math.floor(min(per_gpu, default=0) * needs["GPU"] + 1e-3))
    return needs


def within_free_cores(cluster: ClusterSettings, needs: dict[str, float]) -> dict[str, float]:
    """Where other jobs hold some of the cores that GPU workers would get, they take one each."""
    is_default = "GPU" in needs and not cluster.cpus_per_worker
    if is_default and _free_capacity(needs | {"CPU": 1}) >= cluster.workers > _free_capacity(needs):
        return needs | {"CPU": 1}
    return needs


def placement_strategy(needs: Resources) -> str:
    """GPUs talk fastest within a node, while CPU workers gain from a node's memory each."""
    return "PACK" if "GPU" in needs else "SPREAD"


def usable(cluster: ClusterSettings, workers: int) -> int:
    """The most of so many workers that make a layout. Members keep their workers if they can."""
    workers, each = min(workers, cluster.workers), cluster.workers_per_member
    return workers if workers < each else workers - workers % each


def capacity(needs: Resources, nodes: Sequence[Resources]) -> int:
    """How many such workers the nodes hold when nothing else runs."""

    def fits(node: Resources, name: str) -> int:
        if name == "GPU":  # A worker's fraction cannot span two devices.
            return int(node.get(name, 0)) * math.floor(1 / needs[name] + 1e-9)
        return math.floor(node.get(name, 0) / needs[name] + 1e-9)

    return sum(min(fits(node, name) for name in needs) for node in nodes)


def this_machine() -> dict[str, float]:
    import torch

    return {"CPU": available_cpus(), "GPU": torch.cuda.device_count()}


def live_nodes() -> list[Resources]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def check_this_machine(cluster: ClusterSettings) -> None:
    """Refuses, before an embedded Ray starts, what it could never schedule."""
    if is_embedded(cluster):
        nodes = [this_machine()]
        _check_fits(
            cluster.workers, worker_needs(cluster, nodes, alone=True), nodes, "this machine"
        )


def wait_for_resources(cluster: ClusterSettings, needs: Resources, reporter: Reporter) -> None:
    """Returns once every worker fits, and fails fast unless told to wait."""
    if not cluster.wait:
        _check_fits(cluster.workers, needs, live_nodes(), "the cluster")
    elif _free_capacity(needs) < cluster.workers:
        reporter.note(f"Waiting up to {cluster.wait:g} s for resources on the cluster.")
    timeout = max(cluster.wait, _GRACE_SECONDS)
    if not _can_reserve(cluster.workers, needs, timeout):
        raise RunError(
            f"Resources for cluster.workers={cluster.workers} of {describe(needs)} each did not "
            f"come free within {timeout:g} s. Raise cluster.wait to wait longer, and pass --resume."
        )


def workers_after_failure(cluster: ClusterSettings, needs: Resources, reporter: Reporter) -> int:
    """How many workers can start after a failure. Ray may still count a node that is gone."""
    timeout = max(cluster.wait, _RECOVERY_SECONDS)
    deadline, most, told = time.monotonic() + timeout, cluster.workers, False
    while time.monotonic() < deadline:
        fitting = capacity(needs, live_nodes())
        if not fitting and not told:
            reporter.note(f"Waiting up to {timeout:g} s for a node with {describe(needs)}.")
            told = True
        count = max(1, usable(cluster, min(most, fitting)))
        if _can_reserve(count, needs, _GRACE_SECONDS, while_it_fits=fitting > 0):
            return count
        # Other jobs may have taken what was freed.
        most = min(count - 1, _free_capacity(needs)) or cluster.workers
    raise RunError(f"No node has {describe(needs)} left. Pass --resume when one has.")


def has_room_to_grow(cluster: ClusterSettings, needs: Resources, running: int) -> bool:
    if running == cluster.workers:
        return False
    extra = usable(cluster, running + _free_capacity(needs)) - running
    return extra > 0 and _can_reserve(extra, needs, 1)


def describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def _check_fits(workers: int, needs: Resources, nodes: Sequence[Resources], where: str) -> None:
    fitting = capacity(needs, nodes)
    if fitting < workers:
        total = {name: sum(node.get(name, 0) for node in nodes) for name in needs}
        waiting = ", or set cluster.wait for an autoscaler" if where == "the cluster" else ""
        raise ConfigError(
            f"cluster.workers={workers} needs {describe(needs)} each, but {where} has "
            f"{describe(total)}, enough for {fitting}. Ask for fewer or smaller workers{waiting}."
        )


def _free_capacity(needs: Resources) -> int:
    """At most this many workers could start now. Ray gives only the sum of what is free."""
    import ray

    return min(capacity(needs, live_nodes()), capacity(needs, [ray.available_resources()]))


def _can_reserve(count: int, needs: Resources, seconds: float, while_it_fits: bool = False) -> bool:
    """Ray Train would wait for ever; a trial reservation also wakes an autoscaler."""
    from ray.util import placement_group, remove_placement_group

    group = placement_group([dict(needs) for _ in range(count)], placement_strategy(needs))
    try:
        deadline = time.monotonic() + seconds
        # In short waits, between which Ctrl-C gets through.
        while not group.wait(1):
            shrunk = while_it_fits and capacity(needs, live_nodes()) < count
            if shrunk or time.monotonic() > deadline:
                return False
        return True
    finally:
        remove_placement_group(group)
