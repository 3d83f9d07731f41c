"""Analyses a trained ensemble on new labelled data."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.evaluation import analyze_new_examples
from analysis.io.errors import InputError
from analysis.io.progress import progress
from analysis.io.redaction import redact
from analysis.io.run_folder import CONFIG_FILE, SEEN_INPUTS_FILE
from analysis.io.temporary import TemporaryFolder, explaining_full_folder
from analysis.options import Options
from analysis.predictions import Predictions
from analysis.provenance import input_ids_of
from analysis.result import Analysis
from analysis.saved_options import read_saved_options
from analysis.scratch import ExampleArrays, require_room_to_analyse
from analysis.sources.arrays import read_npy
from analysis.sources.member_files import read_labels
from analysis.sources.source import Source, open_run
from analysis.storage import read_predictions, write_predictions
from members.data.labelled import LabelledInput, open_labelled
from orchestrator.config.files import load_config
from orchestrator.config.schema import Config
from orchestrator.predict import Ensemble, Models, load


def evaluate(
    source: str | os.PathLike[str],
    data: Any,
    *,
    labels: Any = None,
    delta: float = Options.delta,
    target_range: tuple[float, float] | None = None,
    floor: float | None = None,
    tolerance: float | None = None,
    weights: Sequence[float] | None = None,
    coverage: float = Options.coverage,
    abstain: float = Options.abstain,
    metric: str | None = None,
    costs: tuple[float, float] | None = None,
    positive: Any = None,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> Analysis:
    """Analyses a run on new labelled data, and compares that with its stored test result.

    Weights, temperature, subset and threshold are fitted on the run's validation split, with the
    options that were saved with the run wherever none are given.

    Args:
        source: A run, as for `load`. The last four arguments are those of `load` too.
        data: What `predict` takes, with the targets where training had them; or an (X, y) pair.
        labels: The targets, as an array or a file, where `data` has none.
        delta: This and the arguments up to `positive` are those of `analyze`.

    Raises:
        ValueError: The run, the data or the options are wrong; the message names the cause.
    """
    options = Options(
        delta, target_range, floor, tolerance, weights, coverage, abstain, metric, costs, positive
    )
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    with ensemble.stored_predictions() as (folder, split), TemporaryFolder() as scratch:
        run, config = open_run(folder, split), load_config(folder / CONFIG_FILE)
        saved = read_saved_options(ensemble.folder)
        if saved is not None:  # A registered model keeps its own, whatever its run has now.
            run.run["options"] = saved
        if isinstance(labels, str | os.PathLike):
            labels = read_labels(Path(labels).expanduser(), None)
        trained = ensemble.trained
        examples = open_labelled(
            trained.preprocessor, trained.task.info, config.data, data, labels, ensemble.chunk_rows
        )
        new = _predictions(ensemble, examples, run.predictions, options, folder, scratch)

        by_outputs = new.provenance.input_ids is None
        notes = examples.said.warnings + _caveats(config, run.run, device, by_outputs)
        del examples  # The file holds its targets now.
        place = os.fspath(data) if isinstance(data, str | os.PathLike) else "new data"
        name = f"{run.name} on {Path(redact(place).partition('?')[0]).name}"
        calibration = ensemble.calibration if split == "test" else None
        return analyze_new_examples(Source(name, new, notes=notes), run, calibration, options)


def _predictions(
    ensemble: Ensemble,
    examples: LabelledInput,
    stored: Predictions,
    options: Options,
    run: Path,
    scratch: Path,
) -> Predictions:
    """Runs the members a chunk at a time, and keeps their outputs in a file under `scratch`."""
    if (stored.kind, stored.names) != (ensemble.trained.task.kind, ensemble.names):
        raise InputError("The run's stored predictions are not those of its model.")
    count, seen_file = len(examples.rows), run / SEEN_INPUTS_FILE
    require_room_to_analyse(count)
    beside = ExampleArrays(count)

    def blocks() -> Iterator[np.ndarray]:
        with progress("Predicting", examples.count) as advance:
            for prepared, places, part in examples.chunks():
                rows = examples.rows[part] - places.start
                for _, outputs in ensemble.batches(
                    prepared.split, rows, first_row=places.start, table=prepared.columns
                ):
                    yield outputs
                hashes = examples.preprocessor.encoder.identities(prepared.encoded)
                if hashes is not None and seen_file.is_file():
                    beside.fill(part, {"hashes": hashes[rows]})
                if stored.input_distances is not None:
                    beside.fill(part, {"distances": ensemble.input_distances(prepared.split)[rows]})
                advance(len(places))

    new = replace(
        stored,
        members=list(ensemble.members),
        labels=examples.targets,
        rows=examples.rows,
        blocks=blocks,
        split="test",
        weight_norms=None,
        sample_weights=examples.weights,
        own_losses=None,
        provenance=stored.provenance.for_new_rows(None, examples.unknown_labels),
        input_distances=None,
    )
    options.check(new)  # Before the members run.
    file = scratch / "new.parquet"
    with explaining_full_folder():
        write_predictions(file, new)
    ids = input_ids_of(beside["hashes"], read_npy(seen_file)) if "hashes" in beside else None
    return replace(
        read_predictions(file),
        provenance=replace(new.provenance, input_ids=ids),
        input_distances=beside.get("distances"),
    )


def _caveats(config: Config, record: dict[str, Any], device: str, by_outputs: bool) -> list[str]:
    notes = []
    devices = [device, *(worker["device"] for worker in record.get("workers") or ())]
    alike = config.train.precision == "float32" and len({d.split(":")[0] for d in devices}) == 1
    if by_outputs and config.train.refit:
        notes.append(
            "The refit stored no predictions, so examples that it trained on go unnoticed. The "
            "certificates hold only if there are none."
        )
    elif by_outputs and not alike:
        notes.append(
            "The run predicted on another device or in another precision, so examples that it "
            "trained on may go unnoticed. The certificates hold only if there are none."
        )
    return notes
