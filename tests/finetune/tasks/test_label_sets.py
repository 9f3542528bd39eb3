import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score

from tests.samples import evenly
from topwork.finetune.tasks import LabelSets

TASK = LabelSets("macro_f1", "abc")


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    (truth, said), weights = rng.random((2, 60, 3)) < 0.3, rng.random(60)
    ours = TASK.metrics(truth, said, weights[None])
    for average in "macro", "micro":
        expected = f1_score(truth, said, average=average, sample_weight=weights)
        assert ours[f"{average}_f1"] == pytest.approx(expected)
    assert ours["exact_match"] == pytest.approx(accuracy_score(truth, said, sample_weight=weights))


def test_a_label_that_is_no_class_is_always_missed():
    truth = evenly(TASK.encode(np.array([["a", "new"], ["b"]], object)))
    scores = TASK.scores(torch.tensor([[9.0, -9, -9], [-9, 9, -9]]), truth)
    assert scores == pytest.approx({"macro_f1": 2 / 3, "micro_f1": 0.8, "exact_match": 0.5})


def test_each_label_gets_its_own_threshold():
    targets = torch.rand(500, 3, generator=torch.Generator().manual_seed(0)) < 0.3
    outputs = targets + torch.tensor([-6.0, 0.0, 3.0])
    assert (TASK.with_rule(outputs, evenly(targets)).decide(outputs) == targets.numpy()).all()


@pytest.mark.parametrize(("may_be_empty", "expected"), [(True, []), (False, ["b"])])
def test_no_label_is_predicted_only_if_some_training_row_had_none(may_be_empty, expected):
    task = LabelSets("macro_f1", "abc", may_be_empty=may_be_empty)
    decoded = task.decode(torch.tensor([[-3.0, -1, -2]]), probabilities=False)
    assert decoded["prediction"].to_pylist() == [expected]
