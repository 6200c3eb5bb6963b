"""Labels as users write them to class indices, and labelled domains to a Problem."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from must_da.config import Config, DataKind
from must_da.console import UserError, format_list, logger
from must_da.data import UNLABELLED, Domain, Problem, is_labelled
from must_da.names import get_canonical_names, normalize_name

MAX_CLASSES = 10_000


def validate_classes(classes: Sequence[str]) -> None:
    if sum(bool(re.fullmatch(r"-?\d*[.,]\d+", name)) for name in classes) > 20:
        raise UserError(f"the labels are measurements ({format_list(classes, 3)}); pass --task regression")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"the sources have {len(classes):,} classes ({format_list(classes, 5)}), and 2 to {MAX_CLASSES:,} are "
            "needed; check the labels, or pass --task regression for numbers"
        )


def index_classes(
    domains: Sequence[Domain], is_exact: bool, exact_keys: Collection[str]
) -> tuple[list[Domain], list[Any]]:
    """Replace labels (None if missing) by class indices, and return one label for each class. The target is last.

    Spellings with one normalized name are one class, unless is_exact is True or that name is in exact_keys.
    """

    def get_key(label: object) -> str:
        key = normalize_name(label)
        return str(label).strip() if is_exact or key in exact_keys else key

    labels_by_key = defaultdict(list)
    source_labels = np.concatenate([source.y for source in domains[:-1]])
    key_by_label = {label: get_key(label) for label in set(source_labels) - {None}}
    for label in source_labels:
        if label is not None:
            labels_by_key[key_by_label[label]].append(label)
    keys = sorted(labels_by_key, key=lambda key: (len(key) if key.isdecimal() else np.inf, key))  # 2 before 10.
    class_labels = []
    for key in keys:
        labels = labels_by_key[key]
        name = next(iter(get_canonical_names(labels).values()))
        class_labels.append(np.asarray(labels[0]).item() if isinstance(labels[0], (int, float, np.number)) else name)
        spellings = sorted({str(label).strip() for label in set(labels)})
        if len(spellings) > 1:
            logger.info(f"Merged the labels {format_list(spellings)} into {name}; --exact-labels keeps them apart.")
    validate_classes([str(label) for label in class_labels])

    index_by_key = {key: index for index, key in enumerate(keys)}
    indexed_domains = []
    for domain in domains:
        if domain.y is not None:
            indices = {label: index_by_key.get(get_key(label), UNLABELLED) for label in set(domain.y) - {None}}
            unknown = sorted(repr(str(label)) for label, index in indices.items() if index == UNLABELLED)
            if unknown:
                logger.info(f"Not scored, because no source has that class: target labels {format_list(unknown, 5)}")
            domain = replace(domain, y=np.array([indices.get(label, UNLABELLED) for label in domain.y], np.int64))
        indexed_domains.append(domain)
    return indexed_domains, class_labels


def create_problem(
    sources: list[Domain], target: Domain, config: Config, kind: DataKind, exact_keys: Collection[str] = (), **rest: Any
) -> Problem:
    """Convert the labels, drop unlabelled source samples, and hide the target's labels from training."""
    class_labels: list[Any] = []
    if config.task == "classification":
        (*sources, target), class_labels = index_classes([*sources, target], config.exact_labels, exact_keys)
    classes = [str(label) for label in class_labels]
    if classes:
        logger.info(f"Classes: {format_list(classes, 10)}")

    unlabelled_count = sum(int((~is_labelled(source.y)).sum()) for source in sources)
    if unlabelled_count:
        empty_sources = [source.name for source in sources if not is_labelled(source.y).any()]
        suffix = f", including all of {format_list(empty_sources)}" if empty_sources else ""
        logger.info(f"Skipped {unlabelled_count:,} source samples without a label{suffix}")
        sources = [source.select_rows(np.flatnonzero(is_labelled(source.y))) for source in sources]
    sources = [source for source in sources if len(source)]
    if not sources:
        raise UserError("no source has labels; check the label column")
    if not len(target):
        raise UserError(f"the target {target.name!r} has no samples")
    return Problem(
        kind, sources, target.drop_labels(), target, classes, class_labels=class_labels, is_user_data=True, **rest
    )
