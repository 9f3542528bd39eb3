import numpy as np
import pytest
from scipy.stats import beta

from benchmarks import coverage
from benchmarks.coverage import graded
from tests.samples import evenly
from topwork.finetune.tasks import Regression
from topwork.service.evaluation import intervals


@pytest.mark.parametrize(("right", "rows"), [(15, 20), (90, 100), (2_870, 3_080)])
def test_the_interval_for_accuracy_is_jeffreys(right, rows):
    accuracy = intervals.score_intervals(graded(np.arange(rows) < right))["accuracy"]
    low, high = beta(right + 0.5, rows - right + 0.5).interval(0.95)
    assert accuracy.value == right / rows
    assert [accuracy.low, accuracy.high] == pytest.approx([low, high], abs=(high - low) / 25)


def test_a_perfect_score_on_twenty_rows_is_still_uncertain():
    for interval in intervals.score_intervals(graded(np.ones(20, bool))).values():
        assert interval.low < 0.93
        assert interval.value == interval.high == 1


def test_a_group_of_rows_that_stand_or_fall_together_counts_as_one():
    rows = graded(np.arange(500) < 400)._replace(groups=np.arange(500) // 10)
    accuracy = intervals.score_intervals(rows)["accuracy"]
    assert [accuracy.low, accuracy.high] == pytest.approx(beta(40.5, 10.5).interval(0.95), abs=0.01)


@pytest.mark.parametrize("trial", [coverage.accuracy, coverage.difference, coverage.no_difference])
def test_intervals_cover_the_truth_on_a_hundred_rows(trial, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 600)
    assert 0.93 <= coverage.share_covered(trial, rows=100, trials=600) <= 0.98


def test_a_smaller_error_is_a_gain_and_its_interval_is_the_normal_one():
    rng, task = np.random.default_rng(0), Regression("mae", ["price"], scales=[10.0])
    targets, errors = rng.normal(size=(2_000, 1)), rng.normal(size=(2, 2_000, 1)) * [[[1]], [[2]]]
    decisions = np.stack([targets + errors] * 3, 2)
    gap = intervals.paired_interval(
        *(
            intervals.Predictions(task, evenly(targets), each, np.arange(2_000))
            for each in decisions
        )
    )
    gains = 10 * (abs(errors[1]) - abs(errors[0]))
    expected = gains.mean() + np.array([0, -1.96, 1.96]) * gains.std() / 2_000**0.5
    assert [gap.value, gap.low, gap.high] == pytest.approx(expected, abs=0.06)
