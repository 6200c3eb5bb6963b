"""The publishers' formats, in miniature, and downloads from a local server."""

import bz2
import gzip
import hashlib
import io
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CPU, QUICK_FLAGS, ROOT, run_with_torchrun, write_image_directories
from PIL import Image
from scipy.io import savemat

import must
from must_da import benchmarks, downloads, render, results
from must_da.config import Config
from must_da.downloads import RemoteFile

LABELS = np.arange(20) % 10


def generate_grey_digits(size):
    """Digit d is an even grey of 20·d, so that a mix-up of labels or of pixel scales shows."""
    return np.broadcast_to((20 * LABELS).astype(np.uint8)[:, None, None], (20, size, size))


@pytest.fixture
def data(monkeypatch):
    for name in benchmarks.DIGITS:
        Path("data", name).mkdir(parents=True)
    for split in ("train", "t10k"):
        Path(f"data/mnist/{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + generate_grey_digits(28).tobytes())
        )
        Path(f"data/mnist/{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(LABELS.tolist())))
    for name in ("usps.bz2", "usps.t.bz2"):
        lines = [f"{d + 1} " + " ".join(f"{i}:{20 * d / 127.5 - 1}" for i in range(1, 257)) for d in LABELS]
        Path("data/usps", name).write_bytes(bz2.compress("\n".join(lines).encode()))
    for split in ("train", "test"):
        x = generate_grey_digits(32).transpose(1, 2, 0)[:, :, None].repeat(3, axis=2)
        savemat(f"data/svhn/{split}_32x32.mat", {"X": x, "y": np.where(LABELS, LABELS, 10)[:, None]})
        Path(f"mnist_m/mnist_m_{split}").mkdir(parents=True)
        for i, image in enumerate(generate_grey_digits(32)):
            Image.fromarray(image).convert("RGB").save(f"mnist_m/mnist_m_{split}/{i}.png")
        Path(f"mnist_m/mnist_m_{split}_labels.txt").write_text("".join(f"{i}.png {d}\n" for i, d in enumerate(LABELS)))
    with tarfile.open("data/mnist_m/mnist_m.tar.gz", "w:gz") as archive:
        archive.add("mnist_m")
    monkeypatch.setattr(benchmarks, "DIGITS_SAMPLE_SIZE", 12)
    return Path("data")


@pytest.mark.parametrize("name", ["mnist", "mnist_m", "svhn", "usps"])
def test_digits_are_read_and_sampled_by_seed(data, name):
    train, test = benchmarks.load_digit_splits(name, data, seed=0)
    assert train.x.shape == (12, 32, 32, 3) and len(test) == 20
    assert all((d.x == 20 * d.y[:, None, None, None]).all() for d in (train, test))
    repeated, other = (benchmarks.load_digit_splits(name, data, seed)[0].y.tolist() for seed in (0, 1))
    assert train.y.tolist() == repeated != other


def test_rendered_digits_are_named_a_stand_in_until_synthdigits_is_there(run_cli, data):
    notes = run_cli(
        "must", "--target", "svhn", "--data-dir", data, "--backbone", "cnn4", "--out", "run", *QUICK_FLAGS
    ).err
    origins = {domain["name"]: domain["origin"] for domain in results.read_metrics(Path("run"))["domains"]}
    assert "stand-in" in notes and "stand-in" in origins["syn"] and set(origins) == set(benchmarks.DIGITS[:4])
    for split in ("train", "test"):
        (data / f"svhn/{split}_32x32.mat").rename(data / f"syn/synth_{split}_32x32.mat")
    assert "stand-in" not in benchmarks.load_digit_splits("syn", data, 0)[0].origin


def test_office_caltech_is_downloaded_and_unpacked(server, monkeypatch):
    write_image_directories("top").joinpath("night").rename("top/Caltech")
    with zipfile.ZipFile("served/office.zip", "w") as archive:
        for path in Path("top").rglob("*.png"):
            archive.write(path)
    Path("served/page").write_text("<html>Sign in</html>")
    monkeypatch.setattr(benchmarks, "OFFICE_ARCHIVE", RemoteFile((server.url + "page", server.url + "office.zip")))
    problem = benchmarks.load_problem(Config(target="caltech", data_dir="data"))
    assert len(problem.target) == 12 and len(problem.sources) == 2 and not problem.is_user_data


def test_a_hub_without_the_weights_gets_one_line(server):
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": "hub"}
    command = [sys.executable, ROOT / "must.py", write_image_directories("images", 3, size=80), "--target", "night"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "--backbone" in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.parametrize("protocol, adapted_on", [("transductive", 30), ("inductive", 20)])
def test_amazon_trains_and_serves(run_cli, protocol, adapted_on):
    Path("data/amazon").mkdir(parents=True)
    for name in benchmarks.AMAZON:
        for split, count in (("train", 20), ("test", 30)):
            lines = [f"{1 if i % 2 else -1} {i % 2}:2 {10 + i}:1 4999:1\n" for i in range(count)]
            Path(f"data/amazon/{name}_{split}.svmlight").write_text("".join(lines))
    run_cli(
        "must",
        "--target",
        "dvd",
        "--data-dir",
        "data",
        "--protocol",
        protocol,
        "--out",
        "run",
        *QUICK_FLAGS,
        "--steps",
        60,
    )
    metrics = results.read_metrics(Path("run"))
    assert metrics["protocol"] == protocol and metrics["domains"][-2]["size"] == adapted_on and metrics["student"] == 1
    if protocol == "inductive":
        run_cli("export", "run")
        printed = run_cli("predict", "run/student.onnx", "data/amazon/dvd_test.svmlight").out
        assert np.loadtxt(io.StringIO(printed), usecols=1, delimiter=",", skiprows=1).tolist() == [-1, 1] * 15


def test_domainnet_streams_from_its_lists_and_matches_classes_by_name(run_cli):
    classes = {"aircraft_carrier": 0, "syringe": 300, "t-shirt": 327}
    lacking = {("painting", "test"): "syringe", ("painting", "train"): "t-shirt"}  # As in the official lists.
    for domain in benchmarks.DOMAINNET:
        for i, split in enumerate(("train", "test")):
            entries = {
                f"{domain}/{c}/{domain}_{n + 1:03}_00000{i}.jpg": n
                for c, n in classes.items()
                if c != lacking.get((domain, split))
            }
            for entry, label in entries.items():
                Path("data/domainnet", entry).parent.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (40, 30), (label % 255, 0, 0)).save(Path("data/domainnet", entry))
            Path(f"data/domainnet/{domain}_{split}.txt").write_text("".join(f"{e} {n}\n" for e, n in entries.items()))
    problem = benchmarks.load_problem(Config(target="painting", data_dir="data"))
    assert problem.is_streamed and problem.classes == list(classes) and problem.test.y.tolist() == [0, 2]
    options = ("--backbone", "cnn4", "--image-size", 16, "--workers", 1, "--out", "run")
    run_cli("must", "--target", "painting", "--data-dir", "data", *options, *QUICK_FLAGS)
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 3


def test_the_demo_needs_no_download_and_ends_with_a_comparison(run_cli, monkeypatch):
    monkeypatch.setattr(render, "DEMO_PRINTED_COUNT", 50)
    lines = run_cli("must", "--steps", 4, "--backbone", "cnn4", "--device", "cpu").out.splitlines()
    header_index = [line.split() for line in lines].index(["source-only", "lambda", "=", "0", "MUST"])
    variants = ({"recipe": "source-only"}, {"lam": 0.0}, {})
    options = {"steps": 4, "backbone": "cnn4"}
    scores = [must.run_training(render.demo(), options | variant, CPU).metrics["student"] for variant in variants]
    assert lines[header_index + 1].split() == [f"{score:.1%}" for score in scores]


def list_served_files(data, name, base_urls):
    """Move a data set to the local server, and return its entry for REMOTE_FILES."""
    digests = {}
    for path in sorted((data / name).iterdir(), reverse=True):
        digests[path.name] = hashlib.md5(path.read_bytes()).hexdigest()
        path.rename(Path("served", path.name))
    return benchmarks.list_remote_files(name, base_urls, "md5", digests)


@pytest.mark.parametrize("failure", ["timeout", "503", "page"])
def test_a_digit_run_starts_from_the_second_url(run_cli, data, server, monkeypatch, failure):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.5)
    files = list_served_files(data, "svhn", [f"{server.url}{failure}/", server.url])
    monkeypatch.setitem(benchmarks.REMOTE_FILES, "svhn", files)
    options = ("--sources", "mnist", "--backbone", "cnn4", "--steps", 2, "--batch-size", 4)
    run_cli("must", "--target", "svhn", "--data-dir", data, "--out", "run", *options)
    assert results.read_metrics("run")["domains"][-1]["size"] == 20
    assert server.requests[:2] == [f"/{failure}/train_32x32.mat", "/train_32x32.mat"]


def test_mnist_m_falls_back_to_its_parquet_mirror(data, server, monkeypatch):
    images = [{"bytes": Path(f"mnist_m/mnist_m_test/{i}.png").read_bytes(), "path": None} for i in range(20)]
    pd.DataFrame({"image": images, "label": LABELS}).to_parquet("served/mirror.parquet")
    mirror = dict.fromkeys(benchmarks.MNIST_M_MIRROR, RemoteFile((server.url + "mirror.parquet",)))
    monkeypatch.setattr(benchmarks, "MNIST_M_MIRROR", mirror)
    monkeypatch.setitem(benchmarks.REMOTE_FILES, "mnist_m", list_served_files(data, "mnist_m", [server.url + "503/"]))
    test = benchmarks.load_digit_splits("mnist_m", data, seed=0)[1]
    assert (test.x == 20 * LABELS[:, None, None, None]).all() and test.y.tolist() == LABELS.tolist()
    server.requests.clear()
    benchmarks.load_digit_splits("mnist_m", data, seed=0)
    assert server.requests == []


def test_two_ranks_download_once_and_both_train(data, server):
    files = {name: list_served_files(data, name, [server.url]) for name in ("svhn", "mnist_m")}
    run_with_torchrun(f"""
        import os, pathlib, sys, must
        from must_da import benchmarks
        from must_da.downloads import RemoteFile
        benchmarks.REMOTE_FILES = {files!r}
        sys.argv = "must.py --target svhn --sources mnist_m --data-dir empty --out run --steps 4 --device cpu".split()
        must.main()
        pathlib.Path("finished" + os.environ["RANK"]).touch()
    """)
    assert sorted(server.requests) == ["/mnist_m.tar.gz", "/test_32x32.mat", "/train_32x32.mat"]
    assert results.read_metrics("run")["world_size"] == 2 and len(list(Path().glob("finished*"))) == 2
