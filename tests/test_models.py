"""Per-domain batch norm, the networks and the optimizers."""

import copy

import pytest
import torch
from helpers import create_image_problem, create_tiny_config, generate_bars
from hypothesis import given
from hypothesis import strategies as st

import must
from must_da.data import Domain
from must_da.models import TARGET, ClassAlignment, MultiDomainNetwork, convert_input, create_body
from must_da.muon import Muon


@given(st.sampled_from([0, 1, TARGET]))
def test_a_batch_touches_only_its_own_domains_statistics(domain):
    network = MultiDomainNetwork(create_body("cnn4", (16, 16, 3), 3), domain_count=3)
    before = copy.deepcopy(network)
    network(convert_input(torch.from_numpy(generate_bars(8, 0)[0])), domain)
    for old, new in zip(before.norms, network.norms, strict=True):
        changed = (old.means != new.means).any(dim=1) | (old.variances != new.variances).any(dim=1)
        assert changed.tolist() == [row == domain % 3 for row in range(3)]


def test_without_domain_statistics_the_target_uses_the_sources_input_statistics():
    network = MultiDomainNetwork(create_body("mlp4", (3,), 2), domain_count=1)
    network(torch.ones(8, 3).cumsum(0), TARGET)
    assert not network.norms[0].means.any()


def test_a_smaller_student():
    problem = create_image_problem()
    options = {"backbone": "cnn8", "student": "cnn4", "image_size": 16, "steps": 6, "recipe": "paper"}
    result = must.fit(problem.sources, Domain("t", problem.test.x), **options)
    teacher, exported = (sum(p.numel() for p in module.parameters()) for module in (result.teacher, result.model))
    assert exported < teacher / 2


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 4, 1, 1)])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_muon_takes_the_steps_of_pytorchs_on_the_filters_as_rows(shape, precision):
    def flatten_filters(filters):
        return filters.detach().permute(0, 2, 3, 1).flatten(1).clone()

    torch.manual_seed(0)
    filters = torch.nn.Parameter(torch.randn(shape))
    matrix, ours = flatten_filters(filters), Muon([filters], create_tiny_config(precision=precision))
    theirs = torch.optim.Muon([matrix], ours.defaults["lr"], ours.defaults["weight_decay"], momentum=0.9, ns_steps=3)
    for _ in range(3):
        filters.grad = torch.randn(shape)
        matrix.grad = flatten_filters(filters.grad)
        ours.step()
        theirs.step()
    torch.testing.assert_close(flatten_filters(filters), matrix, atol=5e-3, rtol=0)  # Weights move by about 0.05.


def test_class_alignment_corrects_a_drift_from_the_prior_and_nothing_else():
    logits = torch.tensor([[0.0, 1.0]] * 3 + [[1.0, 0.0]])
    for prior, expected_classes in (([0.25, 0.75], [1, 1, 1, 0]), ([0.75, 0.25], [0, 0, 0, 0])):
        alignment = ClassAlignment(2)
        alignment.prior[:] = torch.tensor(prior)
        for _ in range(200):
            aligned = alignment(logits)
        assert aligned.argmax(1).tolist() == expected_classes
