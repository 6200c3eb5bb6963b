"""A user's image files to a Problem: directories <domain>/<class>/<image>, and properties of an image set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from must_da.config import Config, DataKind
from must_da.console import UserError, format_list, logger
from must_da.data import Domain, Encoding, ImageFiles, Problem, list_images, measure_intensity_range, open_image
from must_da.files import compute_file_digest, is_visible, map_in_threads
from must_da.labels import create_problem
from must_da.names import find_name, normalize_name, select_sources

MAX_SMALL_IMAGE_SIZE = 64  # Up to this side length the default is a CNN from scratch; above it, a pretrained encoder.
INSPECTED_FILE_COUNT = 100  # For each domain.
SPLIT_DIRECTORIES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
GROUPING_DIRECTORIES = SPLIT_DIRECTORIES | {"images", "img", "imgs", "data"}


def create_image_problem(sources: list[Domain], target: Domain, config: Config, **rest: Any) -> Problem:
    """Create a Problem whose kind depends on the image size, with one intensity range for all high-bit-depth files."""
    domains = [*sources, target]
    encoding: Encoding = rest.pop("encoding", {})
    if isinstance(target.x, ImageFiles):
        paths = [path for domain in domains for path in domain.x.paths[:: len(domain) // INSPECTED_FILE_COUNT + 1]]
        size = np.median([open_image(path, lambda image: max(image.size)) for path in paths])
        ranges = [limits for path in paths if (limits := open_image(path, measure_intensity_range))]
        if ranges:
            low, high = float(np.min(ranges)), float(np.max(ranges))
            logger.info(f"Pixel values of more than 8 bits are scaled from the range {low:g} to {high:g}.")
            encoding["intensity_range"] = (low, high)
            domains = [replace(domain, x=replace(domain.x, intensity_range=(low, high))) for domain in domains]
    else:
        size = max(sources[0].x.shape[1:3])
    kind = DataKind.DIGITS if config.task == "classification" else DataKind.COUNTS
    if size > MAX_SMALL_IMAGE_SIZE:
        kind = DataKind.PHOTOS
    return create_problem(domains[:-1], domains[-1], config, kind, encoding=encoding, **rest)


def find_class_name(directories: Sequence[str]) -> str | None:
    """Return an image's class, given its directories below the domain. Levels such as train/ or images/ are skipped."""
    for name in directories[:-1]:
        if normalize_name(name) not in GROUPING_DIRECTORIES:
            return name
    return directories[-1] if directories else None


def find_class_names(paths: Sequence[str], domain_directory: Path) -> list[str | None]:
    directories = [Path(path).parts[len(domain_directory.parts) : -1] for path in paths]
    top_names = {normalize_name(parts[0]) for parts in directories if parts}
    if top_names <= GROUPING_DIRECTORIES:
        return [find_class_name(parts) for parts in directories]
    return [parts[0] if parts else None for parts in directories]  # Beside car/, train/ is a class.


def load_image_domain(directory: Path) -> Domain:
    paths = list(list_images(directory))
    labels = find_class_names(paths, directory)
    return Domain(directory.name, ImageFiles(paths), np.array(labels, object), str(directory))


def get_class_keys(domain: Domain) -> Counter[str]:
    """Count the class directories of `domain` for each normalized name."""
    return Counter(normalize_name(label) for label in set(domain.y) - {None})


def load_image_directories(root: Path, config: Config) -> Problem:
    if config.task == "regression":
        raise UserError("directories give classes; for a regression, pass a table of paths with --image-column")
    directories = [path for path in sorted(root.iterdir()) if path.is_dir() and is_visible(path.name)]
    domains = {domain.name: domain for domain in map(load_image_domain, directories) if len(domain)}
    if not domains:
        raise UserError(
            f"{root} has no directories of images; use the layout {root}/<domain>/<class>/<image>, "
            "or pass --label-column for one table for each domain"
        )
    target = domains[find_name(config.target, domains, "target")]

    keys = {name: get_class_keys(domains[name]) for name in select_sources(config.sources, domains, target.name)}
    source_names = [name for name in keys if keys[name]]
    # Subdirectories whose names no other source has, such as dates, are not classes.
    source_counts = Counter(key for name in keys for key in keys[name])
    overlapping_names = [name for name in keys if any(source_counts[key] > 1 for key in keys[name])]
    if overlapping_names and not config.sources:
        source_names = overlapping_names
    if len(source_names) < len(keys):
        logger.info(
            f"Skipped, without class directories: {format_list(name for name in keys if name not in source_names)}"
        )
    if not source_names:
        raise UserError(f"no source has class directories; use the layout {root}/<domain>/<class>/<image>")
    sibling_keys = {key for name in source_names for key, count in keys[name].items() if count > 1}  # As a/ and A/.

    # The target's paths may contain its labels, so its order depends only on the file contents.
    target = target.select_rows(np.argsort(list(map_in_threads(compute_file_digest, target.x.paths)), kind="stable"))
    sources = [domains[name] for name in source_names]
    return create_image_problem(sources, target, config, exact_keys=sibling_keys, test_names=target.x.paths)
