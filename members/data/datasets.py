"""The user's own map-style torch Dataset."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np
import torch

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import from_columns
from analysis.io.text import listed
from members.data.base import Inputs
from members.data.dataset_labels import listed_labels, own_classes
from members.data.encoder import EncodedSplit, Encoder
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.randomness import CPU, preserved_globals, seed_globals

_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_PROBES = 16


def is_dataset(value: object) -> bool:
    if isinstance(value, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
        raise InputError(
            f"A {type(value).__name__} cannot be indexed. Give a Dataset with __len__ and "
            "__getitem__, such as a DataLoader's .dataset."
        )
    plain = isinstance(value, str | bytes | Mapping | tuple | list) or hasattr(value, "dtype")
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def collate_fn_of(dataset: Any) -> Callable[[list[Any]], Any] | None:
    while isinstance(dataset, torch.utils.data.Subset) and not hasattr(dataset, "collate_fn"):
        dataset = dataset.dataset
    return getattr(dataset, "collate_fn", None)


def read_items(
    dataset: Any,
    rows: Any,
    seed: int | None,
    keep: Callable[[Any], Any] = lambda item: item,
    collate: Callable[[list[Any]], Any] = list,
) -> Any:
    """Without a seed each item is read under the same one, and so is the same in any batch."""
    items = []
    with preserved_globals(CPU):
        for place, row in enumerate(rows):
            if seed is None or place == 0:
                seed_globals(seed or 0, CPU)
            items.append(keep(dataset[int(row)]))
        return collate(items)


class DatasetEncoder(Encoder):
    """Applies no scaling: a Dataset does its own."""

    kind: Literal["dataset"] = "dataset"
    structure: Literal["tensor", "tuple", "dict"]
    shapes: dict[str, list[int]]
    """By key, or by position for a tensor or tuple."""
    dtypes: dict[str, str]
    collated: bool = False
    """Whether the Dataset's own `collate_fn` makes the batches, whose shapes may then vary."""

    @classmethod
    def fit(cls, raw: RawSplit, rows: np.ndarray, diagnostics: Diagnostics) -> Self:
        if collate := collate_fn_of(raw.inputs):
            first = read_items(raw.inputs, rows[:_PROBES], None, collate=collate)
        else:
            (first,) = read_items(raw.inputs, rows[:1], None)
        if isinstance(first, Mapping):
            # Hugging Face's collators rename `label` to `labels`.
            unused = [*raw.reserved, *(_TARGET_KEYS if collate else ())]
            first = {key: value for key, value in first.items() if key not in unused}
        elif isinstance(first, tuple | list) and len(first) > 1:
            first = first[0] if len(first) == 2 else tuple(first[:-1])
        else:
            raise InputError("A Dataset's collate_fn must return (inputs, targets) or a dict.")
        structure: Literal["tensor", "tuple", "dict"] = "tensor"
        fields = {"0": first}
        if isinstance(first, Mapping):
            structure = "dict"
            fields = {key: value for key, value in first.items() if not _is_text(value)}
            if dropped := [key for key in first if key not in fields]:
                diagnostics.note(f"Dropped: {listed(dropped)} (text).")
        elif _is_tuple(first):
            structure, fields = "tuple", {str(place): value for place, value in enumerate(first)}
        tensors = {key: _tensor(value) for key, value in fields.items()}
        return cls(
            structure=structure,
            collated=collate is not None,
            shapes={key: list(t.shape[1:] if collate else t.shape) for key, t in tensors.items()},
            dtypes={key: str(t.dtype).removeprefix("torch.") for key, t in tensors.items()},
        )

    def input_shape(self) -> Any:
        return self.arranged(self.shapes, list)

    def arranged(self, fields: dict[str, Any], sequence: type = tuple) -> Any:
        if self.structure == "tensor":
            return fields["0"]
        return dict(fields) if self.structure == "dict" else sequence(fields.values())

    def fields(self, item: Any) -> dict[str, torch.Tensor]:
        """The inputs in one item or collated batch, with or without its target."""
        if self.structure == "dict":
            item = item if isinstance(item, Mapping) or not _is_tuple(item) else item[0]
            if absent := [k for k in self.shapes if not isinstance(item, Mapping) or k not in item]:
                raise InputError(f"An example lacks the input {listed(absent)}.")
            values = [item[key] for key in self.shapes]
        else:
            values = list(item) if _is_tuple(item) else [item]
            if self.structure == "tuple" and _is_tuple(values[0]):
                values = list(values[0])
            if len(values) < len(self.shapes):
                raise InputError(f"An example has {len(values)} of the {len(self.shapes)} inputs.")
        fields = dict(zip(self.shapes, map(_tensor, values), strict=False))
        for key, tensor in fields.items():
            if not self.collated and list(tensor.shape) != self.shapes[key]:
                raise InputError(
                    f"An example has shape {list(tensor.shape)} where the first had "
                    f"{self.shapes[key]}. Resize them to one shape, or give the Dataset a "
                    "collate_fn that pads a batch."
                )
        return fields

    def encode(
        self, inputs: Any, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> "DatasetSplit":
        split = DatasetSplit(self, inputs, rows)
        probes = np.arange(min(len(rows), _PROBES))
        first, again, other = (split.stacked(probes, seed) for seed in (1, 1, 2))
        if not _same(first, again):
            raise InputError(
                "The Dataset gives different examples under one seed, so members would not see "
                "the same batch. Draw from the global torch, numpy.random or random generator."
            )
        split.random = not _same(first, other)
        if self.collated and not split.random and len(probes):
            backwards = split.stacked(probes[::-1], 1)
            if not _same(first, {key: values.flip(0) for key, values in backwards.items()}):
                raise InputError(
                    "The Dataset's collate_fn must keep the order of the examples, which is that "
                    "of their targets. To pack sequences, pass enforce_sorted=False."
                )
        return split


class DatasetSplit(EncodedSplit):
    def __init__(self, encoder: DatasetEncoder, dataset: Any, rows: np.ndarray) -> None:
        super().__init__(len(rows))
        self.encoder, self.dataset, self.positions = encoder, dataset, rows
        self.random = False

    @property
    def is_lazy(self) -> bool:
        return True

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        batch = self.stacked(indices, seed)
        return self.encoder.arranged({key: self._send(value) for key, value in batch.items()})

    def stacked(self, indices: np.ndarray, seed: int | None) -> dict[str, torch.Tensor]:
        encoder, rows = self.encoder, self.positions[indices]
        if not len(rows):
            batch = {key: torch.empty(0, *shape) for key, shape in encoder.shapes.items()}
        elif encoder.collated and (collate := collate_fn_of(self.dataset)):
            batch = encoder.fields(read_items(self.dataset, rows, seed, collate=collate))
            if wrong := [list(t.shape) for t in batch.values() if t.shape[:1] != (len(rows),)]:
                raise InputError(
                    f"The Dataset's collate_fn gave shape {wrong[0]} for {len(rows)} examples. "
                    "Put the examples first, as batch_first=True does."
                )
        else:
            items = read_items(self.dataset, rows, seed, encoder.fields)
            if encoder.collated and len({tuple(t.shape for t in i.values()) for i in items}) > 1:
                raise InputError("Give the Dataset the collate_fn that the model was trained with.")
            batch = {key: torch.stack([item[key] for item in items]) for key in encoder.shapes}
        return {key: _cast(batch[key], dtype) for key, dtype in encoder.dtypes.items()}

    def digests(self) -> None:
        return None


def read_dataset(dataset: Any, settings: DataSettings) -> RawSplit:
    """Reads every target, since the split is stratified and the classes must be known."""
    if len(dataset) == 0:
        raise InputError("The Dataset is empty.")
    (first,) = read_items(dataset, [0], None)
    keys = _target_keys(first, settings)
    group = settings.group
    if group is not None and not (isinstance(first, Mapping) and group in first):
        raise InputError(f"data.group: the Dataset's items are not dicts with the key {group!r}.")

    def target_of(item: Any) -> list[Any]:
        return [value for key in keys for value in _flat(item[key])]

    probes = np.unique(np.linspace(0, len(dataset) - 1, _PROBES).astype(np.int64))
    probed = read_items(dataset, probes, 1, target_of)
    if repr(probed) != repr(read_items(dataset, probes, 2, target_of)):
        raise InputError("The Dataset's targets are random; only its inputs may be.")
    # torchvision's data sets list their targets, which saves decoding every image.
    known: Any = getattr(dataset, "targets", None)
    rows = [_flat(value) for value in known] if hasattr(known, "__len__") else []
    if len(rows) != len(dataset) or [rows[row] for row in probes] != probed:
        rows = read_items(dataset, range(len(dataset)), 0, target_of)
    classes, labels = own_classes(dataset), listed_labels(dataset)
    if classes is None and labels is not None and rows == labels.given[:, None].tolist():
        rows, classes = labels.numbers[:, None].tolist(), labels.classes
    if len(widths := {len(row) for row in rows}) > 1:
        raise InputError(f"The Dataset's targets differ in length: {sorted(widths)[:5]}.")
    names = keys if keys != [-1] and widths == {len(keys)} else target_names(len(rows[0]))
    raw = RawSplit(dataset, from_columns("the Dataset", names, map(list, zip(*rows, strict=True))))
    if isinstance(first, Mapping):
        raw.reserved = [*keys, *[str(group)] * (group is not None)]
    if group is not None:
        values = read_items(dataset, range(len(dataset)), 0, lambda item: _flat(item[group]))
        raw.groups = np.array([str(value) for value in values])
    if type(rows[0][0]) is int:
        raw.classes = classes
    return raw


def target_names(count: int) -> list[str]:
    return ["target"] if count == 1 else [f"target_{place}" for place in range(count)]


def _target_keys(item: Any, settings: DataSettings) -> list[Any]:
    if not isinstance(item, Mapping):
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError("A Dataset's items must be (input, target) or a dict.")
        return [-1]
    target = settings.target
    keys: list[Any] = target if isinstance(target, list) else [target]
    if target is None:
        keys = [key for key in _TARGET_KEYS if key in item][:1]
    if not keys or any(key not in item for key in keys):
        raise InputError(f"Set data.target to one of the Dataset's keys: {listed(item)}.")
    return keys


def _flat(value: Any) -> list[Any]:
    return (value if isinstance(value, torch.Tensor) else np.asarray(value)).reshape(-1).tolist()


def _is_text(value: Any) -> bool:
    """Of one example, or of each in a batch."""
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)


def _is_tuple(value: Any) -> bool:
    """A list of plain numbers is one input, and any other list is several."""
    if isinstance(value, list):
        return not all(isinstance(element, int | float | list) for element in value)
    return isinstance(value, tuple)


def _tensor(value: Any) -> torch.Tensor:
    if hasattr(value, "getbands"):  # A PIL image.
        pixels = np.atleast_3d(np.array(value if value.mode == "L" else value.convert("RGB")))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255
    try:
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise InputError(
            f"A Dataset's inputs must be numeric, not {type(value).__name__}."
        ) from None
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _cast(values: torch.Tensor, dtype: str) -> torch.Tensor:
    cast = values.to(getattr(torch, dtype))
    may_differ = cast.dtype != values.dtype and not cast.is_floating_point()
    if may_differ and not torch.equal(cast.to(values.dtype), values):
        raise InputError(f"The model takes {dtype} values, and an input has others, or fractions.")
    return cast


def _same(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    return all(torch.equal(first[key].nan_to_num(), second[key].nan_to_num()) for key in first)
