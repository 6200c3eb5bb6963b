"""The loop, per-domain batch norm, and the fast paths."""

import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    TABLE_FLAGS,
    create_image_problem,
    create_tiny_config,
    generate_blobs,
    generate_table_rows,
    has_same_weights,
    run_with_torchrun,
    train_new_state,
    write_table,
)
from torch import nn

import must
from must_da import results
from must_da.config import RECIPES
from must_da.data import Domain, compute_metric
from must_da.defaults import resolve_config
from must_da.models import create_train_state, predict_outputs


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns(recipe):
    problem = create_image_problem()
    config = create_tiny_config(steps=150, batch_size=16, backbone="cnn8", augment="photos", **RECIPES[recipe])
    state = train_new_state(problem, config)
    network = state.student if config.coupled_steps else state.teacher
    assert compute_metric(predict_outputs(network, problem.test.x, problem), problem.test.y) > 0.9


@pytest.mark.parametrize(
    "options, expected",
    [({"steps": 200}, 160), ({"steps": 400}, 250), ({"steps": 2000}, 500), ({"steps": 200, "warmup": 0.1}, 20)],
)
def test_a_short_cnn_run_has_a_longer_default_warm_up(options, expected):
    assert resolve_config(create_image_problem(), options, torch.device("cpu")).warmup_steps == expected


def test_a_seed_repeats_a_run():
    first, repeated, other = (
        train_new_state(create_image_problem(), create_tiny_config(seed=seed)).student.state_dict()
        for seed in (1, 1, 2)
    )
    assert has_same_weights(first, repeated) and not has_same_weights(first, other)


def test_true_shuffled_and_absent_target_labels_give_identical_weights():
    sources, target = (
        [generate_blobs("a", 80, 0), generate_blobs("b", 80, 1, shift=3), generate_blobs("c", 80, 2, shift=-3)],
        generate_blobs("t", 80, 3, 2),
    )
    results = [
        must.fit(sources, replace(target, y=y), steps=100, batch_size=8, out=f"run{i}")
        for i, y in enumerate((target.y, target.y[::-1], None))
    ]
    assert all(has_same_weights(r.model.state_dict(), results[0].model.state_dict()) for r in results)
    assert results[0].metrics["student"] > results[1].metrics["student"] and results[2].metrics["student"] is None


def test_evaluating_changes_nothing():
    problem, config = create_image_problem(), create_tiny_config()
    state = create_train_state(problem, config, CPU)
    for _ in must.train(state, problem, config):
        predict_outputs(state.teacher, problem.test.x, problem), predict_outputs(state.student, problem.test.x, problem)
    assert has_same_weights(state.student.state_dict(), train_new_state(problem, config).student.state_dict())


def test_the_student_starts_as_a_copy_of_the_teacher_after_the_warm_up_only():
    problem, config = create_image_problem(), create_tiny_config(warmup=0.5)
    state = create_train_state(problem, config, CPU)
    steps = must.train(state, problem, config)
    steps_with_equal_weights = [
        state.step for _ in steps if has_same_weights(state.teacher.state_dict(), state.student.state_dict())
    ]
    assert steps_with_equal_weights == [6]


def test_any_module_with_batch_norm_can_be_the_network_and_is_left_unchanged():
    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    before = copy.deepcopy(module.state_dict())
    result = must.fit(
        [generate_blobs("a", 200, 0)], generate_blobs("t", 200, 1, shift=3), module, steps=150, rehearse=False
    )
    assert result.metrics["student"] > 0.9 and has_same_weights(before, module.state_dict())


def test_hundreds_of_domains_smaller_than_a_batch():
    result = must.fit(
        [generate_blobs(str(i), 1 + i % 5, i) for i in range(300)], generate_blobs("t", 50, 999), steps=60
    )
    assert result.metrics["student"] > 0.85


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_the_step_runs_on_the_meta_device_so_it_never_reads_a_value_back(recipe):
    problem, config = create_image_problem(), create_tiny_config(**RECIPES[recipe])
    state = create_train_state(problem, config, torch.device("meta"))
    assert [losses.teacher.device.type for losses in must.train(state, problem, config)] == ["meta"] * config.steps


def test_the_losses_compile_without_graph_breaks_and_once_for_all_sources():
    problem, config = create_image_problem(), create_tiny_config(warmup=0)
    state, graphs = create_train_state(problem, config, CPU), []
    reference = copy.deepcopy(state)

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(must.must_losses, fullgraph=True, backend=record_graph)
    for batch in must.batches(problem, config, CPU):
        expected = must.must_losses(reference.teacher, reference.student, batch, config)
        torch.testing.assert_close(tuple(compiled(state.teacher, state.student, batch, config)), tuple(expected))
    assert len(graphs) <= len(problem.sources)
    torch.testing.assert_close(state.teacher.state_dict(), reference.teacher.state_dict())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error_and_auto_says_what_it_chose(run_cli, capsys):
    assert "--device cuda" in run_cli("must", "--device", "cuda", fails=True)
    assert must.select_device("auto") == CPU and "cpu" in capsys.readouterr().err


TWO_PROCESSES = """
import os, torch, must
from helpers import create_image_problem, generate_blobs
problem, seen = create_image_problem(), []
def record_batch(teacher, student, batch, config):
    seen.append(batch.z)
    return must.must_losses(teacher, student, batch, config)
result = must.fit(problem.sources, problem.test, method=record_batch, out="run", **OPTIONS)
torch.save([result.teacher.state_dict(), result.student.state_dict(), seen[0]], os.environ["RANK"] + ".pt")
module = torch.nn.Sequential(torch.nn.Linear(3, 2))
module.unused = torch.nn.Parameter(torch.zeros(1))
must.fit([generate_blobs("a", 20, 0)], generate_blobs("t", 20, 1), module, steps=8, rehearse=False, device="cpu")
torch.distributed.destroy_process_group()
"""


def test_two_processes_draw_different_batches_and_end_identical():
    options = {"backbone": "cnn8", "image_size": 16, "steps": 100, "batch_size": 16, "augment": "photos"}
    options |= {"rehearse": False, "device": "cpu", "precision": "fp32"}
    run_with_torchrun(TWO_PROCESSES.replace("OPTIONS", repr(options)))

    first, second = torch.load("0.pt"), torch.load("1.pt")
    assert has_same_weights(first[0], second[0]) and has_same_weights(first[1], second[1])
    assert not torch.equal(first[2], second[2])
    metrics, problem = json.loads(Path("run/metrics.json").read_text()), create_image_problem()
    assert metrics["world_size"] == 2
    assert np.isclose(
        metrics["student"], must.fit(problem.sources, problem.test, **options).metrics["student"], atol=0.05
    )


def test_integer_labels_are_their_own_columns():
    x, y = np.eye(12, dtype=np.float32).repeat(5, axis=0), np.arange(12).repeat(5)
    result = must.fit([Domain("a", x, y)], Domain("t", x), out=Path("run"), seed=np.int64(1))
    assert (
        np.array_equal(result.predictions.argmax(1), y) and results.load_result("run").model.card["classes"][-1] == "11"
    )


@pytest.mark.parametrize("how", ["reverse", "student"])
def test_select_tries_the_papers_grid_and_trains_the_winner(run_cli, how):
    options = ("--steps", 20, "--batch-size", 8, "--no-rehearse", "--select", how, "--out", "run")
    printed = run_cli("must", write_table("t.csv", generate_table_rows()), *TABLE_FLAGS, *options).out
    table = np.loadtxt("run/selection.csv", delimiter=",", skiprows=1)
    assert table[:, :2].tolist() == [list(state) for state in itertools.product((0.25, 0.5, 1), (0.6, 0.9))]
    settings = results.read_metrics(Path("run"))["settings"]
    assert [settings["lam"], settings["threshold"]] == table[table[:, 2].argmax(), :2].tolist()
    assert f"{table[:, 2].max():.4f}" in printed


def test_the_student_on_sources_score_separates_trained_from_untrained_and_changes_nothing():
    problem = create_image_problem()
    config = create_tiny_config(steps=80, backbone="cnn8", batch_size=16, augment="photos")
    state = train_new_state(problem, config)
    before = copy.deepcopy(state.student.state_dict())
    assert must.score_student_on_sources(state, problem) > 0.9
    assert must.score_student_on_sources(create_train_state(problem, config, CPU), problem) < 0.7
    assert has_same_weights(before, state.student.state_dict())


def test_a_gpu_without_kernels_gets_one_line_and_auto_uses_the_cpu(monkeypatch, capsys):
    def raise_no_kernel(*arguments, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nA second line")

    replacements = {"is_available": True, "current_device": 0, "set_device": None, "get_device_name": "GTX 1080"}
    for name, value in replacements.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, value=value: value)
    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    assert must.select_device("auto") == CPU
    assert capsys.readouterr().err.splitlines() == [
        "PyTorch cannot use the GTX 1080: CUDA error: no kernel image is available for execution on the device",
        "Device: cpu",
    ]
