import numpy as np
import pytest
import torch

import topwork
from tests import samples
from topwork.finetune.backbones.tensors import to_device


def batch_and_features(run, data):
    model = run.load("svm")
    ((modality, backbone),) = model.network.encoder.backbones.items()
    table = model.pipeline.select(model.examples_of(data)).table
    inputs = model.preprocessor.encode(table).parts[modality]
    batch = to_device(inputs.batch(np.arange(4)), torch.device("cpu"))
    return backbone, backbone.arguments(batch), backbone(batch)


def test_a_text_gets_the_token_means_of_the_last_and_two_earlier_blocks(train, tmp_path):
    folder = samples.random_text_backbone(tmp_path / "deep", num_hidden_layers=6)
    run = train(samples.texts(), backbone=folder, methods="svm")
    backbone, arguments, features = batch_and_features(run, samples.texts(seed=1))
    states = backbone.model(**arguments, output_hidden_states=True).hidden_states
    mask = arguments["attention_mask"][:, :, None]
    means = [(states[depth] * mask).sum(1) / mask.sum(1) for depth in (6, 2, 4)]
    torch.testing.assert_close(features, torch.cat(means, dim=1), atol=1e-5, rtol=1e-4)


def test_an_image_gets_the_class_token_and_mean_patch_of_earlier_blocks(train, tmp_path):
    folder = samples.random_vision_backbone(tmp_path / "dinov2")
    run = train(samples.pictures(), backbone=folder, methods="svm")
    backbone, arguments, features = batch_and_features(run, samples.pictures(seed=1))
    _, first, second, _ = backbone.model(
        arguments["pixels"], output_hidden_states=True
    ).hidden_states
    parts = [part for each in (first, second) for part in (each[:, 0], each[:, 1:].mean(1))]
    torch.testing.assert_close(features[:, 128:], torch.cat(parts, dim=1), atol=1e-5, rtol=1e-4)


def test_a_convolutional_network_gets_the_mean_of_each_channel(train, tmp_path):
    folder = samples.random_timm_backbone(tmp_path / "resnet")
    run = train(samples.pictures(), backbone=folder, methods="svm")
    backbone, arguments, features = batch_and_features(run, samples.pictures(seed=1))
    maps = backbone.model.forward_intermediates(arguments["pixels"], intermediates_only=True)
    means = torch.cat([each.mean((2, 3)) for each in maps[1:3]], dim=1)
    torch.testing.assert_close(features[:, 512:], means, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["xlnet", "albert"])
def test_a_backbone_with_no_plain_stack_of_blocks_gives_its_embedding(train, tmp_path, kind):
    sizes = {"d_head": 16} if kind == "xlnet" else {}
    folder = samples.random_text_backbone(tmp_path / kind, kind, **sizes)
    run = train(samples.texts(), backbone=folder, methods="svm")
    assert batch_and_features(run, samples.texts(seed=1))[2].shape == (4, 64)


def test_embed_gives_the_same_vectors_for_both_frozen_methods(train, tmp_path):
    run, rows = train(samples.texts(), methods="probe,svm"), samples.texts(2, seed=1)
    probe, svm = (topwork.embed(run.load(name), rows)["embedding"] for name in ("probe", "svm"))
    assert probe == svm
