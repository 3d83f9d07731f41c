"""A sweep's answers in plain sentences, and its warnings."""

from collections import Counter

from analysis.comparison import Comparison
from analysis.intervals import Difference
from analysis.io.text import counted
from analysis.sweep.labels import describe, last_line, method
from analysis.sweep.results import SweepResults
from analysis.sweep.stored import SIZE
from analysis.sweep.tables import outcome, span
from analysis.wording import LOSS_NAMES, loss_value, number, percent

QUESTIONS = {
    "winner": "Which settings won?",
    "diversity": "Did diversity help?",
    "single": "Does it beat one model?",
    "risk": "How bad can it be?",
    "ensemble": "Does an ensemble of trials beat it?",
}
_ANSWERS = {"better": "Yes.", "worse": "No.", "within noise": "Not measurably."}


def verdict(results: SweepResults, risk: str) -> dict[str, str]:
    return {
        "winner": _winner(results),
        "diversity": _diversity(results),
        "single": _single(results),
        "risk": risk,
        "ensemble": _ensemble(results),
    }


def find_warnings(results: SweepResults) -> list[dict[str, str]]:
    found = {}
    statuses = Counter(trial["status"] for trial in results.trials)
    if results.status != "finished":
        found["unfinished"] = "The sweep has not finished, so the winner may still change."
    if statuses["failed"]:
        first = next(trial for trial in results.trials if trial["status"] == "failed")
        found["failed"] = (
            f"{counted(statuses['failed'], 'trial')} failed, and a point with a failed seed cannot "
            f"win. {first['trial']}: {last_line(first['error'])}"
        )
    if results.split != "test":
        found["no_test"] = (
            "There is no test split. The comparisons use the validation examples that chose the "
            "winner, and so flatter it."
        )
    if len(results.seeds) == 1:
        found["one_seed"] = (
            "With one seed, the intervals leave out seed variance. Set sweep.seeds to 3 or "
            "more before you trust a small difference."
        )
    if len(results.seeds) == 2:
        found["two_seeds"] = (
            "Two seeds say little about seed variance, so the intervals are wide. "
            "Resume with a higher sweep.seeds to narrow them."
        )
    if results.weighted:
        found["weighted"] = (
            "Losses and accuracies are weighted as in training. The certificate counts every "
            "example once."
        )
    if results.grouped:
        found["grouped"] = "The examples come in groups, so the intervals are too narrow."
    return [{"code": code, "message": message} for code, message in found.items()]


def _winner(results: SweepResults) -> str:
    winner, name = results.point(results.winner), LOSS_NAMES[results.loss]
    figures, seeds = winner.figures, len(results.seeds)
    finished = sum(point.status == "finished" for point in results.points)
    text = (
        f"{describe(winner.settings, results.keys)} has the lowest validation {name} of "
        f"{counted(finished, 'finished point')}: {number(figures['validation_loss'].mean)}"
        f"{f', as the mean of {seeds} seeds' if seeds > 1 else ''}."
    )
    if "test_loss" in figures:
        text += f" On test it has {number(figures['test_loss'].mean)}"
        for rate, key in results.rates.items():
            article = "an" if rate == "accuracy" else "a"
            text += f", and {article} {rate} of {percent(figures[key].mean)}"
        text += "."
    return text


def _diversity(results: SweepResults) -> str:
    if results.point(results.winner).settings[SIZE] == 1:
        return "The winner is a single network, so there is no diversity to gain from."
    if results.control is None:
        return "Unknown: the control, with the members trained alone, did not finish."
    if results.best_joint is None:
        return (
            "Independent training won on validation, and no jointly trained point with the same "
            "other settings ran to the end."
        )
    joint = results.point(results.best_joint)
    changes = joint.against_control
    assert changes is not None
    result = outcome(changes["loss"])
    comparison = _comparison(results, changes, "the same members trained alone")
    if results.winner == results.control:
        name = method(joint.settings, results.keys)
        opening = {"better": "Unclear", "worse": "No", "within noise": "Not measurably"}[result]
        return (
            f"{opening}: independent training won on validation. The best jointly trained "
            f"point ({name}) {comparison}"
        )
    return f"{_ANSWERS[result]} The winner {comparison}"


def _single(results: SweepResults) -> str:
    if results.point(results.winner).settings[SIZE] == 1:
        return "The winner is one model."
    changes = results.against_best_member
    comparison = _comparison(results, changes, "the best single member", results.member_loss)
    return f"{_ANSWERS[outcome(changes['loss'])]} The winner {comparison}"


def _ensemble(results: SweepResults) -> str:
    found = results.ensemble
    trained = sum(trial["status"] in ("finished", "stopped") for trial in results.trials)
    left_out = ""
    if others := trained - found.candidates:
        left_out = (
            f" It leaves out {counted(others, 'trial')} with other preprocessing or no model."
        )
    if results.loss == "own":
        return "Not tried: trials are joined on their stored predictions, without your own loss."
    if len(found.trials) == 1:
        return f"No: adding a trial to {results.best_trial} did not help on validation.{left_out}"
    answer = _ANSWERS[outcome(found.against_winner["loss"])]
    comparison = _comparison(results, found.against_winner, f"the winner's {results.best_trial}")
    return (
        f"{answer if results.split == 'test' else 'Unknown without a test split.'} The ensemble of "
        f"{len(found.trials)} trials ({found.size} members), chosen on validation, "
        f"{comparison}{left_out}"
    )


def _comparison(
    results: SweepResults, changes: Comparison, baseline: str, loss: str | None = None
) -> str:
    def detail(loss: str, change: Difference) -> str:
        amount, result = loss_value(loss, change.mean, signed=True), outcome(change)
        interval = f" (95% interval {span(loss, change)})" if change.interval else ""
        beyond = "" if result == "within noise" else " by more than noise"
        return f"{amount}{interval}, which is {result}{beyond}"

    loss, change = loss or results.loss, changes["loss"]
    text = (
        f"has a {results.split} {LOSS_NAMES[loss]} of "
        f"{number(change.reference + change.mean)} against {number(change.reference)} for "
        f"{baseline}: a difference of {detail(loss, change)}."
    )
    if "error" in changes:
        error = results.error_loss
        text += f" The {LOSS_NAMES[error]} differs by {detail(error, changes['error'])}."
    return text
