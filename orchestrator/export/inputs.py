"""For each kind of data: the file's inputs, and made-up examples to check the file on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph, Value
from members.backbones.preprocessing import BackbonePreprocessor
from members.backbones.splits import TokenSplit
from members.data.arrays import ArrayEncoder
from members.data.datasets import DatasetEncoder
from members.data.images.encoder import ImageEncoder
from members.data.preprocessing import Preprocessor
from members.data.tabular.encoder import TableEncoder
from members.data.text import TextEncoder

_ROWS, _IMAGES = 200, 5
_TEXTS = ["Yes.", "Where is my card? It has not come.", "The order of 3 May was late, again"]


@dataclass
class ExportedInputs:
    """
    Attributes:
        encoded: The tensors that the run's encoder would give.
        examples: Some inputs as `predict` takes them, and `feed` the same as the file does.
    """

    encoded: list[Value]
    examples: Any
    feed: dict[str, np.ndarray]
    metadata: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None


def export_inputs(graph: Graph, preprocessor: Preprocessor) -> ExportedInputs:
    encoder, rng = preprocessor.encoder, np.random.default_rng(0)
    if isinstance(encoder, TableEncoder):
        return _table(graph, encoder, rng)
    if isinstance(encoder, ArrayEncoder):
        return _array(graph, encoder, rng)
    if isinstance(encoder, ImageEncoder):
        return _images(graph, encoder, rng)
    if isinstance(encoder, DatasetEncoder):
        return _tensors(graph, encoder, rng)
    if isinstance(encoder, TextEncoder) and isinstance(preprocessor, BackbonePreprocessor):
        return _text(graph, preprocessor)
    raise InputError("A run on text or images with columns (data.use_columns) cannot be exported.")


def _table(graph: Graph, encoder: TableEncoder, rng: np.random.Generator) -> ExportedInputs:
    frame, feed = {}, {}
    for column in encoder.columns:
        frame[column.name], feed[column.name] = column.made_up(_ROWS, rng)
    columns = [{"name": column.name, "kind": column.kind} for column in encoder.columns]
    return ExportedInputs([encoder.export(graph)], pd.DataFrame(frame), feed, {"columns": columns})


def _array(graph: Graph, encoder: ArrayEncoder, rng: np.random.Generator) -> ExportedInputs:
    shape = (_ROWS if len(encoder.shape) == 1 else _IMAGES, *encoder.shape)
    if encoder.integers:
        whole = rng.integers(2, size=shape)
        return ExportedInputs([graph.input("x", np.int64, *encoder.shape)], whole, {"x": whole})
    along_second_axis = (-1, *[1] * (len(encoder.shape) - 1))
    mean, scale = (np.reshape(each, along_second_axis) for each in (encoder.mean, encoder.scale))
    scaled = (graph.input("x", np.float64, *encoder.shape) - mean) / scale
    examples = rng.normal(mean, scale, shape)
    examples.flat[0] = np.nan
    encoded = scaled.op("IsNaN").where(0, scaled).cast(np.float32)
    return ExportedInputs([encoded], examples, {"x": examples})


def _images(graph: Graph, encoder: ImageEncoder, rng: np.random.Generator) -> ExportedInputs:
    channels, height, width = encoder.shape
    dtype = np.uint8 if encoder.dtype in (None, "uint8") else np.float32
    mean, scale = np.array(encoder.mean, np.float32), np.array(encoder.scale, np.float32)
    pixels = graph.input("pixels", dtype, height, width, channels).cast(np.float32)
    scaled = (pixels - mean) / scale
    scaled = scaled.op("IsNaN").where(np.zeros(1, np.float32), scaled)
    drawn = rng.normal(mean, scale, (_IMAGES, height, width, channels))
    if encoder.dtype in (None, "uint8", "uint16"):
        whole = encoder.dtype or "uint8"
        drawn = drawn.clip(0, np.iinfo(whole).max).astype(whole)
    encoded = scaled.op("Transpose", perm=[0, 3, 1, 2])
    return ExportedInputs([encoded], drawn, {"pixels": drawn.astype(dtype)})


def _tensors(graph: Graph, encoder: DatasetEncoder, rng: np.random.Generator) -> ExportedInputs:
    """A Dataset's own transforms stay outside the file."""
    encoded, feed, fields = [], {}, {}
    for key, shape in encoder.shapes.items():
        name = {"tensor": "x", "tuple": f"x{key}", "dict": key}[encoder.structure]
        dtype = np.dtype(encoder.dtypes[key])
        draw = rng.normal(size=(_IMAGES, *shape))
        fields[key] = feed[name] = (draw if dtype.kind == "f" else draw > -1).astype(dtype)
        encoded.append(graph.input(name, dtype, *shape))
    return ExportedInputs(encoded, encoder.arranged(fields), feed)


def _text(graph: Graph, preprocessor: BackbonePreprocessor) -> ExportedInputs:
    backbones = list(preprocessor.backbones.values())
    if len({backbone.tokenizer for backbone in backbones}) > 1:
        raise InputError("The run's backbones have different tokenizers, and a file takes one.")
    ids, mask = (graph.input(name, np.int64, "L") for name in ("input_ids", "attention_mask"))
    tokens = TokenSplit(_TEXTS, backbones[0]).inputs(np.arange(len(_TEXTS))).numpy()
    feed = {"input_ids": (tokens - 1).clip(0), "attention_mask": (tokens > 0).astype(np.int64)}
    encoded = (ids + np.ones(1, np.int64)) * mask  # As a TokenSplit serves them.
    return ExportedInputs([encoded], _TEXTS, feed, tokenizer=backbones[0].tokenizer)
