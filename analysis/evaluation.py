"""Analyses a run's predictions on new examples, with what the run itself holds."""

from collections.abc import Mapping
from dataclasses import replace

from analysis.drift import measure_drift
from analysis.explanation.input_drift import ColumnDrift
from analysis.io.text import counted, printable
from analysis.options import Options
from analysis.pipeline import analyze_source
from analysis.predictions import Predictions
from analysis.provenance import FEW_REPEATS
from analysis.result import Analysis
from analysis.sources.equal_outputs import match_outputs, seen_outputs
from analysis.sources.side_by_side import side_by_side
from analysis.sources.source import Source
from analysis.uncertainty.calibration import Calibration

# Beyond so many examples, a second search for copies would cost more than the analysis.
_MOST_MATCHED = 500_000


def analyze_new_examples(
    new: Source,
    run: Source,
    calibration: Calibration | None,
    columns: list[ColumnDrift],
    options: Options,
) -> Analysis:
    """Takes all but the examples, name and notes from `run`, opened on its last split."""
    stored = run.predictions
    splits = {"train": run.train, "validation": run.validation, stored.split: stored}
    predictions = _with_equal_outputs(new.predictions, run)
    source = replace(
        run,
        name=new.name,
        predictions=predictions,
        validation=splits["validation"],
        baselines=None,
        columns=new.columns,
        other_columns=new.other_columns,
        run=run.run | {"warnings": None},  # They are about the run's own test rows.
        notes=new.notes + _notes(predictions, splits.get("test"), "refit" in run.run),
    )
    drift, covered = measure_drift(predictions, splits.get("test"), calibration, options.coverage)
    return analyze_source(source, options, replace(drift, columns=columns), covered)


def compare_on_new_examples(
    pairs: Mapping[str, tuple[Source, Source]], options: Options
) -> Analysis:
    """Takes, by each run's name, its predictions on the same new examples and the run itself."""
    runs = {
        name: replace(new, predictions=_with_equal_outputs(new.predictions, run))
        for name, (new, run) in pairs.items()
    }
    return analyze_source(side_by_side(runs), options)


def _with_equal_outputs(new: Predictions, run: Source) -> Predictions:
    """Outputs also show the copies that hashes miss, such as numbers that a file has rounded."""
    stored = run.predictions
    splits = {"train": run.train, "validation": run.validation, stored.split: stored}
    if run.folds > 1:  # Out-of-fold predictions are of fewer members, and their rows are in train.
        splits["validation"] = None
    seen = [each for each in (splits["train"], splits["validation"]) if each is not None]
    provenance = new.provenance
    examples = new.examples + sum(each.examples for each in seen)
    if provenance.input_ids is None:
        ids = match_outputs(new, seen)
        if ids is not None:
            provenance = replace(provenance, input_ids=ids, found_by="outputs")
    elif examples <= _MOST_MATCHED:
        is_seen = seen_outputs(new, seen)
        if is_seen is not None:
            provenance = provenance.also_seen(is_seen)
    return replace(new, provenance=provenance)


def _notes(new: Predictions, test: Predictions | None, is_refit: bool) -> list[str]:
    repeats = new.provenance.repeats
    notes, examples = [], counted(new.examples, "example")
    if repeats is None:
        notes.append(
            "The members' outputs do not show whether the run trained on any of these examples. "
            "If it did, the figures are too good and the certificates do not hold."
        )
    elif repeats.many_seen:
        notes.append(
            f"{repeats.seen:,} of the {examples} have inputs that the run trained or validated on. "
            "The drift and the lead certificate leave them out; they flatter all other figures."
        )
    in_test = None if test is None else seen_outputs(new, [test])
    if in_test is not None and in_test.mean() > FEW_REPEATS:
        notes.append(
            f"{in_test.sum():,} of the {examples} have inputs of the run's own test split, "
            "which hides drift."
        )
    if is_refit:
        notes.append(
            "The stored test result, the weights and the threshold are those of the first fit, "
            "and these examples are predicted by the refit (train.refit)."
        )
    elif test is not None and test.provenance.not_held_out:
        reason = printable(test.provenance.not_held_out)
        notes.append(f"The stored test result may be too good. {reason}")
    if new.provenance.grouped:
        notes.append("The examples come in groups, so the intervals are too narrow.")
    return notes
