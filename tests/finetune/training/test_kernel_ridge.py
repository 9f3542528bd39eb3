from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from topwork.finetune.core.budget import UNLIMITED
from topwork.finetune.training import kernel_ridge

CPU = torch.device("cpu")


@pytest.mark.parametrize(("support", "tolerance"), [(600, 1e-3), (300, 0.03)])
def test_the_solution_is_kernel_ridge_or_close_to_it_with_fewer_vectors(
    support, tolerance, monkeypatch
):
    monkeypatch.setattr(kernel_ridge, "ROWS_AT_ONCE", 250)
    rows = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.nn.functional.one_hot((rows.norm(dim=1) > 1.5).long()).float() - 0.5
    weights = torch.tensor([0.2, 1.8] * 300)
    (found,) = kernel_ridge.solve(rows, support, targets, weights, gamma=1.0, penalties=[0.3])

    exact = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / 3).fit(rows, targets, weights.numpy())
    ours = kernel_ridge.rbf(rows, rows[:support], 1.0) @ found
    assert np.abs(ours.numpy() - exact.predict(rows)).mean() < tolerance


def test_every_row_is_a_support_vector_as_far_as_memory_and_time_allow(monkeypatch):
    def count(rows, gib, budget=UNLIMITED):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gib * 2**30))
        return kernel_ridge.support_vectors(rows, CPU, budget)

    assert count(15_000, gib=16) == 15_000
    assert count(15_000, gib=4) < 4_000
    assert count(15_000, gib=16, budget=UNLIMITED.within(soft=5)) < 4_000
    assert count(1_000_000, gib=512) == 5_000


def test_a_refit_is_no_rougher_than_the_model_before_it():
    hurried = UNLIMITED.within(soft=1)
    assert kernel_ridge.support_vectors(22_000, CPU, hurried, earlier=20_000) == 22_000
    assert kernel_ridge.support_vectors(50_000, CPU, hurried, earlier=5_000) == 5_000


@pytest.mark.parametrize(("limit", "is_exact"), [("max", True), (2**30, False)])
def test_a_containers_limit_counts(monkeypatch, tmp_path, limit, is_exact):
    (file := tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(kernel_ridge, "CONTAINER_LIMIT", file)
    assert (kernel_ridge.support_vectors(6_000, CPU) == 6_000) == is_exact
