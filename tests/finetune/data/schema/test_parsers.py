"""A model reads a later row as it read its training rows, or gives it an error."""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import topwork
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.readers import sources
from topwork.finetune.data.schema import columns
from topwork.finetune.data.schema.label_lists import LabelListParser
from topwork.finetune.features.preparation import prepare

DAYS = [date(2024, 1, 1) + timedelta(3 * n) for n in range(120)]
AMOUNTS = [1.5 + 2.25 * n for n in range(120)]
FEBRUARY_11, NOVEMBER_2 = datetime(2024, 2, 11), datetime(2024, 11, 2)


def roles_for(cells, **options):
    table = {"x": cells, "label": [*"ab"] * (len(cells) // 2)}
    return prepare(table, topwork.Recipe(**options)).roles


def read(roles, cells, separator=None):
    """Each row's value, or its error."""
    examples = replace(sources.read({"x": cells}), separator=separator)
    selection = columns.select(examples, roles)
    faults = selection.faults(roles)
    return [faults.get(row, value) for row, value in enumerate(selection.table["x"].to_pylist())]


@pytest.mark.parametrize("mark", "./-")
@pytest.mark.parametrize(("form", "meant"), [("%m_%d_%Y", FEBRUARY_11), ("%d_%m_%Y", NOVEMBER_2)])
def test_a_date_keeps_the_order_of_training_whatever_odd_one_is_beside_it(form, meant, mark):
    roles = roles_for([day.strftime(form.replace("_", mark)) for day in DAYS])
    for others in [], ["12/25/2024"], ["25.12.2024"]:
        for cell in "02.11.2024", "02/11/2024":
            assert read(roles, [cell, *others])[0] == meant


def test_in_a_file_of_the_other_order_only_the_doubtful_rows_get_an_error():
    roles = roles_for([day.strftime("%m/%d/%Y") for day in DAYS])
    doubtful, *others = read(roles, ["02/11/2024", "25/12/2024", "26/12/2024"])
    assert "could have the day or the month first" in doubtful
    assert others == [datetime(2024, 12, 25), datetime(2024, 12, 26)]


def test_where_training_showed_no_order_one_odd_date_settles_none():
    roles = roles_for([day.isoformat() for day in DAYS])
    assert "month first" in read(roles, ["02/11/2024", "12/25/2024"])[0]
    assert read(roles, ["02/11/2024", "12/25/2024", "12/26/2024"])[0] == FEBRUARY_11


def test_each_column_keeps_its_own_order_through_saving(train):
    rows = {name: [day.strftime(form) for day in DAYS] for name, form in FORMS.items()}
    model = train(rows | {"label": [*"ab"] * 60}, methods="linear").load()
    new = model.examples_of([dict.fromkeys(FORMS, "02/11/2024")])
    assert model.pipeline.select(new).table.to_pylist() == [{"us": FEBRUARY_11, "uk": NOVEMBER_2}]


FORMS = {"us": "%m/%d/%Y", "uk": "%d/%m/%Y"}


def test_an_option_wins_over_dots_and_over_the_file():
    cells = [f"{1 + n % 12:02}.{1 + n % 7:02}.2024" for n in range(118)] + ["25.12.2024"] * 2
    roles = roles_for(cells, date_order="month-first")
    assert read(roles, ["02.11.2024", "25.12.2024", "26.12.2024"])[0] == FEBRUARY_11
    roles = roles_for([f"{amount:.2f}" for amount in AMOUNTS], decimal="comma")
    assert read(roles, ["1.234", "0.5", "2.75"], ",")[0] == 1234


@pytest.mark.parametrize("separator", [None, ",", ";"])
def test_a_number_keeps_the_decimal_mark_of_training(separator):
    points = [f"{amount:.2f}" for amount in AMOUNTS]
    commas = roles_for([cell.replace(".", ",") for cell in points])
    assert read(commas, ["1,234", "1.234", "2.5"], separator) == [1.234, 1234, 2.5]
    assert read(roles_for(points), ["1,234", "1.234", "2,5"], separator) == [1234, 1.234, 2.5]
    assert "could be a decimal" in read(roles_for(points), ["1,234", "2,5", "3,5"], separator)[0]


def test_a_typed_number_is_never_read_as_text(tmp_path):
    roles = roles_for([f"{amount:.2f}".replace(".", ",") for amount in AMOUNTS])
    assert read(roles, [1.234, "1,234", None]) == [1.234, 1.234, "the number is empty"]
    book = openpyxl.Workbook()
    for cell in "x", 1.234, "1,234":
        book.active.append([cell])
    book.save(tmp_path / "new.xlsx")
    found = columns.select(sources.read(tmp_path / "new.xlsx"), roles).table
    assert found["x"].to_pylist() == [1.234, 1.234]


def test_a_later_chunk_of_a_stream_puts_an_earlier_one_in_doubt(tmp_path):
    roles = roles_for([day.strftime("%m/%d/%Y") for day in DAYS])
    (tmp_path / "new.csv").write_text("x\n" + "02/11/2024\n" * 9000 + "25/12/2024\n26/12/2024\n")
    first = next(sources.stream(tmp_path / "new.csv", ["x"]).in_slices(10))
    assert len(columns.select(first, roles).faults(roles)) == 10


@pytest.mark.parametrize(
    ("form", "later", "value", "foreign"),
    [
        ("{} kg", ["12 kg", "12KG", "12"], 12, "12 lb"),
        ("{} months", ["1 month", " 1 Months"], 1, "1 year"),
        ("{} m²", ["70m2"], 70, "70 m"),
        ("${}k", ["$12.0k", "12,000 USD", "$0.012M"], 12_000, "€12k"),
        ("{}°C", ["-3.5 °C"], -3.5, "-3.5°F"),
    ],
)
def test_numbers_with_one_unit_are_numbers_in_that_unit(form, later, value, foreign):
    roles = roles_for(list(map(form.format, AMOUNTS)))
    assert roles.inputs == {"x": "number"}
    *values, error = read(roles, [*later, foreign])
    assert values == pytest.approx([value] * len(later))
    assert "is not a number in" in error


def test_numbers_in_several_units_are_not_learnt_from():
    with pytest.raises(topwork.InputError, match="several units"):
        roles_for([f"{amount} {'kg' if n % 3 else 'g'}" for n, amount in enumerate(AMOUNTS)])


@pytest.mark.parametrize(
    ("training", "later", "labels"),
    [
        (["food, drink|sport", "sport"], "food, drink", ["food, drink"]),
        (["food, drink;sport", "sport"], "food, drink|sport", ["food, drink", "sport"]),
        (["a, b", "a", "b"], "a|b", ["a", "b"]),
        (["a|b", "a", "b"], "a; b", ["a", "b"]),
        ([["food, drink"], ["sport"]], "food, drink", ["food, drink"]),
        (["['food, drink']", "['sport']"], "food, drink", ["food, drink"]),
    ],
)
def test_labels_are_split_as_in_training(training, later, labels):
    assert LabelListParser.fit(pa.chunked_array([training])).members(later) == labels


def test_a_blank_flag_means_what_it_did_in_training(train):
    x = np.random.default_rng(0).normal(size=200)
    rows = {"x": x, "up": np.where(x > 0, "1", "0"), "far": np.where(abs(x) > 1, "1", "0")}
    model = train(rows, label=["up", "far"], methods="linear").load()
    later = Examples.of("later", pa.table({"up": ["1", ""], "far": ["1", "1"]}))
    found = model.task.read(later, ["up", "far"], model.roles)
    assert found.to_pylist() == [["up", "far"], None]


def test_a_timestamp_is_read_whatever_the_notation():
    roles = roles_for([day.strftime("%m/%d/%Y") for day in DAYS])
    assert read(roles, [NOVEMBER_2.replace(tzinfo=UTC)]) == [NOVEMBER_2]


def test_decimals_are_read_as_typed_after_training_on_decimal_commas(tmp_path):
    roles = roles_for([f"{amount:.2f}".replace(".", ",") for amount in AMOUNTS])
    cells = [Decimal("1.234"), Decimal("12.500")]
    assert read(roles, cells) == [1.234, 12.5]
    assert read(roles, [cells[0], "1,234"]) == [1.234, 1.234]
    pq.write_table(pa.table({"x": cells}), tmp_path / "new.parquet")
    found = columns.select(sources.read(tmp_path / "new.parquet"), roles).table
    assert found["x"].to_pylist() == [1.234, 12.5]


@pytest.mark.parametrize(
    "names", [["2G", "3G", "4G", "5G"], ["12 months", "24 months", "lifetime"]]
)
def test_a_few_numbered_names_are_a_category(names):
    assert roles_for(sorted(names * 30)).inputs == {"x": "category"}


def test_a_column_of_mixed_types_is_given_back_without_quotes(train):
    sizes = [7.5, "S"]
    run = train({"size": sizes * 30, "x": AMOUNTS[:60], "label": [*"aabb"] * 15}, methods="linear")
    given_back = topwork.predict(run, {"size": sizes, "x": [1, 2]}, keep="size")
    assert given_back["size"].to_pylist() == ["7.5", "S"]
    assert given_back["error"].to_pylist() == [None, None]


def test_among_percentages_a_bare_number_must_be_a_fraction():
    roles = roles_for([f"{amount / 3:.2f}%" for amount in AMOUNTS])
    for bare, fraction in ("15", "0.15"), (15, 0.15):
        error, value = read(roles, [bare, fraction])
        assert "is not a number" in error
        assert value == 0.15
    assert read(roles, ["15%", "150%"]) == [0.15, 1.5]


@pytest.mark.parametrize("form", ["{} kg", "${}"])
def test_a_percentage_is_no_weight_or_price(form):
    assert "is not a number" in read(roles_for(list(map(form.format, AMOUNTS))), ["15%"])[0]


def test_a_capital_m_among_metres_is_no_million():
    assert read(roles_for([f"{amount} m" for amount in AMOUNTS]), ["15M", "15m"]) == [15, 15]
