"""LightGBM's trees as an ONNX model, through onnxmltools."""

import re
from typing import Any

import numpy as np

_CONVERTER_OPSET = 15


def lightgbm_to_onnx(text: str, columns: int) -> Any:
    """A ModelProto on [N, columns] floats. Its last output is the probabilities or the value."""
    import lightgbm
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    text = re.sub(r"(?m)^threshold=(.+)$", _rounded_down, text)
    booster = lightgbm.Booster(model_str=re.sub(r"(?m)^tree_sizes=.*\n", "", text))
    types = [("columns", FloatTensorType([None, columns]))]
    return convert_lightgbm(booster, None, types, target_opset=_CONVERTER_OPSET, zipmap=False)


def _rounded_down(line: re.Match[str]) -> str:
    """ONNX holds thresholds as float32. Rounded up, one would send an equal input the other way."""
    exact = np.array(line[1].split(), np.float64).clip(-3e38, 3e38)
    near = exact.astype(np.float32)
    below = np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)
    return "threshold=" + " ".join(map(repr, below.astype(np.float64).tolist()))
