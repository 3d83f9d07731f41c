"""Turns members' outputs into one prediction. Certificates and `predict` both run this code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis.combining import Combined, PredictorSettings
from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE
from analysis.tasks import task_named
from analysis.tasks.base import Task

ANALYSIS_FORMAT = 1
# Left out of the JSON where unused, so that older versions still read the predictor.
_LATER_KEYS = ("gaussian", "threshold", "thresholds")


@dataclass(frozen=True)
class Predictor(PredictorSettings):
    """One way of combining the members, with the attributes of `PredictorSettings`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(float(weight) for weight in self.weights))
        if self.clip is not None:
            low, high = self.clip
            object.__setattr__(self, "clip", (float(low), float(high)))
        if self.thresholds is not None:
            object.__setattr__(self, "thresholds", tuple(map(float, self.thresholds)))
            if not (self.task_class.has_label_thresholds and np.isfinite(self.thresholds).all()):
                raise InputError("thresholds are for multilabel: one probability for each label.")
        if self.threshold is not None and self.task_class.has_label_thresholds:
            raise InputError("Several labels take thresholds, one for each, and no threshold.")
        if self.rule not in self.task_class.rules:
            raise InputError(f"rule is {self.rule!r}, which {self.task} does not have.")
        if not (abs(sum(self.weights) - 1) < 1e-6 and min(self.weights) >= 0):
            raise InputError("Member weights must be non-negative and sum to 1.")
        if not (0 < self.temperature < np.inf and 0 <= self.floor < 1):
            raise InputError("The temperature must be positive, and the floor in [0, 1).")

    @property
    def task_class(self) -> Task:
        return task_named(self.task, self.gaussian)

    @classmethod
    def uniform(cls, task: str, size: int) -> Self:
        """The plain average of `size` members."""
        return cls(task, (1 / size,) * size)

    def combine(self, outputs: np.ndarray) -> Combined:
        """Combines [M, N, C] log-probabilities, [M, N, D] values or [M, N, L] logits."""
        outputs = np.asarray(outputs)
        if outputs.ndim != 3 or len(outputs) != len(self.weights):
            raise InputError(
                f"Expected outputs of shape [{len(self.weights)} members, examples, classes or "
                f"targets], but got {list(outputs.shape)}."
            )
        return self.task_class.combine(self, outputs)

    def repeated(self, size: int) -> Self:
        """The same for `size` members, which are several folds of members like these."""
        folds = size // len(self.weights)
        return replace(self, weights=tuple(weight / folds for weight in self.weights) * folds)

    def to_dict(self) -> dict[str, Any]:
        values = {
            key: list(each) if isinstance(each, tuple) else each
            for key, each in asdict(self).items()
        }
        return {key: each for key, each in values.items() if each or key not in _LATER_KEYS}


@contextmanager
def stored_analysis(run_folder: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Reads the run's analysis.json. Whatever the block misses in it counts as damage."""
    path = Path(run_folder) / ANALYSIS_FILE
    remedy = f"Run `ensemblage analyze {run_folder} --save` to write it."
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] > ANALYSIS_FORMAT:
            raise InputError(
                f"{path} has format {stored['format']}, and this version reads up to "
                f"{ANALYSIS_FORMAT}. Upgrade ensemblage."
            )
        yield stored
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"There is no {path}. {remedy}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). {remedy}") from error


def named_predictor(analysis: dict[str, Any], name: str) -> Predictor:
    if name not in (predictors := analysis["predictors"]):
        raise InputError(f"There is no predictor {name!r}. There are: {', '.join(predictors)}.")
    return Predictor(**predictors[name])
