"""The libraries that boost trees, behind one interface. A new library is a class here."""

import importlib.util
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from analysis.io.errors import InputError
from members.trees.examples import Examples
from members.trees.onnx import lightgbm_to_onnx
from members.trees.stopping import Stopping

_ROUNDS_WITHOUT_VALIDATION = 100
_ROWS_PER_THREAD = 256


@dataclass(frozen=True)
class Boosting:
    """How to fit one booster.

    Attributes:
        classes: 0 for regression.
        categorical: The columns that hold codes.
        variant: Counts the members of one library, so that each may have its own recipe.
        quick: Takes fewer and larger steps, as a baseline does.
        in_folds: It is averaged with those of other folds.
        ignored: A column never to split on.
        rounds: Exactly so many, in place of early stopping.
    """

    classes: int
    categorical: list[int]
    seed: int
    variant: int = 0
    quick: bool = False
    in_folds: bool = False
    ignored: int | None = None
    rounds: int | None = None
    seconds: float | None = None


class Booster(ABC):
    """One library's trees for the classes, or for one target."""

    suffix: ClassVar[str]
    """Of a file in the library's own format."""
    package: ClassVar[str]

    def __init__(self, model: Any, timed_out: bool = False) -> None:
        self.model, self.timed_out = model, timed_out

    @classmethod
    def require(cls) -> None:
        if importlib.util.find_spec(cls.package) is None:
            raise InputError(
                f"These trees need {cls.package}: pip install 'ensemblage[{cls.package}]'"
            )

    @classmethod
    @abstractmethod
    def fit(cls, train: Examples, validation: Examples | None, how: Boosting) -> Self: ...

    @classmethod
    @abstractmethod
    def from_bytes(cls, content: bytes) -> Self: ...

    @abstractmethod
    def to_bytes(self) -> bytes: ...

    @property
    @abstractmethod
    def rounds(self) -> int: ...

    @abstractmethod
    def scores(self, matrix: np.ndarray, categorical: list[int]) -> np.ndarray:
        """[n, classes] logits, or [n, 1]: a value, or the second of two classes' logit."""

    def to_onnx(self, columns: int) -> Any:
        """A ModelProto whose last output is [n, classes] probabilities, or [n, 1] values."""
        raise InputError(f"{self.package} has no ONNX form with categories. Use lightgbm.")


class LightGBMBooster(Booster):
    suffix, package = ".txt", "lightgbm"

    @classmethod
    def fit(cls, train: Examples, validation: Examples | None, how: Boosting) -> Self:
        import lightgbm

        rows, columns = train.matrix.shape
        settings = _lightgbm_settings(rows, columns, how)
        examples = lightgbm.Dataset(
            train.matrix,
            train.targets,
            weight=train.weights,
            categorical_feature=how.categorical,
            params=settings,
        )
        model = lightgbm.Booster(settings, examples)
        if validation is not None:
            held_out = examples.create_valid(
                validation.matrix, validation.targets, validation.weights
            )
            model.add_valid(held_out, "validation")
        stopping = Stopping(10 if how.quick else 50, how.seconds)
        most = _most_rounds(how) if validation else _ROUNDS_WITHOUT_VALIDATION
        for _ in range(how.rounds or most):
            model.update()
            if not stopping.goes_on(model.eval_valid()[0][2] if validation else None):
                break
        # Through its text, which frees the examples and is what later loads.
        kept = lightgbm.Booster(model_str=model.model_to_string(stopping.best_round))
        return cls(kept, stopping.timed_out)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        import lightgbm

        return cls(lightgbm.Booster(model_str=content.decode()))

    def to_bytes(self) -> bytes:
        return self.model.model_to_string().encode()

    @property
    def rounds(self) -> int:
        return self.model.current_iteration()

    def scores(self, matrix: np.ndarray, categorical: list[int]) -> np.ndarray:
        found = self.model.predict(matrix, raw_score=True, num_threads=threads_for(len(matrix)))
        return found.reshape(len(matrix), -1)

    def to_onnx(self, columns: int) -> Any:
        return lightgbm_to_onnx(self.model.model_to_string(), columns)


_MANY_ROWS = 20_000
_SMALL: dict[str, Any] = {
    "learning_rate": 0.05,
    "num_leaves": 31,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.6,
    "lambda_l2": 1,
    "max_cat_to_onehot": 8,
    "cat_smooth": 20,
}
# Large tables have large categories, on which trees overfit first.
_LARGE = _SMALL | {
    "num_leaves": 63,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.5,
    "lambda_l2": 10,
    "cat_smooth": 100,
    "cat_l2": 50,
    "max_cat_threshold": 16,
}
# Every second member draws its thresholds at random (Geurts et al. 2006), which is smoother.
_RANDOM_SMALL = {
    "extra_trees": True,
    "learning_rate": 0.06,
    "num_leaves": 47,
    "min_data_in_leaf": 3,
    "feature_fraction": 0.8,
    "min_data_per_group": 20,
}
_RANDOM_LARGE = {
    "extra_trees": True,
    "learning_rate": 0.07,
    "num_leaves": 127,
    "feature_fraction": 0.7,
}
# Each round costs a tree for every class, and a class's leaves have little curvature to penalise.
_MANY_CLASSES = {"learning_rate": 0.1, "lambda_l2": 1, "min_data_in_leaf": 20}
_ROUNDS, _QUICK_ROUNDS = 2000, 300


def _most_rounds(how: Boosting) -> int:
    trees_per_round = how.classes if how.classes > 2 else 1
    if how.quick:
        return min(_QUICK_ROUNDS, max(100, 1000 // trees_per_round))
    return min(_ROUNDS, max(300, 4000 // trees_per_round))


def _lightgbm_settings(rows: int, columns: int, how: Boosting) -> dict[str, Any]:
    task: dict[str, Any] = {"objective": "binary" if how.classes else "l2"}
    if how.classes > 2:
        task = {"objective": "multiclass", "num_class": how.classes}
    recipe = dict(_SMALL if rows < _MANY_ROWS else _LARGE)
    if how.variant % 2:
        recipe |= _RANDOM_SMALL if rows < _MANY_ROWS else _RANDOM_LARGE
    if how.in_folds:  # Their average smooths as small steps do, with half the trees to serve.
        recipe["learning_rate"] *= 2
    if how.classes > 2 and rows * how.classes > 5 * _MANY_ROWS:
        recipe |= _MANY_CLASSES
    if how.quick:
        recipe["learning_rate"] = 0.2 if _most_rounds(how) < _QUICK_ROUNDS else 0.1
    recipe["feature_fraction"] = column_fraction(columns, recipe["feature_fraction"])
    recipe["min_data_in_leaf"] = max(1, min(rows // 10, recipe["min_data_in_leaf"]))
    recipe |= {"bagging_fraction": 0.8, "bagging_freq": 1 if rows >= 50 else 0}
    if how.ignored is not None:
        recipe["feature_contri"] = [float(column != how.ignored) for column in range(columns)]
    run = {
        "seed": how.seed % 2**31,
        "num_threads": torch.get_num_threads(),
        # Together, these give the same trees on any number of threads.
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    return task | recipe | run


def column_fraction(columns: int, usual: float = 0.6) -> float:
    """Of the columns that each tree may split on. A wide table's cost grows slowly so."""
    return 1.0 if columns <= 3 else min(usual, max(0.1, 100 / columns))


class CatBoostBooster(Booster):
    """With the library's own defaults, which already follow the table's size."""

    suffix, package = ".cbm", "catboost"

    @classmethod
    def fit(cls, train: Examples, validation: Examples | None, how: Boosting) -> Self:
        import catboost

        def pool(examples: Examples) -> Any:
            frame = _with_integer_codes(examples.matrix, how.categorical)
            return catboost.Pool(frame, examples.targets, how.categorical, weight=examples.weights)

        task: dict[str, Any] = {"loss_function": "Logloss" if how.classes else "RMSE"}
        if how.classes > 2:
            task = {"loss_function": "MultiClass", "classes_count": how.classes}
        if how.ignored is not None:
            task["ignored_features"] = [how.ignored]
        run = {
            "random_seed": how.seed % 2**31,
            "thread_count": torch.get_num_threads(),
            # Its default rate follows this and `iterations`, so a refit changes neither.
            "use_best_model": False,
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        model, stopping = catboost.CatBoost(task | run), Stopping(100, how.seconds)
        try:
            model.fit(
                pool(train),
                eval_set=pool(validation) if validation else None,
                callbacks=[_CatBoostCallback(stopping, task["loss_function"], how.rounds)],
            )
        except catboost.CatBoostError as error:
            cause = str(error).strip().rpartition(": ")[2]
            raise InputError(f"CatBoost cannot train on this table: {cause}") from None
        model.shrink(stopping.best_round)
        return cls(model, stopping.timed_out)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        cls.require()
        import catboost

        return cls(catboost.CatBoost().load_model(blob=content))

    def to_bytes(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "model.cbm")
            self.model.save_model(str(file))
            return file.read_bytes()

    @property
    def rounds(self) -> int:
        return self.model.tree_count_

    def scores(self, matrix: np.ndarray, categorical: list[int]) -> np.ndarray:
        frame, threads = _with_integer_codes(matrix, categorical), threads_for(len(matrix))
        found = self.model.predict(frame, "RawFormulaVal", thread_count=threads)
        return found.reshape(len(matrix), -1)


@dataclass
class _CatBoostCallback:
    stopping: Stopping
    metric: str
    rounds: int | None

    def after_iteration(self, info: Any) -> bool:
        losses = info.metrics.get("validation", {}).get(self.metric, [None])
        return self.stopping.goes_on(losses[-1]) and info.iteration != self.rounds


def _with_integer_codes(matrix: np.ndarray, categorical: list[int]) -> Any:
    import pandas as pd

    return pd.DataFrame(matrix).astype(dict.fromkeys(categorical, "int32"))


def threads_for(rows: int) -> int:
    return max(1, min(torch.get_num_threads(), rows // _ROWS_PER_THREAD))


LIBRARIES: dict[str, type[Booster]] = {"lightgbm": LightGBMBooster, "catboost": CatBoostBooster}
