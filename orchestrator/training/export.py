"""Writes a trained model and its predictions, and checks that they belong together."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from analysis.io.atomic import atomic_write, replacing
from analysis.io.progress import progress
from analysis.io.run_folder import (
    FOLDS_FILE,
    MODEL_DIR,
    SEEN_INPUTS_FILE,
    TRIALS_DIR,
    predictions_file,
)
from analysis.storage import PredictionWriter, read_predictions
from members.data.base import SPLITS
from members.data.batches import map_inputs
from members.data.input_range import InputRange
from members.data.loading import Data
from members.ensemble import (
    describe_model,
    load_member,
    member_outputs,
    read_description,
    weights_file,
)
from members.models.building import ModelBuilder, move
from members.randomness import CPU, preserved_globals
from orchestrator.config.schema import Config
from orchestrator.errors import RunError
from orchestrator.progress import Reporter
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.trainer import Trainer

_CHECKED_EXAMPLES = 8
# Of a probability, or a standardised target. Above what a GPU's TF32 products differ from a CPU's.
_TOLERANCE = 0.01


def export(spec: TrainingSpec, config: Config, data: Data, trainer: Trainer, folder: Path) -> None:
    """Writes the model, and its predictions on every split."""
    norms = []
    for index, (packed, norm) in enumerate(trainer.final_weights()):
        atomic_write(weights_file(folder / MODEL_DIR, index), packed)
        norms.append(norm)
    trials = folder.parent.glob(f"*/{MODEL_DIR}") if folder.parent.name == TRIALS_DIR else ()
    describe_model(
        folder / MODEL_DIR,
        spec.members,
        data.info,
        data.preprocessor,
        config.objective.task_name,
        trials,
    )
    if data.folds is not None:
        with replacing(folder / FOLDS_FILE) as partial:
            parquet.write_table(
                pa.table({"row": data.splits["train"].rows, "fold": data.folds}), partial
            )
    if data.seen_inputs is not None:
        with replacing(folder / SEEN_INPUTS_FILE) as partial, partial.open("wb") as stream:
            np.save(stream, data.seen_inputs)
    if input_range := InputRange.fit(data.preprocessor, spec.splits["train"]):
        input_range.save(folder / MODEL_DIR)
    for name in SPLITS:
        if not len(split := spec.splits[name]):
            continue
        every = spec.stored_every(name)
        with (
            PredictionWriter(
                predictions_file(folder, name),
                kind=spec.task.kind,
                members=[member.name for member in spec.members],
                names=data.info.names,
                split=name,
                weight_norms=norms,
                l2=config.objective.l2,
                provenance=data.provenance[name],
                input_distances=input_range.distances(split, every) if input_range else None,
                sample_weights=None if split.weights is None else split.weights[::every],
                class_weights=spec.class_weights,
                own_losses=_own_losses(spec, trainer, name),
                target=", ".join(getattr(data.preprocessor.encoder, "targets", [])) or None,
            ) as writer,
            progress(f"Predicting {name}", len(split.rows[::every])) as advance,
        ):
            for part, outputs in trainer.predict(name, every):
                writer.write(split.rows[part], split.targets[part], outputs)
                advance(outputs.shape[1])


def _own_losses(spec: TrainingSpec, trainer: Trainer, split: str) -> np.ndarray | None:
    """[N] the ensemble's loss by the user's function, which no analysis could call."""
    task, own_loss = spec.task, spec.objective.own_loss
    if own_loss is None or split == "train":
        return None
    losses = []
    for part, outputs in trainer.predict(split):
        targets = task.targets(spec.splits[split].targets[part])
        losses.append(own_loss.of_ensemble(task.comparable(outputs).mean(0), targets, task))
    return np.concatenate(losses)


@preserved_globals(CPU)
def check_saved_model(folder: Path, spec: TrainingSpec, reporter: Reporter) -> None:
    """Loads each member as `predict` does, and compares it with some stored predictions."""
    task, name = spec.task, "test" if len(spec.splits["test"]) else "train"
    _, stored = next(iter(read_predictions(predictions_file(folder, name)).chunks()))
    stored = stored[:, :_CHECKED_EXAMPLES]
    split, rows = spec.splits[name], np.arange(stored.shape[1]) * spec.stored_every(name)
    inputs, entries = split.inputs(rows), read_description(folder / MODEL_DIR)["members"]
    pairs = zip(entries, spec.members, strict=True)
    builder = ModelBuilder(
        task,
        {e["model"]: spec.builder.factories[m.config.model] for e, m in pairs},
        backbones=spec.builder.backbones,
    )

    def agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
        return np.allclose(task.comparable(first), task.comparable(second), tolerance, tolerance)

    def outputs_of(module: torch.nn.Module, some: np.ndarray, device: torch.device) -> np.ndarray:
        batch = inputs if some is rows else split.inputs(some)
        return member_outputs([module], map_inputs(lambda part: part.to(device), batch), task)[0]

    unsteady = []
    for index, entry in enumerate(entries):
        device = torch.device("cuda") if spec.members[index].config.needs_gpu else CPU
        if device != CPU and not torch.cuda.is_available():
            continue  # Its worker has saved and loaded it, before training.
        whole = entry | {"model_args": spec.members[index].config.model_args}  # With any secrets.
        module = move(load_member(folder / MODEL_DIR, index, whole, builder), device)
        found = outputs_of(module, rows, device)
        if agree(found, stored[index], _TOLERANCE):
            continue
        alone = [outputs_of(module, row, device) for row in rows[:, None]]
        if agree(np.concatenate(alone), found, 1e-4):
            raise RunError(
                f"Once saved and loaded, {entry['name']} does not give the predictions that it "
                "gave in training, so no analysis would hold for it. Keep all of its state in its "
                "state_dict, with register_buffer."
            )
        unsteady.append(entry["name"])
    if unsteady:
        reporter.warn(
            f"In evaluation mode, {unsteady[0]} is random or depends on the rest of its batch, so "
            "predictions will differ from those that are analysed."
        )
