"""What an MLflow model takes and returns, from the description in model.json."""

import datetime
import math
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from members.specs import TARGET_FORMS
from orchestrator.storage.prediction_table import for_each_target, prediction_columns

_PARAMS: tuple[tuple[str, str, Any], ...] = (
    ("coverage", "double", 0.0),
    ("uncertainty", "boolean", False),
    ("abstain", "double", 0.0),
    ("per", "string", ""),
    ("reasons", "long", 0),
    ("warnings", "boolean", False),
)
_LABEL_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}
_TEXT = "An example text."
_IMAGE_SIDE, _LARGEST_EXAMPLE = 8, 10_000


def signature_of(description: dict[str, Any]) -> ModelSignature:
    is_weighted = any("weight" in member for member in description["members"])
    predictor = ("predictor", "string", "weighted" if is_weighted else "uniform")
    return ModelSignature(
        _without_casts(_input_schema(description["preprocessor"])),
        _output_schema(description["data"]["task"], description["data"]["names"]),
        ParamSchema([ParamSpec(*param) for param in (predictor, *_PARAMS)]),
    )


def input_example(preprocessor: dict[str, Any]) -> Any:
    """One made-up input, since the user's rows stay out of the model. None if it would be large."""
    schema = _input_schema(preprocessor)
    if schema.is_tensor_spec():
        shapes = [[1, *(_IMAGE_SIDE if n < 0 else n for n in each.shape[1:])] for each in schema]
        if sum(map(math.prod, shapes)) > _LARGEST_EXAMPLE:
            return None
        arrays = {each.name: np.zeros(s, each.type) for each, s in zip(schema, shapes, strict=True)}
        return arrays if schema.has_input_names() else arrays[None]
    names = schema.input_names()  # Or positions.
    if preprocessor["kind"] == "text":
        return pd.DataFrame([[_TEXT]], columns=names)
    cells = _usual_row(preprocessor)
    return pd.DataFrame([[cells.get(str(name)) for name in names]], columns=names)


def _usual_row(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """A cell for each column that the model reads. An image is left empty."""
    if preprocessor["kind"] == "table":
        return {column["name"]: _usual_cell(column) for column in preprocessor["columns"]}
    cells = dict.fromkeys(preprocessor["contents"], "" if preprocessor["images"] else _TEXT)
    return cells | (_usual_row(preprocessor["table"]) if preprocessor["table"] else {})


def _usual_cell(column: dict[str, Any]) -> Any:
    """The training median, or the first category."""
    if "categories" in column:
        return next(iter(column["categories"]), None)
    if column["kind"] == "number":
        return column["fill"]
    days = column["fill"] / (24 if column["kind"] == "time" else 1)
    moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(days)
    if column["kind"] == "time":
        return f"{moment:%H:%M}"
    return f"{moment:%Y-%m-%dT%H:%MZ}" if column.get("zone") else moment.date().isoformat()


def _input_schema(preprocessor: dict[str, Any]) -> Schema:
    kind = preprocessor["kind"]
    if kind == "table":
        return _table_schema(preprocessor)
    if kind == "text":
        return Schema(
            [ColSpec(AnyType(), preprocessor["column"] if preprocessor["named"] else None)]
        )
    if kind == "multimodal":
        return Schema([ColSpec(AnyType(), name) for name in _usual_row(preprocessor)])
    if kind == "images":
        colour = [3] * (preprocessor["shape"][0] == 3)
        dtype = np.dtype(preprocessor.get("dtype") or "uint8")
        return Schema([TensorSpec(dtype, [-1, -1, -1, *colour])])
    if kind == "array":
        return Schema([TensorSpec(np.dtype(preprocessor["dtype"]), [-1, *preprocessor["shape"]])])
    named = preprocessor["structure"] != "tensor"
    return Schema(
        [
            TensorSpec(np.dtype(preprocessor["dtypes"][key]), [-1, *shape], key if named else None)
            for key, shape in preprocessor["shapes"].items()
        ]
    )


def _without_casts(schema: Schema) -> Schema | None:
    """MLflow casts JSON to a tensor's type, which would make 1.9 an integer 1 without a word.

    Tensors of objects with one axis let any array pass as it is. They refuse a DataFrame, though,
    so rows of integers get no schema. Either way, the preprocessing checks shapes and values.
    """
    if not schema.is_tensor_spec():
        return schema
    tensors = [each for each in schema.inputs if isinstance(each, TensorSpec)]
    first = tensors[0]
    if first.name is None and first.type.kind != "f" and len(first.shape) == 2:
        return None
    return Schema(
        [
            each if each.type.kind == "f" else TensorSpec(np.dtype(object), [-1], each.name)
            for each in tensors
        ]
    )


def _table_schema(preprocessor: dict[str, Any]) -> Schema:
    """Leaves types to the preprocessing: as `double`, MLflow would refuse a column of integers."""
    layout, targets = preprocessor["layout"], preprocessor["targets"]
    inputs = [name for name in layout if name not in targets]
    # MLflow cuts surplus unnamed columns off the end, which is right only if the target is there.
    if not preprocessor["named"] and inputs == layout[: len(inputs)]:
        return Schema([ColSpec(AnyType()) for _ in inputs])
    required = {column["name"]: not column.get("is_time") for column in preprocessor["columns"]}
    if not any(required.values()):  # MLflow wants one at least.
        required = dict.fromkeys(required, True)
    return Schema([ColSpec(AnyType(), name, needed) for name, needed in required.items()])


def _output_schema(task: str, names: list[Any]) -> Schema:
    types = dict.fromkeys(prediction_columns(task, names), "double")
    form = TARGET_FORMS[task]
    if form.has_classes:
        types["prediction"] = _LABEL_TYPES[type(names[0])]
    elif form.has_probabilities:
        types |= dict.fromkeys(for_each_target("prediction", names), "long")
    return Schema([ColSpec(kind, name) for name, kind in types.items()])
