"""A user's own LightGBM or CatBoost model, which takes the table's columns as they come."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph, Value
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.base import DataInfo
from members.data.tabular.encoder import TableEncoder
from members.specs import TARGET_FORMS
from members.task import Task
from members.trees.boosters import CatBoostBooster, LightGBMBooster, threads_for
from members.trees.cells import as_codes, as_numbers, as_words, label_key
from members.trees.member import read_file, store_file

IMPORTED = "imported"
"""Their kind in model.json."""
_LEAST_PROBABILITY = 1e-12


class ImportedMember(nn.Module, ABC):
    """Its entry of model.json says how the file's features and classes match the table's.

    Attributes:
        file: The name that the user's file had.
        columns: The table's name for each of the model's features.
    """

    library: ClassVar[str]
    suffix: ClassVar[str]

    def __init__(self, file: str, content: bytes, info: DataInfo) -> None:
        super().__init__()
        self.file, self.content, self.info = file, content, info
        self.columns: list[str] = []
        self.eval()

    @staticmethod
    def read(path: Path, encoder: TableEncoder, info: DataInfo) -> "ImportedMember":
        """Refuses a file whose features, task or classes are not the table's."""
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(
                f"ensemble.trees: {path} is neither lightgbm, catboost nor a file that can be "
                f"read ({error.strerror})."
            ) from None
        form = TARGET_FORMS[info.task]
        if form.has_probabilities and not form.has_classes:
            raise InputError(
                f"ensemble.trees: data.task={info.task} takes no model file such as {path.name}. "
                "Name lightgbm or catboost, to train a booster for each label."
            )
        member = _kind_of(path.name, content)(path.name, content, info)
        member.columns = _matching_columns(path.name, member.features(), encoder)
        member.check_task()
        return member

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], info: DataInfo) -> "ImportedMember":
        content = read_file(folder, entry["files"][0])
        member = _kind_of(entry["file"], content)(entry["file"], content, info)
        member.columns = entry["columns"]
        return member

    def save(self, folder: Path) -> dict[str, Any]:
        """Copies the file, and returns the member's entry of model.json."""
        return {
            "kind": IMPORTED,
            "model": self.library,
            "file": self.file,
            "files": [store_file(folder, self.content, self.suffix)],
            "columns": self.columns,
        }

    def forward(self, table: Table | None) -> Tensor:
        """[n, C] logits, or [n, D] standardised values."""
        if table is None:
            raise InputError(f"{self.file} needs the table's own columns, and not encoded inputs.")
        names = [table.match(name) for name in self.columns]
        absent = [name for name, found in zip(self.columns, names, strict=True) if found is None]
        if absent:
            raise InputError(f"{self.file} needs {listed(absent)} by name, in {table.source}.")
        found = self.predict(table, [str(name) for name in names]).reshape(len(table), -1)
        if not self.has_classes:
            return torch.from_numpy((found - self.info.target_mean) / self.info.target_scale)
        return torch.from_numpy(np.log(found.clip(_LEAST_PROBABILITY)))

    def export(self, graph: Graph, features: Value, task: Task) -> Value:
        raise InputError("a model file of your own reads the raw table, which the graph lacks.")

    @property
    def has_classes(self) -> bool:
        return TARGET_FORMS[self.info.task].has_classes

    def refuse_task(self, what: str) -> InputError:
        info = self.info
        wanted = f"{'the classes' if self.has_classes else 'the values of'} {listed(info.names)}"
        return InputError(f"{self.file} predicts {what}, but this run predicts {wanted}.")

    @abstractmethod
    def features(self) -> list[str] | int:
        """Their names, or their number if the model was trained on an array."""

    @abstractmethod
    def check_task(self) -> None: ...

    @abstractmethod
    def predict(self, table: Table, names: list[str]) -> np.ndarray:
        """[n, C] probabilities in the order of the run's classes, or [n, D] values."""


class _LightGBMFile(ImportedMember):
    library, suffix = "lightgbm", LightGBMBooster.suffix

    def __init__(self, file: str, content: bytes, info: DataInfo) -> None:
        from lightgbm.basic import LightGBMError

        super().__init__(file, content, info)
        if b"end of parameters" not in content:  # The library may crash on such a file.
            raise InputError(f"{file} is truncated.")
        try:
            self._model = LightGBMBooster.from_bytes(content.replace(b"\r\n", b"\n")).model
        except (LightGBMError, ValueError) as error:
            raise InputError(f"LightGBM cannot read {file}: {error}") from None
        self._categories = self._pandas_categories()

    def features(self) -> list[str] | int:
        names = self._model.feature_name()
        return len(names) if names == [f"Column_{at}" for at in range(len(names))] else names

    def check_task(self) -> None:
        objective = self._model.params.get("objective", "custom")
        classes = self._model.num_model_per_iteration()
        if objective in ("binary", "cross_entropy"):
            classes = 2
        if objective in ("custom", "lambdarank", "rank_xendcg", "cross_entropy_lambda"):
            raise self.refuse_task(f"scores of the objective {quoted(objective)}")
        if classes != self.info.outputs or (classes > 1) != self.has_classes:
            raise self.refuse_task(f"{classes} classes" if classes > 1 else "one value")

    def predict(self, table: Table, names: list[str]) -> np.ndarray:
        matrix = np.empty((len(table), len(names)))
        for place, name in enumerate(names):
            if place in self._categories:
                matrix[:, place] = as_codes(table, name, self._categories[place])
            else:
                matrix[:, place] = as_numbers(table, name, self.file)
        found = self._model.predict(matrix, num_threads=threads_for(len(table)))
        if not self.has_classes:
            return found
        found = np.stack([1 - found, found], axis=1) if found.ndim == 1 else found
        # The file names no classes. LightGBM's own classifier counts them in sorted order.
        names = self.info.names
        return found[:, [sorted(names).index(name) for name in names]]

    def _pandas_categories(self) -> dict[int, list[Any]]:
        """By feature, the values that pandas had turned into codes."""
        stored = self._model.pandas_categorical or []
        places = sorted(self._model.params.get("categorical_feature") or [])
        if stored and len(stored) != len(places):
            raise InputError(
                f"{self.file} stores the values of {len(stored)} pandas categories for "
                f"{len(places)} categorical features, and not which belong where. Train it with "
                "an unordered category dtype for each categorical feature."
            )
        return dict(zip(places, stored, strict=False))


class _CatBoostFile(ImportedMember):
    library, suffix = "catboost", CatBoostBooster.suffix

    def __init__(self, file: str, content: bytes, info: DataInfo) -> None:
        CatBoostBooster.require()
        from catboost import CatBoostError

        super().__init__(file, content, info)
        try:
            self._model = CatBoostBooster.from_bytes(content).model
        except CatBoostError:
            raise InputError(f"CatBoost cannot read {file}. Is it truncated?") from None
        self._categorical = set(self._model.get_cat_feature_indices())
        self._loss = self._model.get_all_params().get("loss_function", "").partition(":")[0]
        self._classes = [label_key(each) for each in self._model.classes_.tolist()]

    def features(self) -> list[str] | int:
        names = self._model.feature_names_
        return len(names) if names == [str(at) for at in range(len(names))] else names

    def check_task(self) -> None:
        model = self._model
        if model.get_text_feature_indices() or model.get_embedding_feature_indices():
            raise InputError(f"{self.file} takes texts or embeddings, which cannot be given.")
        is_classifier = self._loss in (
            "Logloss",
            "CrossEntropy",
            "MultiClass",
            "MultiClassOneVsAll",
        )
        if is_classifier != self.has_classes:
            raise self.refuse_task(f"by the loss {quoted(self._loss)}")
        if is_classifier and self._class_order() is None:
            raise self.refuse_task(f"the classes {listed(self._classes)}")

    def predict(self, table: Table, names: list[str]) -> np.ndarray:
        import pandas as pd

        columns = {
            feature: as_words(table, name)
            if place in self._categorical
            else as_numbers(table, name, self.file)
            for place, (feature, name) in enumerate(
                zip(self._model.feature_names_, names, strict=True)
            )
        }
        kind = "Exponent" if self._loss in ("Poisson", "Tweedie") else "RawFormulaVal"
        kind = "Probability" if self.has_classes else kind
        found = self._model.predict(
            pd.DataFrame(columns), kind, thread_count=threads_for(len(table))
        )
        if self.has_classes:
            return found[:, self._class_order()]
        if found.size != len(table) * self.info.outputs:
            raise self.refuse_task(f"{found.size // len(table)} values")
        return found

    def _class_order(self) -> list[int] | None:
        """The model's place for each of the run's classes: by label, or else in sorted order."""
        names = self.info.names
        keys = [label_key(name) for name in names]
        if set(keys) == set(self._classes):
            return [self._classes.index(key) for key in keys]
        counted = [label_key(number) for number in range(len(names))]
        if self._classes == counted or (not self._classes and len(names) == 2):
            return [sorted(names).index(name) for name in names]
        return None


def _kind_of(file: str, content: bytes) -> type[ImportedMember]:
    if content.startswith(b"CBM1"):
        return _CatBoostFile
    if content.startswith(b"tree"):
        return _LightGBMFile
    raise InputError(
        f"{file} is neither LightGBM's text model nor CatBoost's .cbm. Write it with the "
        "library's save_model. Pickles are not opened."
    )


def _matching_columns(file: str, features: list[str] | int, encoder: TableEncoder) -> list[str]:
    inputs = [column.name for column in encoder.columns]
    columns = [name for name in encoder.layout if name not in encoder.targets]
    if isinstance(features, int):
        if features != len(columns):
            raise InputError(
                f"{file} takes {features} features without names, but the table has "
                f"{len(columns)} columns beside the target. Train it on a DataFrame."
            )
        features = columns
    # LightGBM stores a space as an underscore.
    known = {name.replace(" ", "_"): name for name in encoder.layout}
    known |= {name: name for name in encoder.layout}
    unknown = [name for name in features if name not in known]
    if unknown:
        raise InputError(f"{file} takes {listed(unknown)}, which the table lacks. Add them to it.")
    unused = [known[name] for name in features if known[name] not in inputs]
    if unused:
        raise InputError(
            f"{file} takes {listed(unused)}, which this run does not use as input. Keep a "
            "dropped column with data.numeric or data.categorical."
        )
    return [known[name] for name in features]
