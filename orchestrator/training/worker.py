"""One worker's members and the training step, the same in this process and on Ray."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from members.data.batches import Batch, BatchLoader
from members.execution.group import MemberGroup
from members.randomness import preserved_globals
from orchestrator.training.exchange import Exchange
from orchestrator.training.schedule import lr_schedule
from orchestrator.training.spec import TrainingSpec

# Evaluation keeps no activations, so it affords larger batches than training. Large networks on a
# CPU keep the training size, whose memory is already mapped and partly cached.
_EVALUATION_BATCHES = 4


@dataclass
class ValidationResults:
    scores: np.ndarray
    """[m, n, ...], and 0 where a member trains on the example."""
    probabilities: np.ndarray | None
    """[n, C] summed over the worker's members, where there are classes."""


@dataclass
class StepResults:
    scores: np.ndarray
    """[m, n, ...] over the examples of all the steps."""
    rows: list[np.ndarray]
    """Each step's examples."""
    data_seconds: float
    exchange_seconds: float
    seconds: float
    validation: ValidationResults | None = None


class Worker:
    """Holds members rank, rank + workers, and so on. `k` counts within those."""

    def __init__(
        self,
        spec: TrainingSpec,
        rank: int,
        workers: int,
        device: torch.device,
        exchange: Exchange | None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._spec, self._device, self._exchange, self._heartbeat = (
            spec,
            device,
            exchange,
            heartbeat,
        )
        self._task, settings, train = spec.task, spec.settings, spec.splits["train"]
        members = spec.members[rank::workers]
        extras = {"train": (spec.example_weights(members), spec.unlabelled)}
        self._loaders = {
            name: BatchLoader(
                split, self._task.targets(split.targets), device, *extras.get(name, ())
            )
            for name, split in spec.splits.items()
        }
        self._group = MemberGroup(
            members,
            spec.builder,
            train.inputs(np.arange(2)),
            device,
            mixed_precision=settings.precision == "bfloat16",
        )
        is_light = self._group.is_light(settings.batch_size)
        if is_light:
            torch.set_num_threads(1)
        batches = _EVALUATION_BATCHES if is_light or device.type != "cpu" else 1
        self._evaluation_size = batches * settings.batch_size

    def train(self, start: int, stop: int) -> StepResults:
        """Runs steps start to stop - 1. Nothing in here reads a value back from the device."""
        spec, group, exchange = self._spec, self._group, self._exchange
        kept, rows, exchange_seconds = [], [], 0.0
        began = perf_counter()
        with preserved_globals(self._device), torch.enable_grad():
            batches = self._loaders["train"].training(spec.sampler, start, stop)
            batch = next(batches)
            data_seconds = perf_counter() - began
            for step in range(start, stop):
                forward = spec.objective.forward(group.forward(batch), batch)
                kept.append(forward.scores.detach())
                rows.append(batch.rows)

                sending = perf_counter()
                if exchange is not None:
                    exchange.send(forward.exchanged.detach())
                sent = perf_counter()
                following = next(batches, batch)
                prepared = perf_counter()
                gradient = None if exchange is None else exchange.receive()
                exchange_seconds += (sent - sending) + (perf_counter() - prepared)
                data_seconds += prepared - sent

                spec.objective.backward(forward, gradient, batch.weights)
                group.step(step, lr_schedule(spec.settings, spec.sampler.steps_per_epoch, step))
                batch = following
                self._heartbeat()
        joined = torch.cat(kept, dim=1).cpu().numpy()
        return StepResults(joined, rows, data_seconds, exchange_seconds, perf_counter() - began)

    def train_and_validate(self, start: int, stop: int, part: slice) -> StepResults:
        """Both in one call, which on Ray costs as much as several small steps."""
        results = self.train(start, stop)
        results.validation = self.validate(part)
        return results

    def validate(self, part: slice) -> ValidationResults:
        """Runs each member on those of the examples that it does not train on."""
        task, rows, folds = self._task, np.arange(part.start, part.stop), self._spec.folds
        held_out = np.array([member.config.fold for member in self._group.specs])
        scores = np.zeros((len(held_out), len(rows), *task.score_shape), np.float32)
        summed = np.zeros((len(rows), task.width), np.float32) if task.kind == "log_probs" else None
        for fold in dict.fromkeys(held_out.tolist()):
            own = rows if folds is None else rows[folds[rows] == fold]
            for batch, outputs in self._evaluate("validation", own, fold):
                at = batch.rows - part.start
                scores[np.ix_(held_out == fold, at)] = (
                    task.scores(outputs, batch.targets).cpu().numpy()
                )
                if summed is not None:
                    summed[at] = outputs.exp().sum(0).cpu().numpy()
        return ValidationResults(scores, summed)

    def predict(self, split: str, start: int, stop: int) -> np.ndarray:
        """[m, stop - start, width] outputs, in standardised units."""
        parts = [outputs for _, outputs in self._evaluate(split, np.arange(start, stop))]
        return torch.cat(parts, dim=1).cpu().numpy()

    def keep_as_best(self) -> None:
        self._group.keep_as_best()

    def return_to_best(self) -> None:
        self._group.return_to_best()

    def save_state(self, k: int) -> bytes:
        return self._group.save_state(k)

    def load_state(self, k: int, packed: bytes) -> None:
        self._group.load_state(k, packed)

    def export(self, k: int) -> tuple[bytes, float]:
        return self._group.export(k)

    def _evaluate(
        self, split: str, rows: np.ndarray, fold: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        with preserved_globals(self._device), torch.no_grad():
            for batch in self._loaders[split].evaluation(rows, self._evaluation_size):
                yield batch, self._task.outputs(self._group.forward(batch, fold))
                self._heartbeat()
