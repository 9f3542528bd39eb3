import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from topwork.finetune.backbones.tensors import Sparse
from topwork.finetune.core.budget import UNLIMITED
from topwork.finetune.models.network import LinearHead
from topwork.finetune.tasks import Classification, Targets
from topwork.finetune.training import linear, stochastic

CLASSES, TERMS, L2 = 200, 300, 1e-5
TASK = Classification("accuracy", tuple(map(str, range(CLASSES))))


def bags(labels, seed):
    """Each row has two of its class's four terms, and two others."""
    own = np.random.default_rng(0).integers(TERMS, size=(CLASSES, 4))
    rng, rows = np.random.default_rng(seed), np.zeros((len(labels), TERMS), np.float32)
    terms = [rng.permuted(own[labels], axis=1)[:, :2], rng.integers(TERMS, size=(len(labels), 2))]
    np.put_along_axis(rows, np.hstack(terms), 0.5, axis=1)
    return rows


def solved(features, labels, weights, budget=UNLIMITED):
    head, targets = LinearHead(TERMS, CLASSES), Targets(*map(torch.tensor, (labels, weights)))
    head.bias.detach().copy_(TASK.constant_output(targets))
    is_finished = stochastic.minimise(head, features, targets, TASK, L2, budget)
    return head.requires_grad_(False), is_finished


@pytest.mark.parametrize("form", [torch.from_numpy, lambda x: Sparse.of(sparse.csr_array(x))])
@pytest.mark.parametrize("common_rows", [0, 400], ids=["even", "one common class"])
def test_it_comes_close_to_scikit_learns_minimum(form, common_rows):
    labels = np.concatenate([np.repeat(np.arange(CLASSES), 4), np.zeros(common_rows, int)])
    rows, weights = bags(labels, 1), np.resize([0.5, 1.5], len(labels))
    rows[5] = 0
    head, is_finished = solved(form(rows), labels, weights)
    exact = LogisticRegression(C=1 / (L2 * len(rows)), tol=1e-7, max_iter=1_000)
    exact.fit(rows, labels, weights)

    def objective(chances, coefficients):
        return log_loss(labels, chances, sample_weight=weights) + L2 / 2 * (coefficients**2).sum()

    ours = objective(head(form(rows)).double().softmax(1).numpy(), head.weight.numpy())
    assert is_finished
    assert ours == pytest.approx(objective(exact.predict_proba(rows), exact.coef_), rel=0.05)
    unseen_labels = np.repeat(np.arange(CLASSES), 20)
    unseen = bags(unseen_labels, 2)
    accuracy = (head(form(unseen)).argmax(1).numpy() == unseen_labels).mean()
    assert accuracy > exact.score(unseen, unseen_labels) - 0.015


def test_it_says_when_time_ran_out():
    labels, budget = np.arange(CLASSES), UNLIMITED.within(soft=-1)
    _, is_finished = solved(torch.from_numpy(bags(labels, 1)), labels, np.ones(CLASSES), budget)
    assert not is_finished


@pytest.mark.parametrize("has_label_sets", [False, True])
def test_a_large_problem_is_learnt_without_lbfgs(train, monkeypatch, has_label_sets):
    monkeypatch.setattr(stochastic, "MIN_CLASSES", 10)
    monkeypatch.setattr(stochastic, "MAX_WEIGHTS_FOR_LBFGS", 0)
    monkeypatch.delattr(linear, "minimise")
    pairs = np.random.default_rng(0).integers(20, size=(600, 2))
    data = pd.DataFrame({"a": [f"a{a}" for a, _ in pairs], "b": [f"b{b}" for _, b in pairs]})
    data["label"] = data.to_numpy().tolist() if has_label_sets else data["a"]
    results = train(data, methods="linear", input=["a", "b"]).results
    assert results.scored["linear"].test[results.metric].value > 0.95
