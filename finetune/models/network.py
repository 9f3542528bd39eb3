"""A network is encoders and a head. These are the parts that several methods share."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.tensors import Matrix, dense
from topwork.finetune.data.examples import Modality
from topwork.finetune.encoding.inputs import Batch, Settings


class Head(nn.Module):
    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._settings = settings

    @property
    def settings(self) -> Settings:
        """What its method's `build` needs to make it again, empty."""
        return self._settings


class Encoders(nn.Module):
    """One encoder for each modality that has one. Their outputs lie beside the table's features."""

    def __init__(self, parts: Mapping[Modality, nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleDict({str(name): part for name, part in parts.items()})

    @property
    def backbones(self) -> dict[Modality, Backbone]:
        return cast(dict[Modality, Backbone], dict(self.parts.items()))

    def forward(self, batches: Mapping[Modality, Batch]) -> Tensor:
        parts = [
            self.parts[name](batch) if name in self.parts else dense(batch)
            for name, batch in batches.items()
        ]
        return torch.cat(parts, dim=1)


class Network(nn.Module):
    def __init__(self, encoder: Encoders | None, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, batch: Batch) -> Tensor:
        features = self.encoder(batch) if self.encoder else batch
        device = (features if isinstance(features, Tensor) else features[0]).device
        # Heads are cheap, and distances and kernels need the precision.
        with torch.autocast(device.type, enabled=False):
            outputs: Tensor = self.head(features)
        return outputs


class Scaler(nn.Module):
    """Centres and scales dense features. Sparse ones are left as they are, to stay sparse."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: Matrix, *, per_column: bool) -> None:
        if isinstance(features, Tensor):
            variance, self.centre = torch.var_mean(features, dim=0, correction=0)
            # The floor keeps a feature that hardly varied in training from swamping the rest.
            floor = 0.05 * variance.median() + 1e-4 * variance.mean()
            spread = variance + floor if per_column else variance.mean().expand_as(variance)
            self.scale = torch.where(spread > 0, spread.sqrt(), 1)

    def forward(self, features: Matrix) -> Matrix:
        return (features - self.centre) / self.scale if isinstance(features, Tensor) else features


class LinearHead(Head):
    """A linear layer that reads dense and sparse features alike."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features=features)
        self.scaler = Scaler(features)
        # NumPy's zeros take no memory until they are used, and loading replaces them unused.
        self.weight = nn.Parameter(torch.from_numpy(np.zeros((features, outputs), np.float32)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Matrix) -> Tensor:
        outputs: Tensor = self.scaler(features) @ self.weight + self.bias
        return outputs
