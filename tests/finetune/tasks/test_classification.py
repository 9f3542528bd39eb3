import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, recall_score

from tests.samples import evenly
from topwork.finetune.tasks.classification import Classification

TASK = Classification("accuracy", (*"abcd",))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(1, 4)), min_size=1))
def test_metrics_match_scikit_learn(rows):
    truth, decided, weights = np.array(rows).T
    ours = TASK.metrics(truth, decided, weights[None])
    assert ours["accuracy"] == pytest.approx(accuracy_score(truth, decided, sample_weight=weights))
    expected = f1_score(
        truth, decided, labels=np.unique(truth), average="macro", sample_weight=weights
    )
    assert ours["macro_f1"] == pytest.approx(expected)
    expected = recall_score(
        truth, decided, labels=np.unique(truth), average="macro", sample_weight=weights
    )
    assert ours["balanced_accuracy"] == pytest.approx(expected)


def test_a_label_that_is_no_class_is_always_wrong():
    targets = TASK.encode(np.array(["a", "new"], object))
    assert TASK.scores(torch.eye(4)[[0, 3]], evenly(targets))["accuracy"] == 0.5


def test_calibration_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(5_000, 4) * 2
    targets = torch.distributions.Categorical(logits=logits).sample()
    assert TASK.calibrated(3 * logits, evenly(targets)).temperature == pytest.approx(3, rel=0.08)


def test_a_few_right_rows_do_not_make_a_model_certain():
    outputs = 50 * torch.eye(4)
    task = TASK.calibrated(outputs, evenly(torch.arange(4)))
    assert task.decode(outputs, probabilities=False)["confidence"].to_numpy().max() < 0.9
