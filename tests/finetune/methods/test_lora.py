import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import samples

TEXTS, PICTURES = samples.texts(40), samples.pictures(40)
BACKBONES = {
    "bert": (TEXTS, samples.random_text_backbone),
    "gpt2": (TEXTS, lambda folder: samples.random_text_backbone(folder, "gpt2")),
    "dinov2": (PICTURES, samples.random_vision_backbone),
    "resnet": (PICTURES, lambda folder: samples.random_timm_backbone(folder, "test_resnet")),
}
every_backbone = pytest.mark.parametrize(("data", "make"), BACKBONES.values(), ids=BACKBONES)


def weights(run, method, backbone):
    after = load_file(next(run.folder.glob(f"models/{method}/*-backbone/model.safetensors")))
    return load_file(backbone / "model.safetensors"), after


@every_backbone
@pytest.mark.usefixtures("keep_last_epoch")
def test_lora_is_saved_as_an_ordinary_model_with_changes_of_low_rank(train, tmp_path, data, make):
    options = {"validation": data[:30], "test": data[:30], "lora_rank": 2, "epochs": 2}
    run = train(data[30:], backbone=make(tmp_path / "b"), methods="lora", **options)
    before, after = weights(run, "lora", tmp_path / "b")
    changes = [(after[name] - before[name]).flatten(1) for name in after if after[name].ndim > 1]
    assert {torch.linalg.matrix_rank(each, rtol=1e-2).item() for each in changes} <= {0, 1, 2}
    assert sum(bool(each.any()) for each in changes) >= 3
    assert all(after[name].equal(before[name]) for name in after if after[name].ndim == 1)

    model, rows = run.load("lora"), data[:30]
    truth = model.task.encode(np.array(rows["label"].to_pylist()))
    outputs = model.outputs(model.examples_of(rows)).values
    merged = model.task.held_out_loss(outputs, samples.evenly(truth))
    assert merged == pytest.approx(run.results.scored["lora"].curve[-1].validation_loss, rel=1e-3)
