"""Matching of domain, class and column names across spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from must_da.console import UserError, format_list


def normalize_name(name: object) -> str:
    """Return the key under which `Yes` equals `yes ` and `1` equals `1.0`. `01` keeps its own key."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    text = " ".join(text.split())
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", text)


def get_canonical_names(names: Iterable[object]) -> dict[str, str]:
    """Map each normalized name to its most frequent spelling."""
    counts = Counter(names)
    canonical_names: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], str(name))):
        canonical_names.setdefault(normalize_name(name), str(name).strip())
    return canonical_names


def find_name(name: str, choices: Iterable[str], description: str) -> str:
    """Return the choice that equals `name`, exactly or else after normalization."""
    choices = list(choices)
    if name in choices:
        return name
    key = normalize_name(name)
    for choice in choices:
        if normalize_name(choice) == key:
            return choice
    raise UserError(f"there is no {description} {name!r}; choose from: {format_list(choices)}")


def find_names(names: Iterable[str], choices: Iterable[str], description: str) -> list[str]:
    """Apply find_name to each item of `names`. An item may be a comma-separated list."""
    choices = list(choices)
    parts: list[str] = []
    for name in names:
        parts += [name] if name in choices else name.split(",")
    matches = [find_name(part, choices, description) for part in parts if part]
    return list(dict.fromkeys(matches))


def select_sources(requested: Sequence[str], domains: Iterable[str], target: str) -> list[str]:
    """Return the requested source domains, or by default all domains except `target`."""
    candidates = [name for name in domains if name != target]
    if not candidates:
        raise UserError(f"there is no labelled domain besides the target {target!r}; add at least one")
    return find_names(requested, candidates, "source") or candidates
