"""The tables on how well the task is solved, and how far single predictions can be trusted."""

from typing import Any

from analysis.io.text import counted, printable
from analysis.posthoc.threshold import Threshold
from analysis.report import units
from analysis.report.tables import METRICS, Table, metric_text
from analysis.schema import Results
from analysis.wording import confidence, number, percent

_BASELINES = {
    "constant": "the constant prediction",
    "linear": "a linear model",
    "boosting": "gradient boosting",
}
_COMPARED = (
    *("accuracy", "balanced_accuracy", "hamming_loss", "f1", "micro_f1"),
    *("roc_auc", "average_precision", "rmse", "mae", "r2"),
)
_SHOWN_FRACTIONS = (0.01, 0.05, 0.1, 0.2, 0.5)
_MOST_CLASSES = 30
_LABEL_FIGURES = {
    "nll": "NLL",
    "diversity": "diversity",
    "roc_auc": "ROC AUC",
    "average_precision": "AP",
}


def baseline_name(name: str) -> str:
    return _BASELINES.get(name) or printable(name, 40)


def quality(results: Results) -> Table:
    own = results.metrics.ensemble
    keys = [key for key in (*_COMPARED, "nll") if key in own]

    def cells(metrics: dict[str, Any]) -> list[str]:
        return [metric_text(key, metrics) for key in keys]

    title = f"Results on {counted(results.examples, f'{results.split} example')}"
    columns = ["model", *(METRICS[key] for key in keys)]
    note = "AP is average precision. " * ("average_precision" in keys)
    if results.metrics.labels is not None:
        note += "All but micro F1 are means over the labels, each predicted from over 0.5. "
    if not results.baselines:
        return Table(title, columns, [["ensemble", *cells(own)]], note.strip())
    loss, rows = results.point_loss, [["ensemble", *cells(own), ""]]
    for name, each in sorted(results.baselines.items(), key=lambda item: item[1].loss):
        difference = units.difference_text(loss, each.difference)
        rows.append([printable(name, 40), *cells(each.metrics), difference])
    name = "NLL (cross-entropy)" if loss == "cross_entropy" else units.name(loss)
    note += f"Difference: the ensemble's {name} minus the baseline's, with its 95% interval."
    for key, each in results.baselines.items():
        if each.handicap:
            note += f" The baseline {printable(key, 40)} {each.handicap}."
    return Table(title, [*columns, "difference"], rows, note)


def targets(results: Results) -> Table | None:
    errors = results.metrics.ensemble.get("rmse_per_target", [])
    if len(errors) < 2:
        return None
    rows = [[printable(n, 40), number(e)] for n, e in zip(results.names, errors, strict=True)]
    note = "Other figures are root mean squares over the targets, each in its own units."
    return Table("Targets", ["target", "RMSE"], rows, note)


def classes(results: Results) -> Table | None:
    if (found := results.metrics.classes) is None:
        return None
    shown, note = list(range(len(results.names))), ""
    if len(shown) > _MOST_CLASSES:
        present = [index for index in shown if found["examples"][index]]
        shown = sorted(present, key=lambda index: found["f1"][index])[:10]
        note = f"The {len(shown)} of {len(results.names):,} classes with the lowest F1."
    rows = [
        [printable(results.names[index], 40), f"{found['examples'][index]:,}"]
        + [percent(found[key][index]) for key in ("precision", "recall", "f1")]
        for index in shown
    ]
    return Table("Classes", ["class", "examples", "precision", "recall", "F1"], rows, note)


def labels(results: Results) -> Table | None:
    found = results.metrics.labels
    if found is None:
        return None
    shown, note = _shown_labels(results)
    rows = [
        [printable(results.names[index], 40), f"{found['examples'][index]:,}"]
        + [number(found[key][index]) for key in _LABEL_FIGURES]
        + [percent(found["f1"][index])]
        for index in shown
    ]
    return Table("Labels", ["label", "examples", *_LABEL_FIGURES.values(), "F1"], rows, note)


def label_thresholds(results: Results) -> Table | None:
    found = results.label_thresholds
    if found is None:
        return None
    shown, note = _shown_labels(results)
    notes = [note, "Use them with predict --predictor threshold."]
    columns = ["label", "threshold", "precision", "recall"]
    is_certified = found.labels[0].recall.at_least is not None
    if is_certified:
        columns += ["precision at least", "recall at least"]
        notes.append(
            f"Each certificate holds on its own, at {confidence(results.delta)} confidence."
        )
    rows = []
    for each in (found.labels[index] for index in shown):
        rates = [each.precision.observed, each.recall.observed]
        if is_certified:
            rates += [each.precision.at_least, each.recall.at_least]
        rows.append([printable(each.positive, 40), f"{each.value:.3g}", *map(percent, rates)])
    return Table("A threshold for each label", columns, rows, " ".join(notes).strip())


def _shown_labels(results: Results) -> tuple[list[int], str]:
    """The positions of those that a table has room for, and a note if others are left out."""
    assert results.metrics.labels is not None
    shown, losses = list(range(len(results.names))), results.metrics.labels["nll"]
    if len(shown) <= _MOST_CLASSES:
        return shown, ""
    worst = sorted(shown, key=lambda index: -losses[index])[:10]
    return worst, f"The 10 of {len(shown):,} labels with the highest NLL; --json has all."


def threshold(results: Results) -> Table | None:
    found = results.threshold
    if found is None:
        return None
    rates = {"precision": found.precision, "recall": found.recall, "specificity": found.specificity}
    columns = ["rate", "examples", "observed"]
    rows = [[name, f"{rate.examples:,}", percent(rate.observed)] for name, rate in rates.items()]
    notes = [f"Accuracy is {percent(found.accuracy)}."]
    if found.costs:
        notes.append(f"With {costs_text(found)}, {mean_cost_text(found)}.")
    if any(rate.at_least is not None for rate in rates.values()):
        columns.append("at least")
        for row, rate in zip(rows, rates.values(), strict=True):
            row.append(percent(rate.at_least))
        notes.append(
            f"Each certificate holds on its own, at {confidence(results.delta)} confidence."
        )
    notes.append(
        "Use it with predict --predictor threshold, and choose another with analyze --metric or "
        "--costs."
    )
    title = f"Predicting {printable(found.positive, 40)} from probability {found.value:.3g} up"
    return Table(title, columns, rows, " ".join(notes))


def costs_text(found: Threshold) -> str:
    false_alarm, miss = found.costs or (1, 1)
    return f"a cost of {false_alarm:g} for a false alarm and {miss:g} for a miss"


def mean_cost_text(found: Threshold) -> str:
    """The cost of an example at the threshold, and under the better of the two constant rules."""
    rates = found.specificity, found.recall
    examples = max(sum(rate.examples for rate in rates), 1)
    own, constant = 0.0, []
    for cost, rate in zip(found.costs or (1, 1), rates, strict=True):
        constant.append(cost * rate.examples / examples)
        own += constant[-1] * (1 - (rate.observed or 0))
    return (
        f"an example costs {number(own)} on average, against {number(min(constant))} for always "
        "giving the cheaper answer"
    )


def coverage(results: Results) -> Table | None:
    if results.uncertainty is None or not results.uncertainty.coverage:
        return None
    what, sizes = f"Prediction {results.task.regions}", results.task.size_headings(results.names)
    rows = [
        [f"{100 * each.level:g}%", percent(each.observed), *map(number, each.size[:4])]
        for each in results.uncertainty.coverage
    ]
    note = "Each half of the examples is measured with what the other half calibrated."
    use = "if calibrated on these (evaluate --save)" if results.drift else "(predict --coverage)"
    return Table(f"{what} {use}", ["level", "covered", *sizes], rows, note)


def abstention(results: Results) -> Table | None:
    calibration, uncertainty = results.calibration, results.uncertainty
    if calibration is None or uncertainty is None or uncertainty.abstention is None:
        return None
    loss = results.task.error_loss
    rows = [
        [f"{100 * each.fraction:g}%", percent(1 - each.accepted / calibration.examples)]
        + ["-" if x is None else units.text(loss, x) for x in (each.observed, each.bound)]
        for each in calibration.abstention
        if each.fraction in (*_SHOWN_FRACTIONS, uncertainty.abstention.fraction)
    ]
    columns = ["asked", "abstained", f"{units.name(loss)} on the rest", "at most"]
    note = f"On {calibration.basis}."
    if uncertainty.abstention.bound is None:
        columns, rows = columns[:-1], [row[:-1] for row in rows]
    else:
        note += f" Each certificate holds on its own, at {confidence(results.delta)} confidence."
    if uncertainty.error_auroc is not None:
        note += f" The entropy finds the errors with AUROC {uncertainty.error_auroc:.3f}."
    return Table("Abstaining on the least certain (predict --abstain)", columns, rows, note)
