"""The three answers, in a sentence or two each: how bad, why better, and whom to keep."""

import math
from typing import Any

from analysis.bounds.repeats import many_repeats
from analysis.io.text import counted
from analysis.predictions import MIN_FIT_EXAMPLES
from analysis.wording import LOSS_NAMES, confidence, listing, loss_value, number, percent


def verdict(facts: dict[str, Any]) -> dict[str, str]:
    return {"risk": _risk(facts), "gain": _gain(facts), "members": _members(facts)}


def headline(facts: dict[str, Any]) -> str:
    """The accuracy or RMSE of the uniform ensemble."""
    metrics = facts["metrics"]["ensemble"]
    if "rmse" in metrics:
        return f"{facts['split'].capitalize()} RMSE {number(metrics['rmse'])}"
    return f"{facts['split'].capitalize()} accuracy {percent(metrics['accuracy'])}"


def _risk(facts: dict[str, Any]) -> str:
    lead, repeats = facts["lead_certificate"], many_repeats(facts)
    if lead is None:
        sentence = f"No certificate: {facts['certificates_withheld']}"
        if repeats and not facts["certificates"]:  # Withheld for another reason.
            sentence += f" Also, {repeats.in_words()}."
        return sentence
    sure = f"With {confidence(facts['delta'])} confidence"
    examples, new = counted(lead["examples"], "test example"), "new data"
    if repeats:
        examples, new = f"{examples} with such inputs", "new data with unseen inputs"
    if lead["loss"] == "squared":
        low, high = facts["predictors"][lead["predictor"]]["clip"]
        sentence = (
            f"{sure}, the squared loss on {new} is at most {number(lead['bound'])} (RMSE "
            f"{number(math.sqrt(lead['bound']))}) for the plain average of the members, each "
            f"clipped to [{low:g}, {high:g}]. It was {number(lead['observed'])} on {examples}."
        )
    else:
        rule = "majority vote" if facts["kind"] == "votes" else "plain average"
        subject = "the model" if facts["size"] == 1 else f"the members' {rule}"
        sentence = (
            f"{sure}, {subject} errs on at most {percent(lead['bound'])} of {new}. It erred on "
            f"{percent(lead['observed'])} of {examples}."
        )
    if repeats:
        sentence += f" Only unseen inputs are certified, as {repeats.in_words()}."
    elif facts["loss"] == "cross_entropy" and facts["size"] > 1:
        vote = facts["certificates"]["test_set_vote"]["uniform"]
        sentence += f" For their majority vote the bound is {percent(vote)}."
    if lead["constant_loss"] <= lead["bound"]:
        guess = "the mean" if lead["loss"] == "squared" else "the commonest class"
        sentence += (
            f" A constant prediction beats this certificate: always predicting {guess} has "
            f"{LOSS_NAMES[lead['loss']]} {loss_value(lead['loss'], lead['constant_loss'])} on "
            "these examples."
        )
    return sentence


def _gain(facts: dict[str, Any]) -> str:
    if facts["size"] == 1:
        return "There is one member, so there is no diversity to gain from."
    loss = facts["loss"]
    parts, gap = facts["losses"][loss], facts["against_best_member"]
    best = parts["best_member"]
    whole, mean, diversity, single = (
        loss_value(loss, value)
        for value in (parts["ensemble"], parts["member_mean"], parts["diversity"], best["loss"])
    )
    saving = {
        "squared": f", and diversity ({diversity}) is exactly the difference",
        "cross_entropy": (
            f", and diversity accounts for at least {number(parts.get('diversity_tight'))} of the "
            "difference"
        ),
        "zero_one": f", with diversity {diversity}",
    }[loss]
    name = listing([facts["members"][best["index"]]])
    rival = f"its best member ({name}, {LOSS_NAMES[loss]} {single})"
    low, high = gap["interval"] or (-1, 1)
    if high < 0:
        comparison = f"The ensemble beats {rival} by more than noise."
    elif low > 0:
        comparison = f"The ensemble is worse than {rival}: weaker members outweigh the diversity."
    else:
        comparison = f"The ensemble is within noise of {rival}."
    return f"{comparison} Its own is {whole}, against {mean} for the average member{saving}."


def _members(facts: dict[str, Any]) -> str:
    decisions, size, loss = facts["decisions"], facts["size"], facts["loss"]
    if size == 1:
        return "There is nothing to choose among."
    if decisions is None:
        return (
            f"Choosing weights or a subset takes at least {5 * MIN_FIT_EXAMPLES} held-out examples."
        )
    kept = [facts["members"][index] for index in decisions["subset"]["members"]]
    tolerance = f"{100 * decisions['subset']['tolerance']:g}%"
    place = "validation" if decisions["fitted_on"] == "validation" else "a fifth of the examples"
    if len(kept) == size:
        sentences = [
            f"Keep all {size}: no smaller set was clearly within {tolerance} of them on {place}."
        ]
    else:
        dropped = [name for name in facts["members"] if name not in kept]
        fewer = 0 < len(dropped) < len(kept)
        which = f"all but {listing(dropped, 4)}" if fewer else listing(kept, 4)
        sentences = [
            f"{len(kept)} of {size} ({which}) came within {tolerance} of the whole on {place}. "
            f"On other examples that subset {_change(decisions, 'subset', loss)}."
        ]
    learned = "weights" if decisions["temperature"] is None else "weights and a temperature"
    sentences.append(f"Learning {learned} {_change(decisions, 'weighted', loss)}.")
    if forecast := facts["size_curve"]["forecast"]:
        sentences.append(
            f"Growing to {forecast['sizes'][0]} such members should bring the plain ensemble to "
            f"about {loss_value(loss, forecast['loss'][0])}."
        )
    return " ".join(sentences)


def _change(decisions: dict[str, Any], name: str, loss: str) -> str:
    change = decisions["judged"][name]["change"]
    low, high = change["interval"] or (-1, 1)
    amount = loss_value(loss, abs(change["mean"]))
    if low <= 0 <= high:
        return f"changes the {LOSS_NAMES[loss]} by no more than noise"
    return f"{'lowers' if high < 0 else 'raises'} the {LOSS_NAMES[loss]} by {amount}"
