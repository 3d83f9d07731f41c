"""Predicts the size of a regression error from the prediction and the members' spread."""

from dataclasses import dataclass, replace

import numpy as np

_TINY = 1e-60
_MIN_EXAMPLES, _MAX_EXAMPLES, _FOLDS = 50, 20_000, 5
_PENALTIES = (1.0, 10.0, 100.0, 1000.0)
# An error beyond so many times its expected size pulls the fit no further.
_OUTLIER = 6.0


@dataclass(frozen=True)
class ErrorScale:
    """ln scale = ln level + f(prediction) + g(ln spread), with f and g piecewise linear.

    Attributes:
        knots: Those of f and g, whose `values` there follow. Empty if they did not help.
        relative: The spread is a standard deviation already, and multiplies the scale.
        spread_limit: The largest spread that was fitted on. Beyond it, the scale grows with it.
    """

    level: float
    relative: bool
    spread_limit: float | None
    knots: list[list[float]]
    values: list[list[float]]

    def __call__(self, prediction: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """[N] root mean square errors to expect."""
        curves = zip(_features(prediction, spread), self.knots, self.values, strict=False)
        scale = self.level * np.exp(sum((np.interp(*each) for each in curves), 0 * spread))
        if self.relative:
            return scale * spread
        return scale * np.maximum(1, spread / self.spread_limit) if self.spread_limit else scale


def fit_scale(
    prediction: np.ndarray, spread: np.ndarray, errors: np.ndarray, relative: bool
) -> ErrorScale:
    """Fits a penalised gamma regression to [N] absolute errors.

    Cross-validation picks the penalty. The curves are kept only if they beat a constant there by
    a standard error.
    """
    scale = ErrorScale(1.0, relative, None if relative else float(spread.max()), [], [])
    rows = np.random.default_rng(0).permutation(len(errors))[:_MAX_EXAMPLES]
    sizes = (errors / scale(prediction, spread))[rows]
    if len(rows) >= _MIN_EXAMPLES and np.median(sizes) > 0:
        features = _features(prediction[rows], spread[rows])
        levels = np.linspace(0.01, 0.99, min(12, 4 + len(rows) // 150))
        knots = [np.unique(np.quantile(feature, levels)) for feature in features]
        if (values := _fit_curves(features, knots, sizes / sizes.mean())) is not None:
            scale = replace(scale, knots=[each.tolist() for each in knots], values=values)
    ratios = errors / scale(prediction, spread)
    return replace(scale, level=max(float(np.sqrt(np.mean(ratios**2))), _TINY))


def _features(prediction: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return prediction, np.log(np.maximum(spread, _TINY))


def _fit_curves(
    features: tuple[np.ndarray, ...], knots: list[np.ndarray], sizes: np.ndarray
) -> list[list[float]] | None:
    hats = [
        np.interp(feature, places, unit)
        for feature, places in zip(features, knots, strict=True)
        for unit in np.eye(len(places))
    ]
    basis, folds = np.stack(hats, axis=1), np.arange(len(sizes)) % _FOLDS
    blocks = np.split(np.eye(len(hats)), [len(knots[0])])
    # Bends cost most, and slopes a little.
    rough = np.concatenate(
        [w * np.diff(b, n, axis=0) for b in blocks for n, w in ((2, 1), (1, 0.3))]
    )

    def held_out_losses(design: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        logs = np.empty(len(sizes))
        for fold in range(_FOLDS):
            own = folds == fold
            logs[own] = design[own] @ _gamma_regression(design[~own], sizes[~own], penalty)
        ratios = sizes * np.exp(-logs)
        return logs + np.minimum(ratios, _OUTLIER * (1 + np.log(np.maximum(ratios / _OUTLIER, 1))))

    penalties = [weight * rough.T @ rough for weight in _PENALTIES]
    constant = held_out_losses(np.ones((len(sizes), 1)), np.zeros((1, 1)))
    gains = np.array([constant - held_out_losses(basis, penalty) for penalty in penalties])
    best = int(gains.mean(axis=1).argmax())
    if not gains[best].mean() > gains[best].std() / np.sqrt(len(sizes)) + 1e-6:
        return None
    values = _gamma_regression(basis, sizes, penalties[best])
    return [part.tolist() for part in np.split(values, [len(knots[0])])]


def _gamma_regression(design: np.ndarray, sizes: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Coefficients for ln E[sizes], by Fisher scoring, whose matrix is constant for a log link."""
    inverse = np.linalg.pinv(design.T @ design + penalty, rcond=1e-10, hermitian=True)
    values = np.zeros(design.shape[1])
    for _ in range(25):
        ratios = np.minimum(sizes * np.exp(-design @ values), _OUTLIER)
        values += 0.7 * inverse @ (design.T @ (ratios - 1) - penalty @ values)
    return values
