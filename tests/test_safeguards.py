"""Choices without target labels."""

import re

import numpy as np
import pytest
import torch
from helpers import create_image_problem, create_tiny_config, generate_blobs, train_new_state

import must
from must_da import safeguards
from must_da.data import Domain

FAST = {"steps": 120, "batch_size": 32, "lr": 0.01}


def test_validation_adapts_where_that_helps():
    sources = [generate_blobs(str(i), 300, i, shift) for i, shift in enumerate((-2, 0, 2))]
    default, baseline = (
        must.fit(sources, generate_blobs("t", 300, 9, 1.5), recipe=r, **FAST) for r in ("tuned", "source-only")
    )
    assert default.metrics["settings"]["domain_statistics"]
    assert default.metrics["student"] > baseline.metrics["student"] + 0.03


def test_the_papers_recipe_has_no_safeguards():
    result = must.fit([generate_blobs("a", 50, 0)], generate_blobs("t", 10, 1), recipe="paper", steps=30, threshold=1.0)
    assert result.metrics["shipped"] == "student" and result.metrics["settings"]["warmup"] == 1 / 3


def test_a_small_target_gets_a_short_coupled_phase():
    config = create_tiny_config(steps=4000, batch_size=64)
    small, larger, large = (safeguards.limit_coupled_steps(config, size).coupled_steps for size in (200, 1000, 20_000))
    assert 0 < small < larger < large == config.coupled_steps


def test_a_student_without_confident_samples_is_not_exported():
    result = must.fit([generate_blobs("a", 99, 0)], generate_blobs("t", 99, 1), rehearse=False, steps=30, threshold=1.0)
    assert result.metrics["shipped"] == "teacher" and "almost no samples" in result.metrics["reasons"][-1]
    assert result.model.network is result.teacher


def test_a_collapsed_student_is_not_exported():
    problem, config = (
        create_image_problem(),
        create_tiny_config(steps=80, augment="photos", backbone="cnn8", batch_size=16),
    )
    state = train_new_state(problem, config)
    assert safeguards.select_export_model(state, problem, config)[0] == "student"
    state.student.body[-1].bias.data[0] += 100
    assert safeguards.select_export_model(state, problem, config)[0] == "teacher"


def test_classes_that_differ_only_in_colour_survive_the_default_augmentation():
    def generate_lamps(seed):
        y = np.arange(60) % 2
        x = np.random.default_rng(seed).integers(60, size=(60, 16, 16, 3), dtype=np.uint8)
        x[np.arange(60), 4:12, 4:12, y] = 220
        return Domain(str(seed), x, y)

    result = must.fit(
        [generate_lamps(0), generate_lamps(1)],
        generate_lamps(2),
        backbone="cnn4",
        image_size=16,
        steps=40,
        batch_size=16,
    )
    assert result.metrics["settings"]["augment"] == "photos" and result.metrics["student"] > 0.95


@pytest.mark.parametrize("positives", [0.85, 0.95])
def test_label_shift_does_not_make_the_default_worse_than_source_only(positives):
    sources = [generate_blobs(str(seed), 300, seed) for seed in range(3)]
    target = generate_blobs("t", 600, 9, positives=positives)
    default, baseline, unguarded = (
        must.fit(sources, target, **FAST, **options).metrics
        for options in ({}, {"recipe": "source-only"}, {"rehearse": False})
    )
    assert not default["settings"]["domain_statistics"]
    assert default["student"] >= baseline["student"] - 0.01 > unguarded["student"]


def test_one_source_gives_source_only():
    default, baseline = (
        must.fit([generate_blobs("a", 200, 0)], generate_blobs("t", 200, 9), recipe=recipe, **FAST)
        for recipe in ("tuned", "source-only")
    )
    assert "two sources" in default.metrics["reasons"][0] and np.array_equal(default.predictions, baseline.predictions)


@pytest.mark.parametrize(
    "scores, expected",
    [
        ({}, "source-only"),
        ({"self-training (lambda = 0)": [0.79, 0.83], "coupling": [0.7, 0.95]}, "self-training (lambda = 0)"),
        ({"self-training (lambda = 0)": [0.79, 0.83], "coupling": [0.81, 0.85]}, "coupling"),
    ],
)
def test_a_riskier_strategy_needs_a_reliable_gain_and_the_reasons_say_so(monkeypatch, scores, expected):
    monkeypatch.setattr(
        safeguards, "score_folds", lambda folds, config, train_trial, name: np.array(scores.get(name, [0.8, 0.8]))
    )
    sources = [generate_blobs(str(seed), 50, seed) for seed in range(2)]
    reasons = must.fit(sources, generate_blobs("t", 500, 9), steps=40).metrics["reasons"]
    assert f"Chose {expected}." in reasons
    for decision, gain, required in re.findall(r"(\w+) \(gain (\S+), needs more than (\S+)\)", "\n".join(reasons)):
        assert (decision == "accepted") == (float(gain) > float(required))


@pytest.mark.parametrize("errors, expected", [([1.3, 1.4], "per-domain statistics"), ([1.7, 1.4], "source-only")])
def test_a_regression_on_pixels_selects_the_lowest_mean_error(monkeypatch, errors, expected):
    def score_folds(folds, config, train_trial, name):
        return np.array(errors if name == "per-domain statistics" else [1.0, 2.0])

    monkeypatch.setattr(safeguards, "score_folds", score_folds)
    images = np.random.default_rng(0).integers(256, size=(500, 8, 8, 3), dtype=np.uint8)
    *sources, target = (Domain(name, images, np.arange(500.0)) for name in "abt")
    result = must.fit(sources, target, task="regression", backbone="cnn4", image_size=8, steps=5, augment="photos")
    assert f"Chose {expected}." in result.metrics["reasons"]


def test_a_strategy_that_loses_a_class_on_the_target_is_not_used(monkeypatch):
    def drift_to_class_zero(teacher, student, batch, config):
        losses = must.must_losses(teacher, student, batch, config)
        return losses._replace(student=must.source_loss(student(batch.z), torch.zeros_like(batch.y)))

    monkeypatch.setattr(
        safeguards,
        "score_folds",
        lambda folds, config, train_trial, name: np.full(2, 0.9 if name == "coupling" else 0.8),
    )
    sources = [generate_blobs(str(seed), 200, seed) for seed in range(2)]
    metrics = must.fit(sources, generate_blobs("t", 200, 9), method=drift_to_class_zero, rehearse=True, **FAST).metrics
    assert "coupling predicts 1 for 0%" in metrics["reasons"][-2]
    assert metrics["shipped"] == "source-only" and metrics["student"] > 0.9


@pytest.mark.parametrize("coupling_score, expected_role", [(0.7, "teacher"), (0.9, "student")])
def test_a_self_trained_student_that_loses_a_class_is_neither_exported_nor_the_reference(
    monkeypatch, coupling_score, expected_role
):
    def drift_without_coupling(teacher, student, batch, config):
        losses = must.must_losses(teacher, student, batch, config)
        if config.lam > 0:
            return losses
        return losses._replace(student=must.source_loss(student(batch.z), torch.zeros_like(batch.y)))

    def score_folds(folds, config, train_trial, name):
        scores = {"self-training (lambda = 0)": 0.85, "coupling with per-domain statistics": coupling_score}
        return np.full(2, scores.get(name, 0.8))

    monkeypatch.setattr(safeguards, "score_folds", score_folds)
    sources = [generate_blobs(str(seed), 300, seed, positives=0.19) for seed in range(2)]
    target = generate_blobs("t", 600, 9, positives=0.19)
    metrics = must.fit(sources, target, method=drift_without_coupling, rehearse=True, **FAST).metrics
    assert metrics["shipped"] == expected_role and metrics["balanced_accuracy"] > 0.85


def test_centring_that_helps_the_sources_does_not_erase_the_targets_label_shift(monkeypatch):
    def favour_centring(folds, config, train_trial, name):
        return np.full(2, 0.9 if config.domain_statistics else 0.8)

    monkeypatch.setattr(safeguards, "score_folds", favour_centring)
    sources = [generate_blobs(str(seed), 300, seed) for seed in range(2)]
    metrics = must.fit(sources, generate_blobs("t", 600, 9, positives=0.85), **FAST).metrics
    assert "so it is not used" in metrics["reasons"][-2]
    assert metrics["shipped"] == "source-only" and metrics["student"] > 0.93
