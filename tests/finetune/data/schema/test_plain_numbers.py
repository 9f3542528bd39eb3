import numpy as np
import pyarrow as pa
import pytest

from topwork.finetune.data.schema import kinds, numbers
from topwork.finetune.data.schema.numbers import NumberParser

COLUMNS = [
    ["1.234", "-12.500", "7"],
    ["0.123", "1234.567", "1.234e3", "+1.500", "1.5"],
    ["1.", ".5", "1e-3", "007"],
    ["1.234", "", None, "NA", ".", "nan"],
    ["2.5"] * 20 + ["n/a", "inf", "1e999"],
]


@pytest.mark.parametrize("cells", COLUMNS)
@pytest.mark.parametrize("notation", ["point", "comma"])
def test_plain_numbers_are_read_as_the_patterns_read_them(cells, notation, monkeypatch):
    column, parser = pa.chunked_array([cells], pa.string()), NumberParser(notation)

    def readings():
        return *parser.parse(column), parser.ambiguous(column), parser.shown(column)

    quick = readings()
    monkeypatch.setattr(numbers, "_plain", lambda _: None)
    monkeypatch.setattr(numbers, "_are_bare", lambda _: False)
    np.testing.assert_equal(quick, readings())


def test_a_number_before_a_sentence_has_no_unit():
    column = pa.chunked_array([["3 of them came back broken", "4 of them came back broken"]])
    assert numbers.parse(column).is_unreadable.all()


def test_a_few_faults_at_the_top_do_not_hide_a_column_of_dates():
    column = pa.chunked_array([["soon"] * 2 + [f"{1900 + year}-03-04" for year in range(98)]])
    assert kinds.examine("when", column, 100).kind == "date"
