"""An ONNX graph under construction, to which columns and members add their own parts."""

import itertools
from typing import Any

import numpy as np

OPSET, ML_OPSET, IR_VERSION = 18, 3, 10
ML = "ai.onnx.ml"


class Value:
    """A tensor in the graph. Arithmetic adds nodes, and Python's numbers become doubles."""

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", to=_element_type(dtype))

    def reshape(self, *shape: int) -> "Value":
        return self.op("Reshape", np.array(shape, np.int64))

    def take(self, places: Any, axis: int = 1) -> "Value":
        return self.op("Gather", np.array(places, np.int64), axis=axis)

    def sum(self, axis: int, keepdims: bool = False) -> "Value":
        return self.op("ReduceSum", np.array([axis], np.int64), keepdims=int(keepdims))

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        return self.op("Where", chosen, otherwise)

    def clip(self, low: Any, high: Any) -> "Value":
        return self.op("Max", low).op("Min", high)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __mod__(self, period: float) -> "Value":
        return self - (self / period).op("Floor") * period


class Graph:
    """Needs the package onnx only once it is used."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._functions: list[Any] = []
        self._domains = {"": OPSET, ML: ML_OPSET}
        self._numbers = itertools.count()

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._inputs]

    def input(self, name: str, dtype: Any, *shape: int | str) -> Value:
        """`shape` is that of one example. A word stands for any length."""
        self._inputs.append(_declared(name, dtype, shape))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: Any, *shape: int) -> None:
        self._add_node("Identity", [value.name], name)
        self._outputs.append(_declared(name, dtype, shape))

    def constant(self, content: Any) -> Value:
        from onnx import numpy_helper

        array = content if isinstance(content, np.ndarray) else np.array(content, np.float64)
        self._constants.append(numpy_helper.from_array(array, self._new_name()))
        return Value(self, self._constants[-1].name)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        values = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        name = self._new_name()
        self._add_node(kind, [each.name for each in values], name, **attributes)
        return Value(self, name)

    def concatenate(self, values: list[Value], axis: int = 1) -> Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def call(self, model: Any, *inputs: Value) -> list[Value]:
        """Takes in a whole ModelProto, and returns its outputs."""
        from onnx import compose

        graph = compose.add_prefix_graph(model.graph, f"{self._new_name()}/", inplace=True)
        for declared, value in zip(graph.input, inputs, strict=True):
            self._add_node("Identity", [value.name], declared.name)
        self._nodes.extend(graph.node)
        self._constants.extend(graph.initializer)
        self._functions.extend(model.functions)
        self._domains = {each.domain: each.version for each in model.opset_import} | self._domains
        return [Value(self, each.name) for each in graph.output]

    def to_model(self, metadata: dict[str, str]) -> Any:
        from onnx import helper

        graph = helper.make_graph(
            self._nodes, "ensemble", self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*each) for each in self._domains.items()],
            functions=self._functions,
            ir_version=IR_VERSION,
            producer_name="ensemblage",
        )
        helper.set_model_props(model, metadata)
        return model

    def _new_name(self) -> str:
        return f"\\{next(self._numbers)}"  # Unlike any column's.

    def _add_node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> None:
        from onnx import helper

        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))


def _element_type(dtype: Any) -> int:
    from onnx import helper

    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype))


def _declared(name: str, dtype: Any, shape: tuple[int | str, ...]) -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, _element_type(dtype), ["N", *shape])
