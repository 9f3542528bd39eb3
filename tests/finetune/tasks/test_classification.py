import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from topwork import InputError, Recipe
from topwork.finetune.tasks.classification import Classification

TASK = Classification("accuracy", (*"abcd",))


def inferred(labels, **options):
    return Classification.from_labels(np.array(labels, object), "topic", Recipe(**options))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(1, 4)), min_size=1))
def test_metrics_match_scikit_learn(rows):
    truth, decided, weights = np.array(rows).T
    ours = TASK.metrics(truth, decided, weights[None])
    assert ours["accuracy"] == pytest.approx(accuracy_score(truth, decided, sample_weight=weights))
    expected = f1_score(truth, decided, average="macro", sample_weight=weights)
    assert ours["macro_f1"] == pytest.approx(expected)


def test_a_label_that_is_no_class_is_always_wrong():
    targets = TASK.encode(np.array(["a", "new"], object))
    assert TASK.scores(torch.eye(4)[[0, 3]], targets)["accuracy"] == 0.5


def test_calibration_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(5_000, 4) * 2
    targets = torch.distributions.Categorical(logits=logits).sample()
    assert TASK.calibrated(3 * logits, targets).temperature == pytest.approx(3, rel=0.08)


def test_a_few_right_rows_do_not_make_a_model_certain():
    outputs = 50 * torch.eye(4)
    task = TASK.calibrated(outputs, torch.arange(4))
    assert task.decode(outputs, probabilities=False)["confidence"].max() < 0.9


def test_numbered_classes_are_in_numeric_order():
    assert inferred(["10", "2", "1", "other"] * 3).classes == ("1", "2", "10", "other")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["same"] * 9, 'same "topic": "same"'),
        ([str(n % 30) for n in range(300)], "--task classification"),
        ([f"name {n}" for n in range(40)], "too few rows"),
    ],
)
def test_a_target_that_cannot_be_learnt_as_classes_is_refused(labels, message):
    with pytest.raises(InputError, match=message):
        inferred(labels)


def test_many_numbers_are_classes_if_they_are_codes_or_the_user_says_so():
    assert inferred([f"{n % 30:03}" for n in range(300)]).width == 30
    assert inferred([str(n % 30) for n in range(300)], task="classification").width == 30
