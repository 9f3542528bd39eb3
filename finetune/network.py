"""A network is an encoder and a head. These are the parts that several methods share."""

import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.encoding.bags import Matrix
from topwork.finetune.encoding.inputs import Batch, Settings


class Head(nn.Module):
    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._settings = settings

    @property
    def settings(self) -> Settings:
        """What its method's `build` needs to make it again, empty."""
        return self._settings


class Network(nn.Module):
    def __init__(self, encoder: nn.Module | None, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def rate_shares(self) -> dict[Tensor, float]:
        """The weights to train, and each one's share of the learning rate."""
        backbone = next((part for part in self.modules() if isinstance(part, Backbone)), None)
        shares = backbone.rate_shares() if backbone else {}
        trained = (weight for weight in self.parameters() if weight.requires_grad)
        return {weight: shares.get(weight, 1.0) for weight in trained}

    def forward(self, batch: Batch) -> Tensor:
        features = self.encoder(batch) if self.encoder else batch
        device = (features if isinstance(features, Tensor) else features.values).device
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
        self.weight = nn.Parameter(torch.zeros(features, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Matrix) -> Tensor:
        outputs: Tensor = self.scaler(features) @ self.weight + self.bias
        return outputs
