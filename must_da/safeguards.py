"""Safeguards against harmful adaptation on user data. None of them reads a target label.

Before training, leave-one-domain-out validation under the target's label shift selects a strategy. After training,
a check of the student selects the network to export. docs/own-data.md explains the rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from must_da.config import SOURCE_ONLY_OPTIONS, Config, DataKind, Options, create_config
from must_da.console import create_progress_bar
from must_da.data import Problem, compute_metric, has_images, sample_domain
from must_da.models import MultiDomainNetwork, TrainState, predict_outputs
from must_da.preprocessing import preprocess_problem
from must_da.results import ModelRole
from must_da.runs import Run

type TrainFunction = Callable[[Problem, Config], TrainState]

MAX_FOLDS = 4
MAX_VALIDATION_ROWS = 5000  # For each domain.
MAX_VALIDATION_STEPS = 400  # At a batch size of 64; fewer for larger batches.
MIN_GAIN = 0.005  # Half a point of accuracy, or half a per cent of the error.
MAX_TARGET_EPOCHS = 80
MIN_TARGET_SIZE = 500  # With fewer samples a student may overfit the target, and a CNN does.
MIN_CHECKED_FREQUENCY = 0.05
MAX_CENTRING_SHIFT = 0.15  # The total variation by which per-domain statistics may change predicted frequencies.
REGRESSION_BIN_COUNT = 5


class Strategy(NamedTuple):
    name: str
    options: Options
    is_low_risk: bool = False  # If True, any mean gain accepts it, for a classification with a large target.


SOURCE_ONLY = Strategy("source-only", SOURCE_ONLY_OPTIONS)


def list_strategies(trains_on_pixels: bool) -> list[Strategy]:
    """Return the ways to adapt, in the order of increasing risk."""
    # A CNN student sees only target batches, so its hidden layers use the target's statistics in any case.
    self_training: Options = {"lam": 0.0, "domain_statistics": trains_on_pixels}
    strategies = [
        Strategy("self-training (lambda = 0)", self_training, is_low_risk=not trains_on_pixels),
        Strategy("coupling", {"domain_statistics": False}),
        Strategy("per-domain statistics", {"warmup": 1.0, "domain_statistics": True}),
        Strategy("coupling with per-domain statistics", {"domain_statistics": True}),
    ]
    return [strategy for strategy in strategies if not (trains_on_pixels and strategy.name == "coupling")]


def limit_coupled_steps(config: Config, target_size: int) -> Config:
    """Limit coupled_steps to MAX_TARGET_EPOCHS epochs over target_size samples, to prevent overfitting to them."""
    max_coupled_steps = max(1, MAX_TARGET_EPOCHS * target_size // config.batch_size)
    return replace(config, warmup=max(config.warmup, 1 - max_coupled_steps / config.steps))


# Leave-one-domain-out validation -------------------------------------------------------------------------------------


def assign_label_bins(labels: np.ndarray, problem: Problem) -> np.ndarray:
    """Return class indices unchanged, and a regression's values as indices of quantile bins of the source labels."""
    if problem.classes:
        return labels
    source_labels = np.concatenate([source.y for source in problem.sources])
    return np.digitize(labels, np.quantile(source_labels, np.linspace(0, 1, REGRESSION_BIN_COUNT + 1)[1:-1]))


def compute_label_frequencies(labels: np.ndarray, problem: Problem) -> np.ndarray:
    counts = np.bincount(assign_label_bins(labels, problem), minlength=len(problem.classes) or REGRESSION_BIN_COUNT)
    return (counts + 0.5) / (counts + 0.5).sum()


def predict_target_frequencies(network: MultiDomainNetwork, problem: Problem) -> np.ndarray:
    predictions = predict_outputs(network, problem.target.x, problem)
    return compute_label_frequencies(predictions.argmax(axis=1) if problem.classes else predictions[:, 0], problem)


def find_lost_classes(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the indices of the frequent classes whose `actual` frequency is under half of the `expected` one."""
    return np.flatnonzero((expected > MIN_CHECKED_FREQUENCY) & (actual < expected / 2))


def create_validation_folds(problem: Problem, frequencies: np.ndarray | None, seed: int) -> list[Problem]:
    """Make each of the largest sources the target once, resampled to the real target's size and to `frequencies`."""
    rng = np.random.default_rng(seed)
    folds = []
    for held_out in sorted(problem.sources, key=len, reverse=True)[:MAX_FOLDS]:
        weights = np.ones(len(held_out))
        if frequencies is not None:
            ratios = frequencies / compute_label_frequencies(held_out.y, problem)
            weights = ratios[assign_label_bins(held_out.y, problem)]
        indices = rng.choice(len(held_out), min(MAX_VALIDATION_ROWS, 4 * len(held_out)), p=weights / weights.sum())
        target = held_out.select_rows(indices[: len(problem.target)]).drop_labels()
        sources = [source for source in problem.sources if source is not held_out]
        folds.append(replace(problem, sources=sources, target=target, test=held_out.select_rows(indices)))
    return folds


def score_folds(folds: Sequence[Problem], config: Config, train_trial: TrainFunction, name: str) -> np.ndarray:
    """Return the accuracy or the mean absolute error on each fold."""
    scores = []
    with create_progress_bar(f"Validating {name}", len(folds)) as progress_bar:
        for fold in folds:
            fold_config = limit_coupled_steps(config, len(fold.target))
            network = train_trial(fold, fold_config).get_final_network(fold_config)
            scores.append(compute_metric(predict_outputs(network, fold.test.x, fold), fold.test.y))
            progress_bar.update()
    return np.array(scores, float)


def compute_gain(scores: np.ndarray, baseline: np.ndarray, problem: Problem) -> tuple[float, float]:
    """Return the mean over the folds, and its standard error, of the gain in accuracy or the relative fall in error."""
    gains = scores - baseline if problem.classes else (baseline - scores) / (baseline.mean() + 1e-12)
    return float(gains.mean()), float(gains.std(ddof=1) / np.sqrt(len(gains)))


def format_scores(scores: np.ndarray, problem: Problem) -> str:
    return f"{100 * scores.mean():.1f}" if problem.classes else f"MAE {scores.mean():.4g}"


def select_augmentation(problem: Problem, config: Config, train_trial: TrainFunction) -> tuple[str, str]:
    """Return the augmentation and the reason. Changing colours helps digits, and destroys classes defined by colour."""
    if len(problem.sources) == 1:
        return "photos", "Chose --augment photos, which preserves colours: validation needs two sources."
    folds = create_validation_folds(problem, None, config.seed)
    digits, photos = (
        score_folds(folds, replace(config, augment=name, **SOURCE_ONLY_OPTIONS), train_trial, f"--augment {name}")
        for name in ("digits", "photos")
    )
    best = "digits" if compute_gain(digits, photos, problem)[0] > 0 else "photos"
    scores = f"{format_scores(digits, problem)} with digits and {format_scores(photos, problem)} with photos"
    return best, f"Chose --augment {best}: held-out sources scored {scores}."


def rank_strategies(
    problem: Problem, config: Config, train_trial: TrainFunction, strategies: Sequence[Strategy]
) -> tuple[list[Strategy], list[str]]:
    """Return the strategies that reliably beat source-only, best first, then source-only. Also return the scores."""
    baseline_config = replace(config, **SOURCE_ONLY.options)
    frequencies = predict_target_frequencies(train_trial(problem, baseline_config).teacher, problem)
    folds = create_validation_folds(problem, frequencies, config.seed)
    baseline = score_folds(folds, baseline_config, train_trial, SOURCE_ONLY.name)
    reasons = [
        f"Validation on {len(folds)} held-out sources, under the target's estimated label shift:",
        f"  {SOURCE_ONLY.name}: {format_scores(baseline, problem)}",
    ]
    # An unseen background adds an offset to a CNN's regression values, so there source-only is no safer than adapting.
    is_pixel_regression = has_images(problem.target.x) and not problem.classes
    accepted = [(0.0, SOURCE_ONLY)]
    for strategy in strategies:
        scores = score_folds(folds, replace(config, **strategy.options), train_trial, strategy.name)
        gain, standard_error = compute_gain(scores, baseline, problem)
        is_low_risk = strategy.is_low_risk and problem.classes and len(problem.target) >= MIN_TARGET_SIZE
        required_gain = 0.0 if is_low_risk or is_pixel_regression else MIN_GAIN + standard_error
        decision = "rejected"
        if gain > required_gain:
            decision = "accepted"
            accepted.append((gain, strategy))
        unit = "" if problem.classes else "%"
        reasons.append(
            f"  {strategy.name}: {format_scores(scores, problem)}, {decision} "
            f"(gain {100 * gain:+.2f}{unit}, needs more than {100 * required_gain:.2f}{unit})"
        )
    accepted.sort(key=lambda item: item[0], reverse=True)
    return [strategy for _, strategy in accepted], reasons


def select_strategy(
    problem: Problem, config: Config, train_trial: TrainFunction, ranking: Sequence[Strategy]
) -> tuple[Strategy, list[str]]:
    """Return the first of `ranking` that keeps the predicted class frequencies of the real target.

    Feedback can move a whole cluster to the wrong class, and centring can erase a real label shift. Validation on the
    sources may show neither. The reference is the best strategy that does neither: self-training or source-only.
    """

    def train_strategy(strategy: Strategy) -> tuple[TrainState, Config]:
        trial_config = limit_coupled_steps(replace(config, **strategy.options), len(problem.target))
        return train_trial(problem, trial_config), trial_config

    reference = next(strategy for strategy in ranking if strategy.is_low_risk or strategy is SOURCE_ONLY)
    candidates = ranking[: ranking.index(reference)]
    if not candidates or not problem.classes or has_images(problem.target.x):  # A CNN's full run takes too long.
        return ranking[0], []
    state, trial_config = train_strategy(reference)
    has_valid_student = select_export_model(state, problem, trial_config)[0] == ModelRole.STUDENT
    expected = predict_target_frequencies(state.student if has_valid_student else state.teacher, problem)
    reasons: list[str] = []
    for strategy in candidates:
        state, trial_config = train_strategy(strategy)
        actual = predict_target_frequencies(state.get_final_network(trial_config), problem)
        lost_classes = find_lost_classes(expected, actual)
        changes = np.abs(actual - expected)
        erases_shift = strategy.options["domain_statistics"] and changes.sum() / 2 > MAX_CENTRING_SHIFT
        if not lost_classes.size and not erases_shift:
            return strategy, reasons
        index = lost_classes[0] if lost_classes.size else changes.argmax()
        reasons.append(
            f"On the target, {strategy.name} predicts {problem.classes[index]} for {actual[index]:.0%} of the samples, "
            f"and {reference.name} for {expected[index]:.0%}, so it is not used."
        )
    return reference, reasons


def cross_validate_strategies(
    problem: Problem, config: Config, train_trial: TrainFunction, user_options: Options, trains_on_pixels: bool
) -> tuple[Options, list[str]]:
    """Return the changes to `config` that validation supports, and the reasons. Trial runs are short, on samples."""
    rng = np.random.default_rng(config.seed)
    source_count = len(problem.sources)
    max_rows = max(config.batch_size, MAX_VALIDATION_ROWS * min(MAX_FOLDS, source_count) // source_count)
    sources = [sample_domain(source, max_rows, rng) for source in problem.sources]
    trial_problem = replace(problem, sources=sources, target=sample_domain(problem.target, MAX_VALIDATION_ROWS, rng))
    steps = min(config.steps, MAX_VALIDATION_STEPS, max(100, MAX_VALIDATION_STEPS * 64 // config.batch_size))
    trial_config = replace(config, steps=steps, student="", compile=False)

    changes: Options = {}
    reasons = []
    if config.augment == "digits" and "augment" not in user_options:
        changes["augment"], reason = select_augmentation(trial_problem, trial_config, train_trial)
        reasons.append(reason)
    if config.recipe != "tuned":
        return changes, reasons

    if source_count == 1:
        reasons.append("Chose source-only: validation needs two sources. --no-rehearse adapts with one source.")
        return changes | SOURCE_ONLY_OPTIONS, reasons
    if has_images(problem.target.x) and len(problem.target) < MIN_TARGET_SIZE:
        reasons.append(f"Chose source-only: adapting a CNN needs {MIN_TARGET_SIZE} target images.")
        return changes | SOURCE_ONLY_OPTIONS, reasons
    strategies = []
    for strategy in list_strategies(trains_on_pixels):
        options = strategy.options | {"align_classes": user_options.get("align_classes", True)}
        agrees_with_user = all(user_options.get(name, value) == value for name, value in options.items())
        if agrees_with_user:
            strategies.append(strategy._replace(options=options))
    ranking, scores = rank_strategies(trial_problem, replace(trial_config, **changes), train_trial, strategies)
    best, rejections = select_strategy(problem, replace(config, **changes), train_trial, ranking)
    return changes | best.options, [*reasons, *scores, *rejections, f"Chose {best.name}."]


def apply_safeguards(
    raw_problem: Problem,
    problem: Problem,
    run: Run,
    train_trial: TrainFunction,
    device: torch.device,
    module: nn.Module | None,
) -> None:
    """For user data, replace run.config by the settings that validation supports, and record the reasons."""
    config = run.config
    if not problem.is_user_data or config.recipe == "paper":
        return
    if config.rehearse and (config.recipe == "tuned" or config.augment == "digits"):
        trains_on_pixels = has_images(problem.target.x)
        trial_problem, trial_config = problem, config
        if trains_on_pixels and module is None and config.backbone.startswith("resnet"):  # Too slow for trial runs.
            trial_problem = preprocess_problem(raw_problem, replace(config, freeze="yes"), device)[0]
            trial_config = create_config(
                DataKind.FROZEN_PHOTOS, dict(freeze="yes", recipe=config.recipe, seed=config.seed)
            )
        changes, run.reasons = cross_validate_strategies(
            trial_problem, trial_config, train_trial, run.options, trains_on_pixels
        )
        config = replace(config, **changes)
    limited = limit_coupled_steps(config, len(problem.target))
    if "warmup" not in run.options and limited.coupled_steps < config.coupled_steps:
        config = limited
        run.reasons.append(f"The target is small, so the student trains only in the last {config.coupled_steps} steps.")
    run.config = config


# The check of the student --------------------------------------------------------------------------------------------


def select_export_model(state: TrainState, problem: Problem, config: Config) -> tuple[ModelRole, list[str]]:
    """Select the student, unless it failed to follow the teacher. Also return a description of their agreement."""
    if not config.coupled_steps:
        return ModelRole.TEACHER if config.domain_statistics else ModelRole.SOURCE_ONLY, []
    x = problem.target.x[np.random.default_rng(0).permutation(len(problem.target))[:MAX_VALIDATION_ROWS]]
    teacher = predict_outputs(state.teacher, x, problem)
    student = predict_outputs(state.student, x, problem)
    failure = ""
    if problem.classes:
        agrees = teacher.argmax(axis=1) == student.argmax(axis=1)
        is_confident = teacher.max(axis=1) >= config.threshold
        expected = compute_label_frequencies(teacher.argmax(axis=1), problem)
        actual = compute_label_frequencies(student.argmax(axis=1), problem)
        lost_classes = find_lost_classes(expected, actual)
        reasons = [
            f"Teacher and student agree on {agrees.mean():.1%} of the target; "
            f"{is_confident.mean():.1%} passes the threshold."
        ]
        if is_confident.mean() < 0.05:
            failure = "had almost no samples above the threshold"
        elif agrees[is_confident].mean() < 0.8:
            failure = "collapsed: it contradicts the teacher's confident predictions"
        elif config.align_classes and lost_classes.size:  # Without alignment, a student may correct the frequencies.
            failure = f"collapsed: it predicts {problem.classes[lost_classes[0]]} under half as often as the teacher"
    else:
        difference = np.abs(teacher - student).mean()
        reasons = [f"Teacher and student differ by {difference:.4g} on the target, on average."]
        if difference > 0.5 * teacher.std():
            failure = "collapsed: it does not follow the teacher"
    if failure and config.recipe != "paper":
        return ModelRole.TEACHER, [*reasons, f"The student {failure}; exporting the teacher."]
    return ModelRole.STUDENT, reasons
