import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from topwork.finetune.methods import svm
from topwork.finetune.tasks import Regression, Targets


@pytest.mark.parametrize(("support", "tolerance"), [(600, 1e-3), (300, 0.03)])
def test_the_solution_is_kernel_ridge_or_close_to_it_with_fewer_vectors(
    support, tolerance, monkeypatch
):
    monkeypatch.setattr(svm, "MAX_SUPPORT_VECTORS", support)
    monkeypatch.setattr(svm, "ROWS_AT_ONCE", 250)
    rows = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.nn.functional.one_hot((rows.norm(dim=1) > 1.5).long()).float()
    truth = Targets(targets, torch.tensor([0.2, 1.8] * 300))
    weights = truth.weights.numpy()
    ((_, head),) = svm.solve(Regression("r2", "ab"), rows, truth, gamma=1.0, penalties=[0.3])

    scaled, mean = head.scaler(rows).numpy(), np.average(targets, 0, weights)
    exact = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / 3).fit(
        scaled, targets.numpy() - mean, weights
    )
    assert len(head.vectors) == support
    assert np.abs(head(rows).numpy() - exact.predict(scaled) - mean).mean() < tolerance
