"""Decides which rows of the sources make up each split."""

import itertools
from collections.abc import Mapping

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.spelling import spelled
from analysis.io.text import counted, listed
from members.data.base import SPLITS
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.splitting import split_rows, subsample
from members.data.targets import Targets
from members.seeds import derive_seed

Choice = dict[str, tuple[str, np.ndarray]]
"""For each split, the raw split that it comes from and its rows there, in order."""
STRETCH_ROWS = 2**21
"""From disk, no more rows than this are sorted at once."""


def check_rows(
    raw: Mapping[str, RawSplit],
    targets: Targets,
    settings: DataSettings,
    diagnostics: Diagnostics,
    whole: Targets | None = None,
) -> None:
    """Reports missing targets and shared groups. `whole` counts where `raw` is only a sample."""
    for name, split in raw.items():
        source, known = split.targets.source, (whole or targets).known(name)
        missing = len(known) - int(np.count_nonzero(known))
        if missing == len(known):
            remedy = " Set data.test to 0 to do without it." if name == "test" else ""
            raise InputError(f"Every target in {source} is missing.{remedy}")
        if missing:
            why = targets.type.explain_missing(split, np.flatnonzero(~targets.known(name)))
            diagnostics.warn(f"{source}: left out {counted(missing, 'row')} without a target.{why}")
    groups = raw["train"].groups
    found = {"group": groups, "weight": raw["train"].weights, "time": raw["train"].times}
    if absent := [key for key in settings.roles() if found[key] is None]:
        raise InputError(f"data.{absent[0]} needs a source with columns or named arrays.")
    for name in set(raw) - {"train"}:
        own = raw[name].groups
        if groups is not None and own is not None and (both := sorted(set(groups) & set(own))):
            diagnostics.warn(f"The groups {listed(both, 3)} are in both train and {name}.")


def choose_rows(
    raw: Mapping[str, RawSplit],
    targets: Targets,
    settings: DataSettings,
    diagnostics: Diagnostics,
    released: bool = False,
    on_disk: bool = False,
) -> Choice:
    """Reads only the groups, weights and times of `raw`."""
    wanted = {"validation": settings.validation, "test": settings.test}
    fractions = {name: float(fraction) for name, fraction in wanted.items() if name not in raw}
    seed = derive_seed("split", settings.split_seed)
    if on_disk and np.count_nonzero(targets.known("train")) > STRETCH_ROWS:
        parts = _split_many(raw["train"], targets, fractions, seed)
        drawn = {name: np.flatnonzero(parts == place) for place, name in enumerate(SPLITS)}
    else:
        pool = np.flatnonzero(targets.known("train"))
        strata, groups, times = (
            None if column is None else column[pool]
            for column in (targets.strata("train"), raw["train"].groups, raw["train"].times)
        )
        assert strata is not None
        places = split_rows(strata, groups, fractions, seed, times, keep_rare=released)
        drawn = {name: pool[places.get(name, pool[:0])] for name in SPLITS}
    chosen = {}
    for name in SPLITS:
        origin = name if name in raw else "train"
        rows = drawn[name] if origin == "train" else np.flatnonzero(targets.known(name))
        seed = derive_seed("limit", settings.split_seed, name)
        if on_disk and settings.limit is not None:
            rows = _thinned(rows, max(settings.limit, STRETCH_ROWS), seed)
        keep_rare = released or name != "test"
        rows = subsample(rows, targets.strata(origin), settings.limit, seed, keep_rare)
        weights = raw[origin].weights
        if weights is not None and len(rows) and not (weights > 0)[rows].any():
            raise InputError(f"data.weight: every {name} example has the weight 0.")
        chosen[name] = origin, rows
    return chosen


def _split_many(
    raw: RawSplit, targets: Targets, fractions: dict[str, float], seed: int
) -> np.ndarray:
    """[N] each row's place in SPLITS, or -1 without a target. Takes 9 bytes a row."""
    pool, strata = np.flatnonzero(targets.known("train")), targets.strata("train")
    stretches = np.array_split(pool, -(-len(pool) // STRETCH_ROWS))
    parts = np.full(len(strata), -1, np.int8)
    if raw.groups is None and raw.times is None:
        for number, rows in enumerate(stretches):
            drawn = split_rows(strata[rows], None, fractions, derive_seed(seed, number))
            for name, places in drawn.items():
                parts[rows[places]] = SPLITS.index(name)
        return parts

    def order(rows: np.ndarray) -> np.ndarray:
        """Times; or groups in a random order, which are then cut like times."""
        if raw.times is not None:
            return raw.times[rows]
        assert raw.groups is not None
        return _scrambled(raw.groups[rows], seed)

    sample = order(_thinned(pool, STRETCH_ROWS, seed))
    try:
        drawn = split_rows(np.zeros(len(sample), np.int8), None, fractions, seed, sample)
    except InputError as error:
        unit = "groups" if raw.times is None else "times"
        raise InputError(str(error).replace("times", unit)) from None
    firsts = {name: sample[drawn[name]].min() for name in SPLITS[1:] if name in drawn}
    for rows in stretches:
        values = order(rows)
        parts[rows] = 0
        for name, first in firsts.items():
            parts[rows[values >= first]] = SPLITS.index(name)
    return parts


def _scrambled(hashes: np.ndarray, seed: int) -> np.ndarray:
    """[n] floats that are equal for equal uint64 hashes, and in an order of the seed's own."""
    return (hashes * np.uint64(2 * seed + 1)).astype(np.float64)


def _thinned(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """At most `count` of the rows: one at random from each of so many equal stretches."""
    if len(rows) <= count:
        return rows
    bounds = np.linspace(0, len(rows), count + 1).astype(np.int64)
    return rows[np.random.RandomState(seed % 2**32).randint(bounds[:-1], bounds[1:])]


def find_periods(
    raw: Mapping[str, RawSplit], chosen: Choice, diagnostics: Diagnostics
) -> dict[str, list[str]]:
    """Each split's first and last value of data.time, as text. Warns if they overlap."""
    spans, periods = {}, {}
    for name, (origin, rows) in chosen.items():
        times, column = raw[origin].times, raw[origin].time_column
        if times is not None and column is not None and len(rows):
            own = times[rows]
            spans[name] = own.min(), own.max()
            labels = map(column.label, spans[name])
            periods[name] = [each if isinstance(each, str) else spelled(each) for each in labels]
    for earlier, later in itertools.combinations(spans, 2):
        if spans[later][0] <= spans[earlier][1]:
            diagnostics.warn(
                f"Not every {later} example is later than those of {earlier} (data.time)."
            )
    if periods:
        listing = "; ".join(f"{name} {first} to {last}" for name, (first, last) in periods.items())
        diagnostics.note(f"Split by time: {listing}.")
    return periods
