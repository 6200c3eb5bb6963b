"""Files that earlier releases wrote open, resume and predict as before."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, assert_matches_run, export_and_predict

from must_da import results, runs
from must_da.config import Config

STORED = ROOT / "tests" / "stored"


def parse_predictions(text):
    return pd.read_csv(io.StringIO(text)).drop(columns="input")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORED.glob("*/expected.csv")))
def test_a_finished_run_exports_and_predicts_as_before(run_cli, name):
    directory = Path(shutil.copytree(STORED / name, name))
    inputs = next(path for path in directory.iterdir() if path.name in ("rows.csv", "image.png"))
    expected = parse_predictions((directory / "expected.csv").read_text())
    run_cli("export", directory, "--out", "again.onnx")
    for model in (directory / "student.onnx", "again.onnx"):
        actual = parse_predictions(run_cli("predict", model, inputs).out)
        pd.testing.assert_frame_equal(actual, expected, atol=2e-4)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("unfinished_*")))
def test_an_unfinished_run_resumes_and_exports(run_cli, name):
    directory = Path(shutil.copytree(STORED / name, name))
    data = next(path for path in directory.iterdir() if path.name in ("rows.csv", "images"))
    stored_log = runs.read_checkpoint(directory)["log"]
    is_format_1 = runs.read_checkpoint(directory)["format"] == 1
    log = run_cli("must", data, "--resume", "--out", directory, "--device", "cpu").err
    assert "at step 30" in log and ("continues with the current loss" in log) == is_format_1
    assert "already finished" in run_cli("must", data, "--resume", "--out", directory).out
    checkpoint = runs.read_checkpoint(directory)
    assert checkpoint["step"] == 60 and checkpoint["log"][:30] == stored_log
    assert results.read_metrics(directory)["student"] > 0.6
    assert_matches_run(export_and_predict(run_cli, data, run=directory), directory)


def test_a_format_1_run_keeps_the_protocol_that_was_its_default():
    directory = shutil.copytree(STORED / "unfinished_images", "run")
    with runs.open_run_directory({"out": directory, "resume": True}) as (options, _):
        assert Config(**options).protocol == "transductive" != Config().protocol
