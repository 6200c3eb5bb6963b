"""A user's table, or directory with one table for each domain, to a Problem."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from must_da import format1, table_files, table_parser, tables
from must_da.config import Config, DataKind
from must_da.console import UserError, format_list, logger
from must_da.data import Domain, Encoding, ImageFiles, Inputs, Problem
from must_da.files import is_visible
from must_da.labels import create_problem
from must_da.names import find_name, find_names, get_canonical_names, normalize_name, select_sources
from must_da.table_files import get_columns, get_strings
from must_da.user_images import create_image_problem


def read_tables(path: Path, config: Config) -> tuple[pd.DataFrame, dict[Path, int]]:
    """Return all rows, and the number of rows of each file."""
    paths = [path]
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.is_file() and is_visible(file.name)]
        paths = [file for file in files if file.suffix.lower() in table_files.TABLE_SUFFIXES]
        if not paths:
            raise UserError(f"{path} has no tables; omit --label-column for directories of images")
        if len(paths) < len(files):
            logger.info(f"Skipped files that are not tables: {format_list(set(files) - set(paths), 5)}")
    expected = [config.domain_column, config.label_column]
    parts = {file: table_files.read_table(file, expected, config.encoding) for file in paths}
    return table_files.concatenate_tables(list(parts.values())), {file: len(part) for file, part in parts.items()}


def get_domain_name(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def group_rows(domain_cells: np.ndarray) -> dict[str, np.ndarray]:
    """Return the row indices of each domain, in the order of the normalized names."""
    names = get_canonical_names(domain_cells)
    codes, distinct = pd.factorize(domain_cells)
    keys = np.array([normalize_name(cell) for cell in distinct], object)[codes]
    indices = pd.Series(keys).groupby(keys).indices
    if "" in indices:
        logger.info(f"Skipped {len(indices.pop('')):,} rows without a domain")
    return {names[key]: indices[key] for key in sorted(indices)}


def parse_class_labels(cells: pd.Series, is_source: np.ndarray, is_exact: bool) -> np.ndarray:
    """Return strings, with None for missing labels."""
    counts = Counter(get_strings(cells))
    markers = {""} if is_exact else set(table_parser.MISSING_MARKERS)
    others = [label.strip() for label in set(get_strings(cells[is_source])) if normalize_name(label) not in markers]
    booleans = table_parser.TRUE_SPELLINGS + table_parser.FALSE_SPELLINGS
    if all(re.fullmatch("[A-Z]{2,5}", label) and label.lower() not in booleans for label in others):
        markers.discard("na")  # Beside codes such as EU and APAC, NA is a code.
    missing = {label for label in counts if normalize_name(label) in markers}
    listed = format_list(f"{label!r} ({counts[label]:,} rows)" for label in sorted(missing) if label.strip())
    if listed:
        logger.info(f"Labels read as missing: {listed}; --exact-labels makes them classes.")
    return np.array([None if label in missing else label for label in get_strings(cells)], object)


def parse_numeric_labels(cells: pd.Series, is_source: np.ndarray, decimal_mark: str) -> np.ndarray:
    number_format = table_parser.infer_number_format(cells[is_source], decimal_mark)
    spec = tables.ColumnSpec(name=str(cells.name), type=tables.ColumnType.NUMBER.value, format=number_format)
    return tables.parse_all_rows(cells.to_frame(), [spec])[tables.get_input_name(spec)]


def parse_features(
    table: pd.DataFrame, roles: tables.RowRoles, config: Config, use_format1: bool = False
) -> tuple[Inputs, DataKind, Encoding]:
    """Infer the schema of the feature columns, and return their parsed rows."""
    text_columns = find_names(config.text_column, table.columns, "column")
    ignored_columns = find_names(config.ignore_columns, table.columns, "column")
    if ignored_columns:
        logger.info(f"Ignored columns, as requested: {format_list(ignored_columns, 100)}")
    table = table.drop(columns=ignored_columns)
    if use_format1:
        specs = format1.infer_specs(table, roles.domains, roles.is_source, text_columns)
        return (
            format1.encode(table, specs),
            DataKind.BAG_OF_WORDS if text_columns else DataKind.FEATURES,
            Encoding(columns=specs),
        )
    schema = tables.infer_schema(table, roles, text_columns)
    has_text = any(spec["type"] == tables.ColumnType.TEXT for spec in schema)
    kind = DataKind.TEXT if has_text else DataKind.TABLE
    return tables.parse_all_rows(table, schema), kind, Encoding(schema=schema)


def load_table(path: Path, config: Config, use_format1: bool) -> Problem:
    table, row_counts = read_tables(path, config)
    if not config.label_column or not (config.domain_column or path.is_dir()):
        raise UserError(f"a table needs --domain-column and --label-column; choose from: {format_list(table.columns)}")
    file_names = np.array(list(map(str, row_counts)), object).repeat(list(row_counts.values()))
    row_numbers = np.concatenate([np.arange(1, count + 1) for count in row_counts.values()])
    key_columns = get_columns(table, [name for name in (config.label_column, config.domain_column) if name])
    if config.domain_column:
        domain_cells = get_strings(key_columns[1])
    else:
        domain_cells = np.array(list(map(get_domain_name, row_counts)), object).repeat(list(row_counts.values()))
    rows = group_rows(domain_cells)
    target_name = find_name(config.target, rows, "target")
    names = [*select_sources(config.sources, rows, target_name), target_name]
    domain_indices = np.full(len(table), -1)
    for index, name in enumerate(names):
        domain_indices[rows[name]] = index
    is_source = (domain_indices >= 0) & (domain_indices < len(names) - 1)

    # The target's labels must not affect how the sources' labels are read.
    if config.task == "regression":
        y = parse_numeric_labels(key_columns[0], is_source, table_parser.infer_decimal_mark(table[is_source]))
    else:
        y = parse_class_labels(key_columns[0], is_source, config.exact_labels)

    if config.image_column:
        cells = get_columns(table, [config.image_column])[0]
        images = ImageFiles(table_files.resolve_image_paths(cells, next(iter(row_counts))))
        *sources, target = (Domain(name, images[rows[name]], y[rows[name]], str(path)) for name in names)
        encoding = Encoding(image_column=str(cells.name))
        return create_image_problem(sources, target, config, encoding=encoding, test_names=target.x.paths)

    # Only the target's rows and the sources' labelled rows determine the schema.
    is_skipped = is_source & pd.isna(y)
    if is_skipped.sum() == is_source.sum():
        raise UserError(f"no source row has a label in {config.label_column!r}; check --label-column and --task")
    if is_skipped.any():
        logger.info(f"Skipped {is_skipped.sum():,} source rows without a label")
    is_used = (domain_indices >= 0) & ~is_skipped
    roles = tables.RowRoles(domain_indices[is_used], is_source[is_used])
    table = table.drop(columns=[cells.name for cells in key_columns])[is_used]
    x, kind, encoding = parse_features(table, roles, config, use_format1)

    positions = pd.Series(roles.domains).groupby(roles.domains).indices
    y = y[is_used]
    *sources, target = (
        Domain(names[index], x[positions[index]], y[positions[index]], str(path)) for index in positions
    )
    test_names = [f"{file_names[index]}:{row_numbers[index]}" for index in rows[target_name]]
    return create_problem(sources, target, config, kind, encoding=encoding, test_names=test_names)
