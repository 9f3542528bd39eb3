"""What only a CUDA device can show. The backbones have random weights, so nothing is downloaded."""

import numpy as np
import pytest
import torch

import topwork
from tests import samples
from topwork.service import registry

METHODS = [n for n, m in registry.METHODS.items() if not (m.needs or m.is_on_request)]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

BACKBONES = {
    "bert": samples.random_text_backbone,
    "gpt2": lambda folder: samples.random_text_backbone(folder, "gpt2"),
    "mpnet": lambda folder: samples.random_text_backbone(folder, "mpnet", pad_token_id=1),
    "dinov2": samples.random_vision_backbone,
    "resnet": samples.random_timm_backbone,
}


def data_for(backbone, seed=0):
    return (
        samples.pictures(60, seed) if backbone in ("dinov2", "resnet") else samples.texts(80, seed)
    )


@pytest.fixture(scope="module", params=BACKBONES)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    backbone = BACKBONES[request.param](folder / "backbone")
    run = topwork.compare(
        data_for(request.param), backbone=backbone, out=folder / "run", quiet=True
    )
    return run, data_for(request.param, seed=1)


def test_every_method_learns_on_the_gpu_without_being_asked_to_use_it(trained):
    results = trained[0].results
    assert results.device == "cuda"
    assert list(results.scored) == METHODS, results.methods
    for name in set(METHODS) - {"constant"}:
        assert results.scored[name].test["accuracy"].value > 0.75, name
    assert results.scored["full"].precision == results.precision


@pytest.mark.parametrize("method", METHODS)
def test_a_model_trained_on_the_gpu_predicts_the_same_on_the_cpu(trained, method):
    run, unseen = trained

    def probabilities(device, precision):
        model = topwork.load(run.folder / "models" / method, device=device, precision=precision)
        return model.predict_proba(unseen)

    on_cpu = probabilities("cpu", "fp32")
    # cuDNN runs fp32 convolutions in TF32, which keeps three decimal digits.
    np.testing.assert_allclose(probabilities("cuda", "fp32"), on_cpu, atol=5e-3)
    assert np.abs(probabilities("cuda", "auto") - on_cpu).mean() < 0.01


@pytest.mark.parametrize("method", ["top", "full"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_training_follows_the_same_curve_as_on_the_cpu(backbone, method, tmp_path):
    folder = BACKBONES[backbone](tmp_path / "backbone")
    data = samples.noisy(data_for(backbone), 0.3)

    def losses(device):
        options = {"backbone": folder, "epochs": 3, "precision": "fp32", "quiet": True}
        run = topwork.fit(data, method=method, device=device, out=tmp_path / device, **options)
        return [epoch["train_loss"] for epoch in run.results.scored[method].history["epochs"][1:]]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=5e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one CUDA device")
def test_two_gpus_follow_the_same_curve_as_one(tmp_path):
    options = {"backbone": samples.random_text_backbone(tmp_path / "backbone"), "quiet": True}
    options |= {"methods": "top,full", "epochs": 2, "precision": "fp32"}

    def losses(devices):
        run = topwork.compare(
            samples.texts(80), devices=devices, out=tmp_path / str(devices), **options
        )
        return [
            epoch.validation_loss for each in run.results.scored.values() for epoch in each.curve
        ]

    np.testing.assert_allclose(losses(2), losses(1), rtol=2e-2)


def test_fp16_trains_with_loss_scaling(tmp_path):
    backbone = samples.random_text_backbone(tmp_path / "backbone")
    options = {"backbone": backbone, "precision": "fp16", "epochs": 4, "quiet": True}
    run = topwork.fit(samples.texts(80), method="full", out=tmp_path / "run", **options)
    full = run.results.scored["full"]
    losses = [epoch["train_loss"] for epoch in full.history["epochs"][1:]]
    assert full.precision == "fp16"
    assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("method", [n for n, m in registry.METHODS.items() if m.is_on_request])
def test_the_methods_on_request_learn_too(method, tmp_path):
    backbone = samples.random_text_backbone(tmp_path / "backbone")
    options = {"backbone": backbone, "out": tmp_path / "run", "quiet": True}
    run = topwork.fit(samples.texts(80), method=method, **options)
    assert run.results.final_test["accuracy"].value > 0.75


def test_a_table_gets_the_same_scores_as_on_the_cpu(tmp_path):
    def scores(device):
        options = {"label": "price", "device": device, "out": tmp_path / device, "quiet": True}
        results = topwork.compare(samples.houses(), **options).results
        return {name: each.test["r2"].value for name, each in results.scored.items()}

    assert scores("cuda") == pytest.approx(scores("cpu"), abs=0.01)
