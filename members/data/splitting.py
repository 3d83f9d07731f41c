"""Seeded splits: stratified by class, by whole groups, or in time order."""

import numpy as np

from analysis.io.errors import InputError

# Where some class is too rare to stratify, none with fewer rows than this is stratified.
_FEW_ROWS = 20


def mixed_order(strata: np.ndarray, rng: np.random.Generator, keep_one: bool = True) -> np.ndarray:
    """A random order of the rows, every stretch of which holds each stratum in proportion.

    With `keep_one`, one row of each stratum comes last, so that taking from the front leaves
    every class something to train on.
    """
    shuffled = rng.permutation(len(strata))
    # Numbered by first appearance, so the order does not depend on how classes are spelled.
    _, first, codes = np.unique(strata[shuffled], return_index=True, return_inverse=True)
    # NumPy sorts small integers in linear time.
    codes = np.argsort(np.argsort(first)).astype(np.min_scalar_type(len(first)))[codes]
    counts = np.bincount(codes)
    rank = np.empty(len(codes))
    rank[np.argsort(codes, kind="stable")] = np.arange(len(codes)) - np.repeat(
        np.cumsum(counts) - counts, counts
    )
    position = (rank + rng.random(len(counts))[codes]) / counts[codes]
    if keep_one:
        position[rank == counts[codes] - 1] += 1
    return shuffled[np.argsort(position, kind="stable")]


def split_rows(
    strata: np.ndarray,
    groups: np.ndarray | None,
    fractions: dict[str, float],
    seed: int,
    times: np.ndarray | None = None,
    keep_rare: bool = False,
) -> dict[str, np.ndarray]:
    """Sorted row numbers for "train" and for each split in `fractions`.

    The test rows are drawn first, so they do not depend on the validation fraction.

    Args:
        keep_rare: Keeps a row of every class out of test, as released runs did.
    """
    rng = np.random.default_rng(seed)
    if times is not None:  # The latest rows come first, and equal times stay together.
        order = np.argsort(-times, kind="stable")
        ends = np.cumsum(np.unique(-times, return_counts=True)[1])
    elif groups is None:
        if not keep_rare and rows_kept_from_test(strata, fractions.get("test", 0)):
            return _split_with_rare_classes(strata, fractions, rng, seed)
        order = mixed_order(strata, rng)
        ends = np.arange(1, len(order) + 1)
    else:
        _, first, codes = np.unique(groups, return_index=True, return_inverse=True)
        turn = rng.permutation(len(first))[np.argsort(np.argsort(first))][codes]
        order = np.argsort(turn, kind="stable")
        ends = np.cumsum(np.bincount(turn))
    held_out = [name for name in ("test", "validation") if fractions.get(name)]
    unit = "times" if times is not None else "examples" if groups is None else "groups"
    chosen, start = {}, 0
    for done, name in enumerate(held_out):
        # Every split still to come keeps at least one row or group.
        possible = ends[ends > start][: done - len(held_out)]
        if len(possible) == 0:
            raise InputError(
                f"Too few {unit} to split: {len(ends)}. Add data, or set data.{name} to 0."
            )
        end = possible[np.argmin(np.abs(possible - start - fractions[name] * len(order)))]
        chosen[name], start = np.sort(order[start:end]), end
    return {"train": np.sort(order[start:]), **chosen}


def rows_kept_from_test(strata: np.ndarray, fraction: float) -> int:
    """How many classes are so rare that keeping a row for training denies test its share."""
    counts = np.unique(strata, return_counts=True)[1]
    return int(np.count_nonzero(counts * (1 - fraction) < 1))


def _split_with_rare_classes(
    strata: np.ndarray, fractions: dict[str, float], rng: np.random.Generator, seed: int
) -> dict[str, np.ndarray]:
    """Draws the test rows of the rare classes without regard to class, as new rows come.

    Stratified, a test row would always find others of its class in training, and a new row not.
    """
    _, codes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    pooled = np.where(counts[codes] < _FEW_ROWS, -1, codes)
    order = mixed_order(pooled, rng, keep_one=False)
    count = max(1, round(fractions["test"] * len(order)))
    test, rest = np.sort(order[:count]), np.sort(order[count:])
    if len(rest) < (2 if fractions.get("validation") else 1):
        raise InputError(
            f"Too few examples to split: {len(order)}. Add data, or set data.test to 0."
        )
    others = {name: f * len(order) / len(rest) for name, f in fractions.items() if name != "test"}
    drawn = split_rows(strata[rest], None, others, seed)
    return {name: rest[rows] for name, rows in drawn.items()} | {"test": test}


def subsample(
    rows: np.ndarray, strata: np.ndarray, limit: int | None, seed: int, keep_rare: bool = True
) -> np.ndarray:
    """At most `limit` of the rows, with the classes in proportion.

    With `keep_rare`, a class whose share is under one row still gets one.
    """
    if limit is None or len(rows) <= limit:
        return rows
    rng = np.random.default_rng(seed)
    if not keep_rare and np.unique(strata[rows], return_counts=True)[1].min() * limit < len(rows):
        return np.sort(rng.choice(rows, limit, replace=False))
    return np.sort(rows[mixed_order(strata[rows], rng)[-limit:]])
