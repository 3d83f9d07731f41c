"""Drives a workers through the epochs: losses, early stopping, checkpoints and outputs."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from analysis.io.atomic import atomic_write
from analysis.storage import PredictionWriter
from members.data.base import SPLITS, Data
from members.ensemble import describe_model, in_own_units, weights_file
from orchestrator.config.schema import Config
from orchestrator.errors import DivergedError, RunError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.checkpoints import load_checkpoint, save_checkpoint
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.state import LossMeter, TrainState
from orchestrator.training.worker_group import WorkerGroup

# Workers run this long undisturbed; it bounds how late a NaN or Ctrl-C is noticed.
_STRETCH_SECONDS = 1.0
_OUTPUTS_PER_CALL = 4_000_000
# The square of a larger prediction overflows float32.
_LARGEST_SCORE = 1e19


class Trainer:
    """One attempt at training, from the newest checkpoint if there is one."""

    def __init__(
        self,
        spec: TrainingSpec,
        config: Config,
        workers: WorkerGroup,
        folder: RunFolder,
        reporter: Reporter,
    ) -> None:
        self._spec, self._config, self._workers = spec, config, workers
        self._folder, self._reporter = folder, reporter
        self._checkpoints = folder.path / "checkpoints"
        self.standing = TrainState()
        if found := load_checkpoint(self._checkpoints, reporter.warn):
            self.standing = found[0]
            list(workers.each_member("load_state", found[1]))
            reporter.note(f"Continuing from step {self.standing.step}.")
        folder.set_history(self.standing.history)
        self.first_step = self.saved_step = self.standing.step
        self._saved_at = time.monotonic()
        self._stride = 1

    def epochs(self, interrupts: Interrupts) -> Iterator[dict[str, Any]]:
        """Trains to the end, yielding each epoch's line of the history."""
        standing, schedule = self.standing, self._spec.schedule
        while standing.step < schedule.total_steps and not self._out_of_patience():
            began = time.perf_counter()
            self._train_a_stretch()
            epoch_ended = standing.step % schedule.steps_per_epoch == 0
            losses = self._end_epoch() if epoch_ended else None
            if losses is not None:
                standing.history.append(losses)
                self._keep_if_best()
            standing.seconds["all"] += time.perf_counter() - began
            if losses is not None:
                losses["seconds"] = standing.seconds["all"]
                self._folder.add_to_history(losses)
            due = time.monotonic() - self._saved_at >= self._config.checkpoint.every
            if due or interrupts.received is not None:
                began = time.perf_counter()
                self.checkpoint()
                standing.seconds["all"] += time.perf_counter() - began
                if self.saved_step == standing.step:
                    interrupts.raise_if_received()
            latest = standing.history[-1] if standing.history else None
            self._reporter.advance(
                standing.step, schedule.total_steps, schedule.settings.epochs, latest
            )
            if losses is not None:
                yield losses

    def checkpoint(self) -> None:
        if self.saved_step == self.standing.step:
            return
        members = self._workers.each_member("save_state")
        save_checkpoint(self._checkpoints, self.standing, members, self._config.checkpoint.keep)
        self.saved_step = self.standing.step
        try:
            self._folder.publish()
        except RunError as error:
            self._reporter.warn(f"{error} Trying again at the next checkpoint.")
        self._saved_at = time.monotonic()

    def export(self, data: Data) -> None:
        """Writes the model, and its predictions on every split."""
        spec, model = self._spec, self._folder.path / "model"
        if self.standing.best_epoch is not None:
            self._workers.call("return_to_best")
        norms = []
        for index, (packed, norm) in enumerate(self._workers.each_member("export")):
            atomic_write(weights_file(model, index), packed)
            norms.append(norm)
        describe_model(model, spec.specs, data.info, data.preprocessor)
        (self._folder.path / "predictions").mkdir(exist_ok=True)
        for name in SPLITS:
            split = spec.splits[name]
            if not len(split):
                continue
            with PredictionWriter(
                self._folder.path / "predictions" / f"{name}.parquet",
                kind="values" if data.info.task == "regression" else "log_probs",
                members=[spec.name for spec in spec.specs],
                names=data.info.names,
                split=name,
                weight_norms=norms,
                l2=self._config.objective.l2,
                grouped=data.grouped,
                input_ids=data.test_input_ids if name == "test" else None,
            ) as writer:
                for part, outputs in self._predict(name):
                    writer.write(split.rows[part], split.targets[part], outputs)

    def _train_a_stretch(self) -> None:
        standing, schedule, spec = self.standing, self._spec.schedule, self._spec
        start = standing.step
        stop = start + min(
            self._stride, schedule.steps_per_epoch - start % schedule.steps_per_epoch
        )
        stretches = self._workers.call("train", start, stop)
        slowest = max(stretch.seconds for stretch in stretches)
        fitting = int(_STRETCH_SECONDS * (stop - start) / max(slowest, 1e-6))
        self._stride = max(1, min(fitting, 16 * self._stride))
        for stretch in stretches:
            standing.seconds["steps"] += stretch.seconds
            standing.seconds["data"] += stretch.data_seconds
            standing.seconds["exchange"] += stretch.exchange_seconds
        scores = self._workers.in_member_order([stretch.scores for stretch in stretches])
        batches = [schedule.batch(step) for step in range(start, stop)]
        if found := _first_unusable(scores):
            ends = np.cumsum([len(batch) for batch in batches])
            step = start + 1 + int(np.searchsorted(ends, found[1], side="right"))
            raise self._diverged(found[0], f"at step {step}")
        targets = spec.splits["train"].targets[np.concatenate(batches)]
        standing.tally.add(in_own_units(scores, spec.builder.info), targets, spec.objective.term)
        standing.step = stop

    def _end_epoch(self) -> dict[str, Any]:
        standing, schedule = self.standing, self._spec.schedule
        losses = {
            "epoch": len(standing.history) + 1,
            "step": standing.step,
            "time": time.time(),
            "lr": schedule.settings.lr * schedule.rate_factor(standing.step - 1),
            "train": standing.tally.means(),
        }
        standing.tally = LossMeter()
        if len(self._spec.splits["validation"]):
            losses["validation"] = self._validate()
        return losses

    def _validate(self) -> dict[str, Any]:
        objective, tally, correct = self._spec.objective, LossMeter(), 0
        for part, outputs in self._predict("validation"):
            targets = self._spec.splits["validation"].targets[part]
            if objective.task == "classification":
                correct += int((np.exp(outputs).sum(0).argmax(1) == targets).sum())
                outputs = outputs[:, np.arange(len(targets)), targets]
            tally.add(outputs, targets, objective.term)
        if objective.task == "regression":
            return tally.means()
        return tally.means() | {"accuracy": correct / tally.examples}

    def _keep_if_best(self) -> None:
        standing = self.standing
        if self._config.train.patience is None:
            return
        latest, best = standing.history[-1], standing.history[(standing.best_epoch or 1) - 1]
        if latest is best or latest["validation"]["ensemble"] < best["validation"]["ensemble"]:
            self._workers.call("keep_as_best")
            standing.best_epoch = latest["epoch"]

    def _out_of_patience(self) -> bool:
        patience, best = self._config.train.patience, self.standing.best_epoch
        return bool(patience and best and len(self.standing.history) - best >= patience)

    def _predict(self, split: str) -> Iterator[tuple[slice, np.ndarray]]:
        info, count = self._spec.builder.info, len(self._spec.splits[split])
        size = max(1, _OUTPUTS_PER_CALL // (self._workers.size * info.outputs))
        for start in range(0, count, size):
            stop = min(start + size, count)
            outputs = self._workers.in_member_order(
                self._workers.call("predict", split, start, stop)
            )
            # A class may be ruled out with a log-probability of minus infinity.
            checked = outputs if info.task == "regression" else np.maximum(outputs, -1)
            if found := _first_unusable(checked):
                raise self._diverged(found[0], f"on {split} data after step {self.standing.step}")
            yield slice(start, stop), in_own_units(outputs, info)

    def _diverged(self, member: int, when: str) -> DivergedError:
        return DivergedError(
            f"The loss of member {member} ({self._spec.specs[member].name}) turned NaN or infinite "
            f"{when}. Lower train.lr, or set train.clip."
        )


def _first_unusable(scores: np.ndarray) -> tuple[int, int] | None:
    """The member and position of the earliest NaN; later ones may only be its echo."""
    usable = np.abs(scores) < _LARGEST_SCORE
    if usable.all():
        return None
    position, member = np.argwhere(~usable.reshape(*usable.shape[:2], -1).all(2).T)[0]
    return int(member), int(position)
