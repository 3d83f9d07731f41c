"""CSV, TSV and the like, as people and spreadsheets save them, read in blocks.

The first block tells the layout. Every block then goes through pyarrow.csv.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from analysis.io import footers, layout
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.records import Records, closed_length
from analysis.io.source import Columns, Source
from analysis.io.table import Table, column_names, require_columns
from analysis.io.text import counted, listed, quoted
from analysis.io.values import fraction_matching, looks_numeric

_SAMPLE, _LONGEST_ROW = 2**21, 2**22


@dataclass(frozen=True)
class ReadOptions:
    """What is known of a table beforehand. The first five are the keys of the config's `data:`."""

    header: bool | None = None
    skip_lines: int | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    expected: Sequence[str] = ()
    """Column names, which help to find the header."""
    code_page: str | None = None
    """For text that is not Unicode."""
    separators: str = "\t;|, "
    """The candidates. Ties go to the first: 1,5;2,5 has two cells."""
    cache: tuple[Path, float] | None = None
    """The folder where a table's embedded images are kept, and from how many bytes on."""
    format: int | None = None
    """To resume a run, counts rows as the release with this preprocessing format did."""


class Text(Protocol):
    name: str
    encoding: str | None

    def __iter__(self) -> Iterator[str]:
        """All of the text, in blocks that may end anywhere."""


class DelimitedSource(Source):
    """Every cell is text."""

    def __init__(self, text: Text, nbytes: int, options: ReadOptions, said: Diagnostics) -> None:
        self.name, self.nbytes = text.name, nbytes
        self._text, self._options, self._said = text, options, said
        self._marks: set[str] = set()
        self._find_layout(self._find_form(next(_whole_lines(text), "")))
        self._find_columns()

    def _find_form(self, head: str) -> str:
        """Finds the separator and the lines to cut off, and returns the rest in regular form."""
        options = self._options
        self._skipped, separator = options.skip_lines or 0, options.separator
        head = _without_lines(head, self._skipped)
        if hint := re.match(r'"?sep=(.)"?\1*\n', head):  # Excel's own.
            head, separator = head[hint.end() :], separator or hint[1]
            self._skipped += 1
        head = head[: head.find("\n", _SAMPLE) + 1 or None]
        # A spreadsheet that did not know the separator saves each row as one quoted cell.
        self._wrapped = bool(
            re.match(r".*[,;\t]", head) and re.fullmatch(r'(?:(?:"(?:[^"\n]++|"")*+")?\n)*+', head)
        )
        sample = _unwrapped(head) if self._wrapped else head
        self._separator = separator or layout.find_separator(
            sample[: _SAMPLE // 2], options.separators, options.expected
        )
        return self._regular(head)

    def _regular(self, text: str) -> str:
        """Whole lines, in the form that the parser knows."""
        separator = self._separator
        text = _unwrapped(text) if self._wrapped else text
        if separator == " ":
            return re.sub(r"(?m)^ +| +$|(?<= ) +", "", text.replace("\t", " "))
        if '"' in text and ' "' in text:  # A quotation mark counts only at the start of a cell.
            mark = re.escape(separator)
            return re.sub(rf'{mark} +(?="(?!")|""[{mark}\n])', lambda _: separator, text)
        return text

    def _find_layout(self, head: str) -> None:
        options, skipped, said = self._options, self._skipped, self._said
        rows = layout.first_rows(head, self._separator)
        if not rows:
            raise InputError(f"{self.name} is empty.")
        require_columns(max(map(len, rows.values())), self.name)
        titles = options.skip_lines is None
        found = layout.find_layout(rows, options.header, options.expected, titles)
        top = found.data if found.header is None else found.header
        if top > min(rows):
            title = quoted(" ".join(rows[min(rows)]).strip())
            above = f"{counted(top + skipped, 'line')} above the table"
            said.note(f"{self.name}: skipped {above}, from {title} (data.skip_lines).")
        if found.units is not None:
            units = quoted(self._separator.join(rows[found.units]))
            said.warn(f"{self.name}: skipped line {found.units + skipped + 1}, {units}, as units.")
        self._header_line = None if found.header is None else found.header + skipped + 1
        self._header = [] if found.header is None else self._full_header(rows, found)
        self._width = len(self._header) or found.width
        named = [place for place, name in enumerate(self._header) if name]
        self._needed = named[-1] + 1 if named else self._width
        self._numbers_first = 0 in found.numeric
        self._skipped += found.data

    def _full_header(self, rows: layout.Rows, found: layout.Layout) -> list[str]:
        """A name, perhaps empty, for each cell of a row."""
        assert found.header is not None
        header = rows[found.header]
        below = [cells for line, cells in rows.items() if line >= found.data]
        if header[0] == "#" and len(header) == found.width + 1:
            return header[1:]  # As numpy.savetxt writes it.
        if not any(any(cells[len(header) :]) for cells in below if len(cells) == found.width):
            return header + [""] * (found.width - len(header))
        first = [cells[0] for cells in below]
        row_names = 0 not in found.numeric or first == [str(n + 1) for n in range(len(first))]
        if len(header) == found.width - 1 and row_names and len(set(first)) == len(first) > 1:
            return ["", *header]  # R writes no name above its row names.
        raise TableError(
            f"{self.name}, line {self._header_line}: the header has "
            f"{counted(len(header), 'name')}, but the rows have {found.width} cells.",
            "Look for unquoted decimal commas, or check data.separator and data.skip_lines.",
        )

    def _find_columns(self) -> None:
        """Separators at either end of every line leave columns with neither name nor content."""
        header, width = self._header, self._width
        unused = {place for place in range(width) if not header or not header[place]}
        spilled = set()
        for records, _ in self._data() if unused else ():
            filled = {p for p in unused if fraction_matching(records.columns[p], r"\S")}
            spilled |= {p for p in filled if "" in records.columns[p][:999].to_pylist()}
            unused -= filled
            if not unused or (not header and width - 1 not in unused):
                break
        self._places = [place for place in range(width) if place not in unused]
        if not header:
            self._places = list(range(self._places[-1] + 1))
        self.names = column_names([header[p] if header else p for p in self._places], self.name)
        if beyond := [f"Unnamed: {place}" for place in sorted(spilled) if place >= self._needed]:
            self._said.warn(
                f"{self.name}: some rows spill past {quoted(header[self._needed - 1])} into "
                f"{listed(beyond, 3)}. If an unquoted {self._separator!r} shifted their cells, "
                "the columns are mixed up."
            )

    def _tables(self, columns: Columns, size: int) -> Iterator[Table]:
        first_row = empty_rows = 0
        for records, empty in self._data():
            empty_rows += empty
            if len(records) == 0:
                continue
            cells = (records.columns[place] for place in self._places)
            table = Table(
                self.name,
                dict(zip(self.names, cells, strict=True)),
                named=self.names != [str(place) for place in range(len(self.names))],
                lines=records.lines,
                header_line=self._header_line,
                separator=self._separator,
                encoding=self._text.encoding,
                empty_rows=empty_rows,
                empty_last_columns=0 if self._header else self._width - len(self._places),
                first_row=first_row,
                _marks=self._marks,
            )
            first_row += len(records)
            yield table if columns is None else table.select(columns)
        size_of = f"{counted(first_row, 'row')} of {counted(len(self.names), 'column')}"
        header = "with" if self._header else "without"
        if self._text.encoding is not None:
            self._said.note(
                f"{self.name}: {size_of}, separated by {self._separator!r}, {header} a header, "
                f"in {self._text.encoding}."
            )

    def _blocks(self) -> Iterator[tuple[str, int, bool]]:
        """Whole rows below the header, the line that they start on, and whether more follow."""
        line, carried = self._skipped + 1, ""
        blocks = itertools.chain(_whole_lines(self._text), [""])
        for number, (block, following) in enumerate(itertools.pairwise(blocks)):
            block = _without_lines(block, self._skipped) if number == 0 else block
            text = carried + self._regular(block)
            end = closed_length(text, self._separator)
            if end < len(text) and (not following or len(text) - end > _LONGEST_ROW):
                line += text.count("\n", 0, end)
                raise InputError(f"{self.name}, line {line}: a quotation mark stays open.")
            cut = end
            while end < len(text) and cut:  # Back to where the open row starts.
                cut = text.rfind("\n", 0, cut) + 1
                closed = closed_length(text[:cut], self._separator)
                if closed == cut:
                    break
                cut = closed
            text, carried = text[:cut], text[cut:]
            if text or not following:
                yield text, line, bool(following)
            line += text.count("\n")

    def _records(self) -> Iterator[tuple[Records, str, bool]]:
        """Parses one block in a thread while the next is decoded."""

        def parse(text: str, line: int, more: bool) -> tuple[Records, str, bool]:
            return Records(text, self._separator, self._width, line, self.name), text, more

        with ThreadPoolExecutor(1) as thread:
            parsing = None
            for block in self._blocks():
                earlier, parsing = parsing, thread.submit(parse, *block)
                if earlier is not None:
                    yield earlier.result()
            if parsing is not None:
                yield parsing.result()

    def _data(self) -> Iterator[tuple[Records, int]]:
        """Each block's rows of data, and how many empty rows it had."""
        count = 0
        for number, (records, text, more) in enumerate(self._records()):
            keep, empty = self._without_remarks(records, text)
            if not more:
                self._drop_footer(records, keep, empty, number)
            for row, cells in records.ragged.items():
                surplus = "".join(cells[self._width :]).strip()
                if keep[row] and (len(cells) < self._needed or surplus):
                    raise InputError(
                        f"{self.name}, line {records.lines[row]}: {counted(len(cells), 'cell')} "
                        f"where the table has {self._width}. Look for a missing or unquoted "
                        f"{self._separator!r}."
                    )
            records.keep(keep)
            count += len(records)
            if count == 0 and not more:
                raise InputError(f"{self.name} has a header and no rows.")
            yield records, len(empty)

    def _without_remarks(self, records: Records, text: str) -> tuple[np.ndarray, set[int]]:
        """Which rows are not empty, remarks or the header again; and the empty ones."""
        keep, empty = np.ones(len(records), bool), set()
        # In a table of one column, "" is how writers tell a missing value from an empty line.
        has_missing = self._width == 1 and '""\n' in text and self._options.format is None
        lines = text.split("\n") if has_missing else []
        lone = records.rows_like(["([#`].*)?", *[""] * (self._width - 1)])
        for row in sorted({*lone, *records.ragged}):
            cells = records.row(row)
            if has_missing and lines[records.lines[row] - records.lines[0]] == '""':
                continue
            if not any(cells):
                empty.add(row)
                keep[row] = False
            elif self._is_remark(cells):
                keep[row] = False
                may_be_text = cells[0][0] == "#" and not self._numbers_first
                tell = self._said.warn if may_be_text else self._said.note
                tell(f"{self.name}: skipped lines that start with {cells[0][0]}.")
        words = [name for name in self._header if name and not looks_numeric(name)]
        if words and max(words, key=len).split('"')[0] in text:
            escaped = [re.sub(r"[!-/:-@[-^`{-~]", r"\\\g<0>", name) for name in self._header]
            if repeats := records.rows_like(escaped):
                keep[repeats] = False
                tell = self._said.warn if self._width == 1 else self._said.note
                tell(f"{self.name}: skipped lines that repeat the header.")
        return keep, empty

    def _is_remark(self, cells: list[str]) -> bool:
        if self._options.format == 1:
            return self._width > 1 and cells[0].startswith("#") and footers.is_lone(cells)
        # Among texts, a whole row that starts with # is one more of them.
        is_text = len(cells) == self._width and not self._numbers_first and cells[0][:1] == "#"
        if is_text and self._options.format is None:
            return False
        return layout.is_remark(cells, self._width) or (self._separator == " " and cells[0] == "#")

    def _drop_footer(self, records: Records, keep: np.ndarray, empty: set[int], block: int) -> None:
        rows = np.flatnonzero(keep)
        while len(rows) > 1 and self._is_footer(records, rows, empty, block):
            last = rows[-1]
            footer = quoted(self._separator.join(records.row(last)).strip(self._separator))
            line = records.lines[last]
            self._said.warn(f"{self.name}: skipped line {line}, {footer}, as a footer.")
            keep[last], rows = False, rows[:-1]

    def _is_footer(self, records: Records, rows: np.ndarray, empty: set[int], block: int) -> bool:
        """Whether the last of these rows cannot be data, or holds the sums of the others."""
        cells, width = records.row(rows[-1]), self._width
        if self._options.format == 1:
            return footers.was_footer_in_format_1(cells, width, self._needed)
        if self._numbers_first and footers.says_total(cells[0]):
            return True
        if width > 1 and footers.is_lone(cells):
            parted = rows[-1] - 1 in empty and " " in cells[0]
            return len(cells) < self._needed or (width > 2 and (parted or ": " in cells[0]))

        def earlier(place: int) -> Iterator[pa.Array]:
            return (each.columns[place] for each, _ in itertools.islice(self._data(), block))

        return footers.holds_sums(records, rows, earlier if block else None)


def _whole_lines(text: Text) -> Iterator[str]:
    """Blocks that end with a line. The last is not short, so that it has all of a footer."""
    held = ""
    blocks: Iterable[str] = itertools.chain(filter(None, text), ["", ""])
    for block, following, third in _triples(blocks):
        held += block
        if following and not third:
            continue
        if not following:
            yield _with_newlines(held).rstrip("\x1a\0\n") + "\n"
            return
        end = len(held.rstrip("\r"))  # A line's \n may be in the next block.
        lines = _with_newlines(held[:end])
        cut = lines.rfind("\n") + 1
        held = lines[cut:] + held[end:]
        if len(held) > _LONGEST_ROW:
            raise InputError(f"{text.name} has a row over 4 MB.")
        if cut:
            yield lines[:cut]


def _triples(blocks: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    for (first, second), (_, third) in itertools.pairwise(itertools.pairwise(blocks)):
        yield first, second, third


def _with_newlines(text: str) -> str:
    if "\r" not in text:
        return text
    text = text.replace("\r\n", "\n") if "\r\r" not in text else re.sub("\r+\n", "\n", text)
    return text.replace("\r", "\n")


def _without_lines(text: str, count: int) -> str:
    return "".join(text.split("\n", count)[count:])


def _unwrapped(text: str) -> str:
    return re.sub(r'(?m)^"|"$|"(")', r"\1", text)
