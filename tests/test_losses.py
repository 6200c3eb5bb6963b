"""The equations: each against an independent NumPy version, and what each gradient may touch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, create_image_problem, create_tiny_config
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import must
from must_da.config import RECIPES
from must_da.models import TARGET, create_train_state

logits = arrays(np.float64, (6, 4), elements=st.floats(-8, 8))
labels = arrays(np.int64, 6, elements=st.integers(0, 3))
masks = arrays(np.float64, 6, elements=st.sampled_from([0.0, 1.0]))
seeds = st.integers(0, 2**31)
lambdas = st.floats(0.1, 4)
thresholds = st.floats(0, 0.4)
RECIPES_UNDER_TEST = pytest.mark.parametrize("recipe", ["paper", "tuned"])


def compute_softmax(a):
    return np.exp(a) / np.exp(a).sum(axis=1, keepdims=True)


@given(logits, labels)
def test_source_loss_is_cross_entropy(output, y):
    expected = -np.log(compute_softmax(output)[np.arange(6), y]).mean()
    assert must.source_loss(torch.tensor(output), torch.tensor(y)).item() == pytest.approx(expected)


@given(logits, logits, masks)
def test_student_loss_is_masked_l2_on_probabilities(student, teacher, mask):
    expected = sum(
        m * ((p - q) ** 2).sum()
        for m, p, q in zip(mask, compute_softmax(student), compute_softmax(teacher), strict=True)
    )
    assert must.student_loss(*map(torch.tensor, (student, teacher, mask))).item() == pytest.approx(expected / 6)


@given(logits, logits, st.floats(0.3, 0.99))
def test_pseudo_label_loss_is_cross_entropy_above_the_threshold(output, teacher, threshold):
    label, mask = must.pseudo_labels(torch.tensor(teacher), create_tiny_config(threshold=threshold, temperature=0.5))
    is_confident = compute_softmax(teacher).max(axis=1) >= threshold
    expected = -(compute_softmax(2 * teacher) * np.log(compute_softmax(output)))[is_confident].sum() / 6
    assert must.pseudo_label_loss(torch.tensor(output), label, mask).item() == pytest.approx(expected)


def test_regression_uses_absolute_and_squared_error_and_no_mask():
    student, teacher = torch.tensor([[1.0], [4.0]]), torch.tensor([[2.0], [1.0]])
    label, mask = must.pseudo_labels(teacher, create_tiny_config(threshold=0.99))
    assert mask.tolist() == [1, 1]
    assert must.source_loss(student, label).item() == 2
    assert must.student_loss(student, teacher, mask).item() == 5


@given(logits, logits, labels, masks)
def test_masked_samples_give_no_gradient(student, teacher, label, mask):
    student, teacher = (torch.tensor(a, requires_grad=True) for a in (student, teacher))
    mask = torch.tensor(mask)
    (must.student_loss(student, teacher, mask) + must.pseudo_label_loss(student, torch.tensor(label), mask)).backward()
    assert not student.grad[mask == 0].any() and not teacher.grad[mask == 0].any()
    assert student.grad[mask == 1].abs().sum(dim=1).all()


def create_step(recipe, seed, **changes):
    """Return random weights, a random augmented batch, and their config."""
    config = create_tiny_config(**RECIPES[recipe] | {"warmup": 0, "seed": seed} | changes)
    problem = create_image_problem()
    state = create_train_state(problem, config, CPU)
    return state, must.create_views(next(must.batches(problem, config, CPU)), config), config


def compute_gradient(loss, network):
    parts = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def compute_teacher_gradient(state, batch, config, lam):
    state = copy.deepcopy(state)  # A pass moves the running statistics.
    losses = must.must_losses(state.teacher, state.student, batch, replace(config, lam=lam))
    return compute_gradient(losses.teacher, state.teacher)


@RECIPES_UNDER_TEST
@given(seeds, lambdas, thresholds)
def test_each_loss_moves_only_its_own_network(recipe, seed, lam, threshold):
    state, batch, config = create_step(recipe, seed, lam=lam, threshold=threshold)
    losses = must.must_losses(state.teacher, state.student, batch, config)
    assume(losses.confident > 0)
    assert (
        compute_gradient(losses.student, state.student).any()
        and not compute_gradient(losses.student, state.teacher).any()
    )
    assert (
        compute_gradient(losses.teacher, state.teacher).any()
        and not compute_gradient(losses.teacher, state.student).any()
    )


def compute_reference_student_loss(state, batch, config):
    """Eq. 2 as one expression of both networks, without must.py's functions."""
    networks = (state.teacher, state.student)
    f_theta, f_phi = (network(batch.z_strong, TARGET) for network in networks)
    if config.pseudo_label == 0:
        mask = f_theta.softmax(1).amax(1) >= config.threshold
        return (mask * ((f_theta.softmax(1) - f_phi.softmax(1)) ** 2).sum(1)).mean()
    loss = 0
    for output, other in zip((f_phi, f_theta), networks, strict=True):
        clean = other(batch.z, TARGET, use_running_stats=True).detach()
        mask = clean.softmax(1).amax(1) >= config.threshold
        loss = loss - (mask * ((clean / config.temperature).softmax(1) * output.log_softmax(1)).sum(1)).mean()
    return config.pseudo_label * loss


@RECIPES_UNDER_TEST
@given(seeds, lambdas, thresholds)
def test_the_gradients_are_those_of_equations_2_and_3(recipe, seed, lam, threshold):
    """θ gets ∇L_source + λ · ∇L_student, and φ gets ∇L_student."""
    state, batch, config = create_step(recipe, seed, lam=lam, threshold=threshold)
    reference = copy.deepcopy(state)
    l_student = compute_reference_student_loss(reference, batch, config)
    l_source = F.cross_entropy(reference.teacher(batch.x, batch.source), batch.y)
    coupling = compute_gradient(l_student, reference.teacher)
    assume(coupling.abs().max() > 1e-3)

    losses = must.must_losses(state.teacher, state.student, batch, config)
    expected = [
        compute_gradient(l_source, reference.teacher) + lam * coupling,
        compute_gradient(l_student, reference.student),
    ]
    actual = [compute_gradient(losses.teacher, state.teacher), compute_gradient(losses.student, state.student)]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@RECIPES_UNDER_TEST
@given(seeds, lambdas, st.floats(0, 0.33))
def test_only_lambda_lets_the_student_and_the_target_reach_the_teacher(recipe, seed, lam, threshold):
    state, batch, config = create_step(recipe, seed, threshold=threshold)
    other_state = copy.deepcopy(state)
    other_state.student.body[-1].bias.data[0] += 3
    other_batch = batch._replace(z=batch.z.flip(2), z_strong=batch.z_strong.flip(2))
    uncoupled, coupled = (compute_teacher_gradient(state, batch, config, value) for value in (0, lam))
    for changed in ((other_state, batch), (state, other_batch)):
        assert torch.equal(compute_teacher_gradient(*changed, config, 0), uncoupled)
        assert not torch.allclose(compute_teacher_gradient(*changed, config, lam), coupled)


@RECIPES_UNDER_TEST
def test_an_empty_mask_gives_zero_and_not_nan(recipe):
    state, batch, config = create_step(recipe, seed=0, threshold=1.0)
    losses = must.must_losses(state.teacher, state.student, batch, config)
    assert losses.confident == 0 and losses.student == 0
    assert not compute_gradient(losses.student, state.student).any()


@given(arrays(np.float64, (8, 3), elements=st.floats(-3, 3)), st.floats(0.1, 4), st.integers(0, 99))
def test_lemma_4_1_bounds_the_pull_by_the_margin(z, scale, seed):
    """|∇θ L_student| ≤ 2·E|f_θ − f_φ|·A·exp(−ρ), for a teacher f_θ = σ(θ·z), whose ∂g/∂θ is z."""
    rng, z = torch.Generator().manual_seed(seed), torch.tensor(z)
    theta = (scale * torch.randn(3, generator=rng, dtype=torch.float64)).requires_grad_()
    g, h = z @ theta, torch.randn(8, generator=rng, dtype=torch.float64)
    teacher, student = (torch.stack([a, torch.zeros_like(a)], dim=1) for a in (g, h))
    loss = must.student_loss(student, teacher, torch.ones(8)) / 2  # Two classes count the one difference twice.
    bound = 2 * (g.sigmoid() - h.sigmoid()).abs().mean() * z.norm(dim=1).max() * (-g.abs().min()).exp()
    assert torch.autograd.grad(loss, theta)[0].norm() <= bound + 1e-12
