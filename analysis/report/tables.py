"""The tables on the decomposition, the certificates and the members, as plain text."""

from dataclasses import dataclass
from typing import Any

from analysis.io.text import counted, printable
from analysis.report import units
from analysis.schema import Results
from analysis.wording import confidence, is_rate, number, percent

BOUND_NAMES = {
    "test_set_average": "Clopper-Pearson",
    "test_set_vote": "Clopper-Pearson",
    "test_set_cross_entropy": "betting",
    "test_set_hamming": "betting",
    "test_set_squared": "betting",
    "pac_bayes_cross_entropy": "PAC-Bayes",
    "pac_bayes_squared": "PAC-Bayes",
    "first_order": "first order",
    "tandem": "tandem",
    "c_bound": "C-bound",
    "cctnd": "CCTND",
    "split_kl": "split-kl",
    "ccpbb": "CCPBB",
}
METRICS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "hamming_loss": "Hamming loss",
    "exact_match": "exact match",
    "f1": "F1",
    "micro_f1": "micro F1",
    "roc_auc": "ROC AUC",
    "average_precision": "AP",
    "r2": "R2",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "rmse": "RMSE",
    "mae": "MAE",
}
_IN_PERCENT = ("accuracy", "balanced_accuracy", "hamming_loss", "exact_match", "f1", "micro_f1")


@dataclass(frozen=True)
class Table:
    """Cells are plain text. The first `text_columns` columns hold words, the others numbers."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1


def decomposition(results: Results) -> Table:
    groups = {"": results.losses}
    if "given" in results.losses_at:
        groups[", your weights"] = results.losses_at["given"]
    rows = []
    for suffix, losses in groups.items():
        for loss, parts in losses.items():
            values = parts.ensemble, parts.member_mean, parts.diversity, capped(loss, parts.bound)
            rows.append([_loss_name(loss) + suffix, *(units.text(loss, each) for each in values)])
            if parts.diversity_tight is not None:
                tight = [number(parts.diversity_tight), number(parts.bound_tight)]
                rows.append(["  with the tight term", "", "", *tight])
    examples = counted(results.examples, f"{results.split} example")
    error = results.task.error_loss
    times = f", times 4 and at most 100% for the {units.name(error)}" if is_rate(error) else ""
    members = counted(results.size, "member")
    if any(origin.weight is not None for origin in results.origins):
        members += " at their fitted weights"
    return Table(
        f"Decomposition: {members} on {examples}",
        ["loss", "ensemble", "mean member", "diversity", "upper limit"],
        rows,
        f"Upper limit = mean member - diversity{times}.{_roots(results)} It explains these "
        "examples, and promises nothing for new ones.",
    )


def covariance(results: Results) -> Table | None:
    if results.size == 1:
        return None
    rows = []
    for loss, parts in results.losses.items():
        values = parts.total_variance, parts.mean_covariance, parts.diversity
        rows.append([_loss_name(loss), *(units.text(loss, value) for value in values)])
    note = f"Diversity = total variance - mean covariance between members.{_roots(results)}"
    return Table(
        "Diversity as covariance", ["loss", "variance", "covariance", "diversity"], rows, note
    )


def training_expression(results: Results) -> Table | None:
    train = results.train
    if train is None or train.pac_bayes_expression is None:
        return None
    expression = train.pac_bayes_expression
    rows = []
    for loss, parts in train.losses.items():
        values = [parts.member_mean, parts.diversity, expression.complexity]
        values.append(capped(loss, expression.values[loss]))
        rows.append([units.name(loss), *(units.text(loss, value) for value in values)])
    return Table(
        "The paper's PAC-Bayes expression on train: no guarantee",
        ["loss", "mean member", "diversity", "2KL/n stand-in", "expression"],
        rows,
        "The L2 penalty stands in for a KL term that is infinite for trained networks, so the "
        "loss on new data can be higher than this."
        + (" Each figure is a square root." if results.point_loss == "squared" else ""),
    )


def repeats_caveat(results: Results) -> str | None:
    if not (repeats := results.certificates.many_repeats):
        return None
    return (
        f"{repeats.in_words()}. If they are copies, only a certificate on unseen inputs holds "
        "for new data, and the others are too low."
    )


def direct_certificates(results: Results) -> Table | None:
    rows = [
        [
            units.name(each.loss),
            each.covers,
            f"{each.examples:,}",
            units.text(each.loss, each.observed),
            units.text(each.loss, each.bound),
        ]
        for each in results.certificates.details
        if each.is_direct
    ]
    if not rows:
        return None
    best = results.certificates.best
    note = repeats_caveat(results) or ""
    if best and not note:
        note = (
            "They hold if the examples are independent draws that neither trained nor chose the "
            f"members. The best of all {best.chosen_among} on the {units.name(best.loss)}, after "
            f"the union bound, is {units.text(best.loss, best.bound)} ({best.covers})."
        )
    return Table(
        f"Certificates on test, each at {confidence(results.delta)} confidence",
        ["loss", "predictor", "examples", "observed", "at most"],
        rows,
        note,
        text_columns=2,
    )


def pac_bayes_certificates(results: Results) -> Table | None:
    rows, headings = [], {"uniform": "equal", "optimized": "best", "given": "your"}
    variants: list[str] = []
    for each in results.certificates.details:
        if each.variant == "uniform" and not each.is_direct:
            bounds = results.certificates.bounds[each.name]
            variants = list(bounds)
            values = [units.text(each.loss, bound) for bound in bounds.values()]
            predictor = each.covers.replace(", equal weights", "")
            rows.append([BOUND_NAMES[each.name], units.name(each.loss), predictor, *values])
    if not rows:
        return None
    return Table(
        f"PAC-Bayes certificates on test, each at {confidence(results.delta)} confidence",
        ["bound", "loss", "predictor", *(f"{headings[variant]} weights" for variant in variants)],
        rows,
        repeats_caveat(results)
        or "Looser, but valid for all weights at once, so weights may be chosen on these examples.",
        text_columns=3,
    )


def decisions(results: Results) -> Table | None:
    decided, loss = results.decisions, results.loss
    if decided is None:
        return None
    shown = results.task.key_metrics[0], "nll"
    keys = [key for key in shown if key in decided.judged["uniform"].metrics]
    rows = []
    for name, evaluated in decided.judged.items():
        predictor, change = results.predictors[name], evaluated.change
        label = name
        if name == "subset":
            label += f" of {len(decided.subset.members)}"
        if predictor.temperature != 1:
            label += f", T={predictor.temperature:.2f}"
        difference = "" if name == "uniform" else units.difference_text(loss, change)
        rows.append([label, *(metric_text(key, evaluated.metrics) for key in keys), difference])
    return Table(
        f"Decisions, evaluated on {counted(decided.judged_examples, 'held-out example')}",
        ["predictor", *(METRICS[key] for key in keys), "change"],
        rows,
        f"Fitted on {decided.fitted_examples:,} other examples ({results.fitted_on}). The change "
        f"is in {units.name(loss)}, with its 95% interval.",
    )


def members(results: Results) -> Table:
    metrics, decided, loss = results.metrics, results.decisions, results.loss
    keys = [key for key in METRICS if key in metrics.members[0]]
    columns = ["member", *(METRICS[key] for key in keys)]
    rows = [
        [printable(name, 40), *(metric_text(key, each) for key in keys)]
        for name, each in zip(results.members, metrics.members, strict=True)
    ]
    notes = []
    if results.leave_one_out is not None:
        columns.append("adds")
        notes.append(f"Adds: how much the {units.name(loss)} rises without the member.")
        if results.default_predictor != "uniform":
            notes.append("That is at equal weights.")
        for row, rise in zip(rows, results.leave_one_out, strict=True):
            row.append(units.change_text(loss, rise, results.main.ensemble))
        if decided is not None:
            columns += ["weight", "subset"]
            for index, row in enumerate(rows):
                kept = index in decided.subset.members
                row += [f"{decided.weights[index]:.3f}", "yes" if kept else ""]
        notes.append(results.task.disagreement_text(metrics.ensemble["disagreement"]))
    if split := metrics.uncertainty:
        unit = results.task.spread_unit
        parts = (
            f"{units.text(results.point_loss, split[k])} {k}" for k in ("aleatoric", "epistemic")
        )
        notes.append(f"Uncertainty ({unit}): {', '.join(parts)}.")
    whole = ["ensemble", *(metric_text(key, metrics.ensemble) for key in keys)]
    rows.append(whole + [""] * (len(columns) - len(whole)))
    return Table("Members", columns, rows, " ".join(notes))


def capped(loss: str, limit: float) -> float:
    """No error rate exceeds 100%, whatever a formula gives."""
    return min(limit, 1.0) if is_rate(loss) else limit


def metric_text(key: str, metrics: dict[str, Any]) -> str:
    if key == "r2" and abs(metrics.get(key, 10)) < 10:
        return f"{metrics[key]:z.4f}"
    return (percent if key in _IN_PERCENT else number)(metrics.get(key))


def _loss_name(loss: str) -> str:
    return f"{units.name(loss)} of the vote" if is_rate(loss) else units.name(loss)


def _roots(results: Results) -> str:
    if results.point_loss != "squared":
        return ""
    return " For RMSE, that holds for the squares of these figures."
