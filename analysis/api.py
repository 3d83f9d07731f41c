"""The entry point: from any source of predictions to an Analysis."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from analysis.io.atomic import finish_replacing, replacing_together
from analysis.io.errors import InputError
from analysis.io.mlflow_store import in_mlflow
from analysis.io.redaction import redact
from analysis.io.run_folder import ANALYSIS_FILE, REPORT_FILE, is_sweep, read_record
from analysis.io.temporary import TemporaryFolder
from analysis.io.text import quoted
from analysis.io.uris import is_uri
from analysis.options import Options
from analysis.pipeline import analyze_source
from analysis.result import Analysis
from analysis.sources.object_store import download_run
from analysis.sources.source import Source, is_run_folder, open_source, stored_splits
from analysis.sources.tracking import TrackedRun
from analysis.sources.union import join_runs
from analysis.sweep.api import analyze_sweep
from analysis.sweep.stored import run_or_winner


def analyze(
    source: Any,
    split: str = "test",
    *,
    labels: Any = None,
    kind: str | None = None,
    validation: Any = None,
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
    tracking_uri: str | None = None,
) -> Analysis:
    """Decomposes, certifies and explains an ensemble from its members' predictions.

    Args:
        source: A run folder or its URI; "runs:/ID" or "models:/NAME/VERSION", to which the results
            are logged back; a .parquet or .npz file; a list or folder of one CSV or .npy file per
            member; a dict like the .npz; or an array with axes [members, examples, classes]. A
            sweep's folder, URI or parent run gives its verdict instead. A list of runs gives their
            comparison, and the analysis of their union.
        split: Which of a run's splits to analyse, or what other predictions are. Only "test"
            is certified.
        labels: The true labels, as an array or a file, where the source has none.
        kind: "probs", "logits", "log_probs", "votes", "values", "gaussian" or "multilabel", which
            are logits; inferred where it is plain. Beside [examples, labels] of 0 and 1 that are
            not one-hot, the first three are those of each label.
        validation: A source, with its own labels, to fit weights, temperature and subset on.
            Without one they are fitted on a fifth of the examples and evaluated on the rest.
        delta: The chance that a certificate fails.
        target_range: (low, high) that a regression target can never leave, known beforehand.
        floor: The least probability of a class in the cross-entropy certificates.
        tolerance: The fraction by which the subset's loss may exceed the whole's, 0.01 by default.
        weights: Member weights at which to decompose and bound the loss as well.
        coverage: The level of intervals or sets that the verdict speaks of.
        abstain: The fraction of inputs to abstain on that the verdict speaks of.
        metric: What a threshold of two classes or a label maximises: "f1" (the default),
            "balanced_accuracy" or "accuracy".
        costs: In place of a metric, the costs of (a false alarm, a miss) to minimise.
        positive: The class that is to be found; by default the second.
        not_independent: The rows come in groups or in time order, so nothing is certified.
        by: Columns of a run's table, to give figures for each of their `segments`.
        tracking_uri: The MLflow store of a "runs:/" or "models:/" source.

    Raises:
        InputError: The predictions or options are wrong; the message names the cause.
    """
    options = Options(
        delta,
        target_range,
        floor,
        tolerance,
        weights,
        coverage,
        abstain,
        metric,
        costs,
        positive,
        not_independent=not_independent,
        by=by,
    )

    with TemporaryFolder() as scratch:
        run = None
        if _are_runs(source):
            if labels is not None or kind is not None or validation is not None:
                raise InputError("Several runs take no --labels, --kind or --validation.")
            source = _join(source, split, scratch, tracking_uri)
        elif isinstance(source, str | os.PathLike):
            source, run = _fetch(os.fsdecode(source), scratch, tracking_uri)
        if not (isinstance(source, Path) and is_sweep(source)):
            result: Analysis = analyze_source(
                open_source(source, split, labels, kind, validation), options
            )
        elif (
            split != "test" or by or any(x is not None for x in (labels, kind, validation, weights))
        ):
            raise InputError(
                "A sweep takes no --split, --labels, --kind, --validation, --weights or --by. To "
                "analyse its winner alone, name the folder best in it."
            )
        else:
            result = analyze_sweep(source, options)
    try:
        if run is not None:
            run.log(result)
    except InputError as error:  # A read-only store should not cost the analysis.
        result.warnings.append({"code": "not_logged", "message": str(error)})
    return result


def _fetch(place: str, scratch: Path, tracking_uri: str | None) -> tuple[Path, TrackedRun | None]:
    if in_mlflow(place):
        run = TrackedRun(place, tracking_uri)
        return run.download(scratch), run
    if is_uri(place):
        return download_run(place, scratch), None
    folder = Path(place).expanduser()
    finish_replacing(folder)
    return folder, None


def _are_runs(source: Any) -> bool:
    """Whether it lists several runs, and not the files or arrays of members."""
    if not isinstance(source, list | tuple) or len(source) < 2:
        return False
    places = [os.fsdecode(each) if isinstance(each, str | os.PathLike) else "" for each in source]
    others = [
        place
        for place in places
        if not (
            place and (in_mlflow(place) or is_uri(place) or is_run_folder(Path(place).expanduser()))
        )
    ]
    if 0 < len(others) < len(places):
        raise InputError(f"{quoted(others[0])} is no run, and runs are compared only with runs.")
    return not others


def _join(sources: Sequence[Any], split: str, scratch: Path, tracking_uri: str | None) -> Source:
    places, names, runs = list(map(os.fsdecode, sources)), [], []
    for place in places:
        folder, tracked = _fetch(place, Path(tempfile.mkdtemp(dir=scratch)), tracking_uri)
        names.append((tracked and read_record(folder, []).get("name")) or folder.resolve().name)
        try:
            runs.append(open_source(run_or_winner(folder), split))
        except InputError as error:
            raise InputError(f"{redact(place)}: {error}") from None
    names = names if len(set(names)) == len(names) else list(map(redact, places))
    if len(set(names)) < len(names):
        raise InputError("A run is given twice.")
    return join_runs(dict(zip(names, runs, strict=True)))


def analyze_run(folder: str | os.PathLike[str], report: bool = True, **options: Any) -> Analysis:
    """Writes analysis.json and report.html, on test, or else on validation, or else on train.

    `options` are those of `analysis.analyze`.
    """
    folder = Path(folder)
    splits = stored_splits(folder)
    if not splits:
        raise InputError(f"{folder} is not the folder of a finished run: it has no predictions.")
    result = analyze(folder, splits[-1], **options)
    save_analysis(result, folder, report)
    return result


def save_analysis(result: Analysis, folder: Path, report: bool = True) -> None:
    """Replaces a run's analysis.json and report.html, both or neither."""
    with replacing_together(folder) as staging:
        result.write_json(staging / ANALYSIS_FILE)
        if report:
            result.write_report(staging / REPORT_FILE)
