"""Members that change their backbone: with adapters, or as a whole copy."""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from members.backbones.backbone import Backbone
from members.backbones.joining import join_features
from members.backbones.lora import AdaptedBackbone
from members.data.base import Inputs
from members.data.batches import join_inputs


class FinetunedMember(nn.Module):
    """Normalises each example's features for the head, since training moves their scale."""

    head: nn.Module
    has_columns: bool
    """Whether it is called with its texts or image, and then their rows' columns."""

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if self.has_columns:
            *contents, columns = args
            # In one pass, which members with adapters share.
            together = _normalised(self.features(join_inputs(contents)))
            features = join_features(together.chunk(len(contents)), columns)
        else:
            features = _normalised(self.features(kwargs or (args[0] if len(args) == 1 else args)))
        outputs: Tensor = self.head(features)
        return outputs

    def features(self, inputs: Inputs) -> Tensor:
        """[n, D]"""
        raise NotImplementedError


class LoraMember(FinetunedMember):
    """Its `state_dict` holds the adapters and the head. The backbone is no submodule."""

    def __init__(self, shared: AdaptedBackbone, head: nn.Module, has_columns: bool = False) -> None:
        super().__init__()
        self.shared, self.adapters, self.head = shared, shared.new_adapters(), head
        self.has_columns = has_columns

    def features(self, inputs: Inputs) -> Tensor:
        return self.shared.features(self.adapters, inputs)


class FullMember(FinetunedMember):
    def __init__(self, backbone: Backbone, head: nn.Module, has_columns: bool = False) -> None:
        super().__init__()
        self._features = backbone.features
        self.backbone = copy.deepcopy(backbone.network()).train().requires_grad_(True)
        self.head, self.has_columns = head, has_columns

    def features(self, inputs: Inputs) -> Tensor:
        return self._features(self.backbone, inputs)


def _normalised(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[1:])
