"""From the command line to an ONNX file to predictions, for every kind of model."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from helpers import (
    FRAME_FLAGS,
    QUICK_FLAGS,
    ROOT,
    TABLE_FLAGS,
    assert_matches_run,
    create_frame,
    create_image_problem,
    create_review_frame,
    export_and_predict,
    generate_bars,
    generate_blobs,
    generate_table_rows,
    write_image_directories,
    write_table,
    write_transformer,
)
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import must
from must_da import export, features, results
from must_da.console import UserError
from must_da.data import Domain
from must_da.inference import create_session
from must_da.resnet import ResNet


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    problem, path = create_image_problem(), tmp_path_factory.mktemp("model") / "model.onnx"
    options = {"backbone": "cnn8", "image_size": 16, "steps": 60, "batch_size": 16, "recipe": "paper"}
    model = must.fit(problem.sources, problem.test, threshold=0.4, device="cpu", **options).model
    export.export(model, path)
    return model, path


@pytest.mark.parametrize("count, height, width", [(1, 16, 16), (7, 50, 9), (3, 5, 300)])
def test_onnx_equals_pytorch_at_any_size(image_model, count, height, width):
    model, path = image_model
    x = np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)
    actual = create_session(str(path), "cpu").run(["probabilities"], {"images": x})[0]
    np.testing.assert_allclose(actual, model(torch.from_numpy(x)).detach(), atol=1e-4)


def test_a_prediction_does_not_depend_on_its_batch(image_model):
    session, x = create_session(str(image_model[1]), "cpu"), generate_bars(9, 5)[0]
    alone = [session.run(None, {"images": image[None]})[0][0] for image in x]
    np.testing.assert_allclose(session.run(None, {"images": x})[0], alone, atol=1e-5)


def test_the_file_is_self_contained_with_batch_norm_folded_and_no_paths(image_model):
    path = image_model[1]
    proto = onnx.load(path)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["classes"]) == ["0", "1", "2"] and metadata["target"] == "blue"
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    assert b".py" not in path.read_bytes() and list(path.parent.iterdir()) == [path]


def test_fp16_is_smaller_and_close(image_model):
    assert export.export(image_model[0], "half.onnx", fp16=True) < 0.02
    assert Path("half.onnx").stat().st_size < 0.7 * image_model[1].stat().st_size


def test_nothing_is_written_if_onnx_disagrees(image_model, monkeypatch):
    monkeypatch.setattr(export, "convert_to_onnx", lambda model, fp16: onnx.load(image_model[1]))
    problem = create_image_problem()
    other = must.fit(problem.sources, problem.test, backbone="cnn4", image_size=16, steps=2, recipe="paper").model
    with pytest.raises(UserError, match="nothing was written"):
        export.export(other, "other.onnx")
    assert not Path("other.onnx").exists()


def test_predict_imports_no_torch_names_its_provider_and_skips_a_damaged_file(image_model):
    directory = write_image_directories("images", count=3) / "day"
    (directory / "broken.png").write_text("not an image")
    command = [sys.executable, "-X", "importtime", ROOT / "predict.py", image_model[1], directory]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stdout.splitlines()) == 4
    assert "broken.png" in done.stderr and "ExecutionProvider" in done.stderr and " torch\n" not in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_predict_on_cuda_fails_without_it(run_cli, image_model):
    assert "CUDA does not run" in run_cli("predict", image_model[1], ".", "--device", "cuda", fails=True)


def test_image_directories_train_export_and_predict(run_cli):
    directory = write_image_directories("images", size=24).resolve()
    run_cli("must", directory, "--target", "night", "--backbone", "cnn4", "--out", "run", *QUICK_FLAGS)
    rows = export_and_predict(run_cli, directory / "night")
    assert_matches_run(rows)
    accuracy = np.mean([Path(row["input"]).parent.name == row["prediction"] for row in rows])
    assert accuracy == pytest.approx(results.read_metrics(Path("run"))["student"])
    assert Image.open("run/report.png").width > 500 and "confident" in Path("run/log.csv").read_text()


def test_a_table_in_another_order_with_unseen_values(run_cli):
    rows = generate_table_rows()
    run_cli("must", write_table("t.csv", rows), *TABLE_FLAGS, "--out", "run", *QUICK_FLAGS)
    first = export_and_predict(run_cli, "t.csv")
    assert_matches_run(first)
    invalid_values = ["x", "inf", "never seen", "", ""]
    write_table("other.csv", [row[::-1] for row in (rows[0], invalid_values, rows[5])], ";")
    strange, known = csv.DictReader(io.StringIO(run_cli("predict", "run/student.onnx", "other.csv").out))
    assert known["confidence"] == first[4]["confidence"] and strange["prediction"] in ("no", "yes")
    write_table("lacking.csv", [row[2:] for row in rows])
    assert "'size'" in run_cli("predict", "run/student.onnx", "lacking.csv", fails=True)


def test_text_in_several_scripts_and_classes_that_look_like_formulas(run_cli):
    texts = {"=good()": ("очень хорошо", "很好很棒", "very good"), "-1": ("очень плохо", "很差很糟", "very bad")}
    rows = [["site", "note", "sick"]]
    rows += [[site, text, label] for site in ("a", "b", "NA") for label in texts for text in texts[label]]
    run_cli(
        "must",
        write_table("t.csv", rows),
        *TABLE_FLAGS,
        "--text-column",
        "note",
        "--out",
        "run",
        "--steps",
        150,
        "--backbone",
        "bag-of-words",
        "--no-rehearse",
    )
    assert [row["prediction"] for row in export_and_predict(run_cli, "t.csv")] == (["'=good()"] * 3 + ["-1"] * 3) * 3


def test_regression_from_a_table_of_images_predicts_in_the_labels_units(run_cli):
    paths = sorted(write_image_directories("images").rglob("*.png"))
    rows = [["camera", "path", "cars"]] + [[p.parts[1], str(p), str(1000 + 10 * len(p.parts[2]))] for p in paths]
    columns = ("--domain-column", "camera", "--label-column", "cars", "--image-column", "path", "--target", "night")
    size = ("--task", "regression", "--image-size", 16, "--backbone", "cnn4")
    run_cli("must", write_table("frames.csv", rows), *columns, *size, "--out", "run", *QUICK_FLAGS)
    answers = export_and_predict(run_cli, "frames.csv")
    assert_matches_run(answers)
    errors = [
        abs(float(a["prediction"]) - float(r[2])) for a, r in zip(answers, rows[1:], strict=True) if r[0] == "night"
    ]
    assert np.mean(errors) == pytest.approx(results.read_metrics(Path("run"))["student"], abs=0.01)
    assert np.mean(errors) < 20 and answers[0]["confidence"] == ""


def test_a_frozen_resnet_is_cached_by_content_and_exported_whole(run_cli, monkeypatch):
    torch.manual_seed(0)
    save_file(ResNet(18, 1000).state_dict(), "weights.safetensors")
    directory = write_image_directories("images", count=6, size=80)
    options = ("--backbone", "resnet18", "--weights", "weights.safetensors", "--image-size", 32, "--device", "cpu")
    run_cli("must", directory, "--target", "night", "--out", "run", *options, *QUICK_FLAGS)
    assert_matches_run(export_and_predict(run_cli, directory / "night"))

    monkeypatch.setattr(features, "convert_input", lambda x: pytest.fail("extracted again"))
    run_cli("must", directory.rename("moved"), "--target", "day", "--out", "second", *options, *QUICK_FLAGS)


def test_a_whole_resnet_can_be_trained(run_cli):
    save_file(ResNet(18, 1000).state_dict(), "weights.safetensors")
    options = ("--backbone", "resnet18", "--weights", "weights.safetensors", "--image-size", 32, "--freeze", "no")
    run_cli(
        "must",
        write_image_directories("images", 6),
        "--target",
        "night",
        "--out",
        "run",
        *options,
        *QUICK_FLAGS,
        "--steps",
        2,
    )
    assert isinstance(results.load_result("run").model.network.body, ResNet)


@pytest.mark.parametrize("module", [None, nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))])
def test_arrays_in_any_unit_export_from_python(module):
    unit = 1 if module else 1e-4
    *sources, target = (Domain(d.name, d.x * unit, d.y) for d in (generate_blobs(str(i), 100, i) for i in range(3)))
    result = must.fit(sources, target, module, steps=150, lr=0.02, rehearse=False, out="run")
    export.export(result.model if module else results.load_result("run").model, "model.onnx")
    actual = create_session("model.onnx", "cpu").run(None, {"features": target.x})[0]
    np.testing.assert_allclose(actual, result.predictions, atol=1e-4)
    assert result.metrics["student"] > 0.9


def test_a_fixed_size_graph_has_no_resize(image_model):
    export.export(image_model[0], "fixed.onnx", fixed_size=True)
    assert "Resize" not in {node.op_type for node in onnx.load("fixed.onnx").graph.node}
    x = generate_bars(3, 0)[0]
    actual = create_session("fixed.onnx", "cpu").run(None, {"images": x})[0]
    np.testing.assert_allclose(actual, image_model[0](torch.from_numpy(x)).detach(), atol=1e-4)


def test_a_table_model_takes_raw_columns_in_full_precision_under_fp16(run_cli):
    frame = create_frame(
        linear=np.resize(["Dark Red", "blue"], 300), values=pd.date_range("2024-01-01", periods=300, freq="5h")
    )
    frame["x"] += 1e9
    frame.to_csv("t.csv", index=False)
    run_cli("must", "t.csv", *FRAME_FLAGS, "--out", "run", *QUICK_FLAGS)
    run_cli("export", "run", "--fp16")
    target = frame[frame["site"] == "t"]
    inputs = {
        "x": target["x"].to_numpy(),
        "linear": target["linear"].str.upper().to_numpy(object),
        "values_": target["values"].to_numpy("datetime64[s]").astype(np.float64),
    }
    actual = create_session("run/student-fp16.onnx", "cpu").run(["probabilities"], inputs)[0]
    np.testing.assert_allclose(actual, must.load_result("run").predictions, atol=5e-3)


@pytest.mark.parametrize("ignored", [(), ("--ignore-columns", "x")])
def test_a_text_encoder_is_exported_with_its_tokenizer_and_the_other_columns(run_cli, ignored):
    frame = create_review_frame().assign(title=["delivery " * 200, ""] * 45)
    frame.to_csv("t.csv", index=False)
    options = ("--text-column", "note", "title", "--backbone", write_transformer("./bert", "bert"), *ignored)
    run_cli("must", "t.csv", *FRAME_FLAGS, *options, "--out", "run", *QUICK_FLAGS)
    assert_matches_run(export_and_predict(run_cli, "t.csv"))
    names = [model_input.name for model_input in create_session("run/student.onnx", "cpu").get_inputs()]
    assert names == ["input_ids", "attention_mask", "x"][: 2 if ignored else 3]


def test_an_image_encoder_is_exported_whole(run_cli):
    options = ("--backbone", write_transformer("./dino", "dinov2"), "--image-size", 28, "--out", "run")
    run_cli("must", write_image_directories("images", 6, size=80), "--target", "night", *options, *QUICK_FLAGS)
    shutil.rmtree("dino")
    assert_matches_run(export_and_predict(run_cli, "images/night"))
