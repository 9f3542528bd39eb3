"""The trained weights as they were at the best epoch so far."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from topwork.finetune.tasks import ValidationScore
from topwork.finetune.training.fit_data import FitData
from topwork.finetune.training.records import Record


class BestWeights:
    def __init__(self, weights: Sequence[Tensor], data: FitData, keeps_last: bool) -> None:
        self._weights, self._score = weights, data.validation_score
        self._keeps_last = keeps_last
        self._kept: list[Tensor] = []
        self._rank = (-math.inf, -math.inf)
        self.epoch, self.outputs = 0.0, torch.zeros(0)

    def consider(self, epoch: float, outputs: Tensor) -> ValidationScore:
        result = self._score(outputs)
        if result.rank > self._rank or self._keeps_last:
            self.epoch, self.outputs, self._rank = epoch, outputs, result.rank
            self._kept.clear()
            self._kept += [weight.detach().clone() for weight in self._weights]
        return result

    def put_back(self) -> None:
        for weight, kept in zip(self._weights, self._kept, strict=True):
            weight.detach().copy_(kept)

    def record(self) -> Record:
        kept = {f"best.{number}": each for number, each in enumerate(self._kept)}
        values = {"best_epoch": self.epoch, "rank": self._rank, "kept": len(kept)}
        return Record(kept | {"outputs": self.outputs}, values)

    def restore(self, saved: Record) -> None:
        tensors, values = saved
        self._kept = [tensors[f"best.{number}"].clone() for number in range(values["kept"])]
        self.epoch, self.outputs = values["best_epoch"], tensors["outputs"].clone()
        self._rank = tuple(values["rank"])
