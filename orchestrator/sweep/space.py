"""The points of a sweep, and the config of each. Imports nothing heavy."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from analysis.sweep.labels import value_text
from analysis.sweep.stored import ALWAYS_STORED, DIVERSITY, MEASURE, UNLABELLED, Settings
from orchestrator.config.files import load_config
from orchestrator.config.schema import Config
from orchestrator.config.sweep import MAX_POINTS
from orchestrator.errors import ConfigError

DEFAULT_SPACE = {DIVERSITY: [0.0, 0.5, 1.0]}
_SPLIT_KEYS = (
    "source",
    "target",
    "task",
    "validation",
    "test",
    "split_seed",
    "group",
    "limit",
    "time",
)
_FIXED = {
    "seed": "set sweep.seeds instead",
    **dict.fromkeys(("sweep", "tracking", "cluster.address"), "it belongs to the whole sweep"),
    "ensemble.start_from": "all trials share its preprocessing. Set it outside the space",
    "train.refit": "trials are compared on rows that it would train on",
    "ensemble.folds": "all trials share one validation split",
    **{f"data.{key}": "all trials share one split of the same examples" for key in _SPLIT_KEYS},
}
_FROM_THE_EARLIER_RUN = (
    "ensemble.weights",
    *(f"data.{key}" for key in ("scaling", "drop", "numeric", "categorical", "calendar")),
)
_MOST_CORNERS = 500


class Space:
    """Checks the config of every point that can be known beforehand.

    `resolve` fills in the defaults that depend on the data, once that is loaded.
    """

    def __init__(self, config: Config, resolve: Callable[[Config], Config] = lambda c: c) -> None:
        self._resolve = resolve
        self.sweep, self.dimensions = config.sweep, config.sweep.space
        self.keys = list(self.dimensions)
        self.seeds = list(range(config.seed, config.seed + self.sweep.seeds))
        self._base = config.model_dump(exclude={"sweep"})
        if config.ensemble.members:
            del self._base["ensemble"]["size"]
        for key in self.keys:
            _check_sweepable(key)
            if config.ensemble.start_from is not None and key in _FROM_THE_EARLIER_RUN:
                raise ConfigError(
                    f"sweep.space cannot hold {key}: ensemble.start_from keeps that run's."
                )
        if config.train.refit:
            raise ConfigError(
                "A sweep compares its trials on held-out rows. Leave train.refit out, and then "
                "run: ensemblage train SWEEP/best.yaml train.refit=true"
            )
        if len({loss == "gaussian" for loss in self.dimensions.get("objective.loss", ())}) > 1:
            raise ConfigError(
                "sweep.space cannot hold objective.loss=gaussian beside others: its losses cannot "
                "be compared with theirs."
            )
        self._ranges = {key: d for key, d in self.dimensions.items() if isinstance(d, dict)}
        self._whole = {key for key in self._ranges if self._takes_whole_numbers(key)}
        corners = [] if self.sweep.strategy == "grid" else self._distinct_points(self._corners())
        self.points = self._distinct_points(self._known_in_advance())
        self.extremes = corners + self.points
        """Points that between them ask for the most that any trial can."""

    def config_at(self, settings: Settings, seed: int | None = None) -> Config:
        chosen = {
            key: settings[key] for key in (*self.keys, DIVERSITY, UNLABELLED) if key in settings
        }
        return self._load(chosen if seed is None else chosen | {"seed": seed})

    def point(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The point, with its values as the config holds them."""
        config = self._load(values)
        given, resolved = config.model_dump(), self._resolve(config)
        settings = {key: _look_up(given, key) for key in self.keys}
        settings |= {key: attrgetter(key)(resolved) for key in ALWAYS_STORED}
        if MEASURE in self.keys:  # As the space lists it, and not as an absolute path.
            settings[MEASURE] = config.objective.measure
        if resolved.objective.unlabelled_diversity is not None:
            settings[UNLABELLED] = resolved.objective.unlabelled_diversity
        if settings[DIVERSITY] == 0:
            del settings[MEASURE]  # Without diversity, every measure trains the same members.
        return dict(json.loads(json.dumps(settings)))

    def max_epochs(self) -> int:
        """The length of the longest trial, unless it stops early."""
        return max(self._resolve(self.config_at(point)).train.epochs for point in self.extremes)

    def is_whole(self, key: str) -> bool:
        return key in self._whole

    def _load(self, values: Mapping[str, Any]) -> Config:
        try:
            return load_config(self._base, values)
        except ConfigError as error:
            point = ", ".join(f"{key}={value_text(value)}" for key, value in values.items())
            where = "" if str(error).startswith("Unknown key") else f" at {point}"
            raise ConfigError(f"In sweep.space{where}: {error}") from None

    def _distinct_points(self, candidates: Iterable[Mapping[str, Any]]) -> list[Settings]:
        points = {json.dumps(point): point for point in map(self.point, candidates)}
        return list(points.values())

    def _known_in_advance(self) -> Iterator[dict[str, Any]]:
        if self.sweep.strategy == "grid":
            if (count := math.prod(map(len, self.dimensions.values()))) > MAX_POINTS:
                raise ConfigError(
                    f"sweep.space is a grid of {count:,} points; the limit is {MAX_POINTS:,}. "
                    "Set sweep.samples to try some of them."
                )
            yield from _product(self.dimensions)
        elif self.sweep.strategy == "random":
            yield from itertools.islice(self._draws(), self.sweep.sample_count)

    def _draws(self) -> Iterator[dict[str, Any]]:
        """Distinct points, in an order that the seed fixes; it ends when few are left to find."""
        stream, seen, repeats = random.Random(self.seeds[0]), set(), 0
        while repeats < 200:
            values = {key: self._draw(key, stream.random()) for key in self.keys}
            repeats += 1
            if (point := json.dumps(self.point(values))) not in seen:
                seen.add(point)
                repeats = 0
                yield values

    def _draw(self, key: str, fraction: float) -> Any:
        if key not in self._ranges:
            return self.dimensions[key][int(fraction * len(self.dimensions[key]))]
        low, high, log = self._ranges[key].values()
        top = high + self.is_whole(key)
        value = low * (top / low) ** fraction if log else low + (top - low) * fraction
        return self.rounded(key, math.floor(value) if self.is_whole(key) else value)

    def rounded(self, key: str, value: float) -> float:
        """Four digits, so that a point can be typed as it is printed."""
        low, high, log = self._ranges[key].values()
        narrow = not log and high - low < 0.01 * max(abs(low), abs(high))
        short = value if self.is_whole(key) or narrow else float(f"{value:.4g}")
        return min(max(short, low), high)

    def _corners(self) -> Iterator[dict[str, Any]]:
        ends = self.dimensions | {k: [r["low"], r["high"]] for k, r in self._ranges.items()}
        if math.prod(map(len, ends.values())) <= _MOST_CORNERS:
            yield from _product(ends)
            return
        for position in range(max(map(len, ends.values()))):
            yield {key: values[min(position, len(values) - 1)] for key, values in ends.items()}

    def _takes_whole_numbers(self, key: str) -> bool:
        """The schema decides, so that diversity from 0 to 1 is more than its two ends."""
        low, high, _ = self._ranges[key].values()
        first = self.point(next(self._corners()))
        return type(first[key]) is int and type(low) is type(high) is int


def _check_sweepable(key: str) -> None:
    for fixed, reason in _FIXED.items():
        if key == fixed or key.startswith(f"{fixed}."):
            raise ConfigError(f"sweep.space cannot hold {key}: {reason}.")
    if key in Config.model_fields:
        raise ConfigError(f"sweep.space cannot hold all of {key}. Name its keys, one by one.")


def _product(lists: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def _look_up(tree: Any, key: str) -> Any:
    for part in key.split("."):
        tree = tree[int(part)] if isinstance(tree, list) else tree[part]
    return tree
