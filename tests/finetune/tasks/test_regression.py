import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn import metrics

from tests.samples import evenly
from topwork import Recipe
from topwork.finetune.tasks import Probability, Regression

FAR = torch.tensor([[-1e3], [1e3]])


def fitted(labels, kind=Regression, **options):
    return kind.from_labels(np.array(labels, float), ["price"], Recipe(**options))


def decoded(task, outputs):
    return {n: c.to_numpy() for n, c in task.decode(outputs, probabilities=False).items()}


def test_metrics_match_scikit_learn_in_the_users_units():
    rng = np.random.default_rng(0)
    true, weights = rng.normal(1e9, 1e3, 50), rng.random(50)
    said, task = true + rng.normal(0, 400, 50), fitted(true)
    ours = task.metrics(task.encode(true).numpy(), task.decide(task.encode(said)), weights[None])
    theirs = {"r2": "r2_score", "rmse": "root_mean_squared_error", "mae": "mean_absolute_error"}
    for name, function in theirs.items():
        expected = getattr(metrics, function)(true, said, sample_weight=weights)
        assert ours[name] == pytest.approx(expected, rel=1e-5)
    pearson = task.scores(task.encode(said), evenly(task.encode(true)))["pearson"]
    assert pearson == pytest.approx(pearsonr(true, said).statistic)


def test_intervals_hold_nine_in_ten_new_values_and_widen_with_the_errors():
    rng = np.random.default_rng(0)
    said = rng.uniform(10, 100, 8_000)
    true = said * rng.normal(1, 0.1, 8_000)
    task = fitted(true)
    task = task.with_rule(task.encode(said[:4_000]), evenly(task.encode(true[:4_000])))
    new = decoded(task, task.encode(said[4_000:]))
    is_inside = (new["low"] <= true[4_000:]) & (true[4_000:] <= new["high"])
    assert is_inside.mean() == pytest.approx(0.9, abs=0.015)
    assert is_inside[said[4_000:] > 80].mean() > 0.82  # One width for all would hold 0.72.


def test_only_a_target_that_was_never_negative_is_kept_from_it():
    assert decoded(fitted([0.3, 7]), FAR)["low"][0] == 0
    assert decoded(fitted([-1, 7]), FAR)["prediction"][0] < -1


@pytest.mark.parametrize(("bounds", "low", "high"), [("1,5", 1, 5), ("1,", 1, None), (",5", 0, 5)])
def test_bounds_hold_and_leave_the_values_inside_within_reach(bounds, low, high):
    task, inside = fitted([1, 2, 5], bounds=bounds), np.array([1.2, 3, 4.9])
    least, most = decoded(task, FAR)["prediction"]
    assert least == pytest.approx(low)
    assert most == pytest.approx(high) if high else most > 100
    outputs = task.outputs_for(task.encode(inside))
    assert decoded(task, outputs)["prediction"] == pytest.approx(inside, abs=1e-4)


def test_probabilities_are_learnt_by_cross_entropy():
    task = fitted([0.1, 0.9], Probability)
    outputs, targets = torch.tensor([[2.0], [-1.0]], requires_grad=True), torch.tensor([[0.3], [1]])
    task.loss(outputs, targets).sum().backward()
    torch.testing.assert_close(outputs.grad, outputs.sigmoid() - targets)
    truth = evenly(torch.tensor([[0.0], [1.0]]))
    expected = metrics.log_loss([0, 1], outputs.detach().sigmoid())
    assert task.scores(outputs.detach(), truth)["log_loss"] == pytest.approx(expected)
