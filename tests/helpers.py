"""Generated data and small helpers that several test files share."""

import csv
import io
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import must
from must_da import user_data
from must_da.bag_of_words import create_vocabulary
from must_da.config import Config, DataKind
from must_da.data import Domain, Problem

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")


def generate_bars(count, seed, size=16, tint=(1, 1, 1)):
    """Class 0 is a horizontal bar, class 1 a vertical one and class 2 a cross."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = rng.uniform(0, 60, (count, size, size, 3))
    band = slice(3 * size // 8, 5 * size // 8)
    x[y != 1, band], x[y != 0, :, band] = 250, 250
    return (x * tint).astype(np.uint8), y


def create_image_problem(count=60):
    tints = {"red": (1, 0.7, 0.7), "green": (0.7, 1, 0.7), "blue": (0.7, 0.7, 1)}
    *sources, test = (Domain(name, *generate_bars(count, i, tint=tint)) for i, (name, tint) in enumerate(tints.items()))
    return Problem(DataKind.DIGITS, sources, Domain("blue", test.x), test, ["0", "1", "2"])


def create_tiny_config(**changes):
    base = {"backbone": "cnn4", "image_size": 16, "steps": 12, "batch_size": 8, "precision": "fp32", "threshold": 0.3}
    return Config(**base | changes)


def train_new_state(problem, config, device=CPU, **keywords):
    return must.train_new_state(problem, config, device, **keywords)


def has_same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def generate_blobs(name, count, seed, shift=0.0, positives=0.5):
    """Two classes, two standard deviations either side of `shift` along the first feature."""
    rng = np.random.default_rng(seed)
    y = (rng.random(count) < positives).astype(int)
    x = rng.normal(size=(count, 3))
    x[:, 0] += 4 * y - 2 + shift
    return Domain(name, x.astype(np.float32), y)


def create_frame(row_count=300, seed=0, **columns):
    """A table of the sites a, b and t, whose label is the sign of the column x plus noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(2)
    label = np.where(x + 0.3 * rng.normal(size=row_count) > 0, "yes", "no")
    return pd.DataFrame({"site": np.resize(list("abt"), row_count), "x": x, "label": label} | columns)


def split_frame(frame):
    return [Domain(site, part.drop(columns=["site", "label"]), part["label"]) for site, part in frame.groupby("site")]


def load_file(path, **options):
    defaults = {"domain_column": "site", "label_column": "label", "target": "t"}
    return user_data.load_problem(Config(data=str(path), **defaults | options))


def load_frame(frame, **options):
    frame.to_csv("t.csv", index=False)
    return load_file("t.csv", **options)


def get_column_types(problem):
    return {spec["name"]: spec["type"] for spec in problem.encoding["schema"]}


def write_transformer(directory, model_type):
    """Write a tiny encoder with random weights, under the parameter names of Hugging Face's files."""
    generator = torch.Generator().manual_seed(0)
    linear = {"attention.output.dense": (16, 16)}
    if model_type == "bert":
        linear |= {f"attention.self.{name}": (16, 16) for name in ("query", "key", "value")}
        linear |= {"intermediate.dense": (64, 16), "output.dense": (16, 64)}
        linear |= {"attention.output.LayerNorm": (16,), "output.LayerNorm": (16,)}
        shapes = {
            f"embeddings.{name}_embeddings.weight": (size, 16)
            for name, size in (("word", 64), ("position", 128), ("token_type", 2))
        }
        layers = {"embeddings.LayerNorm": (16,)}
    else:
        linear |= {f"attention.attention.{name}": (16, 16) for name in ("query", "key", "value")}
        linear |= {"mlp.fc1": (64, 16), "mlp.fc2": (16, 64), "norm1": (16,), "norm2": (16,)}
        shapes = {"embeddings.cls_token": (1, 1, 16), "embeddings.position_embeddings": (1, 10, 16)}
        shapes |= {f"encoder.layer.0.layer_scale{index}.lambda1": (16,) for index in (1, 2)}
        layers = {"embeddings.patch_embeddings.projection": (16, 3, 14, 14), "layernorm": (16,)}
    for name, shape in (layers | {f"encoder.layer.0.{name}": shape for name, shape in linear.items()}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {
        name: tensor + 1 if re.search(r"(?i)norm\d?\.weight", name) else tensor for name, tensor in weights.items()
    }

    directory = Path(directory)
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    settings = dict(
        model_type=model_type, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, layer_norm_eps=1e-6
    )
    settings |= dict(vocab_size=64, max_position_embeddings=128, patch_size=14)
    (directory / "config.json").write_text(json.dumps(settings))
    (directory / "tokenizer.json").write_text(create_vocabulary(["good", "bad", "very", "product", "delivery"] * 2)[0])
    return str(directory)


def create_review_frame(row_count=90, words=("bad", "good")):
    frame = create_frame(row_count)
    return frame.assign(
        note=[
            f"{'very ' * (index % 4)}{words[int(label == 'yes')]} product" for index, label in enumerate(frame["label"])
        ]
    )


def write_image_directories(root, count=12, size=16, suffix=".png"):
    for seed, domain in enumerate(("day", "dusk", "night")):
        for i, (image, label) in enumerate(zip(*generate_bars(count, seed, size), strict=True)):
            path = Path(root, domain, ("across", "down", "cross")[label], f"{i}{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return Path(root)


def generate_table_rows(count=150):
    rng = np.random.default_rng(0)
    rows = [["site", "size", "colour", "when", "sick"]]
    for i in range(count):
        sick = int(rng.random() < 0.5)
        size = "" if i % 17 == 0 else f"{rng.normal() + 4 * sick:.2f}"
        when = f"2024-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}"
        rows.append([("a", "b", "NA")[i % 3], size, rng.choice(["rouge", "café", "vert"]), when, ("no", "yes")[sick]])
    return rows


def write_table(path, rows, separator=",", encoding="utf-8"):
    Path(path).write_text("".join(separator.join(row) + "\n" for row in rows), encoding)
    return Path(path)


TABLE_FLAGS = ("--domain-column", "site", "--label-column", "sick", "--target", "NA")
FRAME_FLAGS = ("--domain-column", "site", "--label-column", "label", "--target", "t")
QUICK_FLAGS = ("--steps", 20, "--batch-size", 8, "--no-rehearse", "--precision", "fp32")


def export_and_predict(run_cli, *inputs, run="run"):
    run_cli("export", run)
    return list(csv.DictReader(io.StringIO(run_cli("predict", f"{run}/student.onnx", *inputs).out)))


def assert_matches_run(rows, run="run"):
    """Every target prediction that training wrote comes out of predict.py too."""
    by_name = {row["input"]: row for row in rows}
    written = list(csv.DictReader(io.StringIO(Path(run, "predictions.csv").read_text("utf-8"))))
    assert written
    for row in written:
        key = "confidence" if row["confidence"] else "prediction"
        assert float(by_name[row["input"]][key]) == pytest.approx(float(row[key]), abs=2e-3)
        assert not row["confidence"] or by_name[row["input"]]["prediction"] == row["prediction"]


def run_with_torchrun(script):
    """Run `script` in two processes that communicate over the loopback interface."""
    Path("job.py").write_text(textwrap.dedent(script))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    subprocess.run([sys.executable, *launcher, "job.py"], check=True, timeout=200, env=environment)
