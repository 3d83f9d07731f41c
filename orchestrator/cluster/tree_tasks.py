"""Fits tree members as Ray tasks, side by side, before the workers take the cluster."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
import torch

from analysis.io.errors import InputError
from members.trees.examples import TreeData
from members.trees.member import TreeJob, TreeMember
from orchestrator.cluster.session import restore_home, started_here
from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import RunError

# For Ray to place a request, beyond cluster.wait.
_SECONDS_TO_PLACE = 15


def fit_on_ray(
    cluster: ClusterSettings, data: TreeData, jobs: list[TreeJob], seconds: float | None
) -> Iterator[TreeMember]:
    """Ray runs a task again if its node is lost, and the trees come out the same."""
    total = ray.cluster_resources().get("CPU", 1)
    cpus = cluster.cpus_per_worker or (max(1, total // len(jobs)) if started_here() else 1)
    _wait_for_room(cpus, cluster.wait)
    turns = math.ceil(len(jobs) / max(1, total // cpus))
    share = None if seconds is None else seconds / turns
    task: Any = ray.remote(num_cpus=cpus, max_retries=cluster.restarts, max_calls=1)(_fit)
    shared = ray.put(data)
    results = [task.remote(shared, replace(job, seconds=share), cpus) for job in jobs]
    try:
        for result in results:
            yield ray.get(result)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, InputError):
            raise cause from None
        raise RunError(f"A Ray task for ensemble.trees failed: {cause}") from None
    finally:
        for result in results:
            ray.cancel(result, force=True)


def _wait_for_room(cpus: float, wait: float) -> None:
    """Ray would keep a task waiting for ever. This also asks an autoscaler for a node."""
    room = ray.util.placement_group([{"CPU": cpus}])
    try:
        if not room.wait(wait + _SECONDS_TO_PLACE):
            raise RunError(
                f"No node has {cpus:g} free CPUs for ensemble.trees. Raise cluster.wait, or lower "
                "cluster.cpus_per_worker."
            )
    finally:
        ray.util.remove_placement_group(room)


def _fit(data: TreeData, job: TreeJob, cpus: float) -> TreeMember:
    restore_home()
    torch.set_num_threads(max(1, int(cpus)))
    return TreeMember.fit(data, job)
