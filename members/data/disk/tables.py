"""From tables of any size to splits that are mapped from the cache."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.progress import progress
from analysis.io.redaction import redact
from analysis.io.source import Columns, Source, TableSource
from analysis.io.table import Table, concatenated, from_frame, is_frame
from members.data.base import DataInfo
from members.data.choosing import check_rows, choose_rows, find_periods
from members.data.disk.encoding import SplitWriter, open_splits
from members.data.disk.pieces import Mapper, piece_readers
from members.data.disk.survey import Survey, chunk_rows, read_roles, survey
from members.data.encoder import FitOptions
from members.data.fitting import Encoded, describe, fit_encoder, open_listed_images
from members.data.preprocessing import AnyEncoder, Preprocessor
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.source_identity import code_identity, source_identity
from members.data.sources import as_raw_splits
from members.data.store import StoreWriter, cached_store, memory_for, size_text
from members.data.tabular.encoder import TableEncoder
from members.data.targets import known_targets, read_targets

_HEAD_ROWS = 64
# The sources count by their own identity, and unlabelled inputs stay in memory.
_NOT_IN_STORE = {"source", "source_args", "unlabelled", *DataSettings.INCIDENTAL}


@dataclass
class TablesOnDisk:
    """The arguments are `load_data`'s. `sources` are by split, and include "train"."""

    sources: dict[str, Source]
    settings: DataSettings
    options: FitOptions
    fitted: tuple[AnyEncoder, DataInfo] | None
    mapper: Mapper

    @classmethod
    def of(cls, found: Mapping[str, Any], *arguments: Any) -> Self | None:
        """None unless each split that `open_splits` found is a table."""
        sources = {}
        for name, each in found.items():
            table = from_frame(each) if is_frame(each) else each
            source = TableSource(table) if isinstance(table, Table) else table
            if not isinstance(source, Source) or source.rows == 0:
                return None
            sources[name] = source
        return cls(sources, *arguments)

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for source in self.sources.values())

    def are_needed(self, size: float) -> bool:
        """Whether so many bytes are too many, and the columns are inputs rather than images."""
        if size <= memory_for(self.settings):
            return False
        heads = self._heads()
        for_backbone = self.options.backbone_size is not None
        open_listed_images(heads, self.settings, for_backbone, Diagnostics())
        fits = self.fitted is None or isinstance(self.fitted[0], TableEncoder)
        has_backbone = self.settings.text is not None or self.settings.use_columns
        return fits and not has_backbone and isinstance(heads["train"].inputs, Table)

    def load(self, diagnostics: Diagnostics) -> Encoded:
        """Encodes them, unless the cache has them already."""
        name = redact(self.settings.source)
        cache = self.settings.cache_folder()
        store, was_there = cached_store(
            cache, self._identity(), name, lambda writer: self._fill(writer, diagnostics)
        )
        about = store.about
        for note in about["notes"]:
            diagnostics.note(note)
        for warning in about["warnings"]:
            diagnostics.warn(warning)
        diagnostics.note(
            f"Training from disk (data.memory_gb): {size_text(sum(store.sizes().values()))} in "
            f"{store.folder}, {'encoded earlier' if was_there else 'which later runs reuse'}. "
            "See `ensemblage cache`."
        )
        encoder = Preprocessor.from_json(about["preprocessor"]).encoder
        assert isinstance(encoder, TableEncoder)
        splits = open_splits(store, encoder)
        return Encoded(
            encoder, DataInfo(**about["info"]), splits, about["periods"], store["seen_inputs"]
        )

    def _heads(self) -> dict[str, RawSplit]:
        heads = {
            name: next(source.chunks(size=_HEAD_ROWS)) for name, source in self.sources.items()
        }
        return as_raw_splits(heads, self.settings)

    def _identity(self) -> Any:
        """All that the store depends on."""
        settings = self.settings.model_dump(mode="json", exclude=_NOT_IN_STORE)
        settings |= {name: None for name in self.sources if name != "train"}
        fitted = None
        if self.fitted is not None:
            fitted = [self.fitted[0].model_dump(mode="json"), asdict(self.fitted[1])]
        sources = {name: source_identity(source) for name, source in self.sources.items()}
        return [code_identity(), sources, settings, self.options.embed, fitted]

    def _fill(self, writer: StoreWriter, diagnostics: Diagnostics) -> dict[str, Any]:
        settings, fitted = self.settings, self.fitted
        surveys = {
            name: survey(self.sources[name], list(head.targets.columns), settings)
            for name, head in self._heads().items()
        }
        self._require_scratch(writer, surveys)
        samples = as_raw_splits({name: each.labelled for name, each in surveys.items()}, settings)
        if fitted is None:
            of_samples = read_targets(samples, settings, diagnostics)
        else:
            of_samples = known_targets(samples, fitted[1], settings)
        raw, targets = {}, replace(of_samples, values={})
        for name, source in self.sources.items():
            raw[name], targets.values[name] = read_roles(
                source, name, samples, of_samples, settings, writer, diagnostics
            )
        scratch = list(writer.arrays)
        check_rows(samples, of_samples, settings, diagnostics, whole=targets)
        chosen = choose_rows(raw, targets, settings, diagnostics, on_disk=True)
        periods = find_periods(raw, chosen, diagnostics)
        if fitted is None:
            rows = chosen["train"][1]
            encoder = self._fit(surveys["train"], rows, diagnostics)
            info = describe(targets, targets.values["train"][rows], encoder)
        else:
            encoder, info = fitted
        assert isinstance(encoder, TableEncoder)
        del surveys
        split_writer = SplitWriter(writer, chosen, raw, targets, encoder, settings)
        splits = split_writer.write(self.sources, self.mapper, diagnostics)
        for name in scratch:
            writer.delete(name)
        pa.default_memory_pool().release_unused()  # Nothing that follows could reuse it.
        return {
            "preprocessor": Preprocessor(encoder).to_json(),
            "info": asdict(info),
            "splits": splits,
            "periods": periods,
            "notes": diagnostics.notes,
            "warnings": diagnostics.warnings,
        }

    def _require_scratch(self, writer: StoreWriter, surveys: Mapping[str, Survey]) -> None:
        """The exact size follows from the fit. Where there is no room even to get there, guess."""
        rows = sum(each.rows for each in surveys.values())
        scratch = 8 * rows * len(self._heads()["train"].reserved)
        if writer.free() < scratch:
            writer.require(2 * scratch + rows * (16 + 4 * len(self.sources["train"].names)))

    def _fit(self, found: Survey, train: np.ndarray, diagnostics: Diagnostics) -> AnyEncoder:
        """Fits on the sample's training rows, or on all of them where data.limit leaves few."""
        sample = found.sample
        if len(sample) < found.rows and len(train) <= len(sample):
            sample = concatenated(list(self._training_chunks(found.rows, train, None)))
        at = np.searchsorted(train, sample.positions()).clip(max=len(train) - 1)
        rows = np.flatnonzero(train[at] == sample.positions())
        raw = as_raw_splits({"train": sample}, self.settings)["train"]
        encoder = fit_encoder(raw, rows, self.settings, diagnostics, self.options)
        encoder.identity = "decoded"
        if len(rows) < len(train):
            assert isinstance(encoder, TableEncoder)
            needed = encoder.needed(self.sources["train"])
            encoder = encoder.refitted(self._training_chunks(found.rows, train, needed))
            diagnostics.note(
                f"The columns' kinds and scaling come from {len(rows):,} of the training rows."
            )
        return encoder

    def _training_chunks(self, count: int, train: np.ndarray, columns: Columns) -> Iterator[Table]:
        source = self.sources["train"]
        size = chunk_rows(len(columns or source.names))
        with progress("Fitting the columns", len(train)) as advance:
            for reader in piece_readers(source, count, {"train": train}, columns, size):
                for piece in reader():
                    yield piece.table
                    advance(len(piece.table))
