import numpy as np
import pytest
from scipy.stats import beta

from tests.samples import evenly
from topwork.finetune.tasks import Classification, Regression
from topwork.service.comparison import intervals, verdict
from topwork.service.comparison.results import Interval, Scored

TASK = Classification("accuracy", ("a", "b"))


def decisions(targets, is_right):
    return np.where(is_right, targets, 1 - targets)


@pytest.mark.parametrize(("right", "rows"), [(15, 20), (90, 100), (2_870, 3_080)])
def test_the_interval_for_accuracy_is_jeffreys(right, rows):
    targets = np.arange(rows) % 2
    ours = intervals.score_intervals(
        TASK, evenly(targets), decisions(targets, np.arange(rows) < right)
    )
    low, high = beta(right + 0.5, rows - right + 0.5).interval(0.95)
    accuracy = ours["accuracy"]
    assert accuracy.value == right / rows
    assert [accuracy.low, accuracy.high] == pytest.approx([low, high], abs=(high - low) / 25)


def test_a_perfect_score_on_twenty_rows_is_still_uncertain():
    targets = np.arange(20) % 2
    for interval in intervals.score_intervals(TASK, evenly(targets), targets).values():
        assert interval.low < 0.93
        assert interval.value == interval.high == 1


def test_paired_intervals_cover_the_true_difference(monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 400)
    rng, targets, covered = np.random.default_rng(0), np.arange(200) % 2, []
    for _ in range(200):
        # Mostly the same rows are hard for both, as with real models.
        ours = rng.random(200)
        theirs = np.where(rng.random(200) < 0.7, ours, rng.random(200))
        pair = decisions(targets, ours < 0.85), decisions(targets, theirs < 0.8)
        gap = intervals.paired_interval(TASK, evenly(targets), *pair)
        covered.append(gap.low <= 0.05 <= gap.high)
    assert 0.91 <= np.mean(covered) <= 0.99


def test_a_smaller_error_is_a_gain_and_its_interval_is_the_normal_one():
    rng, task = np.random.default_rng(0), Regression("mae", ["price"], scales=[10.0])
    targets, errors = rng.normal(size=(2_000, 1)), rng.normal(size=(2, 2_000, 1)) * [[[1]], [[2]]]
    gap = intervals.paired_interval(task, evenly(targets), *np.stack([targets + errors] * 3, 2))
    gains = 10 * (abs(errors[1]) - abs(errors[0]))
    expected = gains.mean() + np.array([0, -1.96, 1.96]) * gains.std() / 2_000**0.5
    assert [gap.value, gap.low, gap.high] == pytest.approx(expected, abs=0.06)


def judged(**methods):
    """The verdict on methods given as (family, validation score, test rows right out of 400)."""
    targets, scored, decided = np.arange(400) % 2, {}, {}
    for name, (family, validation, right) in methods.items():
        decided[name] = decisions(targets, np.arange(400) < right)
        scored[name] = Scored(
            family=family,
            validation={"accuracy": validation},
            test={"accuracy": Interval(value=right / 400, low=0, high=1)},
            **dict.fromkeys(["fit_seconds", "predict_seconds"], 1),
            **dict.fromkeys(["precision", "model", "predictions"], ""),
        )
    gaps = verdict.differences(scored, TASK, evenly(targets), decided)
    return verdict.sentences(scored, gaps, "accuracy", 400)


def test_each_side_is_chosen_on_validation_and_a_tie_goes_to_the_cheaper():
    best, pretraining, tuning = judged(
        linear=("baseline", 0.8, 300),
        mlp=("baseline", 0.7, 390),
        probe=("frozen", 0.9, 360),
        full=("fine-tuned", 0.9, 361),
    )
    assert best.startswith("Use probe")
    assert pretraining.startswith("Pretraining gained 15.0 points")
    assert "probe against linear" in pretraining
    assert tuning.startswith("The test cannot tell whether fine-tuning helped")


def test_a_loss_is_called_a_loss_and_an_unasked_question_gets_no_answer():
    _, tuning = judged(probe=("frozen", 0.8, 360), top=("fine-tuned", 0.9, 320))
    assert tuning.startswith("Fine-tuning lost 10.0 points")
