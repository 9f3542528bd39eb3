import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from topwork.finetune.encoding import tables


def encoded(training, new):
    inputs = tables.TablePreprocessor.fit(pa.table({"x": training})).encode(pa.table({"x": new}))
    return sparse.csr_array(inputs.batch(np.arange(len(new)))).toarray()


def test_numbers_are_standardised_with_a_flag_for_gaps_and_outliers_tamed_in_order():
    training = [*np.random.default_rng(0).normal(100, 10, 2_000), 1e12, None]
    values, flags = encoded(training, [100.0, 120, None, 200, 300, 1e300]).T
    assert values[:3] == pytest.approx([0, 2, 0], abs=0.1)
    assert 3 < values[3] < values[4] < values[5] <= 6
    assert flags.tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("max_dense", [0, 100])
def test_rare_and_unseen_categories_share_a_place(max_dense, monkeypatch):
    monkeypatch.setattr(tables, "MAX_DENSE_CATEGORIES", max_dense)
    features = encoded([*"aaabbc"], [*"abcz"])
    assert features.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]


def test_the_weekday_and_the_season_are_linear_in_a_dates_features():
    days = np.arange(800)
    dates = pa.array(
        (np.datetime64("2022-01-03") + days.astype("timedelta64[D]")).astype("datetime64[us]")
    )
    features, wanted = encoded(dates, dates), (days % 7 > 4) + np.cos(days / 365.25 * 2 * np.pi)
    assert features @ np.linalg.lstsq(features, wanted)[0] == pytest.approx(wanted, abs=0.05)


def test_a_flag_is_the_same_however_it_is_spelt():
    features = encoded(["true", "false"] * 2, ["true", "1", "y", "false", "0", "no"])
    assert features.argmax(1).tolist() == [1, 1, 1, 0, 0, 0]
