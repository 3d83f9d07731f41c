"""Finds the held-out examples that repeat another one, from a hash of each input."""

from collections.abc import Mapping

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.provenance import FEW_REPEATS, SEEN, Provenance, input_ids_of
from members.data.base import SPLITS
from members.data.settings import DataSettings


def find_provenance(
    settings: DataSettings, identities: Mapping[str, np.ndarray], diagnostics: Diagnostics
) -> dict[str, Provenance]:
    """One for each of SPLITS.

    Args:
        identities: [N] hashes for each split and for any unlabelled inputs, or none at all.
    """
    grouped, ordered = settings.group is not None, settings.time is not None
    if not identities:
        return dict.fromkeys(SPLITS, Provenance(grouped, ordered))
    train, validation, test = (identities[name] for name in SPLITS)
    ids = {
        "validation": input_ids_of(validation, train),
        "test": input_ids_of(test, np.concatenate([train, validation])),
    }
    _warn_of_repeats(ids, settings, diagnostics)
    found = {name: Provenance(grouped, ordered, input_ids=ids.get(name)) for name in SPLITS}
    for name in identities.keys() - SPLITS:
        found["test"] = found["test"].also_seen(np.isin(test, identities[name]))
    return found


def seen_inputs(identities: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The sorted hashes of all but the test inputs."""
    used = [own for name, own in identities.items() if name != "test"]
    if not used:
        return None
    # In place, since numpy.unique would take several times the memory.
    hashes = np.concatenate(used)
    hashes.sort()
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    return hashes[is_first]


def _warn_of_repeats(
    input_ids: dict[str, np.ndarray], settings: DataSettings, diagnostics: Diagnostics
) -> None:
    earlier = {"validation": "training", "test": "training or validation"}
    repeats = []
    for name, ids in input_ids.items():
        count = np.count_nonzero(ids == SEEN)
        if count > FEW_REPEATS * len(ids):
            repeats.append(
                f"{count:,} of {len(ids):,} {name} examples have the same inputs as a "
                f"{earlier[name]} example"
            )
    if repeats:
        can_group = settings.group is None and settings.time is None
        remedy = "remove them, or set data.group" if can_group else "remove them"
        diagnostics.warn(
            f"{', and '.join(repeats)}. If they are copies, held-out results look too good: "
            f"{remedy}."
        )
