"""What the report says of an ensemble of networks and trees."""

from analysis.intervals import Difference
from analysis.io.text import printable
from analysis.origins import NETWORK
from analysis.report import units
from analysis.report.tables import Table
from analysis.schema import Results

_NAMES = {"lightgbm": "LightGBM", "catboost": "CatBoost", "trees": "all the trees"}


def trees_verdict(results: Results) -> str | None:
    if not results.against_trees:
        return None
    # The last is all that is no network, so the difference is the networks' doing.
    name, change = list(results.against_trees.items())[-1]
    loss = results.loss
    relation = {-1: "add to", 0: "add no more than noise to", 1: "do harm beside"}[change.sign]
    sentences = [
        f"The networks {relation} {_name(name)}: {units.name(loss)} "
        f"{units.text(loss, change.reference + change.mean)} with them and "
        f"{units.text(loss, change.reference)} without, a difference of "
        f"{units.difference_text(loss, change)}.",
        f"They have {_weight(results, NETWORK):.0%} of the weight.",
    ]
    notes = [
        f"{_name(origin.kind)} {origin.handicap}." for origin in results.origins if origin.handicap
    ]
    notes += [
        f"Nobody knows which rows {_name(origin.file)} was trained on. If it saw these or the "
        "validation rows, it looks too good and has too much weight."
        for origin in results.origins
        if origin.file
    ]
    return " ".join([*sentences, *dict.fromkeys(notes)])


def trees(results: Results) -> Table | None:
    if not results.against_trees:
        return None
    loss = results.loss

    def row(name: str, change: Difference) -> list[str]:
        weight = 1 - _weight(results, NETWORK) if name == "trees" else _weight(results, name)
        alone = units.text(loss, change.reference)
        return [_name(name), f"{weight:.0%}", alone, units.difference_text(loss, change)]

    return Table(
        "Trees alone",
        ["trees", "weight", units.name(loss), "difference"],
        [row(name, change) for name, change in results.against_trees.items()],
        f"Difference: the ensemble's {units.name(loss)} minus theirs, with its 95% interval. The "
        "weights were fitted on validation.",
    )


def _name(name: str) -> str:
    return _NAMES.get(name) or printable(name, 40)


def _weight(results: Results, name: str) -> float:
    weights = [(each.file or each.kind, each.weight or 1.0) for each in results.origins]
    return sum(weight for own, weight in weights if own == name) / sum(w for _, w in weights)
