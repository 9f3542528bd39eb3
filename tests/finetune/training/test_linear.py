import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from topwork.finetune.backbones.tensors import Sparse
from topwork.finetune.models.network import LinearHead
from topwork.finetune.tasks import Classification, Targets
from topwork.finetune.training import ridge
from topwork.finetune.training.linear import minimise


@pytest.mark.parametrize("form", [torch.from_numpy, lambda x: Sparse.of(sparse.csr_array(x))])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0.01), (0.02, 0), (0.01, 0.01)])
def test_the_solver_finds_scikit_learns_solution(form, l1, l2):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(300, 12)) * (rng.random((300, 12)) < 0.6)).astype(np.float32)
    targets = (rows[:, :3] + rng.normal(size=(300, 3)) / 2).argmax(1)
    weights = np.tile([0.5, 1.5], 150)
    head = LinearHead(12, 3)
    minimise(
        head,
        form(rows),
        Targets(torch.from_numpy(targets), torch.from_numpy(weights)),
        Classification("accuracy", (*"abc",)),
        l1,
        l2,
    )

    options = {"C": 1 / (300 * (l1 + l2)), "l1_ratio": l1 / (l1 + l2), "solver": "saga"}
    expected = LogisticRegression(**options, tol=1e-7, max_iter=5_000).fit(rows, targets, weights)
    np.testing.assert_allclose(head.weight.detach().T, expected.coef_, atol=0.02)


@pytest.mark.parametrize("form", [torch.from_numpy, lambda x: Sparse.of(sparse.csr_array(x))])
@pytest.mark.parametrize("count", [8, 300], ids=["wide", "tall"])
def test_ridge_is_scikit_learns(form, count, monkeypatch):
    monkeypatch.setattr(ridge, "ROWS_AT_ONCE", 100)
    rng = np.random.default_rng(0)
    rows, targets = rng.random((count, 12), np.float32), rng.normal(3, 1, (count, 2))
    weights, head = rng.uniform(0.1, 3, count), LinearHead(12, 2)
    ridge.Ridge(form(rows), Targets(torch.tensor(targets), torch.tensor(weights))).solve(head, 0.01)
    expected = Ridge(0.01 * weights.sum()).fit(rows, targets, weights)
    np.testing.assert_allclose(head(form(rows)).detach(), expected.predict(rows), atol=1e-4)
