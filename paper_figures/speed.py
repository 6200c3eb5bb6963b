"""The speed benchmark on a CPU: time to accuracy beside a peer, and each kind of data through each interface."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import must
from must_da import benchmarks, render
from must_da.config import Config, Options, format_flag
from must_da.console import UserError, logger
from must_da.data import Problem, compute_metric
from must_da.defaults import resolve_config
from must_da.export import export
from must_da.files import get_cache_directory, list_files
from must_da.inference import create_session
from must_da.models import MultiDomainNetwork, create_train_state, predict_outputs
from paper_figures import datasets, peer
from paper_figures.trials import ROOT, Record

CPU = torch.device("cpu")
PAPER_SVHN_ACCURACY = 0.86
STEP_COUNTS = (100, 200, 300, 400, 700, 1000)  # The learning rate decays to zero, so each is a separate run.
INPUT_COUNTS = {"small images": (12, 20_000), "photos": (12, 200), "table rows": (300, 1_000_000), "texts": (30, 600)}
DEFAULT_RUN_TARGETS = {"heart": "va", "air": "Dongsi", "pacs": "sketch", "reviews": "dvd"}
# A child process inherits the peak memory of its parent, so this small process starts each measured command.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

type Lines = Iterator[tuple[str, str]]  # What was measured, and the result.


def measure_seconds[T](function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    synchronize()
    start_time = time.perf_counter()
    result = function(*arguments)
    synchronize()
    return time.perf_counter() - start_time, result


def score_network(network: MultiDomainNetwork, problem: Problem) -> float:
    return compute_metric(predict_outputs(network, problem.test.x), problem.test.y) or 0.0


def measure_time_to_accuracy(problem: Problem, overrides: Options) -> Lines:
    for steps in STEP_COUNTS:
        config = resolve_config(problem, {"steps": steps} | overrides, CPU)
        seconds, state = measure_seconds(must.train_new_state, problem, config, CPU)
        accuracy = score_network(state.student, problem)
        yield f"SVHN, MUST, `--steps {steps}`", f"{accuracy:.1%} in {seconds:.1f} s"
        if accuracy >= PAPER_SVHN_ACCURACY or overrides:
            break
    for lr, weight in () if overrides else peer.SETTINGS:
        epochs = peer.train_dann(problem, Config.backbone, lr, weight)
        total_seconds = 0.0
        cells = []
        for _ in range(peer.EPOCHS):
            seconds, network = measure_seconds(next, epochs)
            total_seconds += seconds
            accuracy = score_network(network, problem)
            cells.append(f"{accuracy:.1%} in {total_seconds:.0f} s")
        yield f"SVHN, skada's DANN, learning rate {lr:g}, weight {weight:g}", "; ".join(cells)


def measure_step(problem: Problem) -> Lines:
    config = resolve_config(problem, {"steps": 1000, "warmup": 0.01}, CPU)
    steps = must.train(create_train_state(problem, config, CPU), problem, config)
    list(islice(steps, 20))
    seconds = measure_seconds(list, islice(steps, 40))[0] / 40
    with FlopCounterMode(display=False) as counter:
        next(steps)
    yield (
        f"a coupled step, {config.precision}",
        f"{1000 * seconds:.0f} ms, {counter.get_total_flops() / seconds / 1e9:.0f} GFLOP/s",
    )
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if config.precision == "bf16" else torch.float32)
    seconds = min(measure_seconds(torch.mm, matrix, matrix)[0] for _ in range(5))
    yield "a large matrix product", f"{2 * len(matrix) ** 3 / seconds / 1e9:.0f} GFLOP/s"


def measure_inference(problem: Problem, device: torch.device, batch_sizes: tuple[int, ...]) -> Lines:
    """Compare onnxruntime with eager PyTorch, from an array on the host to an array on the host."""
    model = must.run_training(problem, {"steps": 5, "recipe": "source-only"}, device).model
    with tempfile.TemporaryDirectory() as directory:
        export(model, Path(directory, "model.onnx"))
        session = create_session(str(Path(directory, "model.onnx")), device.type)
    functions: dict[str, Callable[[np.ndarray], object]] = {
        "onnxruntime": lambda x: session.run(None, {"images": x}),
        "eager PyTorch": lambda x: model(torch.from_numpy(x).to(device)).cpu(),
    }
    for batch_size in batch_sizes:
        x = np.ascontiguousarray(problem.test.x[:batch_size])
        cells = []
        for name, function in functions.items():
            with torch.inference_mode():
                times = [measure_seconds(function, x)[0] for _ in range(max(20, 500 // batch_size))]
            cells.append(f"{name} {1000 * np.median(times):.2f} ms")
        yield f"digits, inference at batch {batch_size:,}", "; ".join(cells)


def measure_command(directory: Path, script: str, *arguments: object) -> str:
    """Return a command's time from start to exit, and its peak memory."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, str(ROOT / script), *map(str, arguments)]
    seconds, peak_kilobytes = measure_seconds(
        lambda: subprocess.check_output(command, cwd=directory, stderr=subprocess.DEVNULL)
    )
    return f"{script} {seconds:.1f} s, {int(peak_kilobytes) / 1024:.0f} MB"


def write_inputs(kind: str, count: int, path: Path) -> tuple[list[str], Any]:
    """Generate a data set at `path`. Return its command-line options, and the same inputs as a Python object."""
    rng = np.random.default_rng(count)
    if kind in ("small images", "photos"):
        for index, patch in enumerate(render.sample_photo_patches(count, 256 if kind == "photos" else 32, rng)):
            image_path = path / "abc"[index % 3] / f"class{index // 3 % 2}" / f"{index}.jpg"
            image_path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(patch).save(image_path)
        return [], list(list_files(path))
    table = pd.DataFrame(rng.normal(size=(count, 8)).round(3)).add_prefix("x")
    table = table.assign(site=np.resize(list("abc"), count), label=table["x0"] + rng.normal(size=count) > 0)
    options = ["--domain-column", "site", "--label-column", "label"]
    if kind == "texts":
        words = ("delivery", "quality", "excellent", "broken", "return", "price", "would", "never", "again", "love")
        table["note"] = [" ".join(rng.choice(words, 60)) for _ in range(count)]
        options += ["--text-column", "note"]
    else:
        table["shop"] = np.char.add("shop", rng.integers(20, size=count).astype(str))
    table.to_csv(path, index=False)
    return options, table


@contextmanager
def create_empty_cache() -> Iterator[Path]:
    """Yield a temporary directory, which is also a MUST_CACHE with the pretrained weights and without features."""
    hub_directory = get_cache_directory().resolve() / "hub"
    hub_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, MUST_CACHE=name):
        Path(name, "hub").symlink_to(hub_directory)
        yield Path(name)


def measure_default_runs() -> Lines:
    """Time whole runs, including validation and the encoding of every photo and text."""
    data_directory = benchmarks.get_data_directory(Config()).resolve()
    with create_empty_cache() as directory:
        yield "the demo, with its two baselines", measure_command(directory, "must.py", "--device", "cpu")
        for name, target in DEFAULT_RUN_TARGETS.items():
            options = datasets.USER_DATA[name] | {"target": target, "device": "cpu"}
            arguments: list[object] = [data_directory / options.pop("data")]
            for option, value in options.items():
                arguments += [format_flag(option), *np.atleast_1d(value)]
            yield f"the default run on `{name}`", measure_command(directory, "must.py", *arguments)


def measure_interfaces(divisor: int) -> Lines:
    """Training takes 20 steps without validation, so the times show reading, encoding and writing."""
    for kind, counts in INPUT_COUNTS.items():
        for count in (counts[0], max(counts[0], counts[1] // divisor)):
            with create_empty_cache() as directory:
                options, inputs = write_inputs(kind, count, directory / "data")
                options += ["--target", "a", "--steps", "20", "--no-rehearse", "--device", "cpu", "--out", "run"]
                cells = [
                    measure_command(directory, "must.py", "data", *options),
                    measure_command(directory, "export.py", "run"),
                    measure_command(directory, "predict.py", "run/student.onnx", "data"),
                ]
                for cache_file in directory.glob("*.sqlite"):
                    cache_file.unlink()
                seconds = measure_seconds(must.load_result(directory / "run").predict, inputs)[0]
            yield f"{count:,} {kind}", "; ".join([*cells, f"`Result.predict` {seconds:.2f} s"])


def collect_lines(*parts: Lines) -> Record:
    lines = []
    for line in chain(*parts):
        logger.info(": ".join(line))
        lines.append(line)
    return {"threads": torch.get_num_threads(), "lines": lines}


def measure_cpu(overrides: Options) -> Record:
    if not overrides and not importlib.util.find_spec("skada"):
        raise UserError("the speed benchmark compares with skada; run pip install skada skorch")
    problem = benchmarks.load_problem(Config(target="svhn"))
    return collect_lines(
        measure_time_to_accuracy(problem, overrides),
        measure_step(problem),
        measure_inference(problem, CPU, batch_sizes=(1, 256)),
        measure_interfaces(divisor=100 if overrides else 1),
        iter(()) if overrides else measure_default_runs(),
    )


def measure_gpu_paths(problem: Problem, overrides: Options, device: torch.device) -> Lines:
    paths: dict[str, Options] = {
        "eager, fp32 (the default)": {},
        "eager, bf16": {"precision": "bf16"},
        "compiled, bf16": {"precision": "bf16", "compile": True},
    }
    for name, options in paths.items():
        options = {"steps": 1000} | options | overrides
        config = resolve_config(problem, options, device)
        state = create_train_state(problem, config, device)
        steps = must.train(state, problem, config)
        # The first coupled steps include compilation, so the time of a step is measured on the second half.
        first_half_seconds = measure_seconds(list, islice(steps, config.steps // 2))[0]
        second_half_seconds = measure_seconds(list, steps)[0]
        milliseconds = 1000 * second_half_seconds / (config.steps - config.steps // 2)
        total = f"{score_network(state.student, problem):.1%} in {first_half_seconds + second_half_seconds:.1f} s"
        yield f"SVHN, `--steps {config.steps}`, {name}", f"{total}; a coupled step takes {milliseconds:.1f} ms"


def measure_gpu(overrides: Options) -> Record:
    """Run the CUDA tests, then time SVHN training on each path, and inference if onnxruntime has CUDA."""
    from onnxruntime import get_available_providers

    device = must.select_device("cuda")
    if subprocess.run([sys.executable, "-m", "pytest", "-rs", ROOT / "tests" / "test_cuda.py"]).returncode:
        raise UserError("the CUDA tests failed; fix that before measuring")
    problem = benchmarks.load_problem(Config(target="svhn"))
    parts = [measure_gpu_paths(problem, overrides, device)]
    if "CUDAExecutionProvider" in get_available_providers():
        parts.append(measure_inference(problem, device, batch_sizes=(1, 4096)))
    return collect_lines(*parts)


def format_table(result: Record) -> str:
    header = f"| {result['hardware']}, torch {result['torch']} | Measured |\n| --- | --- |\n"
    return header + "".join(f"| {description} | {value} |\n" for description, value in result["lines"])
