"""Runs a user's model files over the data, whose raw columns no split keeps."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.source import Source, TableSource
from analysis.io.table import Table
from members.data.loading import Data, ImportedOutputs
from members.data.sources import as_raw_split, open_splits
from members.data.tabular.encoder import TableEncoder
from members.ensemble import member_outputs
from members.task import make_task
from members.trees.imported import ImportedMember
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError


def with_imported_trees(data: Data, config: Config, source: Any) -> Data:
    """The data with the outputs of each file in ensemble.trees, and no certificate for them."""
    files = config.ensemble.tree_files
    if not files:
        return data
    encoder = data.preprocessor.encoder
    if not (data.is_table and isinstance(encoder, TableEncoder) and encoder.named):
        raise ConfigError(
            f"ensemble.trees: {files[0]} needs a table with named columns, such as a DataFrame."
        )
    members = [ImportedMember.read(Path(file).expanduser(), encoder, data.info) for file in files]
    sources, _ = open_splits(config.data, source, Diagnostics())
    task, outputs = make_task(data.info), {}
    for name, split in data.splits.items():
        found = sources.get(name, sources["train"])
        if not isinstance(found, Source):
            found = TableSource(as_raw_split(found, config.data).inputs)
        outputs[name] = np.empty((len(members), len(split), task.width))
        for places, table in _chunks(found, np.asarray(split.rows)):
            table.missing = encoder.reading["missing"]
            outputs[name][:, places] = member_outputs(members, (), task, table)
    if config.ensemble.fold_count > 1:  # They will be one pool.
        pool = np.concatenate([outputs["train"], outputs["validation"]], axis=1)
        outputs |= {"train": pool, "validation": pool}
    imported = [
        ImportedOutputs(member, {name: each[place] for name, each in outputs.items()})
        for place, member in enumerate(members)
    ]
    names = " and ".join(member.file for member in members)
    reason = (
        f"nobody knows which rows {names} trained on, and they may include the test rows. To "
        "certify, run ensemblage evaluate on rows that are new."
    )
    provenance = {
        name: each.assuming(f"{names} did not train on these examples")
        for name, each in data.provenance.items()
    }
    provenance["test"] = replace(provenance["test"], not_held_out=reason)
    warnings = [*data.warnings, f"{reason[0].upper()}{reason[1:]}"]
    warnings += [_useless(each.member) for each in imported if _is_useless(each, data)]
    return replace(data, imported=imported, provenance=provenance, warnings=warnings)


def _chunks(source: Source, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Table]]:
    """Some positions in `rows` at a time, with those rows of the source."""
    order = np.argsort(rows)
    ascending, start = rows[order], 0
    for chunk in source.chunks() if len(rows) else ():
        first, last = np.searchsorted(ascending, [start, start + len(chunk)])
        if first < last:
            yield order[first:last], chunk.take(ascending[first:last] - start)
        start += len(chunk)


def _is_useless(imported: ImportedOutputs, data: Data) -> bool:
    """Whether a constant does better on the training rows."""
    outputs, targets = imported.outputs["train"], np.asarray(data.splits["train"].targets)
    outputs = outputs[: len(targets)]
    if not imported.member.has_classes:
        return bool(np.mean((outputs - targets) ** 2) > targets.var(axis=0).mean())
    shares = np.bincount(targets) / len(targets)
    return bool(outputs[np.arange(len(targets)), targets].mean() < np.log(shares[targets]).mean())


def _useless(member: ImportedMember) -> str:
    return (
        f"{member.file} does worse than a constant on the training rows. Was it trained on a "
        "transformed target, on classes in another than sorted order, or on encoded columns?"
    )
