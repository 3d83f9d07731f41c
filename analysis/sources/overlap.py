"""Notices when the examples to fit on are also among those to be certified."""

import numpy as np

from analysis.io.errors import InputError
from analysis.predictions import Predictions

# Of the patterns seen once in one sample, at most 1/e occur exactly once in an independent one.
_OVERLAP_FRACTION = 0.75
_OVERLAP_COUNT = 8


def check_overlap(fit: Predictions, main: Predictions) -> list[str]:
    """Refuses a validation set that is mostly the analysed one; returns notes on less."""
    first, second = _fingerprints(fit), _fingerprints(main)
    singles = _seen_once(first), _seen_once(second)
    shared, fewest = len(np.intersect1d(*singles)), min(map(len, singles))
    if np.array_equal(first, second) or shared >= max(_OVERLAP_COUNT, _OVERLAP_FRACTION * fewest):
        raise InputError(
            "The validation examples are among those being analysed, so nothing learned from "
            "them could be certified. Give other examples, or none: then a fifth is set aside."
        )
    if main.kind != "votes" and shared > 0.01 * fewest:
        return [
            f"{shared:,} validation and {main.split} examples have the very same predictions. If "
            "they are copies, what was learned on validation looks better than it is."
        ]
    return []


def _fingerprints(predictions: Predictions) -> np.ndarray:
    """[N] hashes of each example's label and outputs."""
    hashes = np.zeros(predictions.examples, np.uint64)
    for part, chunk in predictions.chunks():
        count = chunk.shape[1]
        outputs = chunk.swapaxes(0, 1).reshape(count, -1)
        numbers = np.hstack([outputs, predictions.labels[part].reshape(count, -1)], dtype=float)
        bits = numbers.view(np.uint64)
        factors = np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
        hashes[part] = (bits ^ (bits >> np.uint64(32))) @ (factors | np.uint64(1))
    return hashes


def _seen_once(hashes: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts == 1]
