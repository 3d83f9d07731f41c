"""The analysis as tables of plain text, for the terminal, the notebook and the report alike."""

from dataclasses import dataclass
from typing import Any

from analysis.io.text import counted, printable
from analysis.report import units
from analysis.schema import Results
from analysis.wording import LOSS_NAMES, confidence, loss_change, loss_value, number, percent

BOUND_NAMES = {
    "test_set_average": "Clopper-Pearson",
    "test_set_vote": "Clopper-Pearson",
    "test_set_cross_entropy": "betting",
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
_BASELINES = {
    "constant": "the constant prediction",
    "linear": "a linear model",
    "boosting": "gradient boosting",
}
_METRICS = {
    "accuracy": "accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "rmse": "RMSE",
    "mae": "MAE",
}


@dataclass(frozen=True)
class Table:
    """Cells are plain text. The first `text_columns` columns hold words, the others numbers."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1


def baseline_name(name: str) -> str:
    return _BASELINES.get(name) or printable(name, 40)


def baselines(results: Results) -> Table | None:
    if not results.baselines:
        return None
    loss, own = results.point_loss, results.metrics.ensemble
    keys = [key for key in _METRICS if key in own and (key, results.loss) != ("nll", "nll")]
    rows = [["ensemble", *(_metric(key, own) for key in keys), ""]]
    for name, each in results.baselines.items():
        cells = [_metric(key, each.metrics) for key in keys]
        rows.append([baseline_name(name), *cells, units.difference_text(loss, each.difference)])
    return Table(
        f"Against the baselines, on {counted(results.examples, 'test example')}",
        ["model", *(_METRICS[key] for key in keys), "difference (95%)"],
        rows,
        f"Difference: the ensemble's {units.name(loss)} minus the baseline's.",
    )


def decomposition(results: Results) -> Table:
    groups = {"": results.losses}
    if "given" in results.losses_at:
        groups[", your weights"] = results.losses_at["given"]
    rows = []
    for suffix, losses in groups.items():
        for loss, parts in losses.items():
            values = parts.ensemble, parts.member_mean, parts.diversity, parts.bound
            rows.append([_loss_name(loss) + suffix, *(loss_value(loss, each) for each in values)])
            if parts.diversity_tight is not None:
                tight = [number(parts.diversity_tight), number(parts.bound_tight)]
                rows.append(["  with the tight term", "", "", *tight])
    examples = counted(results.examples, f"{results.split} example")
    times = ", times 4 for the error rate" if "zero_one" in results.losses else ""
    return Table(
        f"{counted(results.size, 'member')} on {examples}",
        ["loss", "ensemble", "mean member", "diversity", "bound"],
        rows,
        f"Bound = mean member loss - diversity{times}. It holds on these examples, not new ones.",
    )


def against_best_member(results: Results) -> Table | None:
    if results.size == 1:
        return None
    rows = []
    for loss, parts in results.losses.items():
        needed = parts.member_mean - parts.members.min() / parts.alpha
        values = [parts.total_variance, parts.mean_covariance, parts.diversity, needed]
        wins = ["yes" if parts.beats_best(each) else "no" for each in (parts.bound, parts.ensemble)]
        rows.append([_loss_name(loss), *(loss_value(loss, value) for value in values), *wins])
    return Table(
        "Is there enough diversity to beat the best member?",
        ["loss", "variance", "covariance", "diversity", "needed", "enough", "beats it"],
        rows,
        "Diversity = total variance - mean covariance between members. More than is needed "
        "proves a win on these examples; the ensemble can also win with less.",
    )


def training_expression(results: Results) -> Table | None:
    train = results.train
    if train is None or train.pac_bayes_expression is None:
        return None
    expression = train.pac_bayes_expression
    rows = []
    for loss, parts in train.losses.items():
        values = [parts.member_mean, parts.diversity, expression.complexity]
        values.append(expression.values[loss])
        rows.append([LOSS_NAMES[loss], *(loss_value(loss, value) for value in values)])
    return Table(
        "The paper's PAC-Bayes expression on train: no guarantee",
        ["loss", "mean member", "diversity", "2KL/n stand-in", "expression"],
        rows,
        "The L2 penalty stands in for a KL term that is infinite for trained networks, so the "
        "loss on new data can be higher than this.",
    )


def repeats_caveat(results: Results) -> str | None:
    if not (repeats := results.certificates.many_repeats):
        return None
    return (
        f"{repeats.in_words()}. If they are copies, only a bound on unseen inputs holds for new "
        "data, and the others are too low."
    )


def direct_certificates(results: Results) -> Table | None:
    rows = [
        [
            LOSS_NAMES[each.loss],
            each.covers,
            f"{each.examples:,}",
            loss_value(each.loss, each.observed),
            loss_value(each.loss, each.bound),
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
            f"members. The best of all {best.chosen_among} on the {LOSS_NAMES[best.loss]}, after "
            f"the union bound, is {loss_value(best.loss, best.bound)} ({best.covers})."
        )
    return Table(
        f"Direct certificates on test, each at {confidence(results.delta)} confidence",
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
            values = [loss_value(each.loss, bound) for bound in bounds.values()]
            predictor = each.covers.replace(", equal weights", "")
            rows.append([BOUND_NAMES[each.name], LOSS_NAMES[each.loss], predictor, *values])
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
    score = "rmse" if results.task == "regression" else "accuracy"
    rows = []
    for name, evaluated in decided.judged.items():
        predictor, change = results.predictors[name], evaluated.change
        label = name
        if name == "subset":
            label += f" of {len(decided.subset.members)}"
        if predictor.temperature != 1:
            label += f", T={predictor.temperature:.2f}"
        difference = "" if name == "uniform" else loss_change(loss, change.mean, evaluated.loss)
        if difference and change.interval:
            margin = change.interval[1] - change.mean
            difference += (
                f" \N{PLUS-MINUS SIGN} {loss_change(loss, margin, evaluated.loss).lstrip('+')}"
            )
        rows.append(
            [label, _metric(score, evaluated.metrics), loss_value(loss, evaluated.loss), difference]
        )
    return Table(
        f"Decisions, evaluated on {counted(decided.judged_examples, 'held-out example')}",
        ["predictor", _METRICS[score], LOSS_NAMES[loss], "change (95%)"],
        rows,
        f"Fitted on {decided.fitted_examples:,} other examples ({results.fitted_on}).",
    )


def members(results: Results) -> Table:
    metrics, decided, loss = results.metrics, results.decisions, results.loss
    keys = [key for key in _METRICS if key in metrics.ensemble]
    columns = ["member", *(_METRICS[key] for key in keys)]
    rows = [
        [printable(name, 40), *(_metric(key, each) for key in keys)]
        for name, each in zip(results.members, metrics.members, strict=True)
    ]
    notes = []
    if results.leave_one_out is not None:
        columns.append("adds")
        notes.append(f"Adds: how much the {LOSS_NAMES[loss]} rises without the member.")
        for row, rise in zip(rows, results.leave_one_out, strict=True):
            row.append(loss_change(loss, rise, results.main.ensemble))
        if decided is not None:
            columns += ["weight", "subset"]
            for index, row in enumerate(rows):
                kept = index in decided.subset.members
                row += [f"{decided.weights[index]:.3f}", "yes" if kept else ""]
        apart = metrics.ensemble["disagreement"]
        notes.append(
            f"Two members typically differ by {number(apart)}."
            if results.task == "regression"
            else f"Two members disagree on {percent(apart)} of the examples."
        )
    if split := metrics.uncertainty:
        notes.append(
            f"Uncertainty ({'variance' if results.task == 'regression' else 'nats'}): "
            f"{number(split['aleatoric'])} aleatoric, {number(split['epistemic'])} epistemic."
        )
    whole = ["ensemble", *(_metric(key, metrics.ensemble) for key in keys)]
    rows.append(whole + [""] * (len(columns) - len(whole)))
    return Table("Members", columns, rows, " ".join(notes))


def targets(results: Results) -> Table | None:
    errors = results.metrics.ensemble.get("rmse_per_target", [])
    if len(errors) < 2:
        return None
    rows = [[printable(n, 40), number(e)] for n, e in zip(results.names, errors, strict=True)]
    note = "Other figures average the squared loss over the targets, each in its own units."
    return Table("Targets", ["target", "RMSE"], rows, note)


def every_table(results: Results) -> dict[str, Table]:
    """The tables that apply, in reading order."""
    makers = (
        baselines,
        decomposition,
        targets,
        against_best_member,
        direct_certificates,
        pac_bayes_certificates,
        members,
        decisions,
        training_expression,
    )
    return {make.__name__: table for make in makers if (table := make(results))}


def _loss_name(loss: str) -> str:
    return "error rate of the vote" if loss == "zero_one" else LOSS_NAMES[loss]


def _metric(key: str, metrics: dict[str, Any]) -> str:
    return percent(metrics[key]) if key == "accuracy" else number(metrics[key])
