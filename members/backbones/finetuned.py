"""Members that change their backbone: with adapters, or as a whole copy."""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from members.backbones.backbone import Backbone
from members.backbones.lora import AdaptedBackbone
from members.data.base import Inputs


class FinetunedMember(nn.Module):
    """Normalises each example's features for the head, since training moves their scale."""

    head: nn.Module

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        features = self.features(kwargs or (args[0] if len(args) == 1 else args))
        outputs: Tensor = self.head(F.layer_norm(features, features.shape[1:]))
        return outputs

    def features(self, inputs: Inputs) -> Tensor:
        """[n, D]"""
        raise NotImplementedError


class LoraMember(FinetunedMember):
    """Its `state_dict` holds the adapters and the head. The backbone is no submodule."""

    def __init__(self, shared: AdaptedBackbone, head: nn.Module) -> None:
        super().__init__()
        self.shared, self.adapters, self.head = shared, shared.new_adapters(), head

    def features(self, inputs: Inputs) -> Tensor:
        return self.shared.features(self.adapters, inputs)


class FullMember(FinetunedMember):
    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self._features = backbone.features
        self.backbone = copy.deepcopy(backbone.network()).train().requires_grad_(True)
        self.head = head

    def features(self, inputs: Inputs) -> Tensor:
        return self._features(self.backbone, inputs)
