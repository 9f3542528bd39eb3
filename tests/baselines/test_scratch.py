import numpy as np
import pytest
from sklearn.metrics import accuracy_score

from tests import samples
from tests.finetune.methods.test_lora import PICTURES, TEXTS, every_backbone, weights


@every_backbone
def test_scratch_learns_from_weights_of_its_own(train, tmp_path, data, make):
    options = {"validation": data[:30], "test": data[:30], "epochs": 8, "seed": 1}
    run = train(data[30:], backbone=make(tmp_path / "b"), methods="scratch", **options)
    before, after = weights(run, "scratch", tmp_path / "b")
    largest = max(after, key=lambda name: after[name].numel())
    assert abs(np.corrcoef(before[largest].flatten(), after[largest].flatten())[0, 1]) < 0.1
    score = accuracy_score(data[:30]["label"], run.load().predict(data[:30]))
    assert score == pytest.approx(run.results.scored["scratch"].validation["accuracy"])
    assert score > 0.8


@pytest.mark.usefixtures("brief_baselines")
def test_the_verdict_tells_the_weights_from_the_architecture(train):
    run = train(TEXTS, methods="linear,full,scratch", epochs=2)
    weighed = run.results.differences["weights"]
    assert (weighed.method, weighed.against) == ("full", "scratch")
    assert any("the same network from random weights" in line for line in run.verdict)


def test_scratch_takes_a_last_batch_of_one_small_picture(train, tmp_path):
    options = {"validation": PICTURES[:6], "test": PICTURES[:6], "image_size": 32, "epochs": 1}
    backbone = samples.random_timm_backbone(tmp_path / "b")
    assert train(PICTURES[6:15], backbone=backbone, methods="scratch", **options).best == "scratch"
