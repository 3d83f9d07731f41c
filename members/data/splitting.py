"""Seeded splits: stratified by class, by whole groups, or in time order."""

import numpy as np

from analysis.io.errors import InputError


def mixed_order(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the rows, every stretch of which holds each stratum in proportion.

    One row of each stratum comes last, so that taking from the front leaves every
    class something to train on.
    """
    shuffled = rng.permutation(len(strata))
    # Numbered by first appearance, so the order does not depend on how classes are spelled.
    _, first, codes = np.unique(strata[shuffled], return_index=True, return_inverse=True)
    codes = np.argsort(np.argsort(first))[codes]
    counts = np.bincount(codes)
    rank = np.empty(len(codes))
    rank[np.argsort(codes, kind="stable")] = np.arange(len(codes)) - np.repeat(
        np.cumsum(counts) - counts, counts
    )
    position = (rank + rng.random(len(counts))[codes]) / counts[codes]
    position[rank == counts[codes] - 1] += 1
    return shuffled[np.argsort(position, kind="stable")]


def split_rows(
    strata: np.ndarray,
    groups: np.ndarray | None,
    fractions: dict[str, float],
    seed: int,
    times: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Sorted row numbers for "train" and for each split in `fractions`.

    The test rows are drawn first, so they do not depend on the validation fraction.
    """
    rng = np.random.default_rng(seed)
    if times is not None:  # The latest rows come first, and equal times stay together.
        order = np.argsort(-times, kind="stable")
        ends = np.cumsum(np.unique(-times, return_counts=True)[1])
    elif groups is None:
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


def subsample(rows: np.ndarray, strata: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    """At most `limit` of the rows, with the classes in proportion."""
    if limit is None or len(rows) <= limit:
        return rows
    return np.sort(rows[mixed_order(strata[rows], np.random.default_rng(seed))[-limit:]])
