from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.coverage import graded
from tests import samples
from topwork.finetune.tasks.classification import Classification
from topwork.service.evaluation import selection, verdict
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import Predictions
from topwork.service.evaluation.selection import HeldOut
from topwork.service.registry import METHODS
from topwork.service.report.answers import _worth
from topwork.service.results import Interval, Results, Scored

TASK = Classification("accuracy", ("a", "b"))


def held_out(wrong, rows=100, doubt=1.0):
    """Wrong on these rows. With a `doubt` over 1, it is less sure of those than of the others."""
    targets = np.arange(rows) % 2
    margins = torch.ones(rows)
    margins[list(wrong)] = -1 / doubt
    outputs = torch.nn.functional.one_hot(torch.tensor(targets)) * margins[:, None]
    truth = samples.evenly(targets)
    task = TASK.calibrated(outputs, truth)
    return HeldOut(Predictions(task, truth, task.decide(outputs), np.arange(rows)), outputs)


def test_a_lead_of_one_row_counts_for_less_than_a_smooth_score():
    methods = {"lucky": held_out(range(10)), "steady": held_out(range(5, 16), doubt=10)}
    assert selection.ties(methods) == ["lucky", "steady"]
    assert selection.best(methods) == "steady"


def test_a_clear_lead_in_the_metric_wins_whatever_the_smooth_score():
    methods = {"right": held_out(range(10)), "calibrated": held_out(range(17), doubt=100)}
    assert methods["calibrated"].smooth_score < methods["right"].smooth_score
    assert selection.best(methods) == "right"


def test_the_other_folds_overrule_the_validation_rows_among_those_that_have_them():
    methods = {"lucky": held_out(range(60, 100)), "steady": held_out(range(0, 100, 25))}
    assert methods["lucky"].first(50).predictions.score() == 1
    assert selection.best(methods | {"slow": held_out(range(5), rows=50)}) == "steady"
    assert selection.best({"steady": methods["steady"], "slow": held_out([], rows=50)}) == "slow"


def test_one_model_is_judged_alike_whether_or_not_it_was_cross_validated():
    folded, alone = held_out([3, *range(60, 90)]), held_out([3], rows=50)
    assert folded.first(50).smooth_score == pytest.approx(alone.smooth_score)
    assert selection.best({"probe": folded, "full": alone}) == "probe"


def judged(**methods):
    """Results, for each method's validation rows right out of 100, and test rows out of 400."""

    class Given(Comparison):
        def held_out(self, names):
            return {name: held_out(range(100 - methods[name][0])) for name in names}

        def on_test(self, name):
            return graded(np.arange(400) < methods[name][1])

    scored = {
        name: Scored(
            family=METHODS[name].family,
            validation={"accuracy": validation / 100},
            test={"accuracy": Interval(value=right / 400, low=0, high=1)},
            **dict.fromkeys(["fit_seconds", "predict_seconds", "size_bytes"], 1),
            **dict.fromkeys(["precision", "model", "predictions"], ""),
        )
        for name, (validation, right) in methods.items()
    }
    run = Given(None, None, scored, {n: SimpleNamespace(scored=s) for n, s in scored.items()})
    found = {"best": run.best, "ties": run.ties, "differences": run.differences()}
    return Results.model_construct(metric="accuracy", methods=scored, **found)


def test_each_side_is_chosen_on_validation_and_a_tie_goes_to_the_cheaper():
    results = judged(linear=(80, 300), mlp=(70, 390), probe=(90, 360), full=(90, 361))
    pretraining, tuning = verdict.on_transfer(results)
    assert (results.best, results.ties) == ("probe", ["full"])
    assert pretraining.startswith("Pretraining gained 15.0 points")
    assert "probe against linear" in pretraining
    assert tuning.startswith("The test cannot tell whether fine-tuning helped")


def test_a_loss_is_called_a_loss_and_an_unasked_question_gets_no_answer():
    (tuning,) = verdict.on_transfer(judged(probe=(90, 360), top=(80, 320)))
    assert tuning.startswith("Fine-tuning lost 10.0 points")


@pytest.mark.parametrize(
    ("methods", "headline"),
    [
        ({"svm": (80, 320), "full": (90, 360)}, "Yes, it gained 10.0 points"),
        ({"svm": (90, 320), "full": (80, 360)}, "The evidence is mixed"),
        ({"svm": (80, 360), "full": (90, 320)}, "The evidence is mixed"),
        (
            {"linear": (99, 390), "svm": (80, 320), "full": (90, 360)},
            "It beat frozen features, but linear was chosen",
        ),
    ],
)
def test_what_fine_tuning_was_worth_never_contradicts_the_choice(methods, headline):
    answer = _worth(judged(**methods))
    assert answer.headline == headline
    is_claimed = any(each.startswith("Fine-tuning") for each in answer.sentences)
    assert is_claimed != ("mixed" in headline)


def test_methods_that_tie_on_validation_rows_are_scored_on_all_the_others(train):
    data = samples.noisy(samples.texts(60), 0.3)
    results = train(data, methods="constant,linear,knn,mlp").results
    assert not results.few_rows
    assert [n for n, each in results.scored.items() if not each.cross_validation] == ["constant"]
    assert results.ties
    assert "constant" not in results.ties
    assert any(each.endswith("Brier score broke the tie.") for each in results.verdict)


def test_with_few_rows_fine_tuning_wins_where_only_it_can_learn(train, fine_tuned_folds):
    """The label is the order of the words, which a frozen mean of random tokens hides."""

    def ordered(count, seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(count) % 2
        words = [rng.permutation(samples.FILLERS)[:5].tolist() for _ in labels]
        marks = [["rose", "bank"][:: 1 - 2 * label] for label in labels]
        texts = [" ".join(mark + rest) for mark, rest in zip(marks, words, strict=True)]
        return pa.table({"text": texts, "label": labels.astype(str)})

    options = {"methods": "svm,full", "epochs": 20, "learning_rate": 1e-3}
    results = train(ordered(40, 0), test=ordered(100, 1), **options).results
    assert results.few_rows
    assert results.best == "full"
    assert results.scored["full"].cross_validation
    assert results.differences["fine-tuning"].low > 0
