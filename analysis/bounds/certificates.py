"""Decides which bound may be claimed for which predictor on which examples, and issues it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from analysis.bounds.direct import betting_bound, clopper_pearson
from analysis.bounds.kl import MIN_EXAMPLES
from analysis.bounds.majority_vote import VOTE_BOUNDS, JointErrors, optimal_weights, vote_bound
from analysis.bounds.paper import PairLosses
from analysis.combining import floored
from analysis.options import Options
from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.provenance import Provenance, Repeats, unseen_rows
from analysis.scores import Scores
from analysis.tasks.base import Outcome
from analysis.tasks.distributions import ZERO_PROBABILITY
from analysis.wording import is_rate

UNSEEN = "test_set_unseen"
_WEIGHTS_IN_WORDS = {
    "uniform": "equal weights",
    "weighted": "learned weights",
    "calibrated": "equal weights",
    "subset": "chosen subset",
    "optimized": "weights that minimise the bound",
    "given": "your weights",
    "threshold": "fitted thresholds",
}


@dataclass(frozen=True, eq=False)
class Claim:
    """A certificate waiting for its predictor's losses.

    Attributes:
        examples: Positions of the examples it rests on; None for all.
        bound: Takes the predictor's losses on those examples, and delta.
    """

    name: str
    variant: str
    loss: str
    predictor_name: str
    predictor: Predictor
    bound: Callable[[np.ndarray, float], float]
    examples: np.ndarray | None = None


@dataclass(frozen=True)
class Certificate:
    """An upper bound on one predictor's expected loss.

    Attributes:
        name: `test_set_average` and `test_set_vote` bound the error of the mean probability's top
            class and of the vote, by Clopper-Pearson. `test_set_cross_entropy` and
            `test_set_squared` bound the floored or clipped average, by betting, and so does
            `test_set_hamming` for an example's share of wrong labels. `test_set_unseen`
            is a direct bound on unseen inputs. `first_order`, `tandem`, `c_bound`, `cctnd`,
            `split_kl` and `ccpbb` are PAC-Bayes bounds on the vote. `pac_bayes_cross_entropy` and
            `pac_bayes_squared` are the paper's theorem, with the plain diversity.
        variant: Whose weights. `optimized` ones are a local minimum of the bound.
        predictor: The name with which `predict --predictor` runs exactly what was certified.
        observed, constant_loss: Its loss on those examples, and the best constant prediction's.
        bound: It holds on its own.
        simultaneous_bound: At delta / J, to choose among the J certificates of a loss.
    """

    name: str
    variant: str
    loss: str
    predictor: str
    covers: str
    data: str
    examples: int
    confidence: float
    observed: float
    constant_loss: float
    bound: float
    simultaneous_bound: float
    chosen_among: int | None = None

    @property
    def is_direct(self) -> bool:
        return self.name.startswith("test_set")


@dataclass(frozen=True)
class Certificates:
    """All that were issued, the `lead` fixed beforehand, and the `best` after the union bound."""

    details: list[Certificate]
    lead: Certificate | None
    best: Certificate | None
    withheld: str | None
    repeats: Repeats | None
    assumes: list[str]

    @property
    def many_repeats(self) -> Repeats | None:
        """The repeats, if they are too many to certify all test rows alike."""
        return self.repeats if self.repeats is not None and self.repeats.are_many else None

    @property
    def bounds(self) -> dict[str, dict[str, float]]:
        """By name and variant."""
        values: dict[str, dict[str, float]] = {}
        for each in self.details:
            values.setdefault(each.name, {})[each.variant] = each.bound
        return values

    def to_dict(self) -> dict[str, Any]:
        return {
            "certificates": self.bounds,
            "lead_certificate": self.lead,
            "best_certificate": self.best,
            "certificate_details": self.details,
            "certificates_withheld": self.withheld,
            "certificates_assume": self.assumes,
            "repeats": self.repeats,
        }


def reason_to_withhold(predictions: Predictions, options: Options) -> str | None:
    if predictions.no_guarantee:
        return predictions.no_guarantee
    if predictions.task_class.error_loss == "squared" and options.target_range is None:
        return (
            "the RMSE has no upper limit until the target's range is known. Run ensemblage analyze "
            "with --range LOW HIGH, from what you know of the target and not from this sample."
        )
    return None


def plan(
    scores: Scores,
    classes: int,
    predictors: dict[str, Predictor],
    held_out: np.ndarray | None,
    options: Options,
    default: str = "uniform",
) -> list[Claim]:
    """Every valid claim. The first is the lead: the `default` predictor's, whatever the losses."""
    claims = []
    # A direct bound needs a predictor that never saw its examples.
    direct: dict[str, np.ndarray | None] = {default: None, "uniform": None}
    for name in ("weighted", "subset"):
        if name in predictors:
            direct.setdefault(name, held_out)
    if scores.task.error_loss == "hamming":
        fitted = {"threshold": held_out} if "threshold" in predictors else {}
        claims += [
            Claim("test_set_hamming", name, "hamming", name, predictors[name], _share, examples)
            for name, examples in (direct | fitted).items()
        ]
    if scores.task.error_loss == "zero_one":
        for name, examples in direct.items():
            predictor = predictors[name]
            title = f"test_set_{predictor.rule}"
            claims.append(Claim(title, name, "zero_one", name, predictor, _binomial, examples))
        if "vote" in predictors:
            voter = predictors["vote"]
            claims.insert(
                1, Claim("test_set_vote", "uniform", "zero_one", "vote", voter, _binomial)
            )
        if scores.examples >= MIN_EXAMPLES:
            claims += _vote_claims(scores, options)
    if scores.loss == "zero_one":
        return claims

    limits: dict[str, Any]
    if options.target_range is not None:
        low, high = options.target_range
        suffix, limits = "clipped", {"clip": (low, high)}
        pairs = _over_blocks(scores, partial(_clipped_pairs, low, high))
    else:
        floor = options.probability_floor(classes)
        suffix, limits = "floored", {"floor": floor}
        pairs = _over_blocks(scores, partial(_floored_pairs, floor, classes))
        if "calibrated" in predictors:
            direct["calibrated"] = held_out

    def betting(losses: np.ndarray, delta: float) -> float:
        return betting_bound(losses, pairs.high, delta)

    loss = scores.loss
    for name, examples in direct.items():
        bounded = replace(predictors[name], **limits)
        claims.append(
            Claim(f"test_set_{loss}", name, loss, f"{name}_{suffix}", bounded, betting, examples)
        )
    if scores.examples >= MIN_EXAMPLES:
        for variant, rho in _variants(pairs.optimal_weights(options.delta), options).items():
            bounded = replace(predictors["uniform"], weights=tuple(rho), **limits)
            bound = _for_any_weights(partial(pairs.bound, rho))
            name = f"{variant}_{suffix}"
            claims.append(Claim(f"pac_bayes_{loss}", variant, loss, name, bounded, bound))
    return claims


def _clipped_pairs(low: float, high: float, scores: Scores) -> PairLosses:
    return PairLosses.squared(np.clip(scores.predictions, low, high) - scores.labels, high - low)


def _floored_pairs(floor: float, classes: int, scores: Scores) -> PairLosses:
    # Zeros were raised to a tiny probability, which must not flatter an even tinier floor.
    logs = np.where(scores.flat_logs <= math.log(ZERO_PROBABILITY), -np.inf, scores.flat_logs)
    return PairLosses.cross_entropy(floored(logs, floor, classes), floor)


def _over_blocks(scores: Scores, pairs_of: Callable[[Scores], PairLosses]) -> PairLosses:
    of_one = pairs_of(scores.take(np.arange(1)))  # For the limits, which no example changes.
    means = scores.average(lambda block: pairs_of(block).means)
    # An example's pair loss is the mean over its labels, which has the same limits.
    return replace(of_one, means=means, examples=scores.examples)


def issue(
    claims: list[Claim], outcomes: dict[str, Outcome], scores: Scores, delta: float
) -> list[Certificate]:
    """Each claim's certificate."""
    per_loss = Counter(claim.loss for claim in claims)
    details = []
    for claim in claims:
        losses, labels = outcomes[claim.predictor_name][claim.loss], scores.labels
        data = "test"
        if claim.examples is not None and len(claim.examples) < len(losses):
            losses, labels = losses[claim.examples], labels[claim.examples]
            data = "test, without the fifth that was fitted on"
        details.append(
            Certificate(
                name=claim.name,
                variant=claim.variant,
                loss=claim.loss,
                predictor=claim.predictor_name,
                covers=_in_words(claim),
                data="test, unseen inputs" if claim.name == UNSEEN else data,
                examples=len(losses),
                confidence=1 - delta,
                observed=float(losses.mean()),
                constant_loss=scores.task.constant_loss(labels, claim.loss),
                bound=claim.bound(losses, delta),
                # The union bound: these hold together, so one may pick among them.
                simultaneous_bound=claim.bound(losses, delta / per_loss[claim.loss]),
            )
        )
    return details


def allowed(claims: list[Claim], provenance: Provenance) -> list[Claim]:
    """The claims that hold for rows of this provenance, led by one on unseen inputs if need be."""
    if provenance.new_classes:  # A class without an output has an infinite cross-entropy.
        claims = [claim for claim in claims if is_rate(claim.loss)]
    if provenance.repeats is None or not provenance.repeats.are_many:
        return claims
    unseen = _for_unseen_inputs(claims[0], provenance.input_ids)
    return claims if unseen is None else [unseen, *claims]


def _for_unseen_inputs(lead: Claim, input_ids: np.ndarray | None) -> Claim | None:
    """The lead claim on the test rows with unseen inputs, if enough of those are known."""
    if input_ids is None:
        return None
    unseen, distinct = unseen_rows(input_ids)
    if len(distinct) < MIN_EXAMPLES:
        return None
    first = np.searchsorted(unseen, distinct)

    def bound(losses: np.ndarray, delta: float) -> float:
        # Equal rows may be independent draws, which all count, or copies, which count once.
        # The data cannot tell which, and the larger bound holds either way.
        return max(lead.bound(losses, delta), lead.bound(losses[first], delta))

    return replace(lead, name=UNSEEN, bound=bound, examples=unseen)


def summarise(
    details: list[Certificate], withheld: str | None, predictions: Predictions
) -> Certificates:
    """Picks the lead and the best. Among many repeats, only UNSEEN may be either."""
    provenance = predictions.provenance
    repeats = provenance.repeats if predictions.split == "test" else None
    eligible = details
    if details and repeats is not None and repeats.are_many:
        eligible = [each for each in details if each.name == UNSEEN]
        if not eligible:
            withheld = f"{repeats.in_words()}, " + (
                "and this run does not record which. Train again to certify unseen inputs."
                if repeats.found_by == "count"
                else "which leaves too few unseen inputs to certify."
            )
    lead = best = None
    if eligible:
        lead = eligible[0]
        pool = [each for each in eligible if each.loss == lead.loss]
        best = min(pool, key=lambda each: each.simultaneous_bound)
        best = replace(best, bound=best.simultaneous_bound, chosen_among=len(pool))
    return Certificates(details, lead, best, withheld, repeats, list(provenance.assumes))


def _binomial(wrong: np.ndarray, delta: float) -> float:
    return clopper_pearson(int(wrong.sum()), len(wrong), delta)


def _share(shares: np.ndarray, delta: float) -> float:
    """An example's labels depend on each other, so it counts once, with its share of errors."""
    return betting_bound(shares, 1.0, delta)


def _for_any_weights(bound: Callable[[float], float]) -> Callable[[np.ndarray, float], float]:
    """PAC-Bayes bounds rest on the members' losses, not on the predictor's own."""
    return lambda _, delta: bound(delta)


def _variants(optimized: np.ndarray, options: Options) -> dict[str, np.ndarray]:
    variants = {"uniform": np.full(len(optimized), 1 / len(optimized)), "optimized": optimized}
    given = options.given_weights()
    return variants if given is None else {**variants, "given": given}


def _vote_claims(scores: Scores, options: Options) -> list[Claim]:
    pairs = scores.average(lambda block: JointErrors.of(block.errors).pairs)
    joint = JointErrors(pairs, scores.examples)
    optimized = optimal_weights(joint, options.delta)
    claims = []
    for name in VOTE_BOUNDS:
        labels = {"uniform": "vote", "optimized": f"vote_{name}", "given": "vote_given"}
        for variant, rho in _variants(optimized[name], options).items():
            voter = Predictor("classification", tuple(rho), rule="vote")
            bound = _for_any_weights(partial(vote_bound, name, joint, rho))
            claims.append(Claim(name, variant, "zero_one", labels[variant], voter, bound))
    return claims


def _in_words(claim: Claim) -> str:
    predictor = claim.predictor
    words = [predictor.rule, _WEIGHTS_IN_WORDS[claim.variant]]
    if claim.variant == "calibrated" and len(set(predictor.weights)) > 1:
        words = [predictor.rule, _WEIGHTS_IN_WORDS["weighted"]]
    if predictor.temperature != 1 and not is_rate(claim.loss):
        words.append(f"temperature {predictor.temperature:.2f}")
    if predictor.floor:
        words.append(f"floor {predictor.floor:.2g}")
    if predictor.clip:
        words.append("clipped to [{:g}, {:g}]".format(*predictor.clip))
    if claim.name == UNSEEN:
        words.append("on unseen inputs")
    return ", ".join(words)
