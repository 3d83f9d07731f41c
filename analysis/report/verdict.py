"""The conclusions in a sentence or two each, from the practical to the explanatory."""

import math

from analysis.intervals import Difference
from analysis.io.text import counted, listed, printable, quoted
from analysis.posthoc.threshold import Threshold
from analysis.predictions import MIN_FIT_EXAMPLES
from analysis.report import units
from analysis.report.drift import drift_verdict
from analysis.report.runs import runs_verdict, union_verdict
from analysis.report.segments import segments_verdict
from analysis.report.task_tables import baseline_name, costs_text, mean_cost_text
from analysis.report.trees import trees_verdict
from analysis.report.weighted import weighted_verdict
from analysis.schema import Results
from analysis.uncertainty.calibration import Abstention, Calibration
from analysis.uncertainty.ranks import examples_needed
from analysis.wording import confidence, number, percent


def verdict(results: Results) -> dict[str, str]:
    sentences = {
        "runs": runs_verdict(results),
        "union": union_verdict(results),
        "drift": drift_verdict(results),
        "baselines": _baselines(results),
        "segments": segments_verdict(results),
        "weights": weighted_verdict(results),
        "risk": _risk(results),
        "threshold": _threshold(results) or _label_thresholds(results),
        "coverage": _coverage(results),
        "abstention": _abstention(results),
        "trees": trees_verdict(results),
        "gain": _gain(results),
        "members": _members(results),
    }
    return {key: sentence for key, sentence in sentences.items() if sentence}


def _baselines(results: Results) -> str | None:
    if not results.baselines:
        return None
    loss = results.point_loss
    # A baseline that wins beyond noise is named, even if a noisier one has a lower loss.
    name, best = min(results.baselines.items(), key=lambda x: (x[1].difference.sign < 1, x[1].loss))
    name = baseline_name(name)
    own, other = (units.text(loss, each) for each in (results.losses[loss].ensemble, best.loss))
    figures = f"{units.name(loss)} {own} against {other}"
    handicaps = [
        f"{baseline_name(key)} {each.handicap}"
        for key, each in results.baselines.items()
        if each.handicap
    ]
    relation = "beats" if best.difference.sign < 0 else "is within noise of"
    if best.difference.sign > 0:
        sentence = (
            f"{name[0].upper()}{name[1:]} beats the ensemble by more than noise: "
            f"{units.name(loss)} {other} against {own}."
        )
    elif not handicaps:
        sentence = f"The ensemble {relation} the best baseline, {name}: {figures}."
    elif best.handicap or best is not results.baselines.get("boosting"):
        sentence = f"The ensemble has {figures} for {name}, which is no fair comparison."
    else:
        sentence = f"The ensemble {relation} {name}: {figures}."
    if handicaps:
        sentence += f" Of the baselines, {', and '.join(handicaps)}."
    return sentence


def _risk(results: Results) -> str:
    lead, repeats = results.certificates.lead, results.certificates.many_repeats
    if lead is None:
        sentence = f"No certificate: {results.certificates.withheld}"
        if repeats and not results.certificates.bounds:  # Withheld for another reason.
            sentence += f" Also, {repeats.in_words()}."
        return sentence
    sure = f"With {confidence(results.delta)} confidence"
    examples, new = counted(lead.examples, "test example"), "new data"
    if repeats:
        examples, new = f"{examples} with such inputs", "new data with unseen inputs"
    average = "plain average" if results.default_predictor == "uniform" else "weighted average"
    if lead.loss == "squared":
        low, high = results.predictors[lead.predictor].clip or (-math.inf, math.inf)
        sentence = (
            f"{sure}, the RMSE on {new} is at most {units.text(lead.loss, lead.bound)} for the "
            f"{average} of the members, each clipped to [{low:g}, {high:g}]. It was "
            f"{units.text(lead.loss, lead.observed)} on {examples}."
        )
    else:
        rule = "majority vote" if results.kind == "votes" else average
        subject = "the model" if results.size == 1 else f"the members' {rule}"
        of = "of the labels of" if lead.loss == "hamming" else "of"
        sentence = (
            f"{sure}, {subject} errs on at most {percent(lead.bound)} {of} {new}. It erred on "
            f"{percent(lead.observed)} {of} {examples}."
        )
    if repeats:
        sentence += f" Only unseen inputs are certified, as {repeats.in_words()}."
    elif "vote" in results.task.rules[1:] and results.size > 1:
        vote = results.certificates.bounds["test_set_vote"]["uniform"]
        sentence += f" For their majority vote the bound is {percent(vote)}."
    if lead.constant_loss <= lead.bound:
        guess = results.task.constant_guess
        sentence += (
            f" A constant prediction beats this certificate: always predicting {guess} has "
            f"{units.name(lead.loss)} {units.text(lead.loss, lead.constant_loss)} on "
            "these examples."
        )
    if results.certificates.assumes:
        assumed = ", and that ".join(map(printable, results.certificates.assumes))
        sentence += f" The certificate assumes that {assumed}."
    return sentence


def _threshold(results: Results) -> str | None:
    found = results.threshold
    if found is None:
        return None
    precision, recall = found.precision, found.recall
    sentence = (
        f"Predicting {quoted(found.positive)} from probability {found.value:.3g} up was best for "
        f"{_goal(found)} on {results.fitted_on}. On other examples "
        f"its precision is {percent(precision.observed)} and its recall {percent(recall.observed)}"
    )
    if recall.at_least is not None:
        sentence += f"; certified are {percent(precision.at_least)} and {percent(recall.at_least)}"
    if found.costs:
        sentence += f". There, {mean_cost_text(found)}"
    return f"{sentence}."


def _label_thresholds(results: Results) -> str | None:
    found = results.label_thresholds
    if found is None:
        return None
    return (
        f"Each label has the threshold that was best for {_goal(found.labels[0])} on "
        f"{results.fitted_on}. On other examples they give a mean F1 of "
        f"{percent(found.metrics.get('f1'))} and a Hamming loss of "
        f"{percent(found.metrics['hamming_loss'])}."
    )


def _goal(found: Threshold) -> str:
    if found.costs:
        return costs_text(found)
    return "F1" if found.metric == "f1" else found.metric.replace("_", " ")


def _coverage(results: Results) -> str | None:
    calibration, uncertainty = results.calibration, results.uncertainty
    if calibration is None or uncertainty is None or results.split != "test":
        return None
    level, task, basis = uncertainty.level, results.task, calibration.coverage_basis
    what = f"{100 * level:g}% {task.regions}"
    if calibration.covering_examples < (needed := examples_needed(level)):
        return f"No {what}: they need {needed:,} examples, and there are {basis}."
    sentence = f"{what} are calibrated on {basis}, too few to measure them as well."
    for each in uncertainty.coverage:
        if each.level == level:
            again = "Calibrated again on these examples, " if results.drift else ""
            covered = task.coverage_text(percent(each.observed), basis)
            sentence = f"{again}{what} covered {covered}, and {task.size_text(each.size)}."
    if reason := calibration.why_out_of_reach(level):
        sentence += f" That level is out of reach: {reason}"
    if calibration.no_guarantee:
        sentence += f" That is not guaranteed for new data, as {calibration.no_guarantee}"
    return sentence


def _abstention(results: Results) -> str | None:
    calibration, uncertainty = results.calibration, results.uncertainty
    if calibration is None or uncertainty is None or uncertainty.abstention is None:
        return None
    asked = uncertainty.abstention
    return (
        f"Abstaining on about the least certain {100 * asked.fraction:g}% leaves "
        f"{asked.accepted:,} of {calibration.basis}. {on_accepted_inputs(asked, calibration)}"
    )


def on_accepted_inputs(abstention: Abstention, calibration: Calibration) -> str:
    loss = calibration.scorer.task.error_loss
    if abstention.observed is None:
        return f"No {calibration.split} example was accepted."
    sentence = (
        f"The {units.name(loss)} on accepted {calibration.split} examples was "
        f"{units.text(loss, abstention.observed)}"
    )
    if abstention.bound is None:
        return f"{sentence}."
    return (
        f"{sentence}; on accepted new {'unseen ' * calibration.unseen_only}inputs it is at most "
        f"{units.text(loss, abstention.bound)}, with {confidence(1 - calibration.confidence)} "
        "confidence."
    )


def _gain(results: Results) -> str:
    if results.size == 1:
        return "There is one member, so there is no diversity to gain from."
    loss = results.loss
    parts, gap = results.main, results.against_best_member
    whole, mean, diversity, single = (
        units.text(loss, value)
        for value in (parts.ensemble, parts.member_mean, parts.diversity, parts.members.min())
    )
    tight = number(parts.diversity_tight)
    saving = {
        "squared": f": averaging removes the members' spread of {diversity} around their mean",
        "zero_one": f", with diversity {diversity}",
    }.get(loss, f", and diversity accounts for at least {tight} of the difference")
    name = printable(results.members[parts.best], 40)
    best = f"its best member ({name}, {units.name(loss)} {single})"
    if gap.sign < 0:
        comparison = f"The ensemble beats {best} by more than noise."
    elif gap.sign > 0:
        comparison = f"The ensemble is worse than {best}: weaker members outweigh the diversity."
    else:
        comparison = f"The ensemble is within noise of {best}."
    return f"{comparison} Its own is {whole}, against {mean} for the average member{saving}."


def _members(results: Results) -> str:
    decisions, size, loss = results.decisions, results.size, results.loss
    if size == 1:
        return "There is nothing to choose among."
    if decisions is None:
        return (
            f"Choosing weights or a subset takes at least {5 * MIN_FIT_EXAMPLES} held-out examples."
        )
    if results.default_predictor == "weighted":
        change = _change(decisions.judged["weighted"].change, loss)
        return f"The weights were fitted on validation. Against equal weights, that {change}."
    kept = [results.members[index] for index in decisions.subset.members]
    tolerance = f"{100 * decisions.subset.tolerance:g}%"
    if loss == "nll":
        tolerance = f"{decisions.subset.tolerance:g} nats"
    elif loss == "squared":
        tolerance = f"{100 * (math.sqrt(1 + decisions.subset.tolerance) - 1):.2g}%"
    place = results.fitted_on
    if len(kept) == size:
        sentences = [
            f"Keep all {size}: no smaller set was clearly within {tolerance} of them on {place}."
        ]
    else:
        dropped = [name for name in results.members if name not in kept]
        fewer = 0 < len(dropped) < len(kept)
        which = f"all but {listed(dropped, 4)}" if fewer else listed(kept, 4)
        sentences = [
            f"{len(kept)} of {size} ({which}) came within {tolerance} of the whole on {place}. "
            f"On other examples that subset {_change(decisions.judged['subset'].change, loss)}."
        ]
    learned = "weights" if decisions.temperature is None else "weights and a temperature"
    sentences.append(f"Learning {learned} {_change(decisions.judged['weighted'].change, loss)}.")
    if forecast := results.size_curve.forecast:
        sentences.append(
            f"Growing to {forecast.sizes[0]} such members should bring the plain ensemble to "
            f"about {units.text(loss, forecast.loss[0])}."
        )
    return " ".join(sentences)


def _change(change: Difference, loss: str) -> str:
    amount = units.change_text(loss, change.mean, change.reference).lstrip("+-")
    if change.sign == 0:
        return f"changes the {units.name(loss)} by no more than noise"
    return f"{'lowers' if change.sign < 0 else 'raises'} the {units.name(loss)} by {amount}"
