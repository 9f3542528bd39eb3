import numpy as np
import pytest

import topwork
from tests import samples

TEXTS = samples.texts(80)["text"]
COUNT = len(TEXTS)
SCATTERED = np.random.default_rng(0).permutation(10**5)[:COUNT]


def task_of(labels, **options):
    columns = labels if isinstance(labels, dict) else {"topic": labels}
    columns = {name: (list(cells) * COUNT)[:COUNT] for name, cells in columns.items()}
    return topwork.plan({"text": TEXTS, **columns}, label=list(columns), quiet=True, **options)


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["10", "2", "1", "other"], "classification", ["1", "2", "10", "other"]),
        ([1.0, 2.5, 4.0], "classification", ["1", "2.5", "4"]),
        ([f"{n:03}" for n in range(30)], "classification", [f"{n:03}" for n in range(30)]),
        (["Yes", "Yes", "no", "no", "YES", "N", "1"], "classification", ["Yes", "no"]),
        ([*"TFN"], "classification", [*"FNT"]),
        (["a, b", "b;a", "a", "b"], "multilabel", [*"ab"]),
        ([["a", "b"], "c"], "multilabel", [*"abc"]),
        (["a|b", "c"], "classification", ["a|b", "c"]),
        (["a | b", "b", "c|a"], "multilabel", [*"abc"]),
        ([["a", "b"], [], ["c"]], "multilabel", [*"abc"]),
        (["['a', \"b's\"]", "[]", "['c' 'a']"], "multilabel", ["a", "b's", "c"]),
        ({"spam": [0, 1, 1], "rude": ["no", "TRUE"]}, "multilabel", ["spam", "rude"]),
        ({"spam": ["x", "", ""], "rude": ["", "X"]}, "multilabel", ["spam", "rude"]),
        (SCATTERED.tolist(), "regression", []),
        ([n / 10 for n in range(50)], "regression", []),
        ([1_000 * n for n in range(30)], "regression", []),
        ([f"{n:,} €" for n in SCATTERED] + ["NA"], "regression", []),
        ({"width": [1, 2, 3], "height": [2.5, 4]}, "regression", []),
    ],
)
def test_the_kind_of_target_is_inferred(labels, kind, classes):
    task = task_of(labels).task
    assert (task.kind, task.classes) == (kind, classes)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["same"], {}, 'same "topic": "same"'),
        (range(30), {}, "--task classification or --task regression"),
        (SCATTERED[:40].tolist(), {}, "--task classification or --task regression"),
        ([f"name {n}" for n in range(COUNT)], {}, "too few rows"),
        (["about 3", *map(str, SCATTERED)], {}, r'"topic" is "about 3" .*row 1\)'),
        ([[0, 1, 0], [1, 0, 0]], {}, "vectors of numbers"),
        ({"a": [*"pq"], "b": [1, 2]}, {}, "must all be quantities"),
        ({"a": ["01", "07"], "b": [1, 2]}, {}, "must all be quantities"),
        ({"class_id": range(200)}, {}, "--task classification or"),
        ([0.5, 1.5], {"task": "probability"}, "1.5, which is out of range"),
        ([1, 9], {"bounds": (0, 5)}, "9, which is out of range"),
        ([1, 2], {"bounds": "5"}, "LOW,HIGH"),
        ([*"abc"], {"positive": "a"}, "--positive needs two classes"),
        ([*"ab"], {"positive": "c"}, 'The classes are "a", "b"'),
        ([*"ab"], {"metric": "recall"}, "--min-precision"),
        ([*"ab"], {"min_recall": 0.9, "min_precision": 0.9}, "both"),
        ([*"ab"], {"loss": "l1"}, "--loss needs a quantity"),
        (SCATTERED.tolist(), {"metric": "accuracy"}, "r2, rmse"),
    ],
)
def test_a_target_that_is_ambiguous_or_cannot_be_learnt_is_refused(labels, options, message):
    with pytest.raises(topwork.InputError, match=message):
        task_of(labels, **options)


def test_the_user_has_the_last_word():
    assert len(task_of(range(30), task="classification").task.classes) == 30
    assert task_of([1, 2, 3], task="regression").task.kind == "regression"
    assert task_of(["a|b", "b"], task="classification").task.classes == ["a|b", "b"]


@pytest.mark.parametrize(
    ("labels", "options", "positive", "metric"),
    [
        ([True, False], {}, "True", "accuracy"),
        (["ham"] * 7 + ["spam"], {}, "spam", "f1"),
        ([1] * 7 + [0], {}, "1", "macro_f1"),
        ([1] * 7 + [0], {"positive": 0}, "0", "f1"),
        (["ham"] * 7 + ["Spam"], {"positive": "spam", "min_recall": 0.9}, "Spam", "precision"),
        (["ham"] * 7 + ["spam"], {"class_weight": "balanced"}, "spam", "balanced_accuracy"),
    ],
)
def test_two_classes_get_a_positive_one_and_a_fitting_metric(labels, options, positive, metric):
    plan = task_of(labels, **options)
    assert (plan.task.positive, plan.metric) == (positive, metric)
