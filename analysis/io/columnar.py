"""Parquet and Feather files, alone or as the shards of one table."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.file import File
from analysis.io.memory import require_memory
from analysis.io.source import Columns, Source
from analysis.io.table import Table, column_names, from_frame
from analysis.io.text import quoted

_BUFFER_BYTES = 1 << 20


def arrow_format(file: File) -> str | None:
    """The format, if the file is Parquet or Feather."""
    with file.open() as content:
        magic = content.read(6)
    suffix = file.path.suffix.lower()
    if magic.startswith(b"PAR1") or suffix == ".parquet":
        return "parquet"
    return "feather" if magic == b"ARROW1" or suffix == ".feather" else None


class _Group(NamedTuple):
    """A row group of Parquet, or a record batch of Feather."""

    file: File
    number: int
    rows: int
    nbytes: int
    partition: dict[str, Any]
    """The values that its folders give, as in year=2024."""


class ColumnarSource(Source):
    """A column whose type differs among the shards gets the one that holds them all.

    Args:
        folder: Below it, folders such as year=2024 are columns, unless they are `ignored`.
    """

    rows: int

    def __init__(
        self,
        files: Sequence[File],
        name: str,
        folder: PurePath | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        self.files, self.name = files, name
        self._format = arrow_format(files[0]) or "parquet"
        self._first_row = 0
        with self._explained(files[0]):
            keys, partitions = _partitions(files, folder, self._format)
        schemas: list[pa.Schema] = []
        groups = []
        for file, partition in zip(files, partitions, strict=True):
            with self._explained(file), file.open() as content:
                schema, sizes = self._describe(content)
            if schemas and set(schema.names) != set(schemas[0].names):
                raise InputError(f"{files[0].name} and {file.name} of {name} differ in columns.")
            schemas.append(schema)
            groups += [_Group(file, n, *size, partition) for n, size in enumerate(sizes) if size[0]]
        column_names(schemas[0].names, name)
        fields = [_widest([schema.field(key) for schema in schemas]) for key in schemas[0].names]
        fields += [key for key in keys if key.name not in (*schemas[0].names, *ignored)]
        fields = [field for field in fields if not field.name.startswith("__index_level_")]
        self.schema = pa.schema(fields, schemas[0].metadata)
        self.names = column_names(self.schema.names, name)
        self._hold(groups)
        if self.rows == 0:
            raise InputError(f"{name} has no rows.")

    def parts(self, rows: int = 1) -> Sequence[Source]:
        parts, first_row = [], self._first_row
        groups, held = [], 0
        for group in self._groups:
            groups.append(group)
            held += group.rows
            if held >= rows or group is self._groups[-1]:
                part = copy.copy(self)
                part.files = list({each.file.path: each.file for each in groups}.values())
                part._first_row = first_row
                part._hold(groups)
                parts.append(part)
                first_row += held
                groups, held = [], 0
        return parts

    def read(self, columns: Columns = None) -> Table:
        if columns is None:
            require_memory(self.nbytes, f"Reading {self.name}")
        return super().read(columns)

    def read_arrow(self) -> pa.Table:
        """All rows, in the types that the files give them."""
        require_memory(self.nbytes, f"Reading {self.name}")
        return pa.concat_tables(self._arrow_tables(self.schema, self.rows))

    def _hold(self, groups: list[_Group]) -> None:
        self._groups = groups
        self.rows = sum(group.rows for group in groups)
        self.nbytes = max(self.rows * len(self.names) * 8, sum(group.nbytes for group in groups))

    def _describe(self, content: Any) -> tuple[pa.Schema, list[tuple[int, int]]]:
        """A file's schema, and the rows and bytes of each group."""
        if self._format == "feather":
            reader = pa.ipc.open_file(content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            return reader.schema, [(len(batch), batch.nbytes) for batch in batches]
        reader = _parquet(content)
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        return reader.schema_arrow, [(group.num_rows, group.total_byte_size) for group in groups]

    def _tables(self, columns: Columns, size: int) -> Iterator[Table]:
        names = self.names if columns is None else list(columns)
        fields = dict(zip(self.names, self.schema, strict=True))
        schema = pa.schema([fields[name] for name in names], self.schema.metadata)
        # Parquet itself keeps only categories of text.
        described = (self.schema.pandas_metadata or {}).get("columns", ())
        declared = {c["field_name"] for c in described if c["pandas_type"] == "categorical"}
        first_row = self._first_row
        for arrow in self._arrow_tables(schema, size):
            renamed = arrow.rename_columns(names).replace_schema_metadata(schema.metadata)
            table = from_frame(renamed, self.name)
            table.categorical |= {name for name in names if fields[name].name in declared}
            table.first_row = first_row
            first_row += len(table)
            yield table

    def _arrow_tables(self, schema: pa.Schema, size: int) -> Iterator[pa.Table]:
        by_file: dict[PurePath, list[_Group]] = {}
        for group in self._groups:
            by_file.setdefault(group.file.path, []).append(group)
        for groups in by_file.values():
            file, partition = groups[0].file, groups[0].partition
            with self._explained(file), file.open() as content:
                for batch in self._file_batches(content, groups, schema.names, size):
                    columns = [self._column(batch, field, partition, file) for field in schema]
                    yield pa.Table.from_arrays(columns, schema=schema)

    def _file_batches(
        self, content: Any, groups: list[_Group], names: list[str], size: int
    ) -> Iterator[pa.RecordBatch]:
        numbers = [group.number for group in groups]
        if self._format == "feather":
            return map(pa.ipc.open_file(content).get_batch, numbers)
        reader = _parquet(content)
        stored = reader.schema_arrow.names
        # With no column at all, a batch would not have its length.
        wanted = [name for name in stored if name in set(names)] or stored[:1]
        return reader.iter_batches(size, numbers, None if wanted == stored else wanted)

    def _column(
        self, batch: pa.RecordBatch, field: pa.Field, partition: dict[str, Any], file: File
    ) -> pa.Array:
        place = batch.schema.get_field_index(field.name)
        if place < 0:
            return pa.repeat(pa.scalar(partition.get(field.name), field.type), len(batch))
        column = batch.column(place)
        try:
            return column if column.type == field.type else column.cast(field.type)
        except pa.ArrowException:
            raise InputError(
                f"{self.name}: column {quoted(field.name)} is {column.type} in {file.name}, and "
                f"its values do not fit the {field.type} of other files. Save all with one type."
            ) from None

    @contextmanager
    def _explained(self, file: File) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            place = self.name if file.name == self.name else f"{file.name} of {self.name}"
            raise InputError(f"{place} is not readable {self._format.title()}: {cause}") from None


def _parquet(content: Any) -> Any:
    import pyarrow.parquet as pq

    # In nanoseconds, the timestamps of Spark and Hive would wrap around after the year 2262.
    return pq.ParquetFile(
        content, coerce_int96_timestamp_unit="us", buffer_size=_BUFFER_BYTES, pre_buffer=False
    )


def _partitions(
    files: Sequence[File], folder: PurePath | None, kind: str
) -> tuple[list[pa.Field], list[dict[str, Any]]]:
    """The columns that folders give, and each file's values."""
    if folder is None or not any("=" in str(f.path.parent.relative_to(folder)) for f in files):
        return [], [{} for _ in files]
    import pyarrow.dataset as ds

    dataset = ds.dataset(
        [file.path.as_posix() for file in files],
        filesystem=files[0].filesystem,
        format=kind,
        partitioning="hive",
        partition_base_dir=folder.as_posix(),
    )
    values = [ds.get_partition_keys(f.partition_expression) for f in dataset.get_fragments()]
    return list(dataset.partitioning.schema), values


def _widest(fields: list[pa.Field]) -> pa.Field:
    """A field that holds a column of all shards. Numbers beside text become text."""
    name, kinds = fields[0].name, list(dict.fromkeys(field.type for field in fields))
    if len(kinds) == 1:
        return pa.field(name, kinds[0])
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    if all(pa.types.is_dictionary(kind) for kind in kinds) and len(set(plain)) == 1:
        return pa.field(name, pa.dictionary(pa.int32(), plain[0]))
    try:
        schemas = [pa.schema([(name, kind)]) for kind in plain]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return pa.field(name, pa.large_string())
