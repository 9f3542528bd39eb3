"""Polynomial terms for the linear baseline."""

import numpy as np
import pytest

import topwork
from tests import samples

X, Y = np.random.default_rng(0).uniform(-2, 2, (2, 400))
DAYS = np.datetime64("2024-01-01") + (np.arange(400) % 300).astype("timedelta64[D]")
ROWS = {"x": X, "day": DAYS, "y": Y, "label": X * Y + X**2}


def test_a_searched_degree_fits_a_curve_and_is_saved_with_the_model(train):
    run = train(ROWS, methods="linear", search="degree=1,2")
    linear = run.results.scored["linear"]
    assert [tried.options for tried in linear.sweep if tried.chosen] == [{"degree": 2}]
    assert linear.test["r2"].value > 0.99
    row = {"x": 1.5, "y": -0.5, "day": "2024-02-01"}
    assert topwork.load(run).predict([row]) == pytest.approx(1.5, abs=0.1)


def test_the_degree_changes_no_other_method(train):
    plain, curved = (train(ROWS, methods="linear,knn", degree=n).results.scored for n in (1, 3))
    assert plain["knn"].test == curved["knn"].test
    assert plain["linear"].test["r2"].value < 0.2 < 0.99 < curved["linear"].test["r2"].value


def test_a_degree_that_cannot_be_used_is_refused_before_training():
    wide = {f"x{n}": np.roll(X, n) for n in range(40)} | {"label": Y}
    with pytest.raises(topwork.InputError, match="12,340 terms of 40 numbers"):
        topwork.plan(wide, search="degree=2,3", quiet=True)
    with pytest.raises(topwork.InputError, match="needs a column of numbers"):
        topwork.plan(samples.texts(), degree=2, quiet=True)
