import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import accuracy_score

import topwork
from tests import samples
from topwork.finetune.training.step import TrainStep
from topwork.service.cli import main
from topwork.service.report.of_run import command
from topwork.service.run_folder import read_results

DATA = samples.noisy(samples.texts(40), 0.3)
VALIDATION, TEST = (samples.noisy(samples.texts(15, seed), 0.3) for seed in (1, 2))


def test_a_refit_is_a_fit_to_both_parts_with_the_chosen_settings_and_rule(train):
    run = train(DATA, validation=VALIDATION, test=TEST, methods="linear", refit=True)
    both, chosen = pa.concat_tables([DATA, VALIDATION]), run.results.scored["linear"].choice
    direct = train(both, validation=VALIDATION, test=TEST, methods="linear", **chosen)
    direct = direct.load("linear")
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
    assert not plain.results.refit
    assert run.results.scored[method].test == plain.results.scored[method].test
    assert run.load("refit").method == method
    assert run.results.refit.rows == run.results.rows.train + run.results.rows.validation


@pytest.mark.parametrize("method", ["top", "lora", "full"])
def test_by_default_a_fine_tuned_model_goes_on_with_the_validation_rows(
    train, method, monkeypatch, keep_last_epoch
):
    steps, step = [], TrainStep.step
    monkeypatch.setattr(TrainStep, "step", lambda *args: steps.append(args[3]) or step(*args))
    run = train(DATA, validation=VALIDATION, test=TEST, methods=method, epochs=3)
    rows = np.concatenate(steps)[3 * len(DATA) :]
    assert sorted(rows[rows >= len(DATA)]) == list(len(DATA) + np.arange(len(VALIDATION)))
    assert len(set(rows)) == len(rows) == 2 * len(VALIDATION)

    def weights(model):
        return torch.cat([each.flatten() for each in model.network.encoder.parameters()])

    start = weights(train(DATA, methods="probe").load())
    earlier, refit = weights(run.load(method)), weights(run.load())
    assert 0 < (refit - earlier).norm() < (earlier - start).norm() / 2
    score = accuracy_score(TEST["label"], run.load().predict(TEST))
    assert run.results.final_test["accuracy"].value == pytest.approx(score)


def test_the_command_can_skip_the_refit_and_its_report_says_how(train, tmp_path):
    options = {"backbone": None, "label": "price", "methods": "linear"}
    pq.write_table(samples.houses(), path := tmp_path / "houses.parquet")
    typed = shlex.split(command(train(path, refit=False, **options).results))[1:]
    assert main([*typed, "--out", str(tmp_path / "again")]) == 0
    assert read_results(tmp_path / "again").model == "linear"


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


def test_the_verdict_gives_the_threshold_of_the_model_that_the_run_stands_for(train):
    data = samples.noisy(samples.texts(90, labels=("yes", "no")), 0.4)
    run = train(data, methods="linear,knn", min_recall=0.8)
    threshold = run.load().task.rule["threshold"]
    assert threshold != run.results.scored[run.best].rule["threshold"]
    assert any(f"above a probability of {threshold:.3g}," in each for each in run.verdict)
