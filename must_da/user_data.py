"""A user's data to a Problem: a path from the command line, or objects from Python."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from must_da.config import Config, DataKind
from must_da.console import UserError
from must_da.data import (
    FULL_INTENSITY_RANGE,
    TEXT_FIELD,
    Domain,
    Encoding,
    ImageFiles,
    Inputs,
    Problem,
    has_images,
    is_image_path,
)
from must_da.labels import create_problem
from must_da.user_images import create_image_problem, load_image_directories


def load_problem(config: Config, use_format1: bool = False) -> Problem:
    """Load config.data. use_format1=True reproduces the encoding with which a format 1 run started."""
    path = Path(config.data)
    if not path.exists():
        raise UserError(f"{path} does not exist; give a directory of images or a table")
    if path.is_dir() and not config.label_column:
        problem = load_image_directories(path, config)
    else:
        from must_da.user_tables import load_table

        problem = load_table(path, config, use_format1)
    if use_format1 and "intensity_range" in problem.encoding:
        del problem.encoding["intensity_range"]
        return problem.map_inputs(lambda x: replace(x, intensity_range=FULL_INTENSITY_RANGE))
    return problem


def convert_images(x: np.ndarray, name: str) -> np.ndarray:
    """Return uint8 (N, H, W, 3), from uint8 or from floats in [0, 1], with the channels first, last or absent."""
    if x.ndim == 3:
        x = x[..., None]
    elif x.shape[3] not in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.shape[3] not in (1, 3):
        raise UserError(f"the images of {name!r} have neither 1 nor 3 channels; give (N, H, W, 3) or (N, 3, H, W)")
    if x.dtype != np.uint8:
        if not 0 <= x.min() <= x.max() <= 1:
            raise UserError(f"the pixels of {name!r} range from {x.min():g} to {x.max():g}; give 0 to 1, or uint8")
        x = (x * 255).round().astype(np.uint8)
    return np.broadcast_to(x, (*x.shape[:3], 3)).copy()


def convert_inputs(x: Any, name: str, keep_floats: bool = False) -> Inputs:
    """Return a DataFrame, ImageFiles, uint8 images or float features. keep_floats=True: no float array is an image."""
    import pandas as pd
    from scipy import sparse

    from must_da.table_files import normalize_frame

    if isinstance(x, pd.DataFrame):
        return normalize_frame(x, name)
    if sparse.issparse(x):
        x = sparse.csr_matrix(x, dtype=np.float32)
        values = x.data
    else:
        if hasattr(x, "detach"):  # A torch tensor, possibly on a GPU.
            x = x.detach().cpu()
        if isinstance(x, (list, tuple)) and any(isinstance(item, (str, os.PathLike)) for item in x):
            x = np.array(x, object)  # NumPy's own string type would pad each text to the longest.
        x = np.asarray(x)
        if x.ndim == 1 and x.dtype.kind in "OUT":
            if all(isinstance(item, (str, os.PathLike)) and is_image_path(str(item)) for item in x):
                return ImageFiles([str(item) for item in x])
            return pd.DataFrame({TEXT_FIELD: x}, dtype=object)
        if x.ndim in (3, 4) and (x.dtype == np.uint8 or not keep_floats):
            return convert_images(x, name)
        try:
            x = values = x.astype(np.float64 if x.itemsize > 4 and not keep_floats else np.float32)
        except ValueError as error:
            raise UserError(
                f"the features of {name!r} are not numbers ({error}); pass a DataFrame, and no `network`"
            ) from error
    if x.ndim < 2 or not np.isfinite(values).all():
        raise UserError(f"the features of {name!r} must be (N, D) and finite; a DataFrame may have missing values")
    return x


def convert_domain(domain: Domain, config: Config, keep_floats: bool) -> Domain:
    import pandas as pd

    domain = replace(domain, x=convert_inputs(domain.x, domain.name, keep_floats))
    if domain.y is None:
        return domain
    y = np.asarray(domain.y, np.float64 if config.task == "regression" else object).ravel()
    if len(y) != len(domain):
        raise UserError(f"{domain.name!r} has {len(domain)} samples and {len(y)} labels; give one label for each")
    if config.task == "classification":
        y = np.where(pd.isna(y), np.array(None), y)
    return replace(domain, y=y)


def load_frames(domains: Sequence[Domain], config: Config) -> Problem:
    """Infer one schema for the DataFrames of `domains`, of which the last is the target."""
    from must_da import table_files, tables, user_tables

    table = table_files.concatenate_tables([domain.x for domain in domains])
    if list(table.columns) == [TEXT_FIELD]:
        config = replace(config, text_column=(TEXT_FIELD,))
    key_columns = table_files.get_columns(table, [name for name in (config.label_column, config.domain_column) if name])
    table = table.drop(columns=[cells.name for cells in key_columns])
    domain_indices = np.repeat(np.arange(len(domains)), [len(domain) for domain in domains])
    roles = tables.RowRoles(domain_indices, is_source=domain_indices < len(domains) - 1)
    rows, kind, encoding = user_tables.parse_features(table, roles, config)
    *sources, target = (replace(domain, x=rows[domain_indices == index]) for index, domain in enumerate(domains))
    return create_problem(sources, target, config, kind, encoding=encoding)


def convert_frame_to_array(domain: Domain, column_names: Sequence[str]) -> Domain:
    """A user's module gets the values of a numeric DataFrame unchanged, in the order of column_names."""
    from must_da.table_files import get_columns

    values = np.column_stack(get_columns(domain.x, column_names))
    return replace(domain, x=convert_inputs(values, domain.name, keep_floats=True))


def fits_float32(domains: Sequence[Domain]) -> bool:
    """Return False if rounding to float32 would be significant against a feature's spread, as for Unix seconds."""
    x = np.concatenate([domain.x for domain in domains])
    spread = x.std(axis=0, dtype=np.float64)
    return not ((spread > 0) & (np.abs(x).max(axis=0) > 1e4 * spread)).any()


def load_arrays(sources: Sequence[Domain], target: Domain, config: Config, has_module: bool = False) -> Problem:
    """Create a Problem from Python objects. A user's module gets float arrays unchanged."""
    if not sources or any(source.y is None for source in sources):
        raise UserError("give at least one source, and labels `y` for each")
    domains = [convert_domain(domain, config, keep_floats=has_module) for domain in (*sources, target)]
    for domain in domains:
        if not len(domain):
            raise UserError(f"the domain {domain.name!r} has no samples")
    if len({type(domain.x) for domain in domains}) > 1:
        raise UserError("the domains' inputs differ in type; give all of them in one form")
    if hasattr(domains[0].x, "columns") and not has_module:
        return load_frames(domains, config)
    if hasattr(domains[0].x, "columns"):
        domains = [convert_frame_to_array(domain, list(domains[0].x.columns)) for domain in domains]
    if all(has_images(domain.x) for domain in domains):
        return create_image_problem(domains[:-1], domains[-1], config)
    if len({domain.x.shape[1:] for domain in domains}) > 1 or any(has_images(domain.x) for domain in domains):
        raise UserError("the domains' inputs differ in shape or in type; give all of them in one form")
    if not isinstance(domains[0].x, np.ndarray):
        return create_problem(domains[:-1], domains[-1], config, DataKind.BAG_OF_WORDS)
    dtype = np.float32 if has_module or fits_float32(domains) else np.float64
    domains = [replace(domain, x=domain.x.astype(dtype)) for domain in domains]
    return create_problem(domains[:-1], domains[-1], config, DataKind.FEATURES)


def convert_for_model(x: Any, encoding: Encoding, sample_shape: Sequence[int], is_image_model: bool) -> Inputs:
    """Convert Python objects to the raw inputs of a trained model, with the encoding of its training data."""
    from must_da import format1, tables

    is_frame = "schema" in encoding or "columns" in encoding
    inputs = convert_inputs(x, "x", keep_floats=not is_image_model and len(sample_shape) > 1)
    if is_frame != hasattr(inputs, "columns") or (not is_frame and is_image_model != has_images(inputs)):
        raise UserError("x has another type than the model's training data; give it in the same form")
    if is_frame:
        specs = encoding.get("schema") or encoding["columns"]
        if list(inputs.columns) == [TEXT_FIELD] and len(specs) == 1:  # A list of texts has no column name.
            inputs.columns = [specs[0]["name"]]
        return tables.parse_all_rows(inputs, specs) if "schema" in encoding else format1.encode(inputs, specs)
    if isinstance(inputs, ImageFiles):
        return replace(inputs, intensity_range=encoding.get("intensity_range"))
    if not is_image_model and list(inputs.shape[1:]) != list(sample_shape):
        raise UserError(
            f"the samples of x have the shape {inputs.shape[1:]}, and the model takes {tuple(sample_shape)}"
        )
    return inputs
