import random

import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file

from tests import samples
from topwork.finetune.core import hub

RESNET = "timm/resnet18.a1_in1k"


def changed_weights(run, method, backbone):
    before = load_file(hub.fetch(backbone, weights=True) / "model.safetensors")
    after = load_file(next(run.folder.glob(f"models/{method}/*-backbone/model.safetensors")))
    return {name for name, value in after.items() if not value.equal(before[name])}, set(after)


@pytest.mark.usefixtures("keep_last_epoch")
@pytest.mark.parametrize(
    ("backbone", "data", "top"),
    [
        (samples.MINILM, samples.texts(8), ("encoder.layer.4.", "encoder.layer.5.")),
        (RESNET, samples.pictures(8), ("layer4.",)),
    ],
    ids=["text", "image"],
)
def test_frozen_weights_and_batch_norm_statistics_do_not_move(train, backbone, data, top):
    run = train(data, backbone=backbone, methods="probe,svm,top,full", epochs=1)
    moved, names = changed_weights(run, "full", backbone)
    assert moved == {name for name in names if name.endswith(("weight", "bias"))}
    assert changed_weights(run, "top", backbone)[0] == {n for n in moved if n.startswith(top)}
    assert not changed_weights(run, "probe", backbone)[0]
    assert not changed_weights(run, "svm", backbone)[0]


@pytest.mark.usefixtures("keep_last_epoch")
def test_a_vision_transformers_lower_blocks_take_shorter_steps(train, tmp_path):
    backbone = samples.random_vision_backbone(tmp_path / "backbone")
    options = {"epochs": 1, "batch_size": 100, "learning_rate": 0.03, "weight_decay": 0}
    options["validation_share"] = 0.2
    run = train(samples.pictures(8), backbone=backbone, methods="full", **options)
    before = load_file(tmp_path / "backbone/model.safetensors")
    after = load_file(run.folder / "models/full/image-backbone/model.safetensors")
    blocks = [f"encoder.layer.{number}.mlp.fc2.weight" for number in (2, 1, 0)]
    names = ["layernorm.weight", *blocks, "embeddings.position_embeddings"]
    # Adam's first step is as long as the rate, which starts at a thirtieth.
    steps = [(after[name] - before[name]).abs().max().item() for name in names]
    assert steps == pytest.approx(
        [0.001 / 32 ** (depth / 3) for depth in (0, 0, 1, 2, 3)], rel=0.01
    )


def arrow(label, rng):
    image = Image.new("RGB", (48, 48), (rng.randint(200, 255),) * 3)
    x, y, ink = rng.randint(2, 12), rng.randint(14, 34), (rng.randint(0, 90),) * 3
    ImageDraw.Draw(image).line((x, y, x + 22, y), fill=ink, width=4)
    ImageDraw.Draw(image).polygon([(x + 20, y - 10), (x + 33, y), (x + 20, y + 10)], fill=ink)
    return image if label == "right" else ImageOps.mirror(image)


def edge_mark(label, rng):
    """A wide picture, of which a centre crop would lose the mark."""
    image = samples.disc("green", rng).resize((96, 48))
    if label == "marked":
        top = rng.randint(0, 32)
        ImageDraw.Draw(image).rectangle((93, top, 95, top + 15), fill="red")
    return image


def assert_learnt(train, draw, labels, **options):
    """Training on mirrored or cropped pictures, as `augment` does, would fail this."""
    rng = random.Random(0)
    data = pa.table({"image": [samples.encoded(draw(n, rng)) for n in labels], "label": labels})
    results = train(data, image_size=56, methods="top,full", **options).results
    for name in "top", "full":
        assert results.scored[name].test["accuracy"].value >= 0.95, name


@pytest.mark.usefixtures("keep_last_epoch")
def test_direction_can_be_learnt(train):
    assert_learnt(train, arrow, ["left", "right"] * 80, backbone=RESNET, epochs=3)


@pytest.mark.usefixtures("keep_last_epoch")
def test_the_very_edge_can_be_learnt(train, short_dinov2):
    assert_learnt(train, edge_mark, ["marked", "plain"] * 50, backbone=short_dinov2, epochs=6)
