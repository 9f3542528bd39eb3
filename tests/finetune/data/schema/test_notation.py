"""Numbers and dates mean the same however they are written, or else the reader asks."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from topwork import InputError, Recipe
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.schema import parsers


def read(kind, cells, separator=",", options=None, **others):
    """As a training file."""
    examples = replace(Examples.of("a.csv", pa.table({"x": cells, **others})), separator=separator)
    return parsers.fit(examples, {"x": kind}, Recipe(**options or {}))["x"].read(examples, "x")


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", "1e3"],
        ["1,234.50", "-.25", "1,000"],
        ["1.234,5", "-0,25", "1.000"],
        ["1 234,5", "\u22120,25", "1\u202f000"],
        ["1'234.5", "-25%", "+1000."],
        ["$1,234.50", "($0.25)", "$1,000.00"],
        ["1.234,50 €", "-0,25 €", "1.000 EUR"],
        ["\uff11234.5", "-25\u00a0%", "1000"],
        [" 1234.5 ", "-0,25", "1000"],
    ],
)
@pytest.mark.parametrize("separator", ",;")
def test_numbers_are_read_in_any_notation(cells, separator):
    values, is_unreadable = read("number", [*cells, "NA", "", "about 3"], separator)
    np.testing.assert_array_equal(values, [1234.5, -0.25, 1000, np.nan, np.nan, np.nan])
    assert is_unreadable.tolist() == [False] * 5 + [True]


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_any_amount_is_read_back(cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert read("number", cells, ";").values.tolist() == [amount / 100 for amount in cents]


def test_an_ambiguous_mark_is_settled_by_the_file_or_else_refused():
    assert read("number", ["1.234"]).values == [1.234]
    assert read("number", ["1,234"]).values == [1234]
    assert read("number", ["1.234"], ";", other=["2,5"]).values == [1234]
    assert read("number", ["1,234"], ";", {"decimal": "comma"}).values == [1.234]
    with pytest.raises(InputError, match=r'"x" is "1,234" in a.csv \(row 2\).*--decimal'):
        read("number", ["7", "1,234"], ";")


FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%Y"]
FORMS += ["%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y"]


@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p", "T%H:%M:%SZ"])
@pytest.mark.parametrize("form", FORMS)
def test_dates_are_read_in_any_spelling(form, clock):
    time = (15, 30) if clock else ()
    moments = [datetime(2024, 2, day, *time, tzinfo=UTC) for day in (1, 28)]
    values, is_unreadable = read("date", [m.strftime(form + clock) for m in moments] + ["", "soon"])
    assert values[:2].tolist() == [moment.timestamp() for moment in moments]
    assert is_unreadable.tolist() == [False, False, False, True]


def test_one_moment_is_the_same_in_any_zone_and_type():
    moment = datetime(2024, 2, 1, 23, tzinfo=UTC)
    for cell in (
        moment,
        45_323 + 23 / 24,
        "2024-02-02T01:00+02:00",
        "Thu, 01 Feb 2024 18:00:00 -0500",
    ):
        assert read("date", [cell]).values == pytest.approx([moment.timestamp()], abs=0.01)


def test_an_ambiguous_date_is_settled_by_the_file_or_by_an_option_or_else_refused():
    february = read("date", ["2024-02-01"]).values
    assert read("date", ["01/02/2024"], other=["13/02/2024"]).values == february
    assert read("date", ["02/01/2024"], options={"date_order": "month-first"}).values == february
    with pytest.raises(InputError, match=r'"01/02/2024".*--date-order'):
        read("date", ["01/01/2024", "01/02/2024"])


def test_no_other_column_turns_a_point_into_a_thousands_mark_between_commas():
    assert read("number", ["2.125"], sizes=["38,40"]).values == [2.125]


def test_months_and_named_zones_are_read():
    assert (
        read(
            "date",
            ["02.2024", "02/01/2024 00:00 UTC", "2024-02-01 12:00 AM PST"],
            a=["1/31/24"] * 3,
        ).values.tolist()
        == [datetime(2024, 2, 1, tzinfo=UTC).timestamp()] * 3
    )


@pytest.mark.parametrize(
    "cells", [["28/02/2023", "08/28/2023", "01/02/2023"], [f"23-01-{n:02}" for n in range(1, 29)]]
)
def test_dates_that_contradict_each_other_or_hide_their_year_are_refused(cells):
    with pytest.raises(InputError, match="do not settle"):
        read("date", cells)
