"""The measurements for Figures 2, 3, 5 and 6. In each function, `overrides` replaces options for a quick run."""

import copy
from dataclasses import asdict, replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import nn

import must
from must_da import benchmarks
from must_da.config import Config, Options
from must_da.data import Problem, compute_metric, split_sources
from must_da.defaults import resolve_config
from must_da.models import (
    MultiDomainNetwork,
    convert_input,
    create_train_state,
    predict_outputs,
    recalibrate_batch_norm,
)
from must_da.monitor import score_on_target_sample
from paper_figures import toy_data
from paper_figures.trials import Record

SVHN_OPTIONS: Options = {"target": "svhn", "backbone": "cnn16", "steps": 1500}
INPUT_NOISE = 0.4
BOUNDARY_OPTIONS: Options = dict(
    backbone="mlp16",
    augment="none",
    optimizer="adamw",
    lr=0.01,
    steps=200,
    warmup=0.5,
    threshold=0.6,
    domain_statistics=False,
)
BOUNDARY_PANELS: dict[str, Options] = {
    "tuned loss, λ = 0": dict(lam=0.0),
    "tuned loss, λ = 1": dict(lam=1.0),
    "the paper's loss, λ = 0": dict(recipe="paper", lam=0.0),
    "the paper's loss, λ = 1": dict(recipe="paper", lam=1.0),
}


def compute_noisy_view_losses(teacher: nn.Module, student: nn.Module, batch: must.Batch, config: Config) -> must.Losses:
    """MUST with Gaussian noise as the strong view of 2D points."""
    if config.strong_views:
        batch = batch._replace(z_strong=batch.z + INPUT_NOISE * torch.randn_like(batch.z))
    return must.must_losses(teacher, student, batch, config)


def trace_boundary(network: MultiDomainNetwork, problem: Problem) -> Record:
    """Return the decision boundary, and its margin: the distance from it that 95% of the target exceeds."""
    from contourpy import contour_generator

    axis = np.linspace(-3.5, 3.5, 71)
    grid = np.stack(np.meshgrid(axis, axis), axis=2).reshape(-1, 2).astype(np.float32)
    probabilities = predict_outputs(network, grid, problem)[:, 1].reshape(len(axis), -1)
    lines = [np.asarray(line) for line in contour_generator(axis, axis, probabilities).lines(0.5)]
    distances = [np.linalg.norm(problem.target.x[:, None] - line, axis=2).min(axis=1) for line in lines]
    return {
        "accuracy": compute_metric(predict_outputs(network, problem.test.x, problem), problem.test.y),
        "margin": float(np.quantile(np.min(distances, axis=0), 0.05)) if lines else 0.0,
        "lines": [np.vstack([line[:-1:8], line[-1]]).round(2).tolist() for line in lines],
    }


def measure_boundaries(name: str, overrides: Options) -> Record:
    """Figures 2 and 5: the teacher's decision boundary for 20 initializations of a two-layer network."""
    device = torch.device("cpu")
    problem = toy_data.create_2d_problem(name)
    panels = []
    for title, panel_options in BOUNDARY_PANELS.items():
        options = BOUNDARY_OPTIONS | panel_options | overrides
        runs = []
        for seed in range(2 if overrides else 20):
            config = resolve_config(problem, options | {"seed": seed}, device)
            state = must.train_new_state(problem, config, device, method=compute_noisy_view_losses)
            runs.append({"seed": seed} | trace_boundary(state.teacher, problem))
        panels.append({"title": title, "options": options, "runs": runs})
    source, target = (domain.x[:200].round(2).tolist() for domain in (problem.sources[0], problem.target))
    return {"source": source, "target": target, "size": len(problem.target), "panels": panels}


def compute_flip_rates(network: MultiDomainNetwork, images: torch.Tensor, epsilons: list[float]) -> list[float]:
    """Return the fraction of predictions that one signed-gradient step of each size changes."""
    x = convert_input(images).requires_grad_()
    logits = network.eval()(x)
    labels = logits.argmax(dim=1)
    direction = torch.autograd.grad(must.source_loss(logits, labels), x)[0].sign()
    with torch.no_grad():
        perturbed_labels = [network(x + epsilon / 255 * direction).argmax(dim=1) for epsilon in epsilons]
    return [(perturbed != labels).float().mean().item() for perturbed in perturbed_labels]


def measure_adversarial_flips(overrides: Options) -> Record:
    """Figure 3, on digits."""
    device = must.select_device("auto")
    problem = benchmarks.load_problem(Config(**SVHN_OPTIONS))
    images = torch.from_numpy(problem.test.x[:1000]).to(device)
    epsilons = [0, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2]
    curves = {}
    for recipe in ("source-only", "paper", "tuned"):
        config = resolve_config(problem, SVHN_OPTIONS | overrides | {"recipe": recipe}, device)
        network = must.train_new_state(problem, config, device).get_final_network(config)
        curves[recipe] = {"flipped": compute_flip_rates(network, images, epsilons), "settings": asdict(config)}
    return {"epsilons": epsilons, "size": len(images), "curves": curves}


def measure_dynamics(overrides: Options) -> Record:
    """Figure 6: the paper's recipe with and without the warm-up. Reverse validation uses short tuned runs."""
    device = must.select_device("auto")
    problem, validation = split_sources(benchmarks.load_problem(Config(**SVHN_OPTIONS)), seed=0)
    score_reverse = partial(
        must.score_reverse_validation,
        problem=problem,
        config=resolve_config(problem, SVHN_OPTIONS | {"steps": 200} | overrides, device),
        train_trial=partial(must.train_new_state, device=device),
        validation=validation.select_rows(np.arange(0, len(validation), 6)),
    )
    runs = {}
    for title, options in (("with the warm-up", {}), ("as printed (--warmup 0)", {"warmup": 0.0})):
        config = resolve_config(problem, SVHN_OPTIONS | overrides | options | {"recipe": "paper"}, device)
        state = create_train_state(problem, config, device)
        losses = (torch.stack(step_losses).detach() for step_losses in must.train(state, problem, config))
        log = []
        for index, interval in enumerate(batched(losses, max(1, config.steps // 20), strict=False), start=1):
            mean_losses = torch.stack(interval).mean(dim=0).tolist()
            row = dict(zip(("teacher_loss", "student_loss", "confident"), mean_losses, strict=True))
            row["step"] = state.step
            row["teacher_score"] = score_on_target_sample(state.teacher, problem)
            row["student_score"] = score_on_target_sample(state.student, problem)
            if index % 4 == 0:
                snapshot = replace(state, student=copy.deepcopy(state.student))
                recalibrate_batch_norm(snapshot.student, problem)
                row["reverse"] = score_reverse(snapshot)
            log.append(row)
        runs[title] = {"log": log, "settings": asdict(config)}
    return {"source_sizes": [len(source) for source in problem.sources], "runs": runs}
