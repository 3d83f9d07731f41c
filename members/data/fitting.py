"""Fits the encoder and the targets' scaling, whether on all training rows or on a sample."""

from typing import NamedTuple

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import quoted
from members.data.arrays import ArrayEncoder
from members.data.base import DataInfo
from members.data.datasets import DatasetEncoder
from members.data.encoder import EncodedSplit, FitOptions
from members.data.images.encoder import ImageEncoder
from members.data.images.paths import ListedImages, listed_images, only_path_column
from members.data.images.sources import ImageBytes, Images
from members.data.multimodal import MultimodalEncoder, is_multimodal
from members.data.preprocessing import AnyEncoder
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.tabular.encoder import TableEncoder
from members.data.targets import Targets
from members.data.text import TextEncoder, unused_note


class Encoded(NamedTuple):
    encoder: AnyEncoder
    info: DataInfo
    splits: dict[str, EncodedSplit]
    """Keyed by SPLITS."""
    periods: dict[str, list[str]]
    """As in Provenance."""
    seen_inputs: np.ndarray | None = None
    """As in Data, but for any unlabelled inputs. None unless a store has them."""


def open_listed_images(
    raw: dict[str, RawSplit], settings: DataSettings, for_backbone: bool, diagnostics: Diagnostics
) -> None:
    """Replaces tables with the images that they name, if images are asked for or all there is."""
    table = raw["train"].inputs
    if not isinstance(table, Table) or settings.text is not None or settings.use_columns:
        return
    unused = [*raw["train"].reserved, *(table.find(key, "data.drop") for key in settings.drop)]
    names = [name for name in table.columns if name not in unused]
    declared = settings.categorical or settings.numeric
    if not (
        for_backbone
        or settings.image_size
        or settings.augment
        or (len(names) == 1 and not declared)
    ):
        return
    if name := only_path_column(table, names, "Leave all but one out with data.drop."):
        others = unused_note([other for other in names if other != name])
        diagnostics.note(f"Images: the files in {quoted(name)}.{others}")
        for split in raw.values():
            if isinstance(split.inputs, Table):
                split.inputs = listed_images(split.inputs, split.inputs.find(name, "The images"))


def fit_encoder(
    raw: RawSplit,
    rows: np.ndarray,
    settings: DataSettings,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> AnyEncoder:
    inputs = raw.inputs
    if settings.use_columns and settings.text is None:  # The keys of both kinds apply.
        return MultimodalEncoder.fit(raw, rows, settings, diagnostics, options)
    only_for = {
        "a table": (Table, ("drop", "numeric", "categorical")),
        "images": (Images, ("augment", "image_size")),
    }
    for what, (kind, keys) in only_for.items():
        for key in keys:
            is_listed = key == "drop" and isinstance(inputs, ListedImages)
            if getattr(settings, key) and not isinstance(inputs, kind) and not is_listed:
                raise InputError(f"data.{key} applies only to {what}, and this source is not.")
    if is_multimodal(settings):
        return MultimodalEncoder.fit(raw, rows, settings, diagnostics, options)
    if settings.text is not None:
        return TextEncoder.fit(inputs, raw.reserved, settings, diagnostics)
    if isinstance(inputs, Table):
        targets = list(raw.targets.columns)
        return TableEncoder.fit(inputs, rows, raw.reserved, targets, settings, diagnostics, options)
    if isinstance(inputs, Images):
        if isinstance(inputs, ImageBytes) and raw.targets.whole is not None:
            taken = [*raw.targets.columns, *raw.roles.values()]
            others = unused_note([name for name in raw.targets.whole.columns if name not in taken])
            diagnostics.note(f"Images: {quoted(inputs.column)}.{others}")
        if settings.augment:
            diagnostics.note(f"Augmentation: {' and '.join(settings.augment)} (data.augment).")
        return ImageEncoder.fit(inputs, rows, settings, diagnostics, options)
    if isinstance(inputs, np.ndarray):
        if inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] > 4:
            diagnostics.warn(
                f"Examples of shape {list(inputs.shape[1:])} look like images with their channels "
                "last. For a convolutional model, put channels first or set data.image_size."
            )
        return ArrayEncoder.fit(inputs, rows, settings)
    return DatasetEncoder.fit(raw, rows, diagnostics)


def describe(targets: Targets, train: np.ndarray, encoder: AnyEncoder) -> DataInfo:
    embedded = encoder.embedded() if isinstance(encoder, TableEncoder) else []
    info = DataInfo(targets.type.task, encoder.input_shape(), targets.names, embedded=embedded)
    return targets.type.describe(info, targets, train)
