"""The config's `data:` section. Imports no torch, pandas or NumPy, so errors answer at once."""

import codecs
import contextlib
import difflib
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, StrictStr, field_validator, model_validator

from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.io.uris import is_uri
from members import references
from members.settings import Section
from members.specs import TaskName

MEMORY = "<memory>"
"""The source of a run whose data was passed to the Python API as an object."""
SHUFFLED = "shuffled"
"""The value of data.unlabelled that names no source."""
BUILT_IN = ("cifar10", "cifar100", "diabetes", "digits", "fashion_mnist", "mnist", "wine_quality")
TEXT_BACKBONE = "ensemble.backbone=hf:sentence-transformers/all-MiniLM-L6-v2"
"""What messages suggest."""

ColumnKey = StrictStr | StrictInt
Side = Annotated[StrictInt, Field(ge=1, le=8192)]


class DataSettings(Section):
    INCIDENTAL: ClassVar[set[str]] = {"cache", "memory_gb", "loader_workers"}
    """Keys that cannot change the examples."""

    source: str = Field(
        min_length=1,
        description="A built-in name, a file or folder or its URI, or package.module:function.",
    )
    source_args: dict[str, Any] = Field(
        default={}, description="Keyword arguments for a source that is a function."
    )
    target: ColumnKey | list[ColumnKey] | None = Field(
        default=None,
        description="The column to predict, by name or position (0 is the first, -1 the last), "
        "or a list of them for regression or `multilabel`.",
    )
    task: TaskName | None = Field(
        default=None,
        description="The kind of target; inferred where that is unambiguous. `multilabel`, never "
        "inferred, gives a row any number of labels: from 0/1 targets, or a column of tags.",
    )
    tag_separator: str | None = Field(
        default=None,
        min_length=1,
        description="With `task: multilabel`, what stands between the tags in the target's cells, "
        "as `;` does in `refund;urgent`. An empty cell has no tags. Lists of text need none.",
    )
    validation: float | str = Field(
        default=0.15,
        description="The fraction of examples held out to choose things, or a file of them.",
    )
    test: float | str = Field(
        default=0.15,
        description="The fraction of examples held out to certify, or a file of them; "
        "a source's own test split replaces any fraction above 0.",
    )
    split_seed: int = Field(default=0, ge=0, description="The seed of the split, and of `limit`.")
    group: ColumnKey | None = Field(
        default=None, description="A column whose equal values must stay in one split."
    )
    time: ColumnKey | None = Field(
        default=None,
        description="A column of dates or numbers to split by: the latest rows are the test split.",
    )
    weight: ColumnKey | None = Field(default=None, description="A column of sample weights.")
    unlabelled: str | None = Field(
        default=None,
        min_length=1,
        description="A source of inputs without targets, or `shuffled` to make them from train.",
    )
    limit: int | None = Field(
        default=None, ge=1, description="Use at most this many examples of each split."
    )
    scaling: Literal["auto", "standard", "none"] = Field(
        default="auto",
        description="How inputs are scaled: `standard` to mean 0 and variance 1 on train, "
        "while `auto` first compresses a table's long-tailed columns.",
    )
    calendar: Literal["auto"] | bool = Field(
        default="auto",
        description="Adds the cycles of the day, week and year to dates, `time` included: "
        "`auto` those that training spans several times, `true` all that the dates can show.",
    )

    header: bool | None = Field(
        default=None, description="Whether a text table names its columns; inferred by default."
    )
    skip_lines: int | None = Field(
        default=None, ge=0, description="Lines above a text table; inferred by default."
    )
    separator: str | None = Field(
        default=None,
        description="The character between cells, `tab` or `space`; inferred by default.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark; inferred by default."
    )
    encoding: str | None = Field(
        default=None, description="A text table's encoding, such as cp1250; inferred by default."
    )
    sheet: str | None = Field(
        default=None, description="The name of a workbook's sheet; by default the largest."
    )
    missing: list[str] | None = Field(
        default=None,
        description="The spellings of a missing value, in place of NA, ?, null and the like.",
    )
    drop: list[ColumnKey] = Field(default=[], description="Columns to leave out.")
    numeric: list[ColumnKey] = Field(
        default=[], description="Columns to use as numbers, whatever they look like."
    )
    categorical: list[ColumnKey] = Field(
        default=[], description="Columns to use as categories, whatever they look like."
    )

    text: ColumnKey | list[ColumnKey] | None = Field(
        default=None,
        description="The column of free text, or a list of them, for a [backbone](text.md).",
    )
    use_columns: bool = Field(
        default=False,
        description="Whether members also get a table's other columns, beside its text or images.",
    )

    image_size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = Field(
        default=None,
        description="The side, or [height, width], that images are resized to; by default "
        "their median size, at most 224, or a backbone's own size.",
    )
    augment: list[Literal["crop", "flip"]] | None = Field(
        default=None,
        description="Random changes to training images; by default both for the built-in "
        "cifar10 and cifar100, and none otherwise.",
    )
    crop_padding: int = Field(
        default=2, ge=1, le=256, description="Black pixels added to each side before a crop."
    )
    memory_gb: float | None = Field(
        default=None,
        ge=0,
        description="Data that would fill more gigabytes than this trains from disk; by default "
        "an eighth of the machine's memory, and a quarter for decoded images.",
    )
    loader_workers: int | None = Field(
        default=None,
        ge=0,
        le=256,
        description="Processes of each worker that read a Dataset, or decode images, ahead of "
        "training; by default one per core, from 4 to 16, once reading proves slow.",
    )
    cache: str | None = Field(
        default=None,
        description="The folder for downloads and encoded data; by default "
        "$ENSEMBLAGE_CACHE, else ~/.cache/ensemblage.",
    )

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _fraction_or_path(cls, value: Any) -> Any:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = float(value)
        if isinstance(value, os.PathLike) or (isinstance(value, str) and value):
            return str(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
            raise ValueError("must be a fraction from 0 to below 1, or a file")
        return float(value)

    @field_validator("source", "cache", "unlabelled", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, os.PathLike) else value

    @field_validator("drop", "numeric", "categorical", "augment", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("sheet", mode="before")
    @classmethod
    def _year_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @field_validator("missing", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str | int | float) else value
        return [str(item) for item in value] if isinstance(value, list) else value

    @field_validator("target", "text")
    @classmethod
    def _some_column(cls, value: Any) -> Any:
        if value == []:
            raise ValueError("must name at least one column")
        return value

    @field_validator("separator")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value or "", value)
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("must be one character, 'tab' or 'space'")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        if value is not None:
            try:
                "a".encode(codecs.lookup(value).name)
            except (LookupError, ValueError):
                raise ValueError("is not a known encoding; try utf-8 or cp1252") from None
        return value

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        fractions = [
            fraction for fraction in (self.validation, self.test) if isinstance(fraction, float)
        ]
        if sum(fractions) >= 1:
            raise ValueError("validation and test must add up to less than 1")
        if self.group is not None and self.time is not None:
            raise ValueError("group and time are two ways to split; set only one")
        return self

    def text_keys(self) -> list[str | int]:
        if self.text is None:
            return []
        return self.text if isinstance(self.text, list) else [self.text]

    def roles(self) -> dict[str, str | int]:
        """The keys that set a column apart from the inputs, and their values."""
        values = {"group": self.group, "weight": self.weight, "time": self.time}
        return {key: value for key, value in values.items() if value is not None}

    def absolute(self) -> Self:
        """The same settings, independent of the working folder."""
        changes = {key: _absolute(place) for key, place in self.places().items()}
        if self.cache is not None:
            changes["cache"] = str(Path(self.cache).expanduser().resolve())
        return self.model_copy(update=changes)

    def check(self) -> None:
        """Raises InputError if a local file or folder that it names is absent."""
        for key, place in self.places().items():
            if place.lower().startswith(("http://", "https://", "ftp://")):
                raise InputError(
                    f"data.{key}: {redact(place)} is a web address. Download it first."
                )
            path = local_path(place)
            if path is None or os.path.exists(path):
                continue
            nearby = os.listdir(path.parent) if os.path.isdir(path.parent) else []
            close = difflib.get_close_matches(path.name, [*nearby, *BUILT_IN], n=1, cutoff=0.7)
            hint = f" Did you mean {close[0]}?" if close else ""
            if not close and key == "source" and not path.suffix:
                hint = f" The built-in names are {', '.join(BUILT_IN)}."
            raise InputError(f"data.{key}: {path} does not exist.{hint}")

    def cache_folder(self) -> Path:
        return Path(self.cache).expanduser() if self.cache else default_cache_folder()

    def places(self) -> dict[str, str]:
        """The keys that name a source, and their values."""
        values: dict[str, Any] = {
            "source": self.source,
            "validation": self.validation,
            "test": self.test,
        }
        if self.unlabelled not in (None, SHUFFLED):
            values["unlabelled"] = self.unlabelled
        return {key: value for key, value in values.items() if isinstance(value, str)}


def default_cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ensemblage"
    return Path(os.environ.get("ENSEMBLAGE_CACHE") or usual).expanduser()


def local_path(place: str) -> Path | None:
    """The file or folder behind a source; None for a name, a URI, an object or a module."""
    if place == MEMORY or place in BUILT_IN or is_uri(place):
        return None
    if reference := references.parse(place):
        return reference.file
    return Path(place).expanduser()


def _absolute(place: str) -> str:
    if references.is_reference(place):
        return references.absolute(place)
    path = local_path(place)
    # Links are kept: a cached file's link has the telling name, and its target a hash.
    return place if path is None else os.path.abspath(path)
