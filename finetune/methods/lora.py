"""Train low-rank adapters in every block, and the head, starting from the probe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.methods.fine_tuning import fine_tune, starting_encoders
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted

ADAPTER_RATE = 2.6e-3
"""For the top block, in batches of 64. At half of it, BERT-base ended four points behind full."""
SCALE = 2


def fit(context: FitContext) -> Fitted:
    encoders = starting_encoders(context)
    with ExitStack() as adapters:
        for backbone in encoders.backbones.values():
            adapters.enter_context(_adapted(backbone, context.recipe.lora_rank))
        return fine_tune(encoders, context, rate=ADAPTER_RATE)


@contextmanager
def _adapted(backbone: Backbone, rank: int) -> Iterator[None]:
    """The adapters are merged afterwards, so the saved model is an ordinary one."""
    from peft import LoraConfig, LoraModel
    from transformers.pytorch_utils import Conv1D

    inside = {module for block in backbone.blocks for module in block.modules()}
    layers = {
        name: module
        for name, module in backbone.model.named_modules()
        if module in inside
        and isinstance(module, nn.Linear | nn.Conv2d | Conv1D)
        and getattr(module, "groups", 1) == 1  # peft cannot merge into a grouped convolution.
    }
    config = LoraConfig(
        r=rank,
        lora_alpha=SCALE * rank,
        target_modules="|".join(layers),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )
    adapted = LoraModel(backbone.model, config, "default")
    yield
    adapted.merge_and_unload()
