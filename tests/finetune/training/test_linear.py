import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from topwork.finetune.encoding.bags import Sparse
from topwork.finetune.network import LinearHead
from topwork.finetune.tasks.classification import Classification
from topwork.finetune.training.linear import minimise


@pytest.mark.parametrize("form", [torch.from_numpy, lambda x: Sparse.of(sparse.csr_array(x))])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0.01), (0.02, 0), (0.01, 0.01)])
def test_the_solver_finds_scikit_learns_solution(form, l1, l2):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(300, 12)) * (rng.random((300, 12)) < 0.6)).astype(np.float32)
    targets = (rows[:, :3] + rng.normal(size=(300, 3)) / 2).argmax(1)
    head = LinearHead(12, 3)
    minimise(
        head, form(rows), torch.from_numpy(targets), Classification("accuracy", (*"abc",)), l1, l2
    )

    options = {"C": 1 / (300 * (l1 + l2)), "l1_ratio": l1 / (l1 + l2), "solver": "saga"}
    expected = LogisticRegression(**options, tol=1e-7, max_iter=5_000).fit(rows, targets)
    np.testing.assert_allclose(head.weight.detach().T, expected.coef_, atol=0.02)
