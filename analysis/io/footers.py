"""Whether the last row of a text table is no record: a total, or a line about its source."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.records import Records
from analysis.io.values import looks_numeric, parse_numbers

_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum(me)?:?")
_NEAR_ROWS = 1_000


def is_lone(cells: list[str]) -> bool:
    """Whether a row has words in its first cell, and nothing in the others."""
    return not any(cells[1:]) and not looks_numeric(cells[0])


def was_footer_in_format_1(cells: list[str], width: int, needed: int) -> bool:
    lone = width > 1 and is_lone(cells) and (len(cells) < needed or width > 2)
    return lone or _TOTAL.fullmatch(cells[0]) is not None


def says_total(cell: str) -> bool:
    return _TOTAL.fullmatch(cell) is not None


def holds_sums(
    records: Records, rows: np.ndarray, earlier: Callable[[int], Iterable[pa.Array]] | None
) -> bool:
    """Whether the last of these rows holds the sums of the others.

    Args:
        earlier: Reads a column's cells in the blocks before this one, if there are any.
    """
    cells = records.row(rows[-1])
    labelled, sums = any(map(says_total, cells)), 0
    for place, cell in enumerate(cells[: records.width]):
        if not looks_numeric(cell):
            continue
        column = records.columns[place]
        if earlier is None:
            is_sum = _ends_in_its_sum([column.take(rows)])
        else:
            # A long file is read again only for a number that dwarfs those above it.
            is_sum = _stands_out(column.take(rows[-_NEAR_ROWS:]))
            is_sum = is_sum and _ends_in_its_sum([*earlier(place), column.take(rows)])
        if not is_sum and not labelled:
            return False
        if is_sum:
            sums += 1
    return sums >= (1 if labelled else 2)


def _readings(cells: list[pa.Array]) -> Iterable[np.ndarray]:
    return parse_numbers(pc.utf8_trim_whitespace(pa.concat_arrays(cells))).by_mark.values()


def _stands_out(cells: pa.Array) -> bool:
    sizes = (np.abs(np.nan_to_num(values)) for values in _readings([cells]))
    return any(size[-1] > 10 * size[:-1].mean() for size in sizes)


def _ends_in_its_sum(cells: list[pa.Array]) -> bool:
    for values in _readings(cells):
        terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)]
        if len(terms) > 2 and abs(terms.sum() - values[-1]) <= 1e-3 * abs(values[-1]):
            return True
    return False
