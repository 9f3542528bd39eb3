import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score

import topwork
from tests import samples

DATA = samples.noisy(samples.texts(40), 0.3)
VALIDATION, TEST = (samples.noisy(samples.texts(15, seed), 0.3) for seed in (1, 2))


def test_a_refit_is_a_fit_to_both_parts_with_the_chosen_settings_and_rule(train):
    run = train(DATA, validation=VALIDATION, test=TEST, methods="linear", refit=True)
    both, chosen = pa.concat_tables([DATA, VALIDATION]), run.results.scored["linear"].choice
    direct = train(both, validation=VALIDATION, test=TEST, methods="linear", **chosen).load()
    refit = run.load("refit")
    np.testing.assert_allclose(refit.network.head.weight, direct.network.head.weight, atol=1e-5)
    assert refit.task == run.load("linear").task != direct.task
    assert topwork.load(run).digest == run.load().digest == refit.digest
    assert run.results.refit.rows == len(both)
    score = accuracy_score(TEST["label"], refit.predict(TEST))
    assert run.results.refit.test["accuracy"].value == pytest.approx(score)


@pytest.mark.parametrize("method", ["constant", "knn", "mlp", "probe", "svm", "top", "full"])
def test_a_refit_changes_nothing_else(train, method):
    plain, run = (train(DATA, methods=method, refit=refit) for refit in (False, True))
    assert list(run.results.methods) == [method]
    assert run.verdict == plain.verdict
    assert run.results.scored[method].test == plain.results.scored[method].test
    assert run.load("refit").method == method
    assert run.results.refit.rows == run.results.rows.train + run.results.rows.validation


def test_trees_are_refitted_for_the_rounds_that_were_chosen(train):
    run = train(samples.houses(), label="price", methods="trees", refit=True)
    grown = run.load("refit").network.head._booster.current_iteration()
    assert grown == run.results.scored["trees"].choice["rounds"]


def test_a_refit_on_all_rows_shows_the_earlier_score_as_such(train):
    test = pa.concat_tables([TEST, pa.table({"text": ["rose ferry"], "label": ["new"]})])
    run = train(DATA, test=test, methods="knn", refit="all")
    refit, model = run.results.refit, run.load("refit")
    assert refit.rows == len(model.network.head.targets) == len(DATA) + len(TEST)
    assert refit.test_is_of_the_earlier_model
    assert refit.test == run.results.scored["knn"].test
    for page in "report.md", "models/refit/README.md":
        assert "The earlier model scored" in (run.folder / page).read_text()
    assert topwork.evaluate(run, TEST, include_trained=True, quiet=True).trained_on == len(TEST)
