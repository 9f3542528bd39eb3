"""The trained weights as they were at the best epoch so far."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from topwork.finetune.records import Record
from topwork.finetune.tasks import Judgement
from topwork.finetune.training.lesson import Lesson


class Best:
    def __init__(self, weights: Sequence[Tensor], lesson: Lesson) -> None:
        self._weights, self._judge = weights, lesson.judge
        self._keeps_last = "epochs" in lesson.settled
        self._kept: list[Tensor] = []
        self._rank = (-math.inf, -math.inf)
        self.epoch, self.outputs = 0.0, torch.zeros(0)

    def consider(self, epoch: float, outputs: Tensor) -> Judgement:
        judgement = self._judge(outputs)
        if judgement.rank > self._rank or self._keeps_last:
            self.epoch, self.outputs, self._rank = epoch, outputs, judgement.rank
            self._kept.clear()
            self._kept += [weight.detach().clone() for weight in self._weights]
        return judgement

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
