"""From the states of a text's tokens to one vector: pooling, and then any projection."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from topwork.finetune.encoding.packing import PackedBatch

MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Each with its flag in sentence-transformers' older format, in the order that flags are joined."""
ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


class Pooling(NamedTuple):
    modes: tuple[str, ...] = ("mean",)
    """Their vectors lie side by side."""
    prompt_tokens: int = 0
    """How many tokens at the start of a text are left out."""

    def of_lines(self, states: Tensor, lines: PackedBatch) -> Tensor:
        """One vector for each side of each row, over all its windows."""
        count, pool, states = lines.rows * lines.sides, lines.pool.flatten(), states.flatten(0, 1)
        empty = states.new_zeros(count + 1, states.shape[1])  # The last place takes the padding.

        def pooled(mode: str) -> Tensor:
            weights = self._weights(mode, lines.position, lines.is_last).flatten()
            if mode == "max":
                places = pool.where(weights > 0, count)[:, None].expand_as(states)
                return empty.scatter_reduce(0, places, states, "amax", include_self=False)
            totals = _divisor(mode, weights.new_zeros(count + 1).index_add(0, pool, weights))
            return empty.index_add(0, pool, states * (weights / totals[pool])[:, None])

        return torch.cat([pooled(mode)[:count] for mode in self.modes], dim=1)

    def of_padded(self, states: Tensor, mask: Tensor) -> Tensor:
        """For the layout that other libraries use: one text to a line, padded on the right."""
        is_last = mask - nn.functional.pad(mask[:, 1:], (0, 1))

        def pooled(mode: str) -> Tensor:
            weights = self._weights(mode, mask.cumsum(1) - 1, is_last) * mask
            weights = weights.to(states.dtype)[:, :, None]
            if mode == "max":
                return states.masked_fill(weights == 0, torch.finfo(states.dtype).min).amax(1)
            return (states * weights).sum(1) / _divisor(mode, weights.sum(1))

        return torch.cat([pooled(mode) for mode in self.modes], dim=1)

    def _weights(self, mode: str, position: Tensor, is_last: Tensor) -> Tensor:
        if mode == "lasttoken":
            return is_last
        if mode == "cls":
            return (position == self.prompt_tokens).long()
        is_counted = (position >= self.prompt_tokens).long()
        return is_counted * (position + 1) if mode == "weightedmean" else is_counted


class Dense(nn.Module):
    """Its weights are named as in sentence-transformers."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, activation: str, unit_input: bool = False
    ) -> None:
        super().__init__()
        self.settings = inputs, outputs, bias, activation, unit_input
        self.linear, self.activation = nn.Linear(inputs, outputs, bias), ACTIVATIONS[activation]()
        self.unit_input = unit_input

    def forward(self, vectors: Tensor) -> Tensor:
        vectors = nn.functional.normalize(vectors) if self.unit_input else vectors
        projected: Tensor = self.activation(self.linear(vectors))
        return projected.float()


class Projection(nn.ModuleList):
    """The layers after the pooling. Most backbones have none."""

    @property
    def layers(self) -> list[Dense]:
        return [layer for layer in self if isinstance(layer, Dense)]

    def forward(self, vectors: Tensor) -> Tensor:
        for layer in self:
            vectors = layer(vectors)
        return vectors


def _divisor(mode: str, total: Tensor) -> Tensor:
    return total.clamp(min=1).sqrt() if mode == "mean_sqrt_len_tokens" else total.clamp(min=1)
