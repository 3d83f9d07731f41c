"""Drives the workers through the epochs: losses, early stopping and checkpoints."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.io.run_folder import CHECKPOINTS_DIR
from orchestrator.errors import DivergedError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.checkpoint_writer import CheckpointWriter
from orchestrator.training.checkpoints import load_checkpoint
from orchestrator.training.planner import Planner, TimeLimit
from orchestrator.training.schedule import planned_lr
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.state import LossMeter, TrainState, epochs_without_gain, validation_curve
from orchestrator.training.step_plan import StepPlan, still_falls
from orchestrator.training.validation import ValidationMeter
from orchestrator.training.worker import ValidationResults, Worker
from orchestrator.training.worker_group import OUTPUTS_PER_CALL, Call, WorkerGroup

# The square of a larger error overflows float32.
_LARGEST_SCORE = 1e19
_TIMED_BATCHES = 12


class WorkersAvailable(Exception):
    """A checkpoint is taken, from which the run can go on with more workers."""


@dataclass(frozen=True, eq=False)
class Ready:
    """These workers are about to train on from `step`. Runs that share a stack meet here."""

    workers: WorkerGroup
    step: int
    epoch_end: int


class Trainer:
    """One attempt at training, from the newest checkpoint if there is one."""

    def __init__(
        self,
        spec: TrainingSpec,
        workers: WorkerGroup,
        folder: RunFolder,
        writer: CheckpointWriter,
        checkpoint_every: float,
        reporter: Reporter,
        limit: TimeLimit | None = None,
    ) -> None:
        self._spec, self._workers, self._folder, self._reporter = spec, workers, folder, reporter
        self._writer, self._checkpoint_every = writer, checkpoint_every
        self.state = TrainState()
        if found := load_checkpoint(folder.path / CHECKPOINTS_DIR, reporter.warn):
            self.state, members = found
            list(workers.each_member(lambda k: Call(Worker.load_state, k, next(members)), True))
            reporter.note(f"Continuing from step {self.state.step}.")
        folder.set_history(self.state.history)
        self.first_step = self.saved_step = self.state.step
        self._saved_at = time.monotonic()
        self._planner, self._may_extend = None, limit is not None and limit.may_extend
        if limit is not None:
            total = spec.sampler.total_steps
            plan = self.state.plan or StepPlan(total, budget=total, wanted=total)
            self._follow(plan)
            self._planner = Planner(limit, plan, self._seconds_to_predict)

    @property
    def total_steps(self) -> int:
        return self._spec.sampler.total_steps if self.state.plan is None else self.state.plan.end

    def epochs(self, interrupts: Interrupts) -> Iterator[Ready | dict[str, Any]]:
        """Trains to the end, yielding before each call, and each epoch's line of the history."""
        state, spec = self.state, self._spec
        while state.step < self.total_steps and not self._out_of_patience():
            if self.first_step < self.saved_step == state.step and self._workers.can_grow():
                raise WorkersAvailable
            self._writer.raise_if_failed()
            per_epoch = spec.sampler.steps_per_epoch
            epoch_end = min((state.step // per_epoch + 1) * per_epoch, self.total_steps)
            yield Ready(self._workers, state.step, epoch_end)
            began = self._workers.clock()
            validated = self._train_some_steps(epoch_end)
            losses = self._end_epoch(validated) if state.step == epoch_end else None
            state.seconds["all"] += self._workers.clock() - began
            if losses is not None:
                losses["seconds"] = state.seconds["all"]
                self._folder.add_to_history(losses)
            due = time.monotonic() - self._saved_at >= self._checkpoint_every
            if self._planner is not None:
                due = self._revise_plan(self._planner, due)
            if due or interrupts.received is not None:
                began = time.perf_counter()
                self.checkpoint()
                state.seconds["all"] += time.perf_counter() - began
                interrupts.raise_if_received()
            latest = state.history[-1] if state.history else None
            epochs = math.ceil(self.total_steps / per_epoch)
            self._reporter.advance(state.step, self.total_steps, epochs, latest)
            if losses is not None:
                yield losses

    def checkpoint(self) -> None:
        if self.saved_step == self.state.step:
            return
        members = self._workers.each_member(lambda k: Call(Worker.save_state, k))
        self._writer.save(self.state, members)
        self.saved_step, self._saved_at = self.state.step, time.monotonic()

    def final_weights(self) -> Iterator[tuple[bytes, float]]:
        """Returns to the best epoch if one was kept, and gives each member's weights and norm."""
        if self.state.best_epoch is not None:
            self._workers.execute(Call(Worker.return_to_best))
        return self._workers.each_member(lambda k: Call(Worker.export, k))

    def predict(self, split: str, every: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
        """[M, n, width] outputs in the targets' own units on every so many rows, part by part."""
        for part in self._parts(split, every):
            results = self._workers.execute(Call(Worker.predict, split, part))
            outputs = self._workers.in_member_order(results)
            self._check_evaluation(outputs, split)
            if split == "validation":
                own = self._of_one_fold(outputs, part)
                outputs = np.tile(own, (self._spec.objective.term.folds, 1, 1))
            yield part, self._spec.task.outputs_in_own_units(outputs)

    def _revise_plan(self, planner: Planner, is_due: bool) -> bool:
        """Fits the steps to the time again. Returns whether to take a checkpoint now."""
        state, before = self.state, self.state.plan
        assert before is not None
        plan = planner.revised(before, state.step)
        if state.step == plan.end and self._may_extend and self._still_falls(plan):
            plan = plan.next_cycle() or plan
            if state.best_epoch is None and state.step < plan.end:  # The next may end worse.
                self._workers.execute(Call(Worker.keep_as_best))
                state.best_epoch = len(state.history)
        if plan != before:
            self._follow(plan)
        # A checkpoint holds the chosen steps, so that a resume takes the very same.
        if not plan.is_settled:
            return is_due and plan.end == plan.total
        return is_due or plan != before

    def _follow(self, plan: StepPlan) -> None:
        self.state.plan = plan
        self._workers.execute(Call(Worker.follow, plan))
        self._folder.update(steps=plan.end)

    def _still_falls(self, plan: StepPlan) -> bool:
        history = self.state.history
        if "validation" not in history[0]:
            return False
        unit = 1.0 if self._spec.task.has_std else 0.0  # A density's loss has no 0.
        steps = [epoch["step"] for epoch in history]
        return still_falls(steps, validation_curve(history), plan.cycle_start, unit)

    def _seconds_to_predict(self) -> float:
        """For the last validation and all stored predictions, from a few batches."""
        splits = self._spec.splits
        count = min(len(splits["train"]), _TIMED_BATCHES * self._spec.settings.batch_size)
        began = time.perf_counter()
        self._workers.execute(Call(Worker.predict, "train", slice(0, count)))
        rows = sum(map(len, splits.values())) + len(splits["validation"])
        return (time.perf_counter() - began) * rows / count

    def _train_some_steps(self, epoch_end: int) -> list[ValidationResults]:
        """At the end of an epoch, also gives each worker's first part of the validation split."""
        state, spec, start = self.state, self._spec, self.state.step
        results = self._workers.train(start, epoch_end, next(self._parts("validation"), None))
        steps = len(results[0].rows)
        for each in results:
            state.seconds["steps"] += each.seconds
            state.seconds["data"] += each.data_seconds
            state.seconds["exchange"] += each.exchange_seconds
        scores = self._workers.in_member_order([each.scores for each in results])
        batches = [rows for shard in results[: self._workers.shards] for rows in shard.rows]
        if _first_unusable(scores):
            done = np.repeat(np.arange(len(batches)) % steps, list(map(len, batches)))
            order = np.argsort(done, kind="stable")
            member, position = _first_unusable(scores[:, order]) or (0, 0)
            raise self._diverged(member, f"at step {start + done[order[position]] + 1}")
        # The next fold is one that trains on the example.
        scores = self._of_one_fold(scores, np.concatenate(batches), shift=1)
        state.meter.add(spec.task.scores_in_own_units(scores), spec.objective.term.name)
        state.step += steps
        return [each.validation for each in results if each.validation]

    def _end_epoch(self, validated: list[ValidationResults]) -> dict[str, Any]:
        state, spec = self.state, self._spec
        factor = planned_lr(spec.settings, spec.sampler.steps_per_epoch, state.step - 1, state.plan)
        losses = {
            "epoch": len(state.history) + 1,
            "step": state.step,
            "time": time.time(),
            "lr": spec.settings.lr * factor,
            "train": state.meter.means(),
        }
        state.meter = LossMeter()
        if validated:
            losses["validation"] = self._validate(validated)
        state.history.append(losses)
        self._keep_if_best()
        return losses

    def _validate(self, first: list[ValidationResults]) -> dict[str, Any]:
        meter = ValidationMeter(self._spec)
        for part in self._parts("validation"):
            results = self._workers.execute(Call(Worker.validate, part)) if part.start else first
            scores = self._workers.in_member_order([each.scores for each in results])
            self._check_evaluation(scores, "validation")
            sums = [each.probabilities for each in results if each.probabilities is not None]
            probabilities = np.sum(self._workers.join_shards(sums), axis=0)[0] if sums else None
            meter.add(part, self._of_one_fold(scores, part), probabilities)
        return meter.means()

    def _keep_if_best(self) -> None:
        state = self.state
        if self._spec.settings.patience is None and state.best_epoch is None:
            return
        curve = validation_curve(state.history)
        if state.best_epoch is None or curve[-1] < curve[state.best_epoch - 1]:
            self._workers.execute(Call(Worker.keep_as_best))
            state.best_epoch = len(curve)

    def _out_of_patience(self) -> bool:
        if self.state.plan is not None and self.state.plan.cycle_start:
            return False  # A further cycle is worse than the best for most of its length.
        settings = self._spec.settings
        if not (settings.patience and self.state.best_epoch):
            return False
        curve = validation_curve(self.state.history)
        return epochs_without_gain(curve, settings.min_gain or 0) >= settings.patience

    def _of_one_fold(
        self, values: np.ndarray, rows: np.ndarray | slice, shift: int = 0
    ) -> np.ndarray:
        """[M / folds, n, ...] from [M, n, ...]: for each row, the members that hold it out."""
        if self._spec.folds is None:
            return values
        count = self._spec.objective.term.folds
        by_fold = values.reshape(count, -1, *values.shape[1:])
        chosen = (self._spec.folds[rows] + shift) % count
        return by_fold[chosen, :, np.arange(len(chosen))].swapaxes(0, 1)

    def _parts(self, split: str, every: int = 1) -> Iterator[slice]:
        count = len(self._spec.splits[split])
        size = every * max(1, OUTPUTS_PER_CALL // (self._workers.size * self._spec.task.width))
        return (slice(start, min(start + size, count), every) for start in range(0, count, size))

    def _check_evaluation(self, values: np.ndarray, split: str) -> None:
        if self._spec.task.can_rule_out:
            values = np.maximum(values, -1)
        if found := _first_unusable(values):
            raise self._diverged(found[0], f"on {split} data after step {self.state.step}")

    def _diverged(self, member: int, when: str) -> DivergedError:
        return DivergedError(
            f"The loss of member {member} ({self._spec.members[member].name}) turned NaN or "
            f"infinite {when}. Lower train.lr, or set train.clip."
        )


def _first_unusable(scores: np.ndarray) -> tuple[int, int] | None:
    """The member and position of the earliest NaN; later ones may only be its echo."""
    usable = np.abs(scores) < _LARGEST_SCORE
    if usable.all():
        return None
    position, member = np.argwhere(~usable.reshape(*usable.shape[:2], -1).all(2).T)[0]
    return int(member), int(position)
