"""Numbers and dates: the format is inferred once, and then each cell is read alone."""

import numpy as np
import pandas as pd
import pytest

from must_da.console import UserError
from must_da.table_parser import infer_day_first, infer_number_format, parse_dates, parse_numbers


def parse_with_training_format(training_cells, cells):
    number_format = infer_number_format(pd.Series(training_cells), default_mark="")
    return parse_numbers(pd.Series(cells), number_format)


@pytest.mark.parametrize("cells", [["1,234.5", "2"], ["1.234,5", "2"], ["$1,234.50", "$2"], ["1 234,5", "2,0"]])
def test_numbers_with_separators(cells):
    assert parse_with_training_format(cells, cells).values.tolist() == [1234.5, 2]


def test_limits_and_one_unit_are_numbers_and_markers_are_missing():
    cells = ["<0.5", "70 kg", "80kg", "3", "154 lb", "n.d.", "#DIV/0!", "-"]
    parsed = parse_with_training_format(cells, cells)
    np.testing.assert_array_equal(parsed.values, [0.5, 70, 80, 3, *[np.nan] * 4])
    assert parsed.is_invalid.tolist() == [False] * 4 + [True] * 3 + [False]


@pytest.mark.parametrize("training_cells", [["1.5", "3.25"], ["1,5", "3,25"]])
@pytest.mark.parametrize("cell", ["1.845", "1,845"])
def test_a_number_does_not_depend_on_its_neighbours(training_cells, cell):
    for neighbour in ("2,5", "2.5"):
        assert parse_with_training_format(training_cells, [cell, neighbour]).values.tolist() == [1.845, 2.5]


def test_a_number_with_two_plausible_readings_is_ambiguous_unless_training_had_thousands_separators():
    assert parse_with_training_format(["0.5", "4000"], ["1,845"]).is_ambiguous.all()
    assert parse_with_training_format(["0.5", "4,000"], ["1,845"]).values.tolist() == [1845]


def test_a_flag_of_digits_accepts_words():
    assert parse_with_training_format(["0", "1"], ["True", "no"]).values.tolist() == [1, 0]


def test_the_date_order_comes_from_training_and_a_contradiction_is_flagged():
    with pytest.raises(UserError, match="day or the month"):
        infer_day_first(pd.Series(["01/02/2024", "03/04/2024"]))
    day_first = infer_day_first(pd.Series(["03/12/2024", "03/24/2024"]))
    parsed = parse_dates(pd.Series(["03/04/2024", "45355", "4 Mar 2024", "13/04/2024"]), day_first)
    assert parsed.values[:3].tolist() == [pd.Timestamp("2024-03-04").timestamp()] * 3
    assert parsed.is_ambiguous.tolist() == [False, False, False, True]


def test_placeholder_dates_are_missing_or_dates():
    values = parse_dates(pd.Series(["None", "0000-00-00", "9999-12-31", "1970-01-02T00:00:00.000000001"]), None).values
    np.testing.assert_array_equal(values, [np.nan, np.nan, 253_402_214_400, 86_400])
