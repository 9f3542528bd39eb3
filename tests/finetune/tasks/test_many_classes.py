import numpy as np
import pytest
import torch
from torch.nn import functional

from topwork.finetune.tasks import Classification, Targets


def task_of(classes):
    return Classification("accuracy", tuple(map(str, range(classes))))


@pytest.mark.parametrize("classes", [3, 4_000])
@pytest.mark.parametrize("temperature", [0.01, 1, 20])
def test_the_held_out_loss_is_pytorchs_smoothed_cross_entropy(classes, temperature):
    torch.manual_seed(0)
    outputs, weights = 3 * torch.randn(300, classes), torch.rand(300)
    labels = torch.randint(classes, (300,))
    losses = functional.cross_entropy(
        outputs.double() / temperature, labels, reduction="none", label_smoothing=2 / 302
    )
    loss_at = task_of(classes).smoothed_loss(outputs, Targets(labels, weights))
    assert loss_at(temperature) == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


def test_votes_for_one_class_add_up():
    votes, weights = torch.tensor([[2, 0, 2]]), torch.tensor([[0.5, 0.25, 0.125]])
    assert task_of(4).blended(votes, weights).tolist() == [[0.25, 0, 0.625, 0]]
