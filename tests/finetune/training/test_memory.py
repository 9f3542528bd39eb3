"""Running out of memory, which is injected where a block or a backbone is called."""

import numpy as np
import pytest
import torch
from transformers.models.bert.modeling_bert import BertLayer

from tests import samples
from topwork.finetune.backbones.text import TextBackbone
from topwork.finetune.encoding import packing

DATA = samples.noisy(samples.texts(12), 0.3)
OPTIONS = {"epochs": 2, "batch_size": 16, "learning_rate": 1e-3, "l2": 0.01}
ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
]


@pytest.fixture(autouse=True)
def _same_tokens_on_each_try(monkeypatch):
    monkeypatch.setattr(packing, "TOKEN_DROPOUT", 0)


def failing_when(monkeypatch, is_too_much, error=ERRORS[0]):
    forward = TextBackbone.forward

    def limited(backbone, batch):
        if is_too_much(backbone, batch):
            raise error
        return forward(backbone, batch)

    monkeypatch.setattr(TextBackbone, "forward", limited)


def losses(run, method):
    return [[e.train_loss, e.validation_loss] for e in run.results.scored[method].curve[1:]]


@pytest.mark.parametrize("error", ERRORS, ids=["cuda", "cpu"])
def test_gradient_accumulation_trains_as_the_whole_batch_does(train, monkeypatch, error):
    whole = train(DATA, methods="full", **OPTIONS)
    failing_when(monkeypatch, lambda _, batch: batch.rows > 5, error)
    accumulated = train(DATA, methods="full", **OPTIONS)
    np.testing.assert_allclose(losses(accumulated, "full"), losses(whole, "full"), rtol=1e-3)
    assert any("gradient accumulation" in notice for notice in accumulated.results.notices)


@pytest.mark.parametrize("method", ["top", "full"])
def test_checkpointing_comes_next_and_changes_nothing(train, monkeypatch, method):
    whole = train(DATA, methods=method, **OPTIONS)
    forward, calls = BertLayer.forward, []

    def counted(*args, **kwargs):
        calls.append(torch._C._current_graph_task_id() >= 0)
        return forward(*args, **kwargs)

    def keeps_activations(backbone, batch):
        return (
            torch.is_grad_enabled() and backbone.blocks[-1].forward.__class__.__name__ == "method"
        )

    monkeypatch.setattr(BertLayer, "forward", counted)
    failing_when(monkeypatch, lambda b, x: keeps_activations(b, x) and is_trained(b))
    saving = train(DATA, methods=method, **OPTIONS)
    np.testing.assert_allclose(losses(saving, method), losses(whole, method), rtol=1e-3)
    assert any(calls), "No block ran again in a backward pass."


def is_trained(backbone):
    return any(weight.requires_grad for weight in backbone.parameters())


def test_lora_stands_in_where_full_cannot_fit(train, monkeypatch):
    def trains_every_weight(backbone, _):
        return torch.is_grad_enabled() and backbone.model.embeddings.LayerNorm.weight.requires_grad

    failing_when(monkeypatch, trains_every_weight)
    results = train(DATA, methods="probe,full", **OPTIONS).results
    assert results.methods["full"].out_of_memory
    assert list(results.scored) == ["probe", "lora"]
