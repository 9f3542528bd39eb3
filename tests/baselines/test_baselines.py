import shutil

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

from tests import samples
from topwork.baselines import knn
from topwork.finetune.backbones.tensors import Sparse
from topwork.finetune.core import hub
from topwork.finetune.tasks.classification import ROUGHNESS, Classification

BASELINES = ["constant", "linear", "knn", "mlp"]


@pytest.mark.parametrize("form", [torch.from_numpy, lambda x: Sparse.of(sparse.csr_array(x))])
@pytest.mark.parametrize("distance", knn.DISTANCES)
def test_neighbours_vote_as_in_scikit_learn(form, distance, monkeypatch):
    monkeypatch.setattr(knn, "MAX_NUMBERS_AT_ONCE", 1)
    rng = np.random.default_rng(0)
    rows = (rng.random((140, 20)) * (rng.random((140, 20)) < 0.6)).astype(np.float32)
    stored, asked, targets = rows[:100], rows[100:], rng.integers(0, 3, 100)
    task = Classification("accuracy", (*"abc",))
    head = knn.Neighbours(task, form(stored), samples.evenly(targets), 5, distance)
    expected = KNeighborsClassifier(5, weights="distance", metric=distance).fit(stored, targets)
    np.testing.assert_allclose(
        head(form(asked)).exp() - ROUGHNESS, expected.predict_proba(asked), atol=5e-3
    )


def test_knn_searches_k_and_both_distances_and_takes_the_best(image_run):
    result = image_run.results.scored["knn"]
    trials = result.search["trials"]
    assert {trial["choice"]["distance"] for trial in trials} == {"cosine", "euclidean"}
    assert len({trial["choice"]["k"] for trial in trials}) > 3
    assert result.validation["accuracy"] == max(trial["score"] for trial in trials)


def test_constant_gives_the_training_frequencies(train):
    data = samples.texts(30).sort_by("label")[:70]
    held = samples.texts(2, seed=1)
    model = train(data, methods="constant", validation=held, test=held).load("constant")
    np.testing.assert_allclose(model.predict_proba(["any"]), [[3 / 7, 3 / 7, 1 / 7]], atol=1e-4)


def test_baselines_need_no_pretrained_weights(train, tmp_path):
    source = hub.fetch("sentence-transformers/all-MiniLM-L6-v2", weights=False)
    bare = shutil.copytree(
        source, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    for results in (
        train(samples.texts(), methods=BASELINES, backbone=str(bare)).results,
        train(
            samples.texts(), methods=BASELINES, backbone="not used/at all", tokenizer="gpt2"
        ).results,
        train(samples.pictures(), methods=BASELINES, backbone="not used/at all").results,
    ):
        scores = [results.scored[name].test["accuracy"].value for name in BASELINES]
        assert scores[0] < 0.5
        assert min(scores[1:]) > 0.8
