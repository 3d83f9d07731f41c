"""Fits simple models to a table, so that the analysis can compare the ensemble with them."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.run_folder import BASELINES_FILE
from analysis.storage import PredictionWriter
from members.data.arrays import ArraySplit
from members.data.loading import Data

# They are fitted on a sample of at most so many rows, and rows * features * classes.
_MOST_ROWS, _MOST_WORK = 50_000, 10_000_000
_FEWEST_ROWS = 1_000
_TREES, _PATIENCE = 300, 10


def write_baselines(data: Data, folder: Path) -> list[str]:
    """Stores their predictions on the test split, if there is one. Returns notes for the user."""
    train, validation, test = (data.splits[name] for name in ("train", "validation", "test"))
    if not (data.is_table and len(test)):
        return []
    assert isinstance(train, ArraySplit) and isinstance(validation, ArraySplit)
    assert isinstance(test, ArraySplit)
    fitted, checked = np.arange(len(train)), np.arange(len(validation))
    if data.folds is not None:
        fitted, checked = fitted[data.folds != 0], checked[data.folds == 0]
    work = train.features.shape[1] * data.info.outputs
    limit, notes, sampler = min(_MOST_ROWS, _MOST_WORK // work), [], np.random.RandomState(0)
    outputs = {"constant": _constant(data)[None].repeat(len(test), axis=0)}
    if limit < min(_FEWEST_ROWS, len(fitted)):
        notes.append("The table is too wide for any baseline but the constant (train.baselines).")
    else:
        if limit < len(fitted):
            notes.append(f"The baselines train on {limit:,} of {len(fitted):,} rows.")
        fitted, checked = (sampler.permutation(rows)[:limit] for rows in (fitted, checked))
        with warnings.catch_warnings(action="ignore"):  # Of a slow fit, or a rare class.
            outputs |= _fit(data, (train, fitted), (validation, checked), test)
    with PredictionWriter(
        folder / BASELINES_FILE,
        kind="values" if data.info.task == "regression" else "log_probs",
        members=list(outputs),
        names=data.info.names,
        split="test",
    ) as writer:
        writer.write(test.rows, test.targets, np.stack(list(outputs.values())))
    return notes


def _constant(data: Data) -> np.ndarray:
    """[C] log-probabilities, with half an example added to each class, or [D] means."""
    train = data.splits["train"]
    weights = None if train.weights is None else train.weights / train.weights.mean()
    if data.info.task == "regression":
        return np.average(train.targets, axis=0, weights=weights)
    counts = np.bincount(train.targets, weights, data.info.outputs) + 0.5
    return np.log(counts / counts.sum())


def _fit(
    data: Data,
    train: tuple[ArraySplit, np.ndarray],
    validation: tuple[ArraySplit, np.ndarray],
    test: ArraySplit,
) -> dict[str, np.ndarray]:
    """[N, C or D] on test, by baseline. Boosting stops early on validation, as the members do."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.linear_model import LogisticRegression, Ridge

    (x, y, w), (x_val, y_val, w_val) = (
        (s.features[rows], s.targets[rows], None if s.weights is None else s.weights[rows])
        for s, rows in (train, validation)
    )
    if w is not None and not w.any():
        return {}
    w = None if w is None else w / w.mean()
    x, x_val, x_test = _encode_codes(data, y, x, x_val, test.features)

    def boosted(model: Any, targets: np.ndarray, held_out: np.ndarray, rows: Any) -> Any:
        stops = len(held_out[rows]) > 0
        model = model(max_iter=_TREES if stops else 100, early_stopping=stops, random_state=0)
        weights = None if w_val is None else w_val[rows]
        given = {"X_val": x_val[rows], "y_val": held_out[rows], "sample_weight_val": weights}
        return model.set_params(n_iter_no_change=_PATIENCE).fit(
            x, targets, w, **given if stops else {}
        )

    if data.info.task == "regression":
        each = zip(y.T, y_val.T, strict=True)
        trees = [boosted(HistGradientBoostingRegressor, *pair, slice(None)) for pair in each]
        return {
            "linear": Ridge().fit(x, y, w).predict(x_test).reshape(len(x_test), -1),
            "boosting": np.stack([model.predict(x_test) for model in trees], axis=1),
        }
    if len(np.unique(y)) < 2:
        return {}
    models = {
        "linear": LogisticRegression(max_iter=200).fit(x, y, w),
        "boosting": boosted(HistGradientBoostingClassifier, y, y_val, np.isin(y_val, y)),
    }
    outputs = {}
    for name, model in models.items():
        # A class that the sample lacks must not make the loss infinite.
        probabilities = np.zeros((len(x_test), data.info.outputs))
        probabilities[:, model.classes_] = model.predict_proba(x_test)
        probabilities = probabilities.clip(1e-7)
        outputs[name] = np.log(probabilities / probabilities.sum(axis=1, keepdims=True))
    return outputs


def _encode_codes(
    data: Data, y: np.ndarray, x: np.ndarray, *others: np.ndarray
) -> list[np.ndarray]:
    """Replaces the codes of large categories, which are not amounts, with their mean targets."""
    from sklearn.compose import make_column_transformer
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import TargetEncoder

    if not (codes := [position for position, _ in data.info.embedded]):
        return [x, *others]
    if data.info.task == "regression":
        y, kind = (y[:, 0] - data.info.target_mean[0]) / data.info.target_scale[0], "continuous"
    else:
        kind = "auto"
    encoder = TargetEncoder(target_type=kind, cv=KFold(5, shuffle=True, random_state=0))
    columns = make_column_transformer((encoder, codes), remainder="passthrough")
    encoded = columns.fit_transform(x, y)
    return [encoded, *(columns.transform(each) if len(each) else each for each in others)]
