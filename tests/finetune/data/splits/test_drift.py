import numpy as np
import pytest

from tests import samples
from topwork import Recipe
from topwork.finetune.features.preparation import prepare


@pytest.mark.parametrize(
    ("name", "is_checked"),
    [("airborne_at", True), ("rebuilt", True), ("birth_date", False), ("YearBuilt", False)],
)
def test_a_date_is_checked_for_drift_unless_it_gives_an_age(name, is_checked):
    houses = samples.houses()
    days = houses["sold"].to_numpy().astype(int)
    price = houses["price"].to_numpy() + 3 * np.maximum(days - np.quantile(days, 0.8), 0)
    columns = {"area": houses["area"], name: houses["sold"], "price": price}
    roles = prepare(columns, Recipe(label="price")).roles
    assert roles.time == (name if is_checked else None)
