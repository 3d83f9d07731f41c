"""The explanation of a model: how it is computed from a pool of rows, and its file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis.explanation.effects import Effect, effect_curve
from analysis.explanation.importance import Importance, permutation_importance
from analysis.explanation.model import ColumnModel
from analysis.io.columns import Columns
from analysis.io.progress import progress
from analysis.io.run_folder import EXPLANATION_FILE

FORMAT = 1
_EFFECTS = 4
_EFFECT_ROWS = 200
_MOST_REPEATS = 10


@dataclass(frozen=True)
class Explanation:
    """On so many `examples` of a `split`, with the most important columns first."""

    split: str
    examples: int
    loss: str
    importance: list[Importance]
    effects: list[Effect]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), indent=1, allow_nan=False)

    @classmethod
    def read(cls, folder: Path, notes: list[str]) -> Self | None:
        """That of a run, if any. The analysis stands without it, so damage costs only a note."""
        file = folder / EXPLANATION_FILE
        if not file.is_file():
            return None
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] <= FORMAT:
                importance = [Importance(**each) for each in stored["importance"]]
                effects = [Effect(**each) for each in stored["effects"]]
                return cls(stored["split"], stored["examples"], stored["loss"], importance, effects)
        except (OSError, ValueError, KeyError, TypeError):
            pass
        notes.append(f"{file.name} is damaged or from a newer Ensemblage, and is left out.")
        return None


@dataclass(frozen=True)
class Sample:
    """Labelled rows, and the model whose pool they are."""

    model: ColumnModel
    columns: Columns
    targets: np.ndarray
    weights: np.ndarray


def explain_model(examples: Sample, split: str, outputs: dict[int, Any], rows: int) -> Explanation:
    """With fewer examples than `rows`, each column is permuted several times.

    `outputs` are the classes or targets that an effect curve may show, by index.
    """
    model, columns, count = examples.model, examples.columns, len(examples.targets)
    rng = np.random.default_rng(0)
    repeats = min(max(rows // count, 1), _MOST_REPEATS)
    importance = []
    with progress("Explaining", total=model.columns * count) as advance:
        for found in permutation_importance(
            model, columns.names, examples.targets, examples.weights, repeats, rng
        ):
            importance.append(found)
            advance(count)
    order = sorted(range(model.columns), key=lambda place: -importance[place].importance)
    sample, effects = rng.permutation(count)[: min(_EFFECT_ROWS, max(rows // 10, 20))], []
    for place in order[:_EFFECTS]:
        if importance[place].low > 0:
            column, values = columns.columns[place], columns.values_of(place)
            effects.append(effect_curve(model, place, column, values, sample, outputs))
    return Explanation(
        split=split,
        examples=count,
        loss=model.loss,
        importance=[importance[place] for place in order],
        effects=[effect for effect in effects if effect is not None],
    )
