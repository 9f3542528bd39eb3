import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import samples
from topwork.finetune.data.examples import Split
from topwork.finetune.data.splits.holdout import folds_of

FEW, TEST = samples.noisy(samples.texts(10), 0.2), samples.texts(20, seed=1)


def test_with_few_rows_the_saved_models_learn_them_all(train):
    run = train(FEW, test=TEST)
    assert run.results.few_rows
    assert len(run.load("knn").network.head.targets) == 30
    folded = [name for name, each in run.results.scored.items() if each.cross_validation]
    assert set(folded) >= {"constant", "linear", "knn", "probe", "svm"}
    assert not run.results.refit
    probe = run.results.scored["probe"]
    assert run.results.scored["full"].curve[0].validation_score == probe.validation["accuracy"]


def test_cross_validation_never_scores_a_row_that_it_learnt(train, fine_tuned_folds):
    """Random labels, which a model that had seen them would get right."""
    scored = train(samples.noisy(samples.texts(20), 1), test=TEST).results.scored
    folded = {name: each.cross_validation for name, each in scored.items() if each.cross_validation}
    assert set(folded) >= {"linear", "knn", "mlp", "probe", "svm"}
    assert set(folded) & {"top", "full"}
    for name, scores in folded.items():
        assert scores["accuracy"] < 0.6, name


@pytest.mark.parametrize("option", [{"validation_share": 0.2}, {"validation": TEST}])
def test_the_users_own_way_to_validate_is_kept(train, option):
    run = train(FEW, test=TEST, methods="linear,knn", **option)
    assert not run.results.few_rows
    assert not run.results.is_cross_validated
    assert len(run.load("knn").network.head.targets) == run.results.rows.train


@given(st.lists(st.integers(0, 12), min_size=4, max_size=60), st.integers(0, 9))
def test_folds_hold_out_each_row_once_and_keep_groups_together(groups, seed):
    groups = np.array([*groups, 99, 99])
    rows = np.arange(len(groups))
    folds = folds_of(Split(rows[:-2], rows[-2:], rows[:0]), groups % 3, groups, seed)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(rows)
    for train, validation, _ in folds:
        assert len(train) + len(validation) == len(rows)
        assert not set(groups[train]) & set(groups[validation])


def test_two_rows_of_a_class_are_enough_for_every_method(train, fine_tuned_folds):
    assert not train(samples.texts(2), test=TEST).results.failed


def test_a_refit_is_left_out_where_it_would_be_a_copy(train):
    results = train(FEW, test=TEST, methods="linear", refit=True).results
    assert not results.refit
    assert any("--refit adds nothing" in notice for notice in results.notices)
