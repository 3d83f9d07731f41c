"""A sweep's answers in plain sentences, and the reasons to doubt them."""

from collections import Counter

from analysis.io.text import counted
from analysis.sweep.facts import Facts, point_of
from analysis.sweep.labels import describe, last_line, method, outcome, span
from analysis.sweep.stored import SIZE
from analysis.wording import LOSS_NAMES, loss_value, number, percent

QUESTIONS = {
    "winner": "Which settings won?",
    "diversity": "Did diversity help?",
    "single": "Does it beat one model?",
    "risk": "How bad can it be?",
}


def verdict(facts: Facts, risk: str) -> dict[str, str]:
    return {
        "winner": _winner(facts),
        "diversity": _diversity(facts),
        "single": _single(facts),
        "risk": risk,
    }


def find_warnings(facts: Facts) -> list[dict[str, str]]:
    found = {}
    statuses = Counter(trial["status"] for trial in facts["trials"])
    if facts["status"] != "finished":
        found["unfinished"] = "The sweep has not finished, so the winner may still change."
    if statuses["failed"]:
        first = next(trial for trial in facts["trials"] if trial["status"] == "failed")
        found["failed"] = (
            f"{counted(statuses['failed'], 'trial')} failed, and a point with a failed seed cannot "
            f"win. {first['trial']}: {last_line(first['error'])}"
        )
    if facts["split"] != "test":
        found["no_test"] = (
            "There is no test split. The comparisons use the validation examples that chose the "
            "winner, and so flatter it."
        )
    if len(facts["seeds"]) == 1:
        found["one_seed"] = (
            "With one seed, the intervals leave out the luck of training. Set sweep.seeds to 3 or "
            "more before you trust a small difference."
        )
    if len(facts["seeds"]) == 2:
        found["two_seeds"] = (
            "Two seeds say little about the luck of training, so the intervals are wide. "
            "Resume with a higher sweep.seeds to narrow them."
        )
    if facts["grouped"]:
        found["grouped"] = "The examples come in groups, so the intervals are too narrow."
    return [{"code": code, "message": message} for code, message in found.items()]


def _winner(facts: Facts) -> str:
    winner, name = point_of(facts, facts["winner"]), LOSS_NAMES[facts["loss"]]
    figures, seeds = winner["figures"], len(facts["seeds"])
    rivals = sum(point["status"] == "finished" for point in facts["points"])
    text = (
        f"{describe(winner['settings'], facts['keys'])} has the lowest validation {name} of "
        f"{counted(rivals, 'finished point')}: {number(figures['validation_loss']['mean'])}"
        f"{f', as the mean of {seeds} seeds' if seeds > 1 else ''}."
    )
    if "test_accuracy" in figures:
        text += (
            f" On test it has {number(figures['test_loss']['mean'])}, and an accuracy of "
            f"{percent(figures['test_accuracy']['mean'])}."
        )
    elif "test_loss" in figures:
        text += f" On test it has {number(figures['test_loss']['mean'])}."
    return text


def _diversity(facts: Facts) -> str:
    if point_of(facts, facts["winner"])["settings"][SIZE] == 1:
        return "The winner is a single network, so there is no diversity to gain from."
    if facts["control"] is None:
        return "Unknown: the control, with the members trained alone, did not finish."
    if facts["best_joint"] is None:
        return (
            "Independent training won on validation, and no jointly trained point with the same "
            "other settings ran to the end."
        )
    joint = point_of(facts, facts["best_joint"])
    changes = joint["against_control"]
    result = outcome(changes["loss"])
    comparison = _comparison(facts, changes, "the same members trained alone")
    if facts["winner"] == facts["control"]:
        name = method(joint["settings"], facts["keys"])
        opening = {"better": "Unclear", "worse": "No", "within noise": "Not measurably"}[result]
        return (
            f"{opening}: independent training won on validation. The best jointly trained "
            f"rival ({name}) {comparison}"
        )
    opening = {"better": "Yes.", "worse": "No.", "within noise": "Not measurably."}[result]
    return f"{opening} The winner {comparison}"


def _single(facts: Facts) -> str:
    if point_of(facts, facts["winner"])["settings"][SIZE] == 1:
        return "The winner is one model."
    changes = facts["against_best_member"]
    opening = {"better": "Yes.", "worse": "No.", "within noise": "Not measurably."}
    comparison = _comparison(facts, changes, "the best single member")
    return f"{opening[outcome(changes['loss'])]} The winner {comparison}"


def _comparison(facts: Facts, changes: Facts, rival: str) -> str:
    def detail(loss: str, change: Facts) -> str:
        amount, result = loss_value(loss, change["mean"], signed=True), outcome(change)
        interval = f" (95% interval {span(loss, change)})" if change["interval"] else ""
        beyond = "" if result == "within noise" else " by more than noise"
        return f"{amount}{interval}, which is {result}{beyond}"

    loss, change = facts["loss"], changes["loss"]
    text = (
        f"has a {facts['split']} {LOSS_NAMES[loss]} of "
        f"{number(change['reference'] + change['mean'])} against {number(change['reference'])} for "
        f"{rival}: a difference of {detail(loss, change)}."
    )
    if "error" in changes:
        text += f" The error rate differs by {detail('zero_one', changes['error'])}."
    return text
