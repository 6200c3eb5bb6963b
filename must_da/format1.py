"""The table encoding of format 1 run directories and ONNX files, whose models take a `features` matrix.

An unfinished run stores only a fingerprint of its encoding, so resuming it needs infer_specs to reproduce it exactly.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from must_da import table_parser
from must_da.bag_of_words import MAX_TERMS, WORD_PATTERN, weight_counts
from must_da.console import UserError
from must_da.names import normalize_name
from must_da.table_files import get_columns, get_strings

type Spec = dict[str, Any]

SAMPLE_ROWS = 50_000
PERIODS_DAYS = (1, 7, 365.25)
IDENTIFIER_PATTERN = re.compile(r"(?i:(.*[ _.-])?(id|no\.?|nr|index|row|#)|unnamed.*)|.*[a-z](Id|ID)")


def extract_terms(text: str) -> list[str]:
    words = re.findall(WORD_PATTERN, unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))
    return words + [f"{first} {second}" for first, second in pairwise(words)]


def normalize_category(cell: str) -> str:
    """Format 1 has fewer missing markers than tables.normalize_category."""
    key = normalize_name(cell)
    return "" if key in ("?", "nan", "null", "n/a", "#n/a") else key


def parse_column(cells: pd.Series, spec: Spec, decimal_mark: str) -> table_parser.ParsedColumn:
    """Return numbers, or dates as days since 1970."""
    if spec["type"] == "date":
        parsed = table_parser.parse_dates(cells, spec["day_first"])
        return parsed._replace(values=parsed.values / 86_400)
    number_format = table_parser.infer_number_format(cells, decimal_mark)
    number_format["unit"] = ""
    return table_parser.parse_numbers(cells, number_format)


def compute_scaling(values: np.ndarray) -> Spec:
    known = values[np.isfinite(values)].clip(-1e100, 1e100)
    if np.ptp(known) > 1e6:
        known = known.clip(*np.quantile(known, (0.001, 0.999), method="nearest"))
    return {"mean": float(known.mean()), "scale": float(known.std()) or 1.0, "gaps": len(known) < len(values)}


def select_frequent(counts: Counter[str], max_count: int) -> list[str]:
    return sorted((key for key in counts if counts[key] > 1), key=lambda key: (-counts[key], key))[:max_count]


def is_row_number(name: str, values: np.ndarray, domains: np.ndarray) -> bool:
    if (values % 1 != 0).any() or pd.DataFrame({"value": values, "domain": domains}).duplicated().any():
        return False
    is_consecutive = len(values) > 20 and (np.diff(values) == 1).mean() > 0.9 and values.min() < 1000
    return bool(IDENTIFIER_PATTERN.fullmatch(name) or is_consecutive)


def infer_spec(cells: pd.Series, domains: np.ndarray, decimal_mark: str) -> Spec | None:
    sample = cells.iloc[:: len(cells) // SAMPLE_ROWS + 1]
    present = [cell for cell in sample.unique() if normalize_name(cell) not in table_parser.MISSING_MARKERS]
    if present and sum(map(table_parser.is_date, present)) >= 0.9 * len(present):
        spec = {"type": "date", "day_first": table_parser.infer_day_first(cells)}
        return spec | compute_scaling(parse_column(cells, spec, decimal_mark).values)
    values, is_invalid, _ = parse_column(cells, {"type": "number"}, decimal_mark)
    if np.isfinite(values).sum() > 9 * is_invalid.sum():
        if is_row_number(str(cells.name), values, domains) or values.min() == values.max():
            return None
        return {"type": "number"} | compute_scaling(values)
    counts = Counter(map(normalize_category, cells))
    if len(counts) == 1 or len(counts) > 0.9 * len(cells):
        return None
    return {"type": "category", "values": select_frequent(counts, 1000)}


def infer_specs(table: pd.DataFrame, domains: np.ndarray, is_source: np.ndarray, texts: Sequence[str]) -> list[Spec]:
    decimal_mark = table_parser.infer_decimal_mark(table)
    specs = []
    for name in sorted(table.columns, key=normalize_name):
        if name in texts:
            sample = table[name].iloc[:: len(table) // SAMPLE_ROWS + 1]
            terms = select_frequent(Counter(term for text in sample for term in set(extract_terms(text))), MAX_TERMS)
            spec = {"type": "text", "terms": terms} if terms else None
        else:
            spec = infer_spec(table[name][is_source], domains[is_source], decimal_mark)
        if spec is not None:
            specs.append({"name": name} | spec)
    return specs


def encode_column(cells: pd.Series, spec: Spec, decimal_mark: str) -> sparse.csr_matrix:
    if spec["type"] == "text":
        from sklearn.feature_extraction.text import CountVectorizer

        vectorizer = CountVectorizer(analyzer=extract_terms, vocabulary=spec["terms"])
        return weight_counts(vectorizer.transform(get_strings(cells)))
    if spec["type"] == "category":
        codes, distinct = pd.factorize(get_strings(cells))
        index_by_value = {value: index for index, value in enumerate(spec["values"])}
        other_index = len(index_by_value)
        indices = np.array([index_by_value.get(normalize_category(cell), other_index) for cell in distinct], np.int32)
        ones = np.ones(len(codes), np.float32)
        return sparse.csr_matrix((ones, indices[codes], np.arange(len(codes) + 1)), (len(codes), other_index + 1))
    values, _, is_ambiguous = parse_column(cells, spec, decimal_mark)
    if is_ambiguous.any():
        cell = cells[is_ambiguous].iloc[0]
        raise UserError(f"{cell} in column {cells.name!r} is ambiguous; write decimal points and YYYY-MM-DD")
    features = [((values - spec["mean"]) / spec["scale"]).clip(-100, 100)]
    if spec["type"] == "date":
        features += [wave(2 * np.pi * (values / period % 1)) for period in PERIODS_DAYS for wave in (np.sin, np.cos)]
    if spec["gaps"]:
        features.append(np.isnan(values))
    return sparse.csr_matrix(np.nan_to_num(np.column_stack(features)).astype(np.float32))


def encode(table: pd.DataFrame, specs: Sequence[Spec]) -> sparse.csr_matrix:
    """Return the float32 `features` (N, D) of a format 1 model, whose metadata has specs as encoding["columns"]."""
    decimal_mark = table_parser.infer_decimal_mark(table)
    columns = get_columns(table, [spec["name"] for spec in specs])
    blocks = [encode_column(cells, spec, decimal_mark) for cells, spec in zip(columns, specs, strict=True)]
    return sparse.hstack(blocks, format="csr")
