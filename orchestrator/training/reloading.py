"""Checks that the saved model is the one whose predictions were stored."""

from pathlib import Path

import numpy as np

from analysis.storage import read_predictions
from members.data.base import SPLITS
from members.ensemble import load_member, member_outputs, read_description
from members.models.building import ModelBuilder
from members.randomness import CPU, preserved_globals
from orchestrator.errors import RunError
from orchestrator.progress import Reporter
from orchestrator.training.spec import TrainingSpec

_EXAMPLES = 8
# Of a probability, or a standardised target. Above what a GPU's TF32 products differ from a CPU's.
_TOLERANCE = 0.01


@preserved_globals(CPU)
def check_saved_model(folder: Path, job: TrainingSpec, reporter: Reporter) -> None:
    """Loads each member as `predict` does, and compares it with some stored predictions."""
    info, model = job.builder.info, folder / "model"
    name = [name for name in SPLITS if len(job.splits[name])][-1]
    _, stored = next(iter(read_predictions(folder / "predictions" / f"{name}.parquet").chunks()))
    rows = np.arange(min(_EXAMPLES, stored.shape[1]))
    inputs, members = job.splits[name].inputs(rows), read_description(model)["members"]
    pairs = zip(members, job.specs, strict=True)
    factories = {member["model"]: job.builder.factories[s.recipe.model] for member, s in pairs}
    builder, unsteady = ModelBuilder(info, factories), []

    def differ(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
        if info.task == "classification":
            return not np.allclose(np.exp(first), np.exp(second), rtol=0, atol=tolerance)
        center, scale = np.asarray(info.target_mean), np.asarray(info.target_scale)
        return not np.allclose((first - center) / scale, (second - center) / scale, 1e-2, tolerance)

    for index, member in enumerate(members):
        module = load_member(model, index, member, builder)
        found = member_outputs([module], inputs, info)[0]
        if not differ(found, stored[index, rows], _TOLERANCE):
            continue
        alone = [member_outputs([module], job.splits[name].inputs(r), info) for r in rows[:, None]]
        if not differ(np.concatenate(alone, axis=1)[0], found, 1e-4):
            raise RunError(
                f"Once saved and loaded, {member['name']} does not give the predictions that it "
                "gave in training, so no analysis would hold for it. Keep all of its state in its "
                "state_dict, with register_buffer."
            )
        unsteady.append(member["name"])
    if unsteady:
        reporter.warn(
            f"In evaluation mode, {unsteady[0]} is random or depends on the rest of its batch, so "
            "predictions will differ from those that are analysed."
        )
