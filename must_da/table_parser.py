"""Cells to numbers and dates. A format is inferred once, in training; then a cell's value depends on it alone."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd

from must_da.console import UserError
from must_da.names import normalize_name

MISSING_MARKERS = frozenset(("", "?", "na", "n/a", "#n/a", "nan", "null", "nat", "<na>"))
MISSING_VALUE_MARKERS = MISSING_MARKERS | {"none", "-", "–", "—", "."}  # In a column of numbers or dates.
TRUE_SPELLINGS = ("true", "yes", "y", "t", "1")
FALSE_SPELLINGS = ("false", "no", "n", "f", "0")


class ParsedColumn(NamedTuple):
    values: np.ndarray  # float64 (N,), with NaN for missing, invalid and ambiguous cells.
    is_invalid: np.ndarray  # Text that is neither a value nor a missing marker. It is read as missing.
    is_ambiguous: np.ndarray  # A value that the format does not determine. Its row cannot be used.


def factorize_cells(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's index into the distinct values, so that each value is parsed once."""
    codes, distinct = pd.factorize(cells.to_numpy(object))
    return codes, np.append(distinct, "")  # Missing cells have the index -1.


# Numbers -------------------------------------------------------------------------------------------------------------

NUMBER_PATTERNS = {  # By decimal mark.
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}
# An optional limit sign, the number, and an optional unit, as in `<0.5` and `70 kg`.
QUANTITY_PATTERN = re.compile(r"(?:[<>≤≥~]=?)?([+-]?[.,]?\d[\d.,]*(?:[eE][+-]?\d+)?)\+?((?:[^\W\d_]|°)[\w/]{0,9})?")
MULTIPLIER_SUFFIXES = ("k", "M", "bn")


class NumberFormat(TypedDict):
    decimal: str  # "." or ",".
    grouped: bool  # Whether the other mark occurs as a thousands separator.
    unit: str
    range: list[float]  # The minimum and maximum of the unambiguous values, if there are any.


def split_quantity(cell: str) -> tuple[str, str]:
    """Return the digits and the unit of `cell`, without currency, per cent signs and spaces; or ("", "")."""
    text = re.sub(r"[\s'’$€£¥%]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    text = re.sub(r"^\((.*)\)$", r"-\1", text)  # Accounting notation.
    match = QUANTITY_PATTERN.fullmatch(text)
    return (match[1], match[2] or "") if match else ("", "")


def get_readings(digits: str) -> dict[str, float]:
    """Return the value of `digits` under each decimal mark for which it is valid. `1,234` has two values."""
    return {
        mark: float(digits.replace(group, "").replace(mark, "."))
        for mark, group in (".,", ",.")
        if digits and NUMBER_PATTERNS[mark].fullmatch(digits)
    }


def sample_strings(cells: Iterable[object], max_count: int) -> list[str]:
    strings = list(dict.fromkeys(cell for cell in cells if isinstance(cell, str) and len(cell) < 40))
    return strings[:: len(strings) // max_count + 1]


def infer_decimal_mark(table: pd.DataFrame) -> str:
    """Return the mark that most of the table's numbers prove, else the usual one for its separator, else ""."""
    strings = sample_strings(table.head(5000).to_numpy(object).flat, 5000)
    readings = [get_readings(split_quantity(cell)[0]) for cell in strings]
    votes = Counter(mark for reading in readings if len(reading) == 1 for mark in reading)
    if votes:
        return max(sorted(votes), key=votes.__getitem__)
    return {",": ".", ";": ","}.get(table.attrs.get("separator", ""), "")


def infer_number_format(cells: pd.Series, default_mark: str) -> NumberFormat:
    values = cells.to_numpy(object)[:: len(cells) // 50_000 + 1]
    strings = np.array(sample_strings(values, 50_000), object)
    numbers = pd.to_numeric(strings, errors="coerce")
    # Of the numbers that pandas parses, a sample is sufficient. Other spellings may be rare, so more are examined.
    sample = sample_strings(strings[~np.isnan(numbers)], 20) + sample_strings(strings[np.isnan(numbers)], 2000)
    quantities = [split_quantity(cell) for cell in sample]
    readings = [get_readings(digits) for digits, _ in quantities]
    votes = Counter(mark for reading in readings if len(reading) == 1 for mark in reading)
    all_digits = [digits for digits, _ in quantities if digits]

    mark = max(sorted(votes), key=votes.__getitem__, default=default_mark)
    if not votes and all("." in digits for digits in all_digits):  # Three decimals in every value.
        mark = "."
    group = "." if mark == "," else ","
    units = Counter(unit for digits, unit in quantities if digits and unit and unit not in MULTIPLIER_SUFFIXES)
    known = [min(reading.values()) for reading in readings if len(set(reading.values())) == 1]
    if mark != ",":
        known += numbers[np.isfinite(numbers)].tolist()
    return NumberFormat(
        decimal=mark or ".",
        grouped=bool(mark) and group not in votes and any(group in digits for digits in all_digits),
        unit=max(sorted(units), key=units.__getitem__, default=""),
        range=[min(known), max(known)] if known else [],
    )


def select_reading(readings: dict[str, float], digits: str, number_format: NumberFormat) -> float | None:
    """Return the value of a valid number, or None if it is ambiguous."""
    mark = number_format["decimal"]
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if mark in digits or number_format["grouped"]:
        return readings[mark]
    if not number_format["range"]:
        return None
    # The readings differ by a factor of 1,000, so often only one is near the range of the training values.
    minimum, maximum = number_format["range"]
    plausible = [value for value in readings.values() if min(minimum / 10, minimum * 10) <= value <= 10 * abs(maximum)]
    return plausible[0] if len(plausible) == 1 else None


def parse_numbers(cells: pd.Series, number_format: NumberFormat) -> ParsedColumn:
    if pd.api.types.is_numeric_dtype(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan)
        no_cells = np.zeros(len(cells), bool)
        return ParsedColumn(np.where(np.isfinite(values), values, np.nan), no_cells, no_cells)
    codes, distinct = factorize_cells(cells)
    plain = distinct
    if number_format["decimal"] == ",":  # Exchange the marks, so that pandas parses the common case.
        exchange = str.maketrans(".,", ",.")
        plain = np.array([cell.translate(exchange) if isinstance(cell, str) else cell for cell in distinct], object)
    values = np.array(pd.to_numeric(plain, errors="coerce"), np.float64)
    is_invalid = np.zeros(len(distinct), bool)
    is_ambiguous = np.zeros(len(distinct), bool)
    for index in np.flatnonzero(np.isnan(values)):
        cell = str(distinct[index])
        key = normalize_name(cell)
        digits, unit = split_quantity(cell)
        readings = get_readings(digits)
        if readings and unit.lower() in ("", number_format["unit"].lower()):
            value = select_reading(readings, digits, number_format)
            is_ambiguous[index] = value is None
            values[index] = value
        elif number_format["range"] == [0, 1] and key in TRUE_SPELLINGS + FALSE_SPELLINGS:
            values[index] = key in TRUE_SPELLINGS
        else:
            is_invalid[index] = key not in MISSING_VALUE_MARKERS
    values[~np.isfinite(values)] = np.nan
    return ParsedColumn(values[codes], is_invalid[codes], is_ambiguous[codes])


# Dates ---------------------------------------------------------------------------------------------------------------

# Selects the cells for pandas' date parser, which would also accept plain numbers and words.
DATE_PATTERN = re.compile(
    r"([a-z]{3,9},? )?(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})"
    r"([ T,]+\d.*)?",
    re.IGNORECASE,
)
SPREADSHEET_UNIX_EPOCH_DAYS = 25_569
DAY_MONTH_PATTERN = re.compile(r"(\d\d?)([-/.])(\d\d?)[-/.]")


def is_date(cell: object) -> bool:
    return bool(DATE_PATTERN.fullmatch(str(cell).strip()))


def get_possible_orders(cell: str) -> set[bool]:
    """Return the values of day_first under which `cell` is valid, or an empty set if the order is irrelevant."""
    match = DAY_MONTH_PATTERN.match(cell)
    if not match or int(match[1]) == int(match[3]):
        return set()
    if int(match[3]) > 12:
        return {False}
    if int(match[1]) > 12 or match[2] == ".":
        return {True}
    return {False, True}


def infer_day_first(cells: pd.Series) -> bool | None:
    """Return the order in dates such as 01/02/2024, or None if no date depends on it."""
    examples = {frozenset(get_possible_orders(str(cell).strip())): cell for cell in cells.unique()}
    proven = [next(iter(orders)) for orders in examples if len(orders) == 1]
    ambiguous_cell = examples.get(frozenset((False, True)))
    if ambiguous_cell is not None and len(proven) != 1:
        raise UserError(
            f"{ambiguous_cell} in column {cells.name!r} may start with the day or the month; write YYYY-MM-DD"
        )
    return proven[0] if len(proven) == 1 else None


def convert_to_seconds(strings: np.ndarray, date_format: str, day_first: bool = False) -> np.ndarray:
    times = pd.to_datetime(strings, format=date_format, dayfirst=day_first, errors="coerce", utc=True)
    return np.where(times.isna(), np.nan, times.as_unit("us").asi8 / 1e6)


def parse_dates(cells: pd.Series, day_first: bool | None) -> ParsedColumn:
    """Return Unix seconds. A time without a zone is UTC."""
    codes, distinct = factorize_cells(cells)
    strings = np.array([str(cell).strip() for cell in distinct], object)
    seconds = convert_to_seconds(strings, "ISO8601")
    is_ambiguous = np.zeros(len(strings), bool)
    indices_by_order: dict[bool, list[int]] = {False: [], True: []}
    for index in np.flatnonzero(np.isnan(seconds)).tolist():
        if re.fullmatch(r"[2-5]\d{4}(\.\d+)?", strings[index]):  # A spreadsheet's day count, for 1954 to 2064.
            seconds[index] = (float(strings[index]) - SPREADSHEET_UNIX_EPOCH_DAYS) * 86_400
        if not is_date(strings[index]):
            continue
        orders = get_possible_orders(strings[index])
        if orders and day_first is not None and "." not in strings[index][:3]:
            orders &= {day_first}
            is_ambiguous[index] = not orders  # It contradicts the order of the training data.
        is_ambiguous[index] |= len(orders) == 2
        if not is_ambiguous[index]:
            indices_by_order[True in orders].append(index)
    for order, indices in indices_by_order.items():
        seconds[indices] = convert_to_seconds(strings[indices], "mixed", order)
    is_invalid = np.isnan(seconds) & ~is_ambiguous
    is_invalid[is_invalid] = [normalize_name(cell) not in MISSING_VALUE_MARKERS for cell in strings[is_invalid]]
    return ParsedColumn(seconds[codes], is_invalid[codes], is_ambiguous[codes])
