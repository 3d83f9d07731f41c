"""What each trial takes of the cluster, and how many such trials it holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from analysis.sweep.labels import describe as describe_point
from analysis.sweep.stored import Settings
from orchestrator.cluster.resources import Resources, capacity, describe, worker_needs
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.sweep.space import Space


@dataclass(frozen=True)
class TrialResources:
    """A trial of one worker trains inside its Tune actor; one of more starts Ray Train."""

    workers: int
    cpus: float
    gpus: float

    @property
    def needs(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def __str__(self) -> str:
        each = describe(self.needs)
        return each if self.workers == 1 else f"{self.workers} workers of {each}"

    def applied(self, config: Config) -> Config:
        config = config.model_copy(deep=True)
        config.cluster.workers = self.workers if self.workers > 1 else 0
        config.cluster.cpus_per_worker = self.cpus
        config.cluster.gpus_per_worker = self.gpus or None
        return config


class Placement:
    """`alone` means that the sweep has the machine to itself."""

    def __init__(self, space: Space, nodes: Sequence[Resources], alone: bool) -> None:
        self._space, self._nodes, self._alone = space, nodes, alone
        self._resources: dict[str, TrialResources] = {}
        self._may_grow = space.config_at(space.extremes[0]).cluster.wait > 0
        for settings in space.extremes:
            self._check(settings)

    def resources(self, settings: Settings) -> TrialResources:
        key = repr([value for name, value in settings.items() if name.startswith("cluster.")])
        if key not in self._resources:
            self._resources[key] = self._find_resources(self._space.config_at(settings))
        return self._resources[key]

    def slots(self, resources: TrialResources, nodes: Sequence[Resources] | None = None) -> int:
        """How many trials run at once. One more than fits could wait for ever for its workers."""
        fitting = capacity(resources.needs, nodes or self._nodes) // resources.workers
        wanted = self._space.sweep.concurrency
        if wanted and self._may_grow:
            return wanted
        return max(1, min(fitting, wanted or fitting))

    def _find_resources(self, config: Config) -> TrialResources:
        cluster, space = config.cluster, self._space
        needs = worker_needs(cluster, self._nodes, alone=False)
        resources = TrialResources(max(1, cluster.workers), needs["CPU"], needs.get("GPU", 0))
        if cluster.cpus_per_worker or not self._alone:
            return resources
        # Where few trials can run at once, they divide the cores that would lie idle.
        trials = (len(space.points) or space.sweep.sample_count) * len(space.seeds)
        running = min(trials, self.slots(resources)) * resources.workers
        cores = sum(node.get("CPU", 0) for node in self._nodes)
        return TrialResources(resources.workers, max(1, cores // running), resources.gpus)

    def _check(self, settings: Settings) -> None:
        resources = self.resources(settings)
        if capacity(resources.needs, self._nodes) >= resources.workers:
            return
        if self._may_grow and not self._alone:
            return
        total = {name: sum(node.get(name, 0) for node in self._nodes) for name in resources.needs}
        remedy = "" if self._alone else ", or set cluster.wait for an autoscaler"
        spread = f" over {len(self._nodes)} nodes" if len(self._nodes) > 1 else ""
        raise ConfigError(
            f"The trial at {describe_point(settings, self._space.keys)} needs {resources}, and can "
            f"never run: {'this machine' if self._alone else 'the cluster'} has "
            f"{describe(total)}{spread}. Ask for fewer or smaller workers{remedy}."
        )


@contextmanager
def freeing_workers(resources: TrialResources) -> Iterator[None]:
    """Ray Train's reservation outlives a trial that is killed, unless Ray has its dashboard."""
    import ray
    from ray.util.placement_group import (
        PlacementGroup,
        placement_group_table,
        remove_placement_group,
    )

    before, job = set(placement_group_table()), ray.get_runtime_context().get_job_id()
    try:
        yield
    finally:
        for key, group in placement_group_table().items():
            is_ours = key not in before and key.endswith(job)
            if is_ours and list(group["bundles"].values()) == [resources.needs] * resources.workers:
                remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(key))))
