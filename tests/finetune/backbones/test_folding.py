import pytest
import timm
import torch
from torch import nn

from topwork.finetune.backbones.folding import folded_batch_norms


class Bypassed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, pixels):
        convolved = self.convolution(pixels)
        return convolved + self.norm(convolved)


@pytest.mark.parametrize(
    ("make", "is_folded"),
    [
        (lambda: timm.create_model("resnet10t", num_classes=0), True),
        (lambda: timm.create_model("test_efficientnet", num_classes=0), True),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, bias=True), nn.BatchNorm2d(4)), True),
        (Bypassed, False),
    ],
    ids=["resnet", "activation in the norm", "bias", "bypassed"],
)
def test_gradients_are_those_of_the_plain_network(make, is_folded):
    torch.manual_seed(0)
    network, pixels = make().double().eval(), torch.randn(2, 3, 32, 32).double()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                nn.init.uniform_(values, 0.5, 1.5)

    def gradients():
        with torch.profiler.profile() as profile:
            loss = network(pixels).square().sum()
        normalises = any("batch_norm" in event.name for event in profile.events())
        return torch.autograd.grad(loss, list(network.parameters())), normalises

    plain, _ = gradients()
    with folded_batch_norms(network, pixels[:1]):
        folded, normalises = gradients()
    torch.testing.assert_close(folded, plain)
    assert normalises != is_folded
    assert gradients()[1]
