"""The labels that a Dataset lists, as torchvision's do, followed through what wraps it."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset


class ListedLabels(NamedTuple):
    given: np.ndarray
    """[N] the class numbers that the items should have."""
    numbers: np.ndarray
    """[N] their places in `classes`. These differ where joined Datasets have other classes."""
    classes: list[str]


def own_classes(dataset: Any) -> list[str] | None:
    """The name of each class number, where the Dataset itself, or its whole, has them."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    names = [str(name) for name in classes]
    return names if len(set(names)) == len(names) else None


def listed_labels(dataset: Any) -> ListedLabels | None:
    """What the innermost Datasets list. A wrapper may change labels, so compare them with its."""
    classes, targets = own_classes(dataset), getattr(dataset, "targets", None)
    if classes is not None and hasattr(targets, "__len__"):
        numbers = np.asarray(targets)
        fits = numbers.shape == (len(dataset),) and numbers.dtype.kind in "iu"
        return ListedLabels(numbers, numbers, classes) if fits else None
    if isinstance(dataset, Subset):
        whole = listed_labels(dataset.dataset)
        rows = np.asarray(dataset.indices, np.int64)
        return whole and ListedLabels(whole.given[rows], whole.numbers[rows], whole.classes)
    if isinstance(dataset, ConcatDataset):
        return _joined([listed_labels(part) for part in dataset.datasets])
    inner = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, Dataset)]
    if len(inner) == 1 and inner[0] is not dataset and hasattr(inner[0], "__len__"):
        return listed_labels(inner[0])
    return None


def _joined(found: list[ListedLabels | None]) -> ListedLabels | None:
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    places = {name: place for place, name in enumerate(classes)}
    numbers = []
    for part in parts:
        renumbered = np.array([places[name] for name in part.classes])
        numbers.append(np.where(part.numbers < 0, -1, renumbered[part.numbers]))
    given = np.concatenate([part.given for part in parts])
    return ListedLabels(given, np.concatenate(numbers), classes)
