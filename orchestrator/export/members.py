"""The members in the graph: the networks through torch.onnx, and the others by themselves."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from analysis.io.onnx_graph import OPSET, Graph, Value
from members.backbones.preprocessing import BackbonePreprocessor
from members.data.base import Inputs
from members.data.datasets import DatasetEncoder
from members.data.text import TextEncoder
from members.ensemble import TrainedEnsemble
from members.models.calling import run_module
from members.trees.imported import ImportedMember
from members.trees.member import TreeMember
from orchestrator.export.inputs import ExportedInputs


def export_members(
    graph: Graph, trained: TrainedEnsemble, used: list[int], inputs: ExportedInputs
) -> Value:
    """[used, N, width] doubles: probabilities, or outputs in standardised units."""
    found, networks = {}, []
    for index in used:
        module = trained.modules[index]
        if isinstance(module, TreeMember | ImportedMember):
            with _naming(trained.names[index]):
                found[index] = module.export(graph, inputs.encoded[0], trained.task)
        else:
            networks.append(index)
    if networks:
        model = _converted(trained, networks, _example(trained, inputs))
        for index, outputs in zip(networks, graph.call(model, *inputs.encoded), strict=True):
            found[index] = trained.task.export_averaged(outputs.cast(np.float64))
    stack = [found[index].reshape(1, -1, trained.task.width) for index in used]
    return graph.concatenate(stack, axis=0)


class _Networks(nn.Module):
    """Some members on one batch, behind the backbones that they share."""

    def __init__(self, trained: TrainedEnsemble, networks: list[int]) -> None:
        super().__init__()
        self.trained = trained
        self.members = nn.ModuleList(trained.modules[index] for index in networks)
        backbones = getattr(trained.preprocessor, "backbones", {})
        self.backbones = nn.ModuleList(each.network() for each in backbones.values())
        self.training = False

    def forward(self, *encoded: Tensor) -> tuple[Tensor, ...]:
        preprocessor, task = self.trained.preprocessor, self.trained.task
        inputs: Inputs = encoded[0]
        if isinstance(preprocessor.encoder, DatasetEncoder):
            fields = dict(zip(preprocessor.encoder.shapes, encoded, strict=True))
            inputs = preprocessor.encoder.arranged(fields)
        if isinstance(preprocessor, BackbonePreprocessor):
            inputs = preprocessor.through_backbones(inputs)
        return tuple(task.outputs(run_module(each, inputs, task)[None])[0] for each in self.members)


def _example(trained: TrainedEnsemble, inputs: ExportedInputs) -> tuple[Tensor, ...]:
    """A batch of the encoded inputs."""
    if isinstance(trained.preprocessor.encoder, TextEncoder):
        feed = inputs.feed
        return (torch.from_numpy((feed["input_ids"] + 1) * feed["attention_mask"]),)
    with warnings.catch_warnings(action="ignore"):  # Of the made-up examples.
        split = trained.preprocessor.prepare(inputs.examples).encoded
    batch = split.inputs(np.arange(len(split)))
    if isinstance(batch, Tensor):
        return (batch.contiguous(),)
    return tuple(batch.values() if isinstance(batch, dict) else batch)


def _converted(trained: TrainedEnsemble, networks: list[int], example: tuple[Tensor, ...]) -> Any:
    """The ModelProto of these members."""
    any_length = torch.export.Dim.DYNAMIC
    axes = (0, 1) if isinstance(trained.preprocessor.encoder, TextEncoder) else (0,)
    shapes = tuple(dict.fromkeys(axes, any_length) for _ in example)

    def convert(some: list[int]) -> Any:
        with torch.no_grad(), _quiet():
            program = torch.onnx.export(
                _Networks(trained, some),
                example,
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        return program.model_proto

    try:
        return convert(networks)
    except torch.onnx.OnnxExporterError as error:
        for index in networks if len(networks) > 1 else ():  # To find the one at fault.
            with _naming(trained.names[index]):
                convert([index])
        raise _refusal(", ".join(trained.names[index] for index in networks), error) from None


@contextmanager
def _naming(member: str) -> Iterator[None]:
    try:
        yield
    except (torch.onnx.OnnxExporterError, InputError) as error:
        raise _refusal(member, error) from None


def _refusal(member: str, error: BaseException) -> InputError:
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0][:300]
    return InputError(f"Cannot export the member {member}: {cause}")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns of its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
