"""These tests need a GPU. `python -m paper_figures gpu` runs them before its timings."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, create_image_problem, create_tiny_config
from onnxruntime import get_available_providers

import must
from must_da import export, results
from must_da.inference import create_session
from must_da.models import create_train_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
OPTIONS = {"backbone": "cnn16", "image_size": 16, "steps": 200, "augment": "photos", "rehearse": False}


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"precision": "bf16", "compile": True}])
def test_training_on_the_gpu_learns(options):
    problem = create_image_problem(300)
    result = must.fit(problem.sources, problem.test, device="cuda", **OPTIONS | options)
    assert result.metrics["device"] == "cuda" and result.metrics["student"] > 0.9


def test_no_step_synchronizes_with_the_gpu():
    problem = create_image_problem()
    config = create_tiny_config(warmup=0, steps=40)
    steps = must.train(create_train_state(problem, config, CUDA), problem, config)
    next(steps)  # This step copies the data.
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = list(itertools.islice(steps, 5))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len({step.teacher.item() for step in losses}) == 5


def test_a_run_from_the_cpu_resumes_on_the_gpu(run_cli):
    directory = Path(shutil.copytree(ROOT / "tests" / "stored" / "unfinished_images", "run"))
    run_cli("must", directory / "images", "--resume", "--out", directory, "--device", "cuda")
    metrics = results.read_metrics(directory)
    assert metrics["device"] == "cuda" and metrics["student"] > 0.6


@pytest.mark.skipif("CUDAExecutionProvider" not in get_available_providers(), reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("fp16", [False, True])
def test_inference_on_the_gpu(fp16):
    problem = create_image_problem()
    result = must.fit(problem.sources, problem.test, device="cuda", **OPTIONS)
    export.export(result.model, "model.onnx", fp16)
    actual = create_session("model.onnx", "cuda").run(None, {"images": problem.test.x})[0]
    np.testing.assert_allclose(actual, result.predictions, atol=0.03)  # TF32 is enabled by default.
