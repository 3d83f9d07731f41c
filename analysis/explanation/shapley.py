"""Shapley values of the columns, by sampled orders (Štrumbelj and Kononenko 2014).

The samplers of shap and Captum draw new orders on each call. Ours are fixed, so that a row's
contributions depend on that row alone, and all of a row's paths run as one batch.
"""

from functools import cache

import numpy as np

from analysis.explanation.model import ColumnModel


def contributions(
    model: ColumnModel, rows: np.ndarray, background: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each path leads from one background row to a row to explain, a column at a time.

    Args:
        rows: [n] the rows of the pool to explain.
        background: [B] those to start from.

    Returns:
        The [n, columns, K] contributions to each class or target, and the [n, K] base value, which
        is the mean prediction on the background. Their sum is the prediction.
    """
    paths, columns = len(background), model.columns
    ranks = _ranks(paths, columns)
    # [B, steps, columns]: after step s, the columns of rank below s are the row's own.
    is_own = ranks[:, None, :] < np.arange(columns + 1)[:, None]
    own, other = rows.astype(np.int32), background.astype(np.int32)
    sources = np.where(is_own, own[:, None, None, None], other[:, None, None])
    values = model.values(model.outputs(sources.reshape(-1, columns)))
    values = values.reshape(len(rows), paths, columns + 1, -1)
    steps = np.diff(values, axis=2)
    by_column = np.take_along_axis(steps, ranks[None, :, :, None], axis=2)
    return by_column.mean(axis=1), values[:, :, 0].mean(axis=1)


@cache
def _ranks(paths: int, columns: int) -> np.ndarray:
    """[paths, columns] each column's place on each path.

    Every second path reverses the one before, so that of two columns each comes first on half.
    """
    rng = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every NumPy.
    ranks = np.array([rng.permutation(columns) for _ in range(paths)])
    ranks[1::2] = columns - 1 - ranks[: paths - 1 : 2]
    return ranks
