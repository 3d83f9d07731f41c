"""The members of several runs on the same examples, as one ensemble."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, cast

import numpy as np

from analysis.io.errors import InputError
from analysis.io.text import counted, listed, quoted
from analysis.predictions import Kind, Predictions
from analysis.provenance import join_provenance
from analysis.sources.source import Source


def member_order(sizes: Sequence[int], folds: int) -> list[tuple[int, int]]:
    """(run, member) for each member of the union, which keeps each fold's members together."""
    return [
        (run, member)
        for fold in range(folds)
        for run, size in enumerate(sizes)
        for member in range(fold * size // folds, (fold + 1) * size // folds)
    ]


def join_members(runs: Mapping[str, Predictions], folds: int = 1) -> Predictions:
    """Refuses predictions on different examples. Gaussians beside plain values give their means."""
    parts, names = list(runs.values()), list(runs)
    tasks = {each.task_class for each in parts}
    if len(tasks) > len({task.of_means for task in tasks}):
        parts = list(map(_means, parts))
    first = parts[0]
    for name, other in zip(names, parts, strict=True):
        if problem := _mismatch(first, other):
            raise InputError(f"Cannot compare {quoted(names[0])} and {quoted(name)}: {problem}")
    order = member_order([each.size for each in parts], folds)

    def blocks() -> Iterator[np.ndarray]:
        streams = [each.blocks() for each in parts]
        held, left = [next(stream) for stream in streams], first.examples
        while left:
            held = [b if b.shape[1] else next(s) for b, s in zip(held, streams, strict=True)]
            count = min(block.shape[1] for block in held)
            yield np.stack([held[run][member, :count] for run, member in order])
            held, left = [block[:, count:] for block in held], left - count

    has_origins = any(each.origins for each in parts)
    return replace(
        first,
        origins=[parts[run].origin(member) for run, member in order] if has_origins else None,
        members=[f"{names[run]}/{parts[run].members[member]}" for run, member in order],
        blocks=blocks,
        weight_norms=None,
        sample_weights=_if_shared([each.sample_weights for each in parts]),
        class_weights=_if_shared([each.class_weights for each in parts]),
        own_losses=first.own_losses if len(parts) == 1 else None,
        provenance=join_provenance([each.provenance for each in parts]),
    )


def join_runs(runs: Mapping[str, Source]) -> Source:
    """Validation and train come along only where all the runs share them."""
    sources, split = list(runs.values()), next(iter(runs.values())).predictions.split
    folds = sources[0].folds if len({each.folds for each in sources}) == 1 else 0
    interleaved = folds if folds and split != "validation" else 1
    predictions = join_members({name: each.predictions for name, each in runs.items()}, interleaved)

    def shared(key: str, folds: int) -> Predictions | None:
        parts = {name: getattr(each, key) for name, each in runs.items()}
        with suppress(InputError):
            if None not in parts.values() and folds:
                joined = join_members(parts, folds)
                return replace(joined, input_distances=None)
        return None

    notes = [note for each in sources for note in each.notes] + _check_inputs(runs)
    validation = shared("validation", min(folds, 1))
    if validation is None and any(each.validation for each in sources):
        notes.append(
            "The runs differ in their validation examples or folds, so the union's weights, subset "
            "and cuts are fitted on a fifth of the test examples."
        )
    order = member_order([each.predictions.size for each in sources], interleaved)
    warnings = [text for each in sources for text in each.run.get("warnings") or ()]
    return Source(
        name=" + ".join(runs),
        predictions=replace(predictions, input_distances=None),
        validation=validation,
        train=shared("train", folds),
        baselines=next(filter(None, (each.baselines for each in sources)), None),
        folds=folds if folds and (validation or split != "test") else 1,
        run={"warnings": list(dict.fromkeys(warnings))},
        notes=list(dict.fromkeys(notes)),
        columns=sources[-1].columns,
        other_columns=sources[-1].other_columns,
        runs={n: [at for at, (r, _) in enumerate(order) if r == run] for run, n in enumerate(runs)},
    )


def _if_shared(weights: list[Any]) -> np.ndarray | None:
    return weights[0] if all(np.array_equal(each, weights[0]) for each in weights) else None


def _means(predictions: Predictions) -> Predictions:
    task = predictions.task_class
    kind = cast(Kind, task.of_means.kind)
    return replace(predictions, kind=kind, blocks=lambda: map(task.means, predictions.blocks()))


def _mismatch(first: Predictions, other: Predictions) -> str | None:
    if (first.kind, first.names) != (other.kind, other.names):
        one, two = (f"{each.kind} for {listed(each.names, 4)}" for each in (first, other))
        return f"one predicts {one}, and the other {two}."
    if not np.array_equal(first.rows, other.rows):
        both = len(np.intersect1d(first.rows, other.rows))
        return (
            f"their {first.split} splits differ: {counted(first.examples, 'row')} and "
            f"{other.examples:,}, with {both:,} in both. Train them on the same data with the same "
            "data.split_seed, data.test and data.limit."
            + " For this split, their ensemble.folds must agree too."
            * (first.split != "test")
        )
    if not np.array_equal(first.labels, other.labels):
        return f"their {first.split} rows have different labels, so they come from different data."
    return None


def _check_inputs(runs: Mapping[str, Source]) -> list[str]:
    """Runs store no inputs, so equal rows and labels must vouch for equal examples."""
    for (name, first), (other_name, other) in combinations(runs.items(), 2):
        same = first.run.get("fingerprint") == other.run.get("fingerprint")
        if same or (_origin(first) == _origin(other) and "<memory>" not in _origin(first)):
            continue
        pair, labels = f"{quoted(name)} and {quoted(other_name)}", first.predictions.labels
        if labels.ndim == 1 and np.count_nonzero(np.diff(labels)) < len(np.unique(labels)):
            raise InputError(
                f"Cannot compare {pair}: their data or its preprocessing differs, and labels that "
                "are sorted by class cannot show that the examples are the same."
            )
        return [
            f"The data of {pair}, or its preprocessing, differs. Their examples have the same row "
            "numbers and labels, and are taken to be the same."
        ]
    return []


def _origin(run: Source) -> list[Any]:
    from ruamel.yaml import YAML, YAMLError

    with suppress(YAMLError, TypeError, KeyError, AttributeError):
        data = YAML(typ="safe").load(run.run["config"])["data"]
        return [data.get(key) for key in ("source", "source_args", "test")]
    return ["<memory>"]
