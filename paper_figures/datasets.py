"""The problems on which trials run, by name."""

from dataclasses import replace

import numpy as np
import pandas as pd

from must_da import benchmarks, user_data
from must_da.config import Config, Options
from must_da.console import UserError
from must_da.data import Domain, Problem
from paper_figures import toy_data

# Data sets that are run as a user's data: with the default encoders, and with the safeguards.
USER_DATA: dict[str, Options] = {
    "pacs": dict(data="pacs"),
    "office as user data": dict(data="office_caltech"),
    "heart": dict(data="own/heart.csv", domain_column="hospital", label_column="disease"),
    "air": dict(data="own/air.csv", domain_column="station", label_column="PM2.5", task="regression"),
    "reviews": dict(data="own/reviews.csv", domain_column="product", label_column="sentiment", text_column=("review",)),
}


def load_user_data(name: str, config: Config) -> Problem:
    options = USER_DATA[name]
    path = benchmarks.get_data_directory(config) / options["data"]
    if not path.exists():
        raise UserError(f"{path} is missing; docs/results.md describes it")
    return user_data.load_problem(replace(replace(config, **options), data=str(path)))


def select_target_rows(problem: Problem, indices: np.ndarray) -> Problem:
    test = problem.test.select_rows(indices)
    return replace(problem, target=test.drop_labels(), test=test, test_names=())


def create_overlapping_classes(name: str, row_count: int, frequency: float, rng: np.random.Generator) -> Domain:
    """Two Gaussian classes, two standard deviations apart in one of three columns, with a small offset per domain."""
    y = (rng.random(row_count) < frequency).astype(int)
    x = rng.normal(size=(row_count, 3)) + rng.normal(0, 0.1, size=3)
    x[:, 0] += 2 * y - 1
    return Domain(name, pd.DataFrame(x).add_prefix("x"), y, "generated")


def load_shifted_problem(config: Config) -> Problem:
    """config.target is `<data set>, <target or row count>, <shift>`, as in the label-shift table."""
    rng = np.random.default_rng(config.seed)
    name, variant, shift = config.target.split(", ")
    if name == "pacs":  # Class frequencies fall geometrically from 1 to 0.05, in a random order.
        problem = load_user_data(name, replace(config, target=variant))
        keep_rates = rng.permutation(np.geomspace(1, 0.05, len(problem.classes)))
        return select_target_rows(problem, np.flatnonzero(rng.random(len(problem.test)) < keep_rates[problem.test.y]))
    if name == "air":
        problem = load_user_data(name, replace(config, target=variant))
        low, high = np.nanquantile(problem.test.y, (1 / 3, 2 / 3))
        is_selected = problem.test.y <= low if shift == "lower third" else problem.test.y >= high
        return select_target_rows(problem, np.flatnonzero(is_selected))

    row_count = int(variant.removesuffix(" rows"))
    frequency = int(shift.removesuffix("%")) / 100
    if name == "synthetic":
        sources = [create_overlapping_classes(source, 600, 0.5, rng) for source in "abc"]
        return user_data.load_arrays(sources, create_overlapping_classes("t", row_count, frequency, rng), config)
    problem = load_user_data(name, replace(config, target=benchmarks.AMAZON[config.seed]))
    majority, minority = (rng.permutation(np.flatnonzero(problem.test.y == label)) for label in rng.permutation(2))
    majority_count = round(frequency * row_count)
    return select_target_rows(
        problem, np.concatenate([majority[:majority_count], minority[: row_count - majority_count]])
    )


def load_problem(name: str, config: Config) -> Problem:
    if name in USER_DATA:
        return load_user_data(name, config)
    loaders = {
        "benchmark": benchmarks.load_problem,
        "patched": toy_data.create_patched_mnist,
        "counting": toy_data.create_counting_problem,
        "label shift": load_shifted_problem,
    }
    return loaders[name](config)


def load_labelled_target(config: Config) -> Domain:
    """Return the training split of a benchmark's target, with its labels."""
    directory = benchmarks.get_data_directory(config)
    if config.target in benchmarks.AMAZON:
        return benchmarks.load_amazon_domain(config.target, "train", directory)
    return benchmarks.load_digit_splits(config.target, directory, config.seed)[0]
