"""A student with fewer blocks, which learns to give what full gives, and predicts faster."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.methods import full
from topwork.finetune.methods.fine_tuning import prepared_to_train
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.network import Head, LinearHead, Network
from topwork.finetune.tasks import Targets, ValidationScore
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fit_data import FitData, Loss
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

RATE_OVER_TEACHERS = 2
MIN_STEPS = 400
MIN_EPOCHS = (3, 12)
TEACHERS_SHARE_OF_THE_TIME = 0.55


class HeadWithEmbeddings(Head):
    """Gives a head's outputs, and after them the embeddings as that head sees them."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        assert isinstance(head, LinearHead)
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.head(features), self.head.scaler(features)], dim=1)


@dataclass(frozen=True, kw_only=True)
class DistillationData(FitData):
    """Its targets are what a HeadWithEmbeddings teacher gives. It is judged by the real labels."""

    real: FitData
    weights_of_errors: Tensor

    @property
    def loss(self) -> Loss:
        weights = self.weights_of_errors
        return lambda outputs, targets: (outputs - targets).square() @ weights.to(outputs.device)

    @property
    def class_weighted(self) -> Targets:
        return self.targets

    def validation_score(self, validation_outputs: Tensor) -> ValidationScore:
        return self.real.validation_score(validation_outputs[:, : self.task.width])


def fit(context: FitContext) -> Fitted:
    features, split, task = context.features, context.split, context.task
    teacher = _teacher(context)
    assert teacher.history
    assert teacher.network.encoder
    encoders, head = copy.deepcopy((teacher.network.encoder, teacher.network.head))
    for modality, backbone in encoders.backbones.items():
        backbone.keep_blocks(features.backbones.student_blocks(modality))
    inputs, unlabelled = features.with_unlabelled(split, encoders, _rows_in_time(teacher, context))
    taught, hardware = np.concatenate([split.train, unlabelled]), context.hardware

    with_embeddings = Network(teacher.network.encoder, HeadWithEmbeddings(teacher.network.head))
    shown = outputs_of(
        with_embeddings, inputs, taught, hardware, "asking the teacher", budget=context.budget
    )
    targets = shown.new_zeros(len(inputs.sizes), shown.shape[1]).index_put_(
        (torch.tensor(taught),), shown
    )
    # The outputs and the embeddings count the same, whatever their widths and spreads.
    parts = shown.tensor_split([task.width], dim=1)
    weights = [(1 / (part.var(0).sum() + 1e-6)).expand(part.shape[1]) for part in parts]
    data = DistillationData(
        inputs,
        Targets(targets, torch.ones(len(targets))),
        split._replace(train=taught),
        task,
        real=context.data(inputs),
        weights_of_errors=torch.cat(weights).to(hardware.device),
    )
    usual = teacher.history.schedule
    schedule = Schedule.planned(
        context.recipe,
        len(taught),
        batch_size=usual.batch_size,
        learning_rate=usual.learning_rate,
        steps=MIN_STEPS,
        epochs=MIN_EPOCHS,
    )
    student = Network(encoders, HeadWithEmbeddings(head.requires_grad_(False)))
    with prepared_to_train(encoders, inputs, hardware):
        lr_scales: dict[Tensor, float] = dict.fromkeys(encoders.parameters(), RATE_OVER_TEACHERS)
        history, outputs = train(student, data, schedule, context, lr_scales=lr_scales)
    return replace(
        teacher,
        network=Network(encoders, head),
        outputs=outputs[:, : task.width],
        history=replace(history, is_cut_short=history.is_cut_short or teacher.is_cut_short),
        also_chosen={"teacher_epochs": teacher.history.best_epoch},
    )


def _rows_in_time(teacher: Fitted, context: FitContext) -> float:
    """How many unlabelled rows a time limit leaves room for. Each costs two of the teacher's."""
    if not (teacher.history and (last := teacher.history.epochs[-1]).number):
        return math.inf
    seconds_an_epoch = sum(epoch.seconds for epoch in teacher.history.epochs) / last.number
    return max(0, len(context.split.train) * (context.budget.left / (2 * seconds_an_epoch) - 1))


def _teacher(context: FitContext) -> Fitted:
    fixed = context.fixed_params
    own = {n.removeprefix("teacher_"): fixed[n] for n in ("l2", "teacher_epochs") if n in fixed}
    budget = context.budget.within(soft=TEACHERS_SHARE_OF_THE_TIME * context.budget.left)
    return full.fit(replace(context, budget=budget, fixed_params=own))
