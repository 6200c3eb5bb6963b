"""The schema of a table: the type, format and encoding parameters of each column, as JSON. No torch.

The schema is inferred once, in training, and stored with the model. parse_rows applies it, and encoding.py converts
the parsed rows to features.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd

from must_da import table_parser
from must_da.console import UserError, format_list, logger
from must_da.data import TEXT_FIELD
from must_da.format1 import encode as encode  # The documented encoder for format 1 files.
from must_da.names import normalize_name
from must_da.table_files import get_columns, get_strings
from must_da.table_parser import FALSE_SPELLINGS, TRUE_SPELLINGS, NumberFormat, ParsedColumn

MAX_CATEGORIES = 1000  # The most frequent values of a column get one feature each.
MAX_FEATURES = 100_000
MAX_BINS = 16
MAX_RAMP_VALUES = 2**27  # Rows × bins × numeric columns. A larger table gets fewer bins.
MIN_TARGET_COVERAGE = 0.05  # Of usable cells in a column, relative to the sources.
PERIODS_SECONDS = (86_400.0, 7 * 86_400.0, 365.2425 * 86_400)
RESERVED_NAMES = ("probabilities", "values", "input_ids", "attention_mask", TEXT_FIELD)


class ColumnType(StrEnum):
    NUMBER = "number"
    DATE = "date"
    CATEGORY = "category"
    TEXT = "text"


class Signal(TypedDict):
    """A number, or a date's phase in a period, with the parameters of its piecewise-linear encoding."""

    period: float  # In seconds; 0 for the value itself.
    edges: list[float]  # Each pair of neighbours gives one ramp from -1 to 1.
    mean: float
    scale: float
    limit: float  # The largest absolute standardized value.


class ColumnSpec(TypedDict):
    name: str
    type: str  # A ColumnType.
    format: NotRequired[NumberFormat]
    day_first: NotRequired[bool | None]
    signals: NotRequired[list[Signal]]
    gaps: NotRequired[bool]  # Whether a feature flags missing values.
    values: NotRequired[list[list[str]]]  # The spellings of each category.


class UnusableColumn(Exception):
    """The message is the reason to ignore the column."""


class RowRoles(NamedTuple):
    domains: np.ndarray  # The domain index of each row.
    is_source: np.ndarray


def get_input_name(spec: ColumnSpec) -> str:
    """Return the column's name, with a trailing underscore if the model has another input or output of that name."""
    return spec["name"] + "_" if spec["name"] in RESERVED_NAMES else spec["name"]


# Inference of the schema ---------------------------------------------------------------------------------------------


def create_signal(values: np.ndarray, period: float, bin_count: int) -> Signal:
    ordered = np.sort(values.clip(-1e100, 1e100))
    low, high = ordered[len(ordered) // 20], ordered[-1 - len(ordered) // 20]
    if high > low:  # Outliers would distort the scale and the outer bins.
        ordered = ordered[(ordered >= low - 10 * (high - low)) & (ordered <= high + 10 * (high - low))]
    edges = np.unique(ordered)
    if len(edges) > 2 * bin_count:  # Otherwise each value is an edge, which suits codes such as the hour of the day.
        edges = np.unique(ordered[np.linspace(0, len(ordered) - 1, bin_count + 1).astype(int)])
    mean = float(ordered.mean())
    scale = float(ordered.std()) or 1.0
    limit = min(10.0, 1.25 * float(np.abs(edges - mean).max()) / scale)
    return Signal(period=period, edges=edges.tolist(), mean=mean, scale=scale, limit=limit)


def is_identifier(name: str, values: np.ndarray, roles: RowRoles) -> bool:
    """Recognize integers that name rows, as opposed to measurements that happen to be unique."""
    is_present = np.isfinite(values)
    domains, is_source, values = roles.domains[is_present], roles.is_source[is_present], values[is_present]
    if (values % 1 != 0).any():
        return False
    order = np.lexsort((values, domains))
    gaps = np.diff(values[order])[np.diff(domains[order]) == 0]  # Between neighbouring values of one domain.
    repeat_count = int((gaps == 0).sum())
    gaps = gaps[gaps > 0].clip(max=2**62).astype(np.int64)
    last_word = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name.strip(" .:"))[-1].lower()
    if last_word in ("id", "uid") and len(gaps) > 20 and len(gaps) > repeat_count / 3:
        return True  # An entity with several rows.
    if len(gaps) == 0 or repeat_count > 0.05 * len(values):
        return False
    if last_word in ("", "id", "no", "nr", "number", "key", "ref", "index", "row") or name.startswith("Unnamed"):
        return True
    step = np.gcd.reduce(gaps)
    is_unix_time = any(values.min() / unit > 5e8 and values.max() / unit < 2.5e9 for unit in (1, 1e3))
    if (is_unix_time and np.median(gaps) > 10) or last_word in ("year", "time", "timestamp", "day", "hour", "age"):
        return False
    # Independent measurements with gaps this small would repeat, and would overlap between the domains.
    expected_repeat_count = float((step / gaps).sum()) / 3
    target_values = values[~is_source]
    is_in_source_range = (target_values >= values[is_source].min()) & (target_values <= values[is_source].max())
    return expected_repeat_count > 5 + 3 * repeat_count or (len(target_values) > 20 and not is_in_source_range.any())


def check_target_coverage(is_usable: np.ndarray, roles: RowRoles, reason: str) -> None:
    if is_usable[~roles.is_source].mean() < MIN_TARGET_COVERAGE * is_usable[roles.is_source].mean():
        raise UnusableColumn(reason)


def add_signals(spec: ColumnSpec, values: np.ndarray, roles: RowRoles, bin_count: int) -> ColumnSpec:
    is_present = np.isfinite(values)
    known = values[is_present & roles.is_source]
    if len(known) == 0:
        raise UnusableColumn("empty in the sources")
    check_target_coverage(is_present, roles, "empty in the target")
    periods = [0.0]
    if spec["type"] == ColumnType.DATE:
        # The absolute time is useful only beyond one year, and only if the target is from the sources' period.
        first, last = np.quantile(known, (0.01, 0.99))
        is_contemporary = first <= np.nanmedian(values[~roles.is_source]) <= last
        periods = list(PERIODS_SECONDS)
        if is_contemporary and last - first > PERIODS_SECONDS[-1]:
            periods.append(0.0)
    elif is_identifier(spec["name"], values, roles):
        raise UnusableColumn("an identifier")
    signals = [create_signal(known % period if period else known, period, bin_count) for period in periods]
    spec["signals"] = [signal for signal in signals if len(signal["edges"]) > 1]
    spec["gaps"] = bool(len(known) < roles.is_source.sum())
    if not spec["signals"] and not spec["gaps"]:
        raise UnusableColumn("constant")
    return spec


def normalize_category(cell: str) -> str:
    key = normalize_name(cell)
    return "" if key in table_parser.MISSING_MARKERS - {"na"} else key


def infer_category_spec(cells: pd.Series, roles: RowRoles) -> ColumnSpec:
    codes, distinct = pd.factorize(get_strings(cells))
    keys = [normalize_category(cell) for cell in distinct]
    spellings: dict[str, set[str]] = defaultdict(set)
    if set(keys) <= {"", "na", *TRUE_SPELLINGS, *FALSE_SPELLINGS}:
        spellings.update(true=set(TRUE_SPELLINGS), false=set(FALSE_SPELLINGS))
        synonyms = dict.fromkeys(TRUE_SPELLINGS, "true") | dict.fromkeys(FALSE_SPELLINGS, "false")
        keys = [synonyms.get(key, key) for key in keys]
    counts: Counter[str] = Counter()
    source_counts = np.bincount(codes[roles.is_source], minlength=len(keys)).tolist()
    for key, cell, count in zip(keys, distinct, source_counts, strict=True):
        counts[key] += count
        spellings[key] |= {key, cell, cell.strip()}
    counts = +counts  # Removes the values that only the target has.
    if len(counts) == 1:
        raise UnusableColumn("constant")
    frequent = sorted((key for key in counts if counts[key] > 1), key=lambda key: (-counts[key], key))[:MAX_CATEGORIES]
    if len(counts) > 0.9 * counts.total() or not frequent:
        raise UnusableColumn("nearly every value differs; if it is free text, pass --text-column")
    check_target_coverage(np.array([key != "" for key in keys])[codes], roles, "empty in the target")
    is_known = np.array([key != "" and key in counts for key in keys])[codes]
    examples = format_list(pd.unique(distinct[codes[~is_known & ~roles.is_source]]), 3)
    check_target_coverage(is_known, roles, f"the target has other values: {examples}")
    letter_cases = (str, str.lower, str.upper, str.title)
    values = [sorted({convert(cell) for cell in spellings[key] for convert in letter_cases}) for key in frequent]
    return ColumnSpec(name=str(cells.name), type=ColumnType.CATEGORY.value, values=values)


def infer_column_spec(cells: pd.Series, roles: RowRoles, decimal_mark: str, bin_count: int) -> ColumnSpec:
    name = str(cells.name)
    source_cells = cells.to_numpy()[roles.is_source]
    sample = pd.unique(source_cells[:: len(source_cells) // 50_000 + 1])
    sample = sample[~pd.isna(sample)]
    sample = [cell for cell in sample[:200] if str(cell).strip().lower() not in table_parser.MISSING_VALUE_MARKERS]
    if sample and all(isinstance(cell, (bool, np.bool_)) for cell in sample):
        return infer_category_spec(cells, roles)
    if sum(map(table_parser.is_date, sample)) > len(sample) / 2:
        spec = ColumnSpec(name=name, type=ColumnType.DATE.value, day_first=table_parser.infer_day_first(cells))
    else:
        number_format = table_parser.infer_number_format(cells, decimal_mark)
        spec = ColumnSpec(name=name, type=ColumnType.NUMBER.value, format=number_format)
    parsed = parse_column(cells, spec)
    is_valid = (np.isfinite(parsed.values) | parsed.is_ambiguous) & roles.is_source
    is_invalid = parsed.is_invalid & roles.is_source
    if is_invalid.any() and is_valid.sum() <= 9 * is_invalid.sum():
        # A few markers, such as `n.d.`, may be frequent in a column of measurements.
        marker_count = cells[is_invalid].nunique()
        if marker_count > 10 or cells[is_valid].nunique() <= 2 * marker_count:
            return infer_category_spec(cells, roles)
    if parsed.is_ambiguous.any():
        raise UserError(describe_ambiguity(cells, spec, int(parsed.is_ambiguous.argmax())))
    return add_signals(spec, parsed.values, roles, bin_count)


def count_features(spec: ColumnSpec) -> int:
    signal_features = sum(len(signal["edges"]) for signal in spec.get("signals", ()))  # The ramps and the value.
    return signal_features + int(spec.get("gaps", False)) + len(spec.get("values", ()))


def format_spec(spec: ColumnSpec) -> str:
    details = [spec["type"]]
    if "format" in spec and spec["format"]["decimal"] == ",":
        details.append("decimal comma")
    if "format" in spec and spec["format"]["unit"]:
        details.append(f"in {spec['format']['unit']}")
    if spec.get("day_first") is not None:
        details.append("day first" if spec["day_first"] else "month first")
    if "values" in spec:
        details.append(f"{len(spec['values']):,} values")
    return f"{spec['name']} ({', '.join(details)})"


def infer_schema(table: pd.DataFrame, roles: RowRoles, text_columns: Sequence[str]) -> list[ColumnSpec]:
    """Return a spec for each usable column, sorted by name, and log the schema."""
    decimal_mark = table_parser.infer_decimal_mark(table)
    column_count = max(1, len(table.columns))
    bin_count = min(MAX_BINS, MAX_RAMP_VALUES // (len(table) * column_count), MAX_FEATURES // (4 * column_count))
    schema = []
    ignored = []
    feature_count = 0
    for name in sorted(table.columns, key=normalize_name):
        try:
            if name in text_columns:
                check_target_coverage(get_strings(table[name]) != "", roles, "empty in the target")
                schema.append(ColumnSpec(name=name, type=ColumnType.TEXT.value))
            else:
                schema.append(infer_column_spec(table[name], roles, decimal_mark, max(1, bin_count)))
            feature_count += count_features(schema[-1])
        except UnusableColumn as reason:
            ignored.append(f"{name} ({reason})")
        if feature_count > MAX_FEATURES:
            raise UserError(f"the columns give more than {MAX_FEATURES:,} features; drop some with --ignore-columns")
    if ignored:
        logger.info(f"Ignored columns: {format_list(ignored, 100)}")
    if not schema:
        raise UserError("no column is left to train on; check --ignore-columns and --text-column")
    logger.info(f"Columns: {format_list(map(format_spec, schema), 100)}")
    return schema


# Application of the schema -------------------------------------------------------------------------------------------


def parse_column(cells: pd.Series, spec: ColumnSpec) -> ParsedColumn:
    if spec["type"] == ColumnType.DATE:
        return table_parser.parse_dates(cells, spec["day_first"])
    return table_parser.parse_numbers(cells, spec["format"])


def describe_ambiguity(cells: pd.Series, spec: ColumnSpec, index: int) -> str:
    cell = f"{cells.iloc[index]} in column {spec['name']!r}"
    if spec["type"] == ColumnType.DATE:
        return f"{cell} is ambiguous or has another day and month order than in training; write YYYY-MM-DD"
    return f"{cell} is ambiguous; write numbers with a decimal point and no thousands separator"


def parse_rows(table: pd.DataFrame, schema: Sequence[ColumnSpec]) -> tuple[np.ndarray, dict[int, str]]:
    """Return a structured array with one field for each model input, and an error for each unusable row's index."""
    fields = {}
    texts = []
    errors = {}
    for spec, cells in zip(schema, get_columns(table, [spec["name"] for spec in schema]), strict=True):
        if spec["type"] == ColumnType.TEXT:
            texts.append(get_strings(cells))
        elif spec["type"] == ColumnType.CATEGORY:
            codes, distinct = pd.factorize(get_strings(cells))
            fields[get_input_name(spec)] = np.array([normalize_category(cell) for cell in distinct], object)[codes]
        else:
            parsed = parse_column(cells, spec)
            fields[get_input_name(spec)] = parsed.values
            for index in np.flatnonzero(parsed.is_ambiguous).tolist():
                errors[index] = describe_ambiguity(cells, spec, index)
            if parsed.is_invalid.any():
                invalid = cells[parsed.is_invalid].drop_duplicates()
                examples = format_list((f"{cell!r} (row {index + 1})" for index, cell in invalid.items()), 5)
                logger.info(f"Column {spec['name']!r}: read as missing: {examples}")
    if texts:
        fields[TEXT_FIELD] = np.array(["\n".join(parts) for parts in zip(*texts, strict=True)], object)
    rows = np.empty(len(table), [(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        rows[name] = values
    return rows, errors


def parse_all_rows(table: pd.DataFrame, schema: Sequence[ColumnSpec]) -> np.ndarray:
    rows, errors = parse_rows(table, schema)
    for index, message in errors.items():
        raise UserError(f"row {table.index[index] + 1}: {message}")
    return rows
