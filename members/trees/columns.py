"""Turns the features of networks back into one column each, which is how trees split best."""

from typing import Self

import numpy as np

from analysis.io.onnx_graph import Value
from members.data.base import Split
from members.data.encoder import Encoder, Stored
from members.data.tabular.calendar import CYCLES, CycleName
from members.data.tabular.encoder import TableEncoder

_BLOCK_VALUES = 1 << 22


class TreeColumns(Stored):
    """The numbers come first, NaN where missing, and then the categories, as codes from 0."""

    numbers: list[int]
    """The positions of their features."""
    flags: list[tuple[int, int]]
    """A place in `numbers`, and the feature that is 1 where that number is missing."""
    one_hots: list[tuple[int, int]]
    """The start and end of each category's features. Code 0 is a value that sets none."""
    codes: list[int]
    """The features that are codes already."""

    @classmethod
    def of(cls, encoder: Encoder) -> Self:
        """For a table, or an array of flat examples."""
        if not isinstance(encoder, TableEncoder):
            return cls(
                numbers=list(range(encoder.input_shape()[0])), flags=[], one_hots=[], codes=[]
            )
        found, start = cls(numbers=[], flags=[], one_hots=[], codes=[]), 0
        for column in encoder.columns:
            end = start + column.width
            if column.kind == "category":
                found.one_hots.append((start, end))
            elif column.kind == "embedded":
                found.codes.append(start)
            else:
                if column.flag_blanks:
                    found.flags.append((len(found.numbers), start + 1))
                found.numbers.append(start)
                if column.kind == "date":
                    found._add_cycles(column.cycles, start + (2 if column.flag_blanks else 1))
            start = end
        return found

    def _add_cycles(self, cycles: list[CycleName], start: int) -> None:
        for name in cycles:
            end = start + len(CYCLES[name].features)
            if name == "week":
                self.one_hots.append((start, end))
            else:
                self.numbers.extend(range(start, end))
            start = end

    def trend_of(self, encoder: Encoder) -> int | None:
        """The place of the trend of data.time, if the encoder has that column."""
        start = 0
        for column in encoder.columns if isinstance(encoder, TableEncoder) else ():
            if column.kind == "date" and column.is_time:
                return self.numbers.index(start)
            start += column.width
        return None

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.one_hots) + len(self.codes)

    @property
    def categorical(self) -> list[int]:
        return list(range(len(self.numbers), self.width))

    def transform(self, features: np.ndarray) -> np.ndarray:
        """[n, width] float32 from [n, F] features."""
        matrix = np.empty((len(features), self.width), np.float32)
        matrix[:, : len(self.numbers)] = features[:, self.numbers]
        for place, flag in self.flags:
            matrix[features[:, flag] != 0, place] = np.nan
        for place, (start, end) in enumerate(self.one_hots, start=len(self.numbers)):
            matrix[:, place] = features[:, start:end] @ np.arange(1, end - start + 1, dtype="f")
        matrix[:, self.width - len(self.codes) :] = features[:, self.codes]
        return matrix

    def export(self, features: Value) -> Value:
        """`transform` in ONNX."""
        parts = []
        if self.numbers:
            parts.append(features.take(self.numbers))
        if self.flags:
            flags, flagged = np.zeros((2, len(self.numbers)), np.int64)
            for place, flag in self.flags:
                flags[place], flagged[place] = flag, 1
            missing = (features.take(flags) * flagged.astype(np.float32)).cast(bool)
            parts[0] = missing.where(np.array(np.nan, np.float32), parts[0])
        for start, end in self.one_hots:
            codes = np.arange(1, end - start + 1, dtype=np.float32)[:, None]
            parts.append(features.take(range(start, end)).op("MatMul", codes))
        if self.codes:
            parts.append(features.take(self.codes))
        return features.graph.concatenate(parts)

    def read(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """[len(rows), width], without ever holding all their features."""
        matrix = np.empty((len(rows), self.width), np.float32)
        features = self.width + len(self.flags) + sum(end - start for start, end in self.one_hots)
        step = max(1, _BLOCK_VALUES // features)
        for start in range(0, len(rows), step):
            block = np.asarray(split.inputs(rows[start : start + step]))
            matrix[start : start + step] = self.transform(block)
        return matrix
