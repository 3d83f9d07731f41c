"""Tells folders of classes from folders of splits."""

import re
from collections import defaultdict
from pathlib import Path

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from members.data.split_names import split_name


def split_folders(pictures: list[Path], folder: Path, diagnostics: Diagnostics) -> dict[str, Path]:
    """The folder that holds each split's classes. Empty if `folder` itself holds the classes."""
    below: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for file in pictures:
        top, *rest = file.relative_to(folder).parts
        below[top].append(tuple(rest))
    classes = {top: _class_folders(paths) for top, paths in below.items() if paths[0]}
    tops = _split_tops(classes)
    if not tops:
        _warn_of_equal_subfolders(classes, diagnostics)
        return {}
    by_split: dict[str, list[str]] = defaultdict(list)
    for top, split in tops.items():
        by_split[split].append(top)
    for split, alike in by_split.items():
        if len(alike) > 1:
            raise InputError(
                f"{listed(alike)} in {folder} all name the {split} split. Merge them, or give "
                "data.source, data.validation and data.test a folder each."
            )
    ignored = [top for top in below if top not in tops]
    if ignored:
        diagnostics.warn(
            f"Skipped {listed(ignored, 3)} beside the split folders {listed(tops)}. If those are "
            "classes, put their images directly in them."
        )
    roots = {}
    for top, split in tops.items():
        # Unpacking an archive often doubles its folder.
        doubled = all(path[0] == top and len(path) > 2 for path in below[top])
        roots[split] = folder / top / top if doubled else folder / top
    return roots


def _class_folders(paths: list[tuple[str, ...]]) -> set[str]:
    """The subfolders of a folder with images at these paths; none if most lie directly in it."""
    nested = [path[0] for path in paths if len(path) > 1]
    return set(nested) if 2 * len(nested) > len(paths) else set()


def _split_tops(classes: dict[str, set[str]]) -> dict[str, str]:
    """The split of each top folder that is one, given the subfolders of them all."""
    exact = {top: split for top in classes if (split := split_name(top))}
    training = [top for top, split in exact.items() if split == "train"]
    if training:
        # Beside cars and planes, a folder of trains is a class.
        is_split = any(classes[top] for top in training) or len(exact) == len(classes)
        return exact if is_split else {}
    named = {top: split for top in classes if (split := _split_within(top))}
    nested = [classes[top] for top in named if classes[top]]
    if nested and len(named) == len(classes):
        return named
    share_classes = len(nested) > 1 and bool(set.intersection(*nested))
    return named if share_classes else {}


def _split_within(name: str) -> str | None:
    """The split in a name such as training_set, seg_test, TrainData or val2017."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = [re.sub("(dataset|set|data|images|imgs)$", "", word) for word in words]
    splits = {split for split in map(split_name, stems) if split}
    return splits.pop() if len(splits) == 1 else None


def _warn_of_equal_subfolders(classes: dict[str, set[str]], diagnostics: Diagnostics) -> None:
    if len(classes) < 2:
        return
    first, *others = classes.values()
    if len(first) > 1 and all(other == first for other in others):
        diagnostics.warn(
            f"The classes are {listed(classes, 3)}, which each hold the folders "
            f"{listed(sorted(first), 3)}. If {quoted(min(first))} is a class, call the folders "
            "above it train, validation and test."
        )
