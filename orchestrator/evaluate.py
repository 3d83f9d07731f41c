"""Analyses a trained ensemble on new labelled data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.evaluation import analyze_new_examples, compare_on_new_examples
from analysis.io.columns import Columns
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
from analysis.scratch import ExampleArrays, require_room_to_analyse, scratch_array
from analysis.sources.arrays import read_npy
from analysis.sources.source import Source, open_run
from analysis.storage import read_predictions, write_predictions
from members.data.input_columns import InputColumns
from members.data.labelled import LabelledInput, open_labelled
from orchestrator.config.files import load_config
from orchestrator.config.schema import Config
from orchestrator.drift import DriftWatcher
from orchestrator.predict import Ensemble, Models, load
from orchestrator.predict.label_file import read_label_file

Run = str | os.PathLike[str]
# The input columns of more values than this are not kept for the search for worse segments.
_MOST_COLUMN_VALUES = 100_000_000


def evaluate(
    source: Run | Sequence[Run],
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
    not_independent: bool = False,
    by: str | Sequence[str] = (),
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
            A list of runs gives their comparison on these examples, and their union's analysis.
        data: What `predict` takes, with the targets where training had them; or an (X, y) pair.
        labels: The targets, as an array or a file, where `data` has none.
        delta: This and the arguments up to `not_independent` are those of `analyze`.
        by: Any columns of `data`, to give figures for each of their `segments`.

    Raises:
        ValueError: The run, the data or the options are wrong; the message names the cause.
    """
    options = Options(
        delta, target_range, floor, tolerance, weights, coverage, abstain, metric, costs, positive
    )
    options = replace(options, not_independent=not_independent, by=by)
    places = [source] if isinstance(source, str | os.PathLike) else list(source)
    names = _names(places)
    if len(places) > 1 and weights is not None:
        raise InputError("Several runs take no --weights.")
    if isinstance(labels, str | os.PathLike):
        labels = read_label_file(labels)
    place = os.fspath(data) if isinstance(data, str | os.PathLike) else "new data"
    title = Path(redact(place).partition("?")[0]).name
    models = list(models)  # Each run looks through them.
    with ExitStack() as stack:
        pairs = {}
        for name, each in zip(names, places, strict=True):
            ensemble = load(
                each, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
            )
            folder, split = stack.enter_context(ensemble.stored_predictions())
            run = open_run(folder, split)
            saved = read_saved_options(ensemble.folder)
            if saved is not None:  # A registered model keeps its own, whatever its run has now.
                run.run["options"] = saved
            scratch = stack.enter_context(TemporaryFolder())
            watcher = DriftWatcher(ensemble)
            new = _on_new_data(ensemble, run, folder, (data, labels), options, scratch, watcher)
            pairs[name] = replace(new, name=f"{run.name} on {title}"), run
        if len(pairs) > 1:
            return compare_on_new_examples(pairs, options)
        calibration = ensemble.calibration if split == "test" else None
        return analyze_new_examples(*pairs[names[0]], calibration, watcher.results(), options)


def _names(places: list[Run]) -> list[str]:
    """The folders' names, or the whole places where those would not tell the runs apart."""
    whole = [redact(os.fspath(place)) for place in places]
    if not whole:
        raise InputError("Name at least one run to evaluate.")
    if len(set(whole)) < len(whole):
        raise InputError("A run is given twice.")
    short = [each if ":/" in each else Path(each).expanduser().resolve().name for each in whole]
    return short if len(set(short)) == len(short) else whole


def _on_new_data(
    ensemble: Ensemble,
    run: Source,
    folder: Path,
    data_and_labels: tuple[Any, Any],
    options: Options,
    scratch: Path,
    watcher: DriftWatcher,
) -> Source:
    """The predictions and columns of the new examples. `folder` holds the run's records."""
    config, trained = load_config(folder / CONFIG_FILE), ensemble.trained
    examples = open_labelled(
        trained.preprocessor, trained.task.info, config.data, *data_and_labels, ensemble.chunk_rows
    )
    count, inputs = len(examples.rows), ensemble.input_columns
    if inputs is not None and count * len(inputs.columns) > _MOST_COLUMN_VALUES:
        examples.said.warn("There are too many values to search for segments. Name some with --by.")
        inputs = None
    known: list[str | None] = [] if inputs is None else [column.name for column in inputs.columns]
    known += ["class", run.predictions.target] if ensemble.has_classes else ensemble.names
    others = [examples.column(key) for key in options.by if key not in known]
    new, values = _predictions(
        ensemble, examples, run.predictions, options, folder, scratch, inputs, watcher
    )
    by_outputs = new.provenance.input_ids is None
    return Source(
        run.name,
        new,
        notes=examples.said.warnings + _caveats(config, run.run, str(ensemble.device), by_outputs),
        columns=None if inputs is None else Columns(inputs.columns, count, values.__getitem__),
        other_columns=Columns([each[0] for each in others], count, lambda at: others[at][1]),
    )


def _predictions(
    ensemble: Ensemble,
    examples: LabelledInput,
    stored: Predictions,
    options: Options,
    run: Path,
    scratch: Path,
    inputs: InputColumns | None,
    watcher: DriftWatcher,
) -> tuple[Predictions, np.ndarray]:
    """Runs the members a chunk at a time, and keeps their outputs in a file under `scratch`.

    Also gives the [C, N] values of the `inputs`.
    """
    if (stored.kind, stored.names) != (ensemble.trained.task.kind, ensemble.names):
        raise InputError("The run's stored predictions are not those of its model.")
    count, seen_file = len(examples.rows), run / SEEN_INPUTS_FILE
    require_room_to_analyse(count)
    beside = ExampleArrays(count)
    values = scratch_array((0 if inputs is None else len(inputs.columns), count))

    def blocks() -> Iterator[np.ndarray]:
        with progress("Predicting", examples.count) as advance:
            for prepared, places, part in examples.chunks():
                rows = examples.rows[part] - places.start
                for _, outputs in ensemble.batches(
                    prepared.split, rows, first_row=places.start, table=prepared.columns
                ):
                    watcher.add_outputs(outputs)
                    yield outputs
                watcher.add_inputs(prepared)
                hashes = examples.preprocessor.encoder.identities(prepared.encoded)
                if hashes is not None and seen_file.is_file():
                    beside.fill(part, {"hashes": hashes[rows]})
                if stored.input_distances is not None:
                    beside.fill(part, {"distances": ensemble.input_distances(prepared.split)[rows]})
                if inputs is not None:
                    values[:, part] = inputs.values(prepared.split, rows).T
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
    new = replace(
        read_predictions(file),
        provenance=replace(new.provenance, input_ids=ids),
        input_distances=beside.get("distances"),
    )
    return new, values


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
