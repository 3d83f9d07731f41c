"""Each large category's mean target, as further numbers for the boosting baseline.

LightGBM splits only on values with some twenty rows, and so overlooks thousands of rare ones.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from members.trees.examples import Examples, TreeData

_MOST_TARGETS, _FOLDS = 8, 5


def with_category_means(data: TreeData) -> tuple[TreeData, Callable[[np.ndarray], np.ndarray]]:
    """The wider examples, and a function that widens [n, F] features to suit their columns."""
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import TargetEncoder

    columns, train = data.columns, data.train
    if not columns.codes or len(train) < _FOLDS:
        return data, lambda features: features
    codes = slice(-len(columns.codes), None)
    folds = KFold(_FOLDS, shuffle=True, random_state=0)
    encoders, out_of_fold = [], []
    for target in _as_numbers(train.targets).T:
        encoders.append(TargetEncoder(target_type="continuous", cv=folds))
        out_of_fold.append(encoders[-1].fit_transform(train.matrix[:, codes], target))

    def means_of(values: np.ndarray) -> np.ndarray:
        return np.hstack([encoder.transform(values) for encoder in encoders], dtype=np.float32)

    def widened(examples: Examples, means: np.ndarray) -> Examples:
        numbers, categories = np.hsplit(examples.matrix, [len(columns.numbers)])
        return replace(examples, matrix=np.hstack([numbers, means, categories], dtype=np.float32))

    held_out = data.validation
    if held_out is not None:
        held_out = widened(held_out, means_of(held_out.matrix[:, codes]))
    first = data.task.info.input_shape[0]
    added = range(first, first + len(encoders) * len(columns.codes))
    wider = replace(
        data,
        columns=columns.model_copy(update={"numbers": [*columns.numbers, *added]}),
        train=widened(train, np.hstack(out_of_fold)),
        validation=held_out,
    )
    return wider, lambda features: np.hstack([features, means_of(features[:, columns.codes])])


def _as_numbers(targets: np.ndarray) -> np.ndarray:
    """[N, K] the first targets or labels, or whether a row is of each of the commonest classes."""
    if targets.ndim == 2:
        return targets[:, :_MOST_TARGETS].astype(np.float64)
    commonest = np.argsort(-np.bincount(targets, minlength=2))[:-1][:_MOST_TARGETS]
    return (targets[:, None] == commonest).astype(np.float64)
