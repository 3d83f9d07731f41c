"""Several runs' predictions on the same new examples, joined to compare the runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from analysis.io.columns import Columns
from analysis.io.text import counted
from analysis.provenance import FEW_REPEATS, SEEN
from analysis.sources.source import Source
from analysis.sources.union import join_runs

_FEWEST_EXAMPLES = 30


def side_by_side(runs: Mapping[str, Source]) -> Source:
    """Their union, without the examples that would flatter a run because it trained on them."""
    union = join_runs(runs)
    ids = [each.predictions.provenance.input_ids for each in runs.values()]
    notes = list(union.notes)
    if any(each is None for each in ids):
        notes.append(
            "It is unknown whether a run trained on these examples. If one did, it looks too good."
        )
    seen_by = np.zeros(union.predictions.examples, np.int32)
    for each in ids:
        if each is not None:
            seen_by += each == SEEN
    seen, unseen = np.count_nonzero(seen_by), np.count_nonzero(seen_by == 0)
    # A few that all runs have seen are chance repeats, and favour none.
    if seen <= FEW_REPEATS * len(seen_by) and np.all(seen_by % len(runs) == 0):
        return replace(union, notes=notes)
    which = f"{seen:,} of the {counted(len(seen_by), 'example')} trained or validated a run"
    if unseen < _FEWEST_EXAMPLES:
        notes.append(f"{which}, so this comparison says little about new data.")
        return replace(union, notes=notes)
    notes.append(f"{which}, and are left out.")
    return replace(_only(union, seen_by == 0), notes=notes)


def _only(source: Source, keep: np.ndarray) -> Source:
    """With the examples at which [N] booleans are true."""
    whole = source.predictions

    def kept(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[keep]

    def blocks() -> Iterator[np.ndarray]:
        return (chunk[:, keep[part]] for part, chunk in whole.chunks() if keep[part].any())

    def kept_columns(columns: Columns | None) -> Columns | None:
        if columns is None:
            return None
        return Columns(columns.columns, int(keep.sum()), lambda at: columns.values_of(at)[keep])

    predictions = replace(
        whole,
        labels=whole.labels[keep],
        rows=whole.rows[keep],
        blocks=blocks,
        sample_weights=kept(whole.sample_weights),
        provenance=replace(whole.provenance, input_ids=kept(whole.provenance.input_ids)),
    )
    return replace(
        source,
        predictions=predictions,
        columns=kept_columns(source.columns),
        other_columns=kept_columns(source.other_columns),
    )
