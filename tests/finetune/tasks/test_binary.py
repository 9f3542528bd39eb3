import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

from tests.samples import evenly
from topwork.finetune.tasks import Binary


def rare(count, seed):
    """Calibrated outputs for a class that about one row in ten has."""
    rng = np.random.default_rng(seed)
    margins = rng.normal(-3, 1.7, count)
    targets = (rng.random(count) < 1 / (1 + np.exp(-margins))).astype(int)
    return torch.tensor(np.stack([0 * margins, margins], axis=1)), evenly(targets)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-3, 3), st.integers(1, 4)), min_size=2))
def test_metrics_match_scikit_learn_with_ties_and_weights(rows):
    truth, margins, weights = np.array(rows).T
    assume(len(set(truth)) == 2)
    said, options = margins > 0, {"sample_weight": weights, "zero_division": 0}
    ours = Binary("f1", "ab").metrics(truth, np.stack([said, margins], 1), weights[None])
    for name in "f1", "precision", "recall":
        assert ours[name] == pytest.approx(
            getattr(metrics, f"{name}_score")(truth, said, **options)
        )
    for name in "roc_auc", "average_precision":
        expected = getattr(metrics, f"{name}_score")(truth, margins, sample_weight=weights)
        assert ours[name] == pytest.approx(expected)


def test_the_best_threshold_for_f1_is_half_the_best_f1():
    outputs, truth = rare(50_000, seed=0)
    task = Binary("f1", "ab").with_rule(outputs, truth)
    assert task.rule["threshold"] == pytest.approx(task.scores(outputs, truth)["f1"] / 2, abs=0.03)


@pytest.mark.parametrize(("kept", "other"), [("recall", "precision"), ("precision", "recall")])
def test_a_floor_is_held_at_the_least_cost(kept, other):
    outputs, truth = rare(2_000, seed=1)
    task = Binary(other, "ab", **{f"min_{kept}": 0.6}).with_rule(outputs, truth)
    precision, recall, _ = metrics.precision_recall_curve(truth.values, outputs[:, 1])
    curve, scores = {"precision": precision, "recall": recall}, task.scores(outputs, truth)
    assert scores[kept] >= 0.6
    assert scores[other] == pytest.approx(curve[other][curve[kept] >= 0.6].max())


def test_confidence_is_that_of_the_predicted_label_even_if_it_is_the_less_likely():
    outputs = torch.tensor([[0.7, 0.3]]).log()
    decoded = Binary("f1", "ab", least_margin=-2.0).decode(outputs, probabilities=False)
    assert decoded["prediction"].to_pylist() == ["b"]
    assert decoded["confidence"].to_pylist() == pytest.approx([0.3])


def test_a_model_that_cannot_keep_the_precision_ranks_last():
    _, truth = rare(200, seed=0)
    assert (
        Binary("recall", "ab", min_precision=0.9).validation_score(torch.zeros(200, 2), truth).score
        == 0
    )
