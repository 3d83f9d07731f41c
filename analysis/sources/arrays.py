"""Arrays in memory, and the .npz and .npy files that hold them."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit, log_softmax, logit

from analysis.io.errors import InputError
from analysis.io.text import listed
from analysis.predictions import Kind, Predictions
from analysis.scratch import CHUNK_VALUES
from analysis.tasks import task_of
from analysis.tasks.classification import SUM_TOLERANCE

INPUT_KINDS = ("probs", "logits", "log_probs", "votes", "values", "gaussian", "multilabel")
_KEYS = (*INPUT_KINDS, "labels", "names", "classes")


class _Read(NamedTuple):
    kind: Kind
    outputs: np.ndarray
    labels: np.ndarray
    names: list[Any]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Makes a block of the outputs one of this kind."""


def from_mapping(arrays: Mapping[str, Any], kind: str | None = None) -> Predictions:
    """From `labels`, one of INPUT_KINDS, and optionally members' `names` and `classes`."""
    kinds = [name for name in INPUT_KINDS if name in arrays]
    if "labels" not in arrays or len(kinds) != 1:
        raise InputError(
            f"Expected `labels` and exactly one of {', '.join(INPUT_KINDS)}, but found: "
            f"{', '.join(map(str, arrays)) or 'nothing'}."
        )
    names = arrays.get("names"), arrays.get("classes")
    return from_arrays(arrays[kinds[0]], arrays["labels"], kind or kinds[0], *names)


def from_arrays(
    outputs: Any, labels: Any, kind: str | None = None, members: Any = None, classes: Any = None
) -> Predictions:
    """Checks the shapes. The numbers themselves are checked as they are analysed."""
    outputs, labels = _array(outputs, "predictions"), _array(labels, "labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    _check_axes(outputs, labels)
    if outputs.ndim == 3 and outputs.shape[2] == 1:
        outputs = outputs[:, :, 0]
    kind = kind or _infer_kind(outputs, labels)
    if kind not in INPUT_KINDS:
        raise InputError(f"--kind is {kind!r}, but must be one of {', '.join(INPUT_KINDS)}.")
    size, examples = outputs.shape[:2]
    members = [f"member {index}" for index in range(size)] if members is None else _names(members)
    if len(members) != size:
        raise InputError(f"`names` has {len(members)} entries for {size} members.")
    names = None if classes is None else _names(classes)

    read = _READERS[kind](outputs, labels, kind, names)

    def blocks() -> Iterator[np.ndarray]:
        step = max(1, CHUNK_VALUES // read.outputs[:, 0].size)
        for start in range(0, examples, step):
            with np.errstate(invalid="ignore"):
                block = read.convert(read.outputs[:, start : start + step])
            yield block

    members, rows = list(map(str, members)), np.arange(examples)
    return Predictions(read.kind, members, read.names, read.labels, rows, blocks)


def _columns(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[M, N, width] outputs and [N, D] labels, as numbers."""
    outputs = _numbers(outputs, "predictions").reshape(*outputs.shape[:2], -1)
    return outputs, _numbers(labels, "labels").reshape(len(labels), -1).astype(np.float64)


def _values(outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None) -> _Read:
    outputs, labels = _columns(outputs, labels)
    targets = labels.shape[1]
    if targets != outputs.shape[2]:
        raise InputError(f"The labels have {targets} targets and the values {outputs.shape[2]}.")
    return _Read("values", outputs, labels, [f"target {index}" for index in range(targets)])


def _gaussians(outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None) -> _Read:
    outputs, labels = _columns(outputs, labels)
    targets = labels.shape[1]
    if 2 * targets != outputs.shape[2]:
        raise InputError(
            f"Gaussian members give {2 * targets} numbers for an example, the means "
            f"and then the standard deviations, but these give {outputs.shape[2]}."
        )
    return _Read("gaussian", outputs, labels, [f"target {index}" for index in range(targets)])


def _votes(outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None) -> _Read:
    _require_one_class(labels)
    return _Read("votes", *_index_votes(outputs, labels))


def _distributions(outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None) -> _Read:
    outputs = _numbers(outputs, "predictions")
    if labels.ndim == 2 and _are_several_labels(outputs, labels, kind):
        return _several_labels(outputs, labels, kind, names)
    _require_one_class(labels)
    if outputs.ndim == 2:
        outputs = _two_columns(outputs.astype(np.float64), kind)
    labels = _index_labels(labels, names)
    names = _column_names(names, outputs)
    if kind == "logits":
        return _Read("log_probs", outputs, labels, names, _log_softmax)
    return _Read("probs" if kind == "probs" else "log_probs", outputs, labels, names)


def _label_logits(outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None) -> _Read:
    outputs = _numbers(outputs, "predictions")
    if outputs.min() >= 0 and outputs.max() <= 1:
        raise InputError(
            "multilabel outputs are logits, but all of these lie between 0 and 1. If they are "
            "probabilities, name the array `probs`, or pass --kind probs."
        )
    return _several_labels(outputs, labels, "logits", names)


def _are_several_labels(outputs: np.ndarray, labels: np.ndarray, kind: str) -> bool:
    """Whether [N, L] labels are 0 or 1, and are not one class for each example written so."""
    if labels.dtype.kind == "U" or not np.isin(labels, (0, 1)).all():
        return False
    if (labels.sum(axis=1) != 1).any():
        return True
    return kind == "probs" and bool(np.abs(outputs.sum(axis=-1) - 1).max() > SUM_TOLERANCE)


def _several_labels(
    outputs: np.ndarray, labels: np.ndarray, kind: str, names: list | None
) -> _Read:
    outputs, labels = _columns(outputs, labels)
    if labels.shape[1] != outputs.shape[2]:
        raise InputError(
            f"Several labels need a column of 0 or 1 for each, but the labels have "
            f"{labels.shape[1]} and the predictions {outputs.shape[2]}."
        )
    low, high, to_logits = _TO_LOGITS[kind]
    if np.fmin.reduce(outputs, axis=None) < low or np.fmax.reduce(outputs, axis=None) > high:
        raise InputError(
            f"These {kind} of several labels do not all lie between {low:g} and {high:g}. Are "
            "they logits? Name the array `logits`, or pass --kind logits."
        )
    names = _column_names(names, outputs)
    labels = task_of("multilabel").stored_labels(labels, names)
    return _Read("multilabel", outputs, labels, names, lambda b: to_logits(b.astype(np.float64)))


def _require_one_class(labels: np.ndarray) -> None:
    if labels.ndim != 1:
        raise InputError(
            f"Labels have shape {list(labels.shape)}, but should be one class per example. "
            "If they are one-hot, take their argmax. Several labels at once are 0 or 1, with "
            "probabilities or with --kind multilabel for logits."
        )


def _column_names(names: list[Any] | None, outputs: np.ndarray) -> list[Any]:
    names = names or list(range(outputs.shape[2]))
    if len(names) != outputs.shape[2]:
        raise InputError(f"`classes` has {len(names)} names for {outputs.shape[2]} columns.")
    return names


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return log_softmax(logits.astype(np.float64), axis=2)


_READERS = {
    "probs": _distributions,
    "logits": _distributions,
    "log_probs": _distributions,
    "votes": _votes,
    "values": _values,
    "gaussian": _gaussians,
    "multilabel": _label_logits,
}
# The lowest and highest output of each kind, and how it becomes a label's logit.
_TO_LOGITS: dict[str, tuple[float, float, Callable[[np.ndarray], np.ndarray]]] = {
    "probs": (0, 1, logit),
    "log_probs": (-np.inf, 0, lambda logs: logit(np.exp(logs))),
    "logits": (-np.inf, np.inf, np.asarray),
}


def read_npz(path: Path) -> dict[str, Any]:
    with _numpy_file(path) as archive:
        if isinstance(archive, np.ndarray):
            raise InputError(f"{path} holds a single array. Save it with numpy.savez.")
        return {key: archive[key] if key in _KEYS else None for key in archive.files}


def read_npy(path: Path) -> np.ndarray:
    with _numpy_file(path) as array:
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path} is an .npz archive. Rename it, and give it alone.")
        return array


@contextmanager
def _numpy_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            start = file.read(6)
            if not start.startswith((b"PK", b"\x93NUMPY", b"\x80")):
                raise InputError(f"{path} is empty or not a NumPy file.")
            file.seek(0, os.SEEK_SET)
            yield np.load(file, allow_pickle=False)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Parquet is streamed.") from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{path} holds a pickled array, and loading one can run code. Save plain numbers "
                "or text instead, for example with .astype(float) or .astype(str)."
            ) from error
        raise InputError(f"{path} is truncated or damaged: {error}.") from error


def _array(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object:  # As pandas hands over text and mixed columns.
            array = np.array(array.tolist())
    except ValueError as error:
        shapes = sorted({np.shape(part) for part in values if hasattr(part, "shape")})
        raise InputError(f"The {what} have mismatched lengths: {shapes or error}.") from error
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The {what} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biufUS":
        raise InputError(f"The {what} must be numbers or text with no gaps, not {array.dtype}.")
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _names(values: Any) -> list[Any]:
    return _array(values, "names").ravel().tolist()


def _numbers(array: np.ndarray, what: str) -> np.ndarray:
    if array.dtype.kind != "U":
        return array
    try:
        return array.astype(np.float64)
    except ValueError as error:
        cell = str(error).partition(": ")[2].removeprefix("np.str_(").removesuffix(")")
        raise InputError(f"The {what} must be plain numbers, and {cell} is not.") from error


def _check_axes(outputs: np.ndarray, labels: np.ndarray) -> None:
    shape = list(outputs.shape)
    if outputs.ndim not in (2, 3) or labels.ndim not in (1, 2) or not outputs.size:
        raise InputError(
            f"Predictions have shape {shape} and labels {list(labels.shape)}. Expected "
            "[members, examples, classes] or [members, examples], with one label per example."
        )
    if shape[1] != len(labels):
        hint = ""
        if len(labels) in shape:
            hint = " The axes must be [members, examples, classes]: transpose"
            hint += ", or add a first axis for a single member." if outputs.ndim == 2 else "."
        raise InputError(
            f"Predictions of shape {shape} have {shape[1]} examples, but there are "
            f"{len(labels)} labels.{hint}"
        )


def _is_whole(array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype.kind != "f" or not (array % 1 > 0).any()


def _infer_kind(outputs: np.ndarray, labels: np.ndarray) -> str:
    if outputs.dtype.kind == "U":
        distinct = np.unique(labels).astype(str).tolist()
        if len(distinct) > len(labels) / 2 and all(re.search(r"\d", each) for each in distinct):
            raise InputError(
                f"Labels such as {distinct[0]!r} are not plain numbers. Save them without units or "
                "separators or, if they are classes, pass --kind votes."
            )
        return "votes"
    if not _is_whole(labels):
        return "values"
    if outputs.ndim == 3:
        one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all()
        return "probs" if labels.ndim == 1 or one_hot else "values"
    binary = len(np.unique(labels)) <= 2
    if binary and _is_whole(outputs):
        return "votes"
    if binary and not ((outputs < 0) | (outputs > 1)).any():
        return "probs"
    if not binary and not _is_whole(outputs):
        return "values"
    if not binary and (labels.dtype.kind == "U" or len(np.unique(labels)) <= len(labels) / 5):
        return "votes"
    raise InputError(
        "One column per member could be logits, votes or values. Say which with --kind."
    )


def _two_columns(column: np.ndarray, kind: str) -> np.ndarray:
    """A binary problem's single column is that of class 1."""
    with np.errstate(all="ignore"):
        if kind == "probs":
            return np.stack([1 - column, column], axis=2)
        if kind == "logits":
            return np.stack([log_expit(-column), log_expit(column)], axis=2)
        return np.stack([np.log(-np.expm1(column)), column], axis=2)


def _index_labels(labels: np.ndarray, classes: list[Any] | None) -> np.ndarray:
    distinct, inverse = np.unique(labels, return_inverse=True)
    positions = {_key(name): index for index, name in enumerate(classes or [])}
    unknown = [label for label in distinct.tolist() if _key(label) not in positions]
    if not unknown:
        return np.array([positions[_key(label)] for label in distinct.tolist()])[inverse]
    if labels.dtype.kind == "U":
        remedy = "Name the columns in a CSV header or an array `classes`, or give indices from 0."
        remedy = f"The columns are {listed(classes)}." if classes else remedy
        raise InputError(f"The label {unknown[0]!r} names no column. {remedy}")
    return _whole_numbers(labels, "labels")


def _key(name: Any) -> str:
    return str(int(name)) if isinstance(name, float) and name.is_integer() else str(name)


def _whole_numbers(array: np.ndarray, what: str) -> np.ndarray:
    if not (np.abs(array.astype(np.float64)) < 2**62).all():
        raise InputError(f"The {what} hold NaN or an infinite value.")
    if not _is_whole(array):
        raise InputError(
            f"The {what} must be classes, but some are fractions. For regression, the "
            "predictions are `values` (--kind values)."
        )
    return array.astype(np.int64)


def _index_votes(votes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, list]:
    if votes.ndim != 2:
        raise InputError(f"Votes must be [members, examples], not {list(votes.shape)}.")
    if (votes.dtype.kind == "U") != (labels.dtype.kind == "U"):
        raise InputError("Votes and labels must both be text or both be numbers.")
    if votes.dtype.kind != "U":
        votes, labels = _whole_numbers(votes, "votes"), _whole_numbers(labels, "labels")
        if (labels.min(), votes.min(), labels.max()) == (1, 0, votes.max() + 1):
            raise InputError("The labels start at 1 and the votes at 0. Subtract 1 from labels.")
        if labels.min() < 0 <= votes.min():
            raise InputError(f"Label {labels.min()} is out of range: no vote is negative.")
    names = np.union1d(votes, labels)
    return np.searchsorted(names, votes), np.searchsorted(names, labels), names.tolist()
