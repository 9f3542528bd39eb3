"""A student with fewer blocks, which learns to give what full gives, and predicts faster."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from topwork.finetune import deadline
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import full, probe
from topwork.finetune.methods.fine_tuning import prepared_to_train
from topwork.finetune.network import Head, LinearHead, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Judgement, Task, Truth
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.lesson import Lesson, Loss
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.trials import Choice

RATE_OVER_TEACHERS = 2
FEWEST_STEPS = 400
FEWEST_EPOCHS = (3, 12)
TEACHERS_SHARE_OF_THE_TIME = 0.55

build = probe.build


class Revealing(Head):
    """Gives a head's outputs, and after them the embeddings as that head sees them."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        assert isinstance(head, LinearHead)
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.head(features), self.head.scaler(features)], dim=1)


@dataclass(frozen=True, kw_only=True)
class Imitation(Lesson):
    """Its truth is what a Revealing teacher gives. It is judged by the real labels."""

    real: Lesson
    weights_of_errors: Tensor

    @property
    def loss(self) -> Loss:
        weights = self.weights_of_errors
        return lambda outputs, targets: (outputs - targets).square() @ weights.to(outputs.device)

    @property
    def emphasised(self) -> Truth:
        return self.truth

    def judge(self, validation_outputs: Tensor) -> Judgement:
        return self.real.judge(validation_outputs[:, : self.task.width])


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    teacher = _teacher(features, split, task, recipe, settled)
    assert teacher.history
    assert teacher.network.encoder
    encoders, head = copy.deepcopy((teacher.network.encoder, teacher.network.head))
    for modality, backbone in encoders.backbones.items():
        backbone.keep_blocks(features.shelf.student_blocks(modality))
    inputs, unlabelled = features.with_unlabelled(split, encoders, _rows_in_time(teacher, split))
    taught, hardware = np.concatenate([split.train, unlabelled]), features.hardware

    revealing = Network(teacher.network.encoder, Revealing(teacher.network.head))
    shown = outputs_of(revealing, inputs, taught, hardware, "asking the teacher")
    targets = shown.new_zeros(len(inputs.sizes), shown.shape[1]).index_put_(
        (torch.tensor(taught),), shown
    )
    # The outputs and the embeddings count the same, whatever their widths and spreads.
    parts = shown.tensor_split([task.width], dim=1)
    weights = [(1 / (part.var(0).sum() + 1e-6)).expand(part.shape[1]) for part in parts]
    lesson = Imitation(
        inputs,
        Truth(targets, torch.ones(len(targets))),
        split._replace(train=taught),
        task,
        settled,
        real=features.lesson(inputs, split, task, settled),
        weights_of_errors=torch.cat(weights).to(hardware.device),
    )
    usual = teacher.history.schedule
    schedule = Schedule.planned(
        recipe,
        len(taught),
        batch_size=usual.batch_size,
        learning_rate=usual.learning_rate,
        steps=FEWEST_STEPS,
        epochs=FEWEST_EPOCHS,
    )
    student = Network(encoders, Revealing(head.requires_grad_(False)))
    with prepared_to_train(encoders, inputs, hardware):
        shares: dict[Tensor, float] = dict.fromkeys(encoders.parameters(), RATE_OVER_TEACHERS)
        history, outputs = train(student, lesson, schedule, recipe, hardware, shares=shares)
    return replace(
        teacher,
        network=Network(encoders, head),
        outputs=outputs[:, : task.width],
        history=replace(history, is_cut_short=history.is_cut_short or teacher.is_cut_short),
        also_chosen={"teacher_epochs": teacher.history.best_epoch},
    )


def _rows_in_time(teacher: Fitted, split: Split) -> float:
    """How many unlabelled rows a time limit leaves room for. Each costs two of the teacher's."""
    if not (teacher.history and (last := teacher.history.epochs[-1]).number):
        return math.inf
    seconds_an_epoch = sum(epoch.seconds for epoch in teacher.history.epochs) / last.number
    return max(0, len(split.train) * (deadline.left() / (2 * seconds_an_epoch) - 1))


def _teacher(
    features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice
) -> Fitted:
    own = {
        name.removeprefix("teacher_"): settled[name]
        for name in ("l2", "teacher_epochs")
        if name in settled
    }
    with deadline.wrapping_up(TEACHERS_SHARE_OF_THE_TIME * deadline.left()):
        return full.fit(features, split, task, recipe, own)
