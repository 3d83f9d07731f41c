"""Ensembles as scikit-learn estimators."""

import inspect
import numbers
import os
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from analysis import Analysis
from analysis.io.progress import hidden_progress
from analysis.io.table import is_frame
from ensemblage.fitting import FittedRun, fit_run
from orchestrator.config.files import flatten
from orchestrator.predict import Ensemble
from orchestrator.storage.prediction_table import for_each_target, probability_columns

_KEYS = {
    "n_estimators": "ensemble.size",
    "model": "ensemble.model",
    "model_args": "ensemble.model_args",
    "n_folds": "ensemble.folds",
    "diversity": "objective.diversity",
    "max_iter": "train.epochs",
    "learning_rate": "train.lr",
    "batch_size": "train.batch_size",
    "validation_fraction": "data.validation",
    "test_fraction": "data.test",
}
_SET_OTHERWISE = {
    "seed": "random_state",
    "data.source": "X",
    "data.target": "y",
    "data.task": "the estimator's class",
    "data.weight": "sample_weight",
}
_WEIGHT = "<sample_weight>"
_PARAMETERS = """
    Args:
        n_estimators: The number of members.
        model: As `ensemble.model`, or a class or function that builds a torch module. "auto" is
            the member for tables.
        model_args: Keyword arguments of the model.
        n_folds: Cross-validation bagging: `n_estimators` members for each of so many folds.
        diversity: The weight of the diversity term. 0 trains the members alone.
        max_iter: The most epochs. None leaves this and the next two to the model and the data.
        learning_rate: Of each member.
        batch_size: Examples per step.
        validation_fraction: Held out to stop early.
        test_fraction: Held out to certify and calibrate, which `analysis_` and coverage need.
        config: Any other config keys, dotted or nested, as in {"cluster.workers": 2}.
        random_state: Seeds the split, the initial weights and the batches.
        verbose: Print what was inferred, and the progress.
"""


class _EnsembleEstimator(BaseEstimator):
    def __init__(
        self,
        n_estimators: int = 4,
        *,
        model: str | Callable[..., Any] = "auto",
        model_args: Mapping[str, Any] | None = None,
        n_folds: int | None = None,
        diversity: float = 0.5,
        max_iter: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.15,
        test_fraction: float = 0.0,
        config: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_estimators, self.model, self.model_args = n_estimators, model, model_args
        self.n_folds, self.diversity, self.max_iter = n_folds, diversity, max_iter
        self.learning_rate, self.batch_size = learning_rate, batch_size
        self.validation_fraction, self.test_fraction = validation_fraction, test_fraction
        self.config, self.random_state, self.verbose = config, random_state, verbose

    @property
    def ensemble_(self) -> Ensemble:
        """The trained ensemble, as `ensemblage.load` returns it."""
        check_is_fitted(self)
        return self._run.ensemble

    @property
    def analysis_(self) -> Analysis:
        """The analysis of the test split, as `ensemblage.analyze` returns it."""
        check_is_fitted(self)
        if self._run.analysis is None:
            raise AttributeError("analysis_ needs a test split. Fit with test_fraction above 0.")
        return self._run.analysis

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model to a new or empty folder, for `ensemblage predict` and `load`."""
        check_is_fitted(self)
        self._run.save(Path(folder).expanduser())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        """X with the column names of `fit`. A DataFrame's columns keep their types."""
        if reset:
            self.__dict__.pop("_run", None)  # A failed fit must not leave the last one's model.
        else:
            check_is_fitted(self)
        if not is_frame(X):
            if isinstance(X, list) and np.asarray(X).dtype.kind == "U":
                X = np.array(X, dtype=object)  # Or numbers and None would become words.
            X = check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = pd.DataFrame(X).infer_objects()
        else:
            frame = X if isinstance(X, pd.DataFrame) else pa.table(X).to_pandas()
            validate_data(self, frame, reset=reset, skip_check_array=True)
        unnamed = [f"x{place}" for place in range(self.n_features_in_)]
        return frame.set_axis(getattr(self, "feature_names_in_", unnamed), axis=1)

    def _fit(
        self, inputs: pd.DataFrame, targets: pd.DataFrame, sample_weight: Any, task: str
    ) -> None:
        keys = self._config_keys(task)
        check_consistent_length(inputs, targets)
        if sample_weight is not None:
            weights = _checked_weights(sample_weight, len(inputs))
            # Dropped here, so that such rows have no say in the split or the preprocessing either.
            inputs, targets = inputs.assign(**{_WEIGHT: weights})[weights > 0], targets[weights > 0]
            keys["data.weight"] = _WEIGHT
        if len(inputs) < 2:
            raise ValueError(f"Training needs at least 2 samples, but got {len(inputs)} sample.")
        self._run: FittedRun = fit_run(keys, (inputs, targets), self.verbose)
        self.n_iter_ = self._run.epochs

    def _config_keys(self, task: str) -> dict[str, Any]:
        """The parameters as dotted keys. One that is left at its default gives way to `config`."""
        given = flatten(self.config or {})
        for taken, source in _SET_OTHERWISE.items():
            if taken in given:
                raise ValueError(f"config cannot set {taken}, which follows from {source}.")
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        keys = {"seed": seed, "data.split_seed": seed, "data.test": 0, "tracking.uri": "none"}
        if not any(key.startswith(("ensemble.members", "ensemble.backbone")) for key in given):
            keys["ensemble.model"] = "tabular"  # With a learning rate, `auto` would mean `mlp`.
        if not any(key.startswith(("ensemble.members", "ensemble.size")) for key in given):
            keys["ensemble.size"] = self.n_estimators  # Or automatic folds would choose another.
        for name, parameter in inspect.signature(type(self)).parameters.items():
            key, value = _KEYS.get(name), getattr(self, name)
            if key is None or value == parameter.default:
                continue
            if any(f"{other}.".startswith(f"{key}.") for other in given):
                raise ValueError(f"{name} and config both set {key}. Leave out one of them.")
            keys[key] = value
        # Not flattened, since that would turn the lists in it into dicts.
        return keys | {"data.task": task} | dict(self.config or {})

    def _predict(self, X: Any, coverage: float | None = None) -> pd.DataFrame:
        table = self._table(X, reset=False)
        if coverage is not None and self._run.analysis is None:
            raise ValueError("Coverage needs a test split. Fit with test_fraction above 0.")
        with hidden_progress():
            return self._run.ensemble.predict(table, coverage=coverage)


class EnsembleClassifier(ClassifierMixin, _EnsembleEstimator):
    __doc__ = f"""An ensemble of neural networks that classifies.

    A 2-D y of 0 and 1 has a column for each label, of which a sample may have several.
{_PARAMETERS}        class_weight: "balanced", or a weight by label.
    """

    def __init__(
        self,
        n_estimators: int = 4,
        *,
        model: str | Callable[..., Any] = "auto",
        model_args: Mapping[str, Any] | None = None,
        n_folds: int | None = None,
        diversity: float = 0.5,
        class_weight: str | Mapping[Any, float] | None = None,
        max_iter: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.15,
        test_fraction: float = 0.0,
        config: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            n_estimators,
            model=model,
            model_args=model_args,
            n_folds=n_folds,
            diversity=diversity,
            max_iter=max_iter,
            learning_rate=learning_rate,
            batch_size=batch_size,
            validation_fraction=validation_fraction,
            test_fraction=test_fraction,
            config=config,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        inputs = self._table(X, reset=True)
        values = _checked_targets(y.toarray() if issparse(y) else y, None)
        if values.ndim == 2 and values.shape[1] > 1:
            return self._fit_labels(
                inputs, values, _target_names(y, values.shape[1]), sample_weight
            )
        (name,), labels = _target_names(y, 1), column_or_1d(values, warn=True)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        self._names = _label_names(self.classes_)
        if self.class_weight is not None:
            own = 1 if sample_weight is None else _checked_weights(sample_weight, len(labels))
            sample_weight = own * compute_sample_weight(self.class_weight, labels)
        targets = pd.DataFrame({name: pd.Categorical.from_codes(codes, self._names)})
        self._fit(inputs, targets, sample_weight, "classification")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """[N] the most probable of `classes_`, or for a 2-D y, [N, L] of 0 and 1."""
        if not self.ensemble_.has_classes:
            columns = for_each_target("prediction", self._names)
            return self._predict(X)[columns].to_numpy(self._label_type, copy=True)
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, C] the members' mean probabilities, in the order of `classes_` or y's columns."""
        table = self._predict(X)
        # The ensemble lacks a class whose samples all had the weight 0.
        columns = probability_columns(self._names)
        return table.reindex(columns=columns, fill_value=0.0).to_numpy(np.float64, copy=True)

    def predict_set(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """[N, C] booleans in the order of `classes_`: sets that hold the truth this often.

        For a 2-D y, they hold this fraction of a sample's labels, on average.
        """
        sets = map(set, self._predict(X, coverage)["set"])
        return np.array([[name in each for name in self._names] for each in sets])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_labels(
        self, inputs: pd.DataFrame, values: np.ndarray, names: list[str], sample_weight: Any
    ) -> Self:
        if not np.isin(values, (0, 1)).all():
            raise ValueError("A y of several columns is multi-label, and must hold only 0 and 1.")
        if self.class_weight is not None:
            raise ValueError("class_weight is for one label per sample, not a multi-label y.")
        self.classes_, self._label_type = np.arange(len(names)), values.dtype
        targets = pd.DataFrame(values.astype(np.int8), columns=names)
        self._fit(inputs, targets, sample_weight, "multilabel")
        self._names = self.ensemble_.names
        return self


class EnsembleRegressor(RegressorMixin, _EnsembleEstimator):
    __doc__ = f"""An ensemble of neural networks that predicts one or several numbers.
{_PARAMETERS}    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        inputs, values = self._table(X, reset=True), _checked_targets(y, np.float64)
        self._target_shape = values.shape[1:]
        targets = pd.DataFrame(values)
        targets.columns = _target_names(y, targets.shape[1])
        self._fit(inputs, targets, sample_weight, "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """[N] or [N, D], as y was: the members' mean."""
        return self._columns(self._predict(X), "prediction")

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """[N, 2] or [N, D, 2] lower and upper ends, which hold the truth this often."""
        table = self._predict(X, coverage)
        return np.stack([self._columns(table, end) for end in ("lower", "upper")], axis=-1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _columns(self, table: pd.DataFrame, name: str) -> np.ndarray:
        values = table[for_each_target(name, self.ensemble_.names)].to_numpy(np.float64, copy=True)
        return values.reshape(-1, *self._target_shape)


def _checked_targets(y: Any, dtype: type | None) -> np.ndarray:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    values: np.ndarray = check_array(y, dtype=dtype, ensure_2d=False, input_name="y")
    if pd.isna(values).any():
        raise ValueError("Input y contains missing values.")
    return values


def _target_names(y: Any, count: int) -> list[str]:
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if len(set(names)) == count and all(isinstance(name, str) and name for name in names):
        return names
    return ["y"] if count == 1 else [f"y{place}" for place in range(count)]


def _label_names(classes: np.ndarray) -> list[Any]:
    """What the run calls each class: the label itself, unless reading a table would change it."""
    labels = [int(c) if isinstance(c, float) else c for c in classes.tolist()]
    if all(isinstance(label, int) and abs(label) < 2**63 for label in labels) or all(
        isinstance(label, str) and label and label == unicodedata.normalize("NFC", label.strip())
        for label in labels
    ):
        return labels
    return [ascii(label) for label in labels]


def _checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = check_array(sample_weight, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {count} samples.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("Sample weights must not be negative, nor all zero.")
    return np.asarray(weights)
