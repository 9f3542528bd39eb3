import numpy as np
import pyarrow as pa
import pytest
import torch

from tests import samples
from topwork.finetune.backbones import colours
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import array_cache
from topwork.finetune.data import images
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.encoding.pixels import ImageInputs, ImagePreprocessor


def warped_ramps(*, augment):
    """Pictures that run from 0 at the left to 1 at the right in red, and top to bottom in green."""
    ramp = torch.linspace(0, 255, 32).to(torch.uint8).expand(32, 32)
    picture = torch.stack([ramp, ramp.T, ramp * 0], dim=-1)
    inputs = ImageInputs(lambda rows: picture.repeat(len(rows), 1, 1, 1).numpy(), np.ones(200, int))
    batch = inputs.batch(np.arange(200), Augmentation(np.random.default_rng(0), augment))
    return colours.as_floats(to_device(batch, torch.device("cpu")))


def test_by_default_pictures_vary_but_are_never_cropped_or_mirrored():
    pixels = warped_ramps(augment=False)
    assert pixels.std(0).max() > 0.01
    for ramp in pixels[:, 0], pixels[:, 1].mT:
        assert ramp[..., 0].max() < 0.01
        assert ramp[..., -1].min() > 0.99


def test_augment_crops_and_mirrors_sideways():
    pixels = warped_ramps(augment=True)
    across, down = (
        pixels[:, 0, 0, -1] - pixels[:, 0, 0, 0],
        pixels[:, 1, -1, 0] - pixels[:, 1, 0, 0],
    )
    assert 0.3 < (across < 0).float().mean() < 0.7
    assert across.abs().min() < 0.8
    assert down.min() > 0


@pytest.mark.parametrize("place", ["disk", "nowhere"])
def test_pixels_are_the_same_wherever_they_are_kept(place, monkeypatch):
    table = pa.table({"image": images.as_cells(samples.pictures(3)["image"])})

    def pixels():
        return ImagePreprocessor(16).encode(table).batch(np.array([5, 1]))

    in_memory = pixels().values
    monkeypatch.setattr(array_cache, "MAX_BYTES_IN_MEMORY", 0)
    if place == "nowhere":
        monkeypatch.setattr(array_cache, "allocate", lambda *_: None)
    np.testing.assert_array_equal(pixels().values, in_memory)
