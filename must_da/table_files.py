"""Table files to DataFrames, in chunks. Cells of delimited text stay strings; table_parser.py converts them."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd

from must_da.console import UserError, format_list, logger
from must_da.names import find_name, normalize_name

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".xlsx", ".parquet", ".jsonl", ".ndjson")
MAX_TABLE_BYTES = 2**32  # For training, which reads a table whole.
MAX_COLUMNS = 50_000
MAX_TITLE_ROWS = 100  # The header is searched in this many rows.
CHUNK_CELLS = 200_000
CHUNK_ROWS = 10_000

csv.field_size_limit(2**31 - 1)


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_binary(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb")


def detect_encoding(path: Path) -> str:
    """Pass chardet the first non-ASCII cells, without the numbers around them, which would dilute its statistics."""
    with open_binary(path) as file:
        sample = file.read(4096)
        if not sample.strip():
            raise UserError(f"{path} is empty")
        if b"\0" not in sample:  # Otherwise it is UTF-16 or binary, and has no ASCII separators to split at.
            file.seek(0)
            lines = b"".join(islice((line for line in file if not line.isascii()), 1000))
            sample = b"\n".join(cell for cell in re.split(rb"[,;\t\r\n]", lines) if not cell.isascii())
    encoding = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if not encoding:
        raise UserError(f"{path} is not a text file; save it as CSV, .xlsx or Parquet")
    if not encoding.lower().startswith("utf"):
        example = sample.decode(encoding, "replace").partition("\n")[0]
        logger.info(f"{path} is read as {encoding}, which gives {example[:40]!r}; if that is wrong, set --encoding.")
    return encoding


def find_header(rows: Iterable[Sequence[object]], expected: Sequence[str]) -> tuple[int, int, int]:
    """Return (matches, -index, width) of the first row that has the most expected names. Larger is better."""
    keys = {normalize_name(name) for name in expected if name}
    best = (-1, 0, 0)
    for index, row in enumerate(islice(rows, MAX_TITLE_ROWS)):
        if any(str(cell).strip() for cell in row):
            best = max(best, (len(keys.intersection(map(normalize_name, row))), -index, len(row)))
        if best[0] == len(keys):
            break
    return best


def validate_header(cells: Iterable[object], path: Path | str) -> list[str]:
    header = [" ".join(str(cell).split()) for cell in cells]
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}; select fewer")
    duplicates = [name for name, count in Counter(header).items() if name and count > 1]
    if duplicates:
        raise UserError(f"{path} has more than one column called {format_list(duplicates)}; rename or remove one")
    return header


def create_chunk(rows: Sequence[Sequence[object]], header: list[str]) -> pd.DataFrame:
    """Drop blank rows, the repeated headers of concatenated files, and columns without a name."""

    def is_data(row: Sequence[object]) -> bool:
        first_cell = str(row[0]).strip()
        if first_cell and first_cell != header[0]:
            return True
        cells = [str(cell).strip() for cell in row]
        return any(cells) and cells != header

    chunk = pd.DataFrame(list(filter(is_data, rows)), columns=header, dtype=object)
    return chunk.loc[:, chunk.columns != ""]


def check_quotes(records: Sequence[tuple[int, list[str]]], separator: str, path: Path) -> None:
    """Refuse a quoted cell that contains a row of the table, which is the result of an unclosed quote."""

    def get_pattern(cell: str) -> str:
        return re.sub(r"[-\d.]+", "0", cell.strip())

    patterns: list[set[str]] = []
    for line_number, record in records:
        for column, cell in enumerate(record):
            if "\n" not in cell or separator not in cell:
                continue
            if not patterns:
                columns = zip(*(other for _, other in records[:1000]), strict=True)
                patterns = [{get_pattern(value) for value in values if len(value) < 100} for values in columns]
            for fields in csv.reader(cell.splitlines()[1:], delimiter=separator, quoting=csv.QUOTE_NONE):
                others = [index for index in range(min(len(fields), len(record))) if index != column]
                match_count = sum(get_pattern(fields[index]) in patterns[index] for index in others)
                if len(fields) >= len(record) and match_count > len(others) / 2:
                    raise UserError(f"{path}, line {line_number}: a quote is not closed; close or remove it")


def read_delimited(path: Path, expected: Sequence[str], encoding: str) -> Iterator[pd.DataFrame]:
    with io.TextIOWrapper(open_binary(path), encoding or detect_encoding(path)) as file:
        first_lines = [line.lstrip("\ufeff") for line in islice(file, MAX_TITLE_ROWS)]
        dialects = {mark: dict[str, Any](delimiter=mark, skipinitialspace=True) for mark in ",;\t|"}
        headers = {mark: find_header(csv.reader(first_lines, **dialects[mark]), expected) for mark in dialects}
        separator = max(headers, key=headers.__getitem__)
        reader = csv.reader(chain(first_lines, file), **dialects[separator])
        header = validate_header(next(islice(reader, -headers[separator][1], None), [""]), path)

        def iterate_records() -> Iterator[tuple[int, list[str]]]:
            """Yield each record with the number of its first line, padded to the width of the header."""
            line_number = reader.line_num + 1
            for record in reader:
                if len(record) != len(header):
                    if any(cell.strip() for cell in record[len(header) :]):
                        raise UserError(
                            f"{path}, line {line_number} has {len(record)} cells and the header has {len(header)}; "
                            "check that line's quotes and separators"
                        )
                    record = (record + [""] * len(header))[: len(header)]
                yield line_number, record
                line_number = reader.line_num + 1

        last_line = reader.line_num
        for records in batched(iterate_records(), max(200, CHUNK_CELLS // len(header)), strict=False):
            has_multiline_cells = reader.line_num - last_line > len(records)
            last_line = reader.line_num
            if has_multiline_cells:
                check_quotes(records, separator, path)
            chunk = create_chunk([record for _, record in records], header)
            chunk.attrs["separator"] = separator
            yield chunk


def read_workbook(path: Path, expected: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Yield each sheet that has the expected columns."""
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    headers = {name: find_header(sheet.to_numpy(), expected) for name, sheet in sheets.items() if len(sheet)}
    if not headers:
        raise UserError(f"{path} is empty")
    for name, (match_count, negative_index, _) in headers.items():
        if match_count < max(headers.values())[0]:
            logger.info(f"Skipped the sheet {name!r} of {path}, which lacks columns.")
            continue
        header, *rows = sheets[name].to_numpy()[-negative_index:].tolist()
        yield create_chunk(rows, validate_header(header, path))


def read_parquet(path: Path) -> Iterator[pd.DataFrame]:
    from pyarrow import parquet

    for batch in parquet.ParquetFile(path).iter_batches(CHUNK_ROWS):
        yield normalize_frame(batch.to_pandas(), path)


def read_json_lines(path: Path, encoding: str) -> Iterator[pd.DataFrame]:
    """A key that a line omits is a missing value."""
    columns = pd.Index([])
    with io.TextIOWrapper(open_binary(path), encoding or detect_encoding(path)) as file:
        for chunk in pd.read_json(file, lines=True, chunksize=CHUNK_ROWS, dtype=False, precise_float=True):
            columns = columns.union(chunk.columns, sort=False)
            yield normalize_frame(chunk.reindex(columns=columns), path)


def normalize_frame(frame: pd.DataFrame, origin: Path | str) -> pd.DataFrame:
    return frame.set_axis(validate_header(frame.columns, origin), axis="columns").reset_index(drop=True)


def iterate_table(path: Path, expected: Sequence[str], encoding: str = "") -> Iterator[pd.DataFrame]:
    """Yield a table in chunks. Its header is the first row that has the most `expected` column names."""
    try:
        match get_suffix(path):
            case ".xlsx":
                yield from read_workbook(path, expected)
            case ".parquet":
                yield from read_parquet(path)
            case ".jsonl" | ".ndjson":
                yield from read_json_lines(path, encoding)
            case _:
                yield from read_delimited(path, expected, encoding)
    except UserError:
        raise
    except Exception as error:  # Each format's library has its own exception types.
        raise UserError(f"cannot read {path} ({error}); check its format, or set --encoding") from error


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack tables, with columns matched by normalized name. A column that a table lacks is missing in its rows."""
    spellings: dict[str, str] = {}
    renamed = []
    for table in tables:
        names = list(table.columns)
        keys = [normalize_name(name) for name in names]
        if len(set(keys)) == len(keys):  # Otherwise only the letter case distinguishes two of its columns.
            names = [spellings.setdefault(key, name) for key, name in zip(keys, names, strict=True)]
        renamed.append(table.set_axis(names, axis="columns"))
    result = pd.concat(renamed, ignore_index=True)
    result.attrs = tables[-1].attrs
    return result


def read_table(path: Path, expected: Sequence[str], encoding: str = "") -> pd.DataFrame:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES // 2**30} GB; split it or take a sample")
    chunks = [chunk for chunk in iterate_table(path, expected, encoding) if len(chunk)]
    if not chunks:
        raise UserError(f"{path} has a header and no rows; check the file")
    return concatenate_tables(chunks)


def get_columns(table: pd.DataFrame, names: Sequence[str]) -> list[pd.Series]:
    """Return the columns `names`, matched exactly, or else ignoring case, spaces, underscores and hyphens."""

    def get_key(name: str) -> str:
        return re.sub(r"[ _-]", "", normalize_name(name))

    name_by_key = {get_key(name): name for name in table.columns}
    matches = (name if name in table.columns else name_by_key.get(get_key(name)) for name in names)
    return [
        table[match or find_name(name, table.columns, "column")] for name, match in zip(names, matches, strict=True)
    ]


def get_strings(cells: pd.Series) -> np.ndarray:
    """Return the cells as an object array of strings, with "" for None and NaN."""
    strings = cells.to_numpy(object)
    if pd.api.types.infer_dtype(strings, skipna=False) == "string":
        return strings
    return np.array([str(cell) for cell in np.where(pd.isna(strings), "", strings)], object)


def resolve_image_paths(cells: pd.Series, table_path: Path) -> list[str]:
    return [str(table_path.parent / cell.strip().replace("\\", "/")) for cell in get_strings(cells)]
