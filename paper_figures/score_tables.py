"""The result tables, as data: the trials of each row, beside the paper's figures."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from must_da.benchmarks import AMAZON, DOMAINNET, OFFICE
from must_da.config import Options
from paper_figures import toy_data
from paper_figures.trials import Record, Trial, load_or_run_trial


class Row(NamedTuple):
    trial: Trial
    key: str  # The score in the trial's metrics.
    seed_count: int


@dataclass(frozen=True)
class Table:
    targets: tuple[str, ...]
    rows: dict[str, Row]
    paper: dict[str, tuple[float, ...]] = field(default_factory=dict)
    is_transposed: bool = False  # One line for each target, and no mean over the targets.


def create_row(
    method: str = "MUST", key: str = "student", seeds: int = 1, data: str = "benchmark", **options: Any
) -> Row:
    return Row(Trial(data, method, options), key, seeds)


def create_baseline_rows(fixmatch_options: Options, **budget: Any) -> dict[str, Row]:
    return {
        "MUST": create_row(seeds=3, **budget),
        "MUST, λ = 0": create_row(seeds=3, lam=0.0, **budget),
        "FixMatch": create_row("FixMatch", "teacher", seeds=3, **budget | fixmatch_options),
        "source-only": create_row(recipe="source-only", **budget),
    }


def create_further_baseline_rows(**budget: Any) -> dict[str, Row]:
    return {
        "MUST, the paper's recipe": create_row(recipe="paper", **budget),
        "self-ensembling": create_row("SE", "teacher", **budget),
        "distillation": create_row("KD", **budget),
        "DANN": create_row("DANN", "teacher", domain_statistics=False, **budget),  # Shared statistics, as published.
        "labelled target": create_row("labelled target", recipe="source-only", **budget),
    }


def create_ablation_rows(**budget: Any) -> dict[str, Row]:
    return {
        "only batch norm": create_row(warmup=1.0, **budget),
        "teacher, λ = 0": create_row(key="teacher", seeds=3, lam=0.0, **budget),
        "teacher": create_row(key="teacher", seeds=3, **budget),
    }


def create_user_data_rows(data: str, *alternatives: str, seeds: int = 3) -> dict[str, Row]:
    rows = {
        "default": create_row(data=data, seeds=seeds),
        "source-only": create_row(data=data, seeds=seeds, recipe="source-only"),
    }
    return rows | {name: create_row(name, data=data) for name in alternatives}


HARD_DIGITS = ("svhn", "mnist_m")
PACS = ("art_painting", "cartoon", "photo", "sketch")
COMPARISON_BUDGET: Options = {"backbone": "cnn16", "steps": 2000}
PATCHED_BUDGET: Options = {"data": "patched", "backbone": "cnn16", "steps": 1000}
SHIFTED_TARGETS = (
    *(f"synthetic, {rows} rows, {percentage}%" for rows in (200, 5000) for percentage in (50, 85, 95)),
    *(f"reviews, {rows} rows, {percentage}%" for rows in (200, 1000) for percentage in (50, 85, 95)),
    *(f"pacs, {target}, skewed" for target in PACS),
    *(f"air, Dongsi, {third} third" for third in ("lower", "upper")),
)
TABLES = {
    "table1": Table(
        AMAZON,
        create_baseline_rows({}) | {"MUST, transductive": create_row(seeds=3, protocol="transductive")},
        {"MUST": (80.5, 81.9, 86.3, 87.9), "labelled target": (84.2, 83.8, 86.4, 88.7)},
    ),
    "table2": Table(
        (*HARD_DIGITS, "mnist"),
        {"MUST": create_row(), "source-only": create_row(recipe="source-only")},
        {"MUST": (86.0, 83.8, 98.9), "labelled target": (87.6, 94.7, 99.0)},
    ),
    "table3": Table(
        OFFICE,
        {"MUST": create_row(seeds=3), "source-only": create_row(seeds=3, recipe="source-only")},
        {"MUST": (95.3, 93.6, 99.0, 99.7)},
    ),
    "table5": Table(
        ("mnist",),
        {
            "source-only, no augmentation": create_row(recipe="source-only", augment="none", **PATCHED_BUDGET),
            "the paper's recipe, no augmentation": create_row(recipe="paper", augment="none", **PATCHED_BUDGET),
            "MUST, no augmentation": create_row(augment="none", **PATCHED_BUDGET),
            "source-only": create_row(recipe="source-only", **PATCHED_BUDGET),
            "MUST": create_row(**PATCHED_BUDGET),
        },
        {"no adaptation": (22.3,), "MUST": (35.6,)},
    ),
    "table6": Table(
        AMAZON,
        create_ablation_rows(),
        {"only batch norm": (75.5, 78.2, 82.3, 84.2), "teacher": (76.0, 79.1, 82.6, 84.7)},
    ),
    "table7": Table(
        HARD_DIGITS,
        create_ablation_rows(**COMPARISON_BUDGET),
        {"only batch norm": (76.3, 72.6), "teacher": (86.0, 83.2)},
    ),
    # FixMatch trains one network, so 3,000 of its steps cost as much arithmetic as 2,000 of MUST.
    "baselines": Table(HARD_DIGITS, create_baseline_rows({"steps": 3000}, **COMPARISON_BUDGET)),
    "further-digits": Table(HARD_DIGITS, create_further_baseline_rows(**COMPARISON_BUDGET)),
    "further-amazon": Table(AMAZON, create_further_baseline_rows()),
    "additions": Table(
        ("svhn",),
        {
            "the default": create_row(**COMPARISON_BUDGET),
            "`--pseudo-label 0`: the squared distance": create_row(pseudo_label=0.0, **COMPARISON_BUDGET),
            "`--no-strong-views`": create_row(strong_views=False, **COMPARISON_BUDGET),
            "`--no-strong-views --lambda 0`": create_row(strong_views=False, lam=0.0, **COMPARISON_BUDGET),
            "`--optimizer adamw`": create_row(optimizer="adamw", **COMPARISON_BUDGET),
        },
    ),
    "pacs": Table(PACS, create_user_data_rows("pacs", "linear model")),
    "office": Table(OFFICE, create_user_data_rows("office as user data", "linear model")),
    "reviews": Table(AMAZON, create_user_data_rows("reviews", "linear model")),
    "heart": Table(
        ("cleveland", "hungarian", "switzerland", "va"),
        create_user_data_rows("heart", "linear model", "gradient boosting"),
    ),
    "air": Table(
        ("Dingling", "Dongsi", "Gucheng", "Huairou"), create_user_data_rows("air", "linear model", "gradient boosting")
    ),
    "counting": Table(toy_data.CAMERAS[:3], create_user_data_rows("counting", "mean", seeds=1)),
    "label-shift": Table(SHIFTED_TARGETS, create_user_data_rows("label shift"), is_transposed=True),
}
# These need DomainNet's images and a GPU for hours, so `all` omits them.
DOMAINNET_BUDGET: Options = {"backbone": "resnet152", "freeze": "no", "steps": 100_000, "recipe": "paper"}
DOMAINNET_TABLES = {
    "table4": Table(
        DOMAINNET, {"MUST": create_row(**DOMAINNET_BUDGET)}, {"MUST": (60.8, 20.5, 48.2, 12.2, 65.1, 49.8)}
    ),
    "table8": Table(
        DOMAINNET,
        {
            "only batch norm": create_row(warmup=1.0, **DOMAINNET_BUDGET),
            "teacher": create_row(key="teacher", **DOMAINNET_BUDGET),
        },
    ),
}


def iterate_trials(row: Row, target: str, overrides: Options) -> Iterator[Trial]:
    """Yield one trial for each seed. With `overrides`, as in a quick run, there is one seed."""
    for seed in range(1 if overrides else row.seed_count):
        yield replace(row.trial, options=row.trial.options | overrides | {"target": target, "seed": seed})


def measure_table(table: Table, overrides: Options) -> Record:
    rows = {}
    metrics = {}
    for name, row in table.rows.items():
        scores = {}
        for target in table.targets:
            records = [load_or_run_trial(trial) for trial in iterate_trials(row, target, overrides)]
            scores[target] = [record[row.key] for record in records]
            metrics[target] = records[0]["metric"]
        rows[name] = {"method": row.trial.method, "options": row.trial.options, "scores": scores}
    return {"metrics": metrics, "rows": rows, "paper": table.paper, "is_transposed": table.is_transposed}


def format_scores(scores: list[float], metric: str) -> str:
    """Return the mean ± the standard deviation, in per cent for an accuracy."""
    scale, precision = (100, 1) if metric == "accuracy" else (1, 2)
    text = f"{scale * np.mean(scores):.{precision}f}"
    if len(scores) > 1:
        text += f" ± {scale * np.std(scores, ddof=1):.{precision}f}"
    return text


def format_table(result: Record) -> str:
    metrics = result["metrics"]
    scores_by_row = {name: list(row["scores"].values()) for name, row in result["rows"].items()}
    for name, figures in result["paper"].items():
        scores_by_row[f"*the paper: {name}*"] = [[figure / 100] for figure in figures]
    has_mean = len(metrics) > 1 and not result["is_transposed"]

    lines = [["", *metrics, *(["mean"] if has_mean else []), "seeds"]]
    for name, scores in scores_by_row.items():
        cells = list(map(format_scores, scores, metrics.values(), strict=True))
        if has_mean:
            cells.append(format_scores([float(np.mean(scores))], next(iter(metrics.values()))))
        lines.append([name, *cells, str(len(scores[0])) if name in result["rows"] else ""])
    if result["is_transposed"]:
        lines = [list(column) for column in zip(*lines, strict=True)]
    lines.insert(1, ["---", *["--:"] * (len(lines[0]) - 1)])
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)
