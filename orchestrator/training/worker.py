"""One worker's members and the training step, the same in this process and on Ray."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from members.data.batches import Batch, BatchLoader, Shard
from members.data.prefetch import Prefetcher
from members.execution.checks import check_module, check_restores
from members.execution.group import MemberGroup
from members.models.building import move
from members.randomness import preserved_globals
from members.seeds import derive_seed
from members.specs import MemberSpec
from orchestrator.training.data_parallel import DataParallel
from orchestrator.training.devices import Timer
from orchestrator.training.exchange import Exchange
from orchestrator.training.schedule import planned_lr
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.step_plan import StepPlan

# Evaluation keeps no activations, so it affords larger batches than training. Large networks on a
# CPU keep the training size, whose memory is already mapped and partly cached.
_EVALUATION_BATCHES = 4


@dataclass
class ValidationResults:
    scores: np.ndarray
    """[m, n, ...], and 0 where a member trains on the example."""
    probabilities: np.ndarray | None
    """[ensembles, n, C] summed over the worker's members, where the task has any."""


@dataclass
class StepResults:
    scores: np.ndarray
    """[m, n, ...] over the examples of all the steps."""
    rows: list[np.ndarray]
    """Each step's examples, of this worker's shard."""
    data_seconds: float
    exchange_seconds: float
    seconds: float
    validation: ValidationResults | None = None


class Worker:
    """Holds members rank, rank + stride, and so on. `k` counts within those.

    With `data_parallel`, other workers hold the same members, and each takes its shard of all rows.
    A `group` holds members that are already built.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        rank: int,
        stride: int,
        device: torch.device,
        exchange: Exchange | None,
        heartbeat: Callable[[], None] = lambda: None,
        data_parallel: DataParallel | None = None,
        device_fraction: float = 1.0,
        group: MemberGroup | None = None,
    ) -> None:
        self._spec, self._task, self._device = spec, spec.task, device
        self._exchange, self._data_parallel, self._heartbeat = exchange, data_parallel, heartbeat
        self._own = slice(rank, None, stride)
        self._shard = shard = Shard() if data_parallel is None else data_parallel.shard
        self._objective = replace(spec.objective, term=spec.sharded_term(shard.of))
        settings, members = spec.settings, spec.members[self._own]
        if shard.rank:  # Or all shards would drop the same units.
            members = [
                replace(m, stream_seed=derive_seed(m.stream_seed, shard.rank)) for m in members
            ]
        self._members, self._device_fraction = members, device_fraction
        cores = torch.get_num_threads()
        self._prefetcher = Prefetcher(spec.loader_workers, cores, device.type == "cuda")
        self._loaders: dict[str, BatchLoader] = {}
        if group is None:
            self._check_on_device(members)
            example = spec.splits["train"].inputs(np.arange(2))
            mixed_precision = settings.precision == "bfloat16"
            group = MemberGroup(members, spec.builder, example, device, mixed_precision)
        self.group = group
        self._plan: StepPlan | None = None
        is_light = self.group.is_light(settings.batch_size)
        if is_light:
            torch.set_num_threads(1)
        batches = _EVALUATION_BATCHES if is_light or device.type != "cpu" else 1
        self._evaluation_size = batches * settings.batch_size

    def train(self, start: int, stop: int) -> StepResults:
        """Runs steps start to stop - 1. Only the exchange may read a value back from the device."""
        spec, objective, group, exchange = self._spec, self._objective, self.group, self._exchange
        kept, rows, began, timer = [], [], perf_counter(), Timer(self._device)
        per_epoch = spec.sampler.steps_per_epoch
        with preserved_globals(self._device), torch.enable_grad():
            batches = self._loader("train").training(spec.sampler, start, stop)
            batch = next(batches)
            timer.mark()
            for step in range(start, stop):
                forward = objective.forward(group.forward(batch), batch)
                scores = forward.scores.detach()
                kept.append(scores if self._shard.of == 1 else scores[:, : len(batch.rows)])
                rows.append(batch.rows)

                timer.mark()
                if exchange is not None:
                    exchange.send(forward.exchanged())
                timer.mark()
                following = next(batches, batch)
                timer.mark()
                gradient = None if exchange is None else exchange.receive()
                timer.mark()

                if gradient is not None and objective.own_measure is not None:
                    gradient = objective.own_gradient(gradient, forward, batch)[self._own]
                objective.backward(forward, gradient, batch)
                if self._data_parallel is not None:
                    self._data_parallel.sum_gradients(group.parameters())
                group.step(step, planned_lr(spec.settings, per_epoch, step, self._plan))
                batch = following
                self._heartbeat()
        if self._data_parallel is not None:
            self._data_parallel.broadcast(group.buffers())
        joined, intervals = torch.cat(kept, dim=1).cpu().numpy(), timer.intervals()
        _, sending, loading, receiving = intervals[1:].reshape(-1, 4).sum(0).tolist()
        loading += float(intervals[0])
        return StepResults(joined, rows, loading, sending + receiving, perf_counter() - began)

    def train_and_validate(self, start: int, stop: int, part: slice) -> StepResults:
        """Both in one call, which on Ray costs as much as several small steps."""
        results = self.train(start, stop)
        results.validation = self.validate(part)
        return results

    def validate(self, part: slice) -> ValidationResults:
        """Runs each member on those of the examples that it does not train on."""
        task, rows, folds = self._task, self._own_rows(part), self._spec.folds
        held_out = np.array([member.config.fold for member in self.group.specs])
        scores = np.zeros((len(held_out), len(rows), *task.score_shape), np.float32)
        shape = (self.group.ensembles, len(rows), task.width)
        summed = np.zeros(shape, np.float32) if task.has_probabilities else None
        for fold in dict.fromkeys(held_out.tolist()):
            own = rows if folds is None else rows[folds[rows] == fold]
            for batch, outputs in self._evaluate("validation", own, fold):
                at = batch.rows - rows[0]
                scores[np.ix_(held_out == fold, at)] = (
                    task.scores(outputs, batch.targets).cpu().numpy()
                )
                if summed is not None:
                    probabilities = task.averaged(outputs)
                    summed[:, at] = self.group.sum_by_ensemble(probabilities, fold).cpu().numpy()
        return ValidationResults(scores, summed)

    def predict(self, split: str, part: slice) -> np.ndarray:
        """[m, n, width] outputs, in standardised units."""
        parts = [outputs for _, outputs in self._evaluate(split, self._own_rows(part))]
        if not parts:
            return np.zeros((len(self.group.specs), 0, self._task.width), np.float32)
        return torch.cat(parts, dim=1).cpu().numpy()

    def follow(self, plan: StepPlan) -> None:
        self._plan = plan

    def keep_as_best(self) -> None:
        self.group.keep_as_best()

    def return_to_best(self) -> None:
        self.group.return_to_best()

    def save_state(self, k: int) -> bytes:
        return self.group.save_state(k)

    def load_state(self, k: int, packed: bytes) -> None:
        self.group.load_state(k, packed)

    def export(self, k: int) -> tuple[bytes, float]:
        return self.group.export(k)

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _loader(self, name: str) -> BatchLoader:
        """Made on first use, so that runs which train in one stack hold no copy of the data."""
        if name not in self._loaders:
            spec, is_train = self._spec, name == "train"
            self._loaders[name] = BatchLoader(
                spec.splits[name],
                self._task.targets(spec.splits[name].targets),
                self._device,
                weights=spec.batch_weights(self._members) if is_train else None,
                unlabelled=spec.unlabelled if is_train else None,
                shard=self._shard,
                prefetcher=self._prefetcher,
                device_fraction=self._device_fraction,
            )
        return self._loaders[name]

    def _own_rows(self, part: slice) -> np.ndarray:
        rows = np.arange(part.start, part.stop, part.step)
        return np.array_split(rows, self._shard.of)[self._shard.rank]

    def _check_on_device(self, members: list[MemberSpec]) -> None:
        """The checks that the driver could not run on its CPU."""
        builder, size = self._spec.builder, self._spec.settings.batch_size
        for config in {repr(m.config): m.config for m in members if m.config.needs_gpu}.values():
            (batch,) = self._loader("train").evaluation(np.arange(2), 2)
            with preserved_globals(self._device), torch.enable_grad():
                module = move(builder.build(config, 0, batch.inputs), self._device)
                check_module(module, config.model, self._task, batch.inputs, size)
                check_restores(config, builder, batch)

    def _evaluate(
        self, split: str, rows: np.ndarray, fold: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        with preserved_globals(self._device), torch.no_grad():
            for batch in self._loader(split).evaluation(rows, self._evaluation_size):
                yield batch, self._task.outputs(self.group.forward(batch, fold))
                self._heartbeat()
