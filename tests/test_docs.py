"""Every Python block in the docs runs, and what the docs refer to exists."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    ROOT,
    create_frame,
    create_review_frame,
    generate_bars,
    has_same_weights,
    load_file,
    split_frame,
    write_transformer,
)
from PIL import Image

import must
from must_da import export, render

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))]
BLOCK_MARKERS = ("WebCamT", "load_result", "InferenceSession", "image.png", "datetime64", "Tokenizer", "entropy")


def get_block(marker):
    assert marker in BLOCK_MARKERS
    return next(block for block in BLOCKS if marker in block)


def run_block(code, variables=None):
    variables = {} if variables is None else variables
    exec(code, variables)
    return variables


def run_serving_blocks(marker):
    code = get_block("InferenceSession")
    if not torch.cuda.is_available():
        code = code.replace('provider = "CUDAExecutionProvider"', 'provider = "CPUExecutionProvider"')
    return run_block(get_block(marker), run_block(code))


def test_every_block_has_a_test():
    assert sorted(map(get_block, BLOCK_MARKERS)) == sorted(BLOCKS)


def test_the_exercise_at_weight_zero_is_plain_must(monkeypatch):
    monkeypatch.setattr(render, "DEMO_PRINTED_COUNT", 100)
    code = get_block("entropy").replace('"cnn16", steps=400', '"cnn4", steps=12, device="cpu"')
    weighted, unweighted = (run_block(code.replace("weight = 0.3", f"weight = {weight}")) for weight in (0.3, 0))
    problem = unweighted["problem"]
    plain = must.fit(problem.sources, problem.test, rehearse=False, backbone="cnn4", steps=12, device="cpu")
    assert has_same_weights(unweighted["result"].teacher.state_dict(), plain.teacher.state_dict())
    assert not has_same_weights(weighted["result"].teacher.state_dict(), plain.teacher.state_dict())


def test_the_python_example():
    variables = run_block(get_block("load_result"))
    assert (variables["result"].predict(variables["new"]) == variables["y"]).mean() > 0.9
    assert Path("student.onnx").exists()


def test_serving_images_with_onnxruntime_alone(capsys):
    stored = ROOT / "tests" / "stored" / "images"
    for name in ("student.onnx", "image.png"):
        shutil.copy(stored / name, name)
    run_serving_blocks("image.png")
    assert capsys.readouterr().out.split()[-1] == pd.read_csv(stored / "expected.csv")["prediction"][0]


def test_serving_a_table_with_onnxruntime_alone():
    frame = create_frame(colour=np.resize(["red", "blue"], 300), visit=pd.date_range("2024-01-01", periods=300))
    *sources, target = split_frame(frame.rename(columns={"x": "weight"}))
    result = must.fit(sources, target, recipe="source-only")
    export.export(result.model, "student.onnx")
    variables = run_serving_blocks("datetime64")
    rows = pd.DataFrame(variables["columns"]).assign(visit=["2024-03-04", "2024-12-24"])
    np.testing.assert_allclose(variables["probabilities"], result.predict_proba(rows), atol=1e-3)


@pytest.mark.parametrize("backbone", ["./bert", "bag-of-words"])
def test_serving_text_with_onnxruntime_alone(backbone):
    write_transformer("bert", "bert")
    *sources, target = split_frame(create_review_frame().drop(columns="x"))
    result = must.fit(sources, target, text_column="note", backbone=backbone, steps=30, recipe="source-only")
    export.export(result.model, "student.onnx")
    expected = result.predict_proba(["very good product", "bad product"])
    np.testing.assert_allclose(run_serving_blocks("Tokenizer")["probabilities"], expected, atol=1e-3)


def test_webcamt_becomes_a_table():
    for camera in ("410", "551"):
        sequence = Path("WebCamT", camera, f"{camera}-20160429-09")
        sequence.mkdir(parents=True)
        Image.new("L", (352, 240)).save(sequence.with_name(sequence.name + "_msk.png"))
        for index, image in enumerate(generate_bars(3, 0)[0]):
            annotation = f"<annotation>rain & fog{'<vehicle></vehicle>' * index}</annotation>"
            (sequence / f"{index:06}.xml").write_text(annotation)
            if index != 1:
                Image.fromarray(image).save(sequence / f"{index:06}.jpg")
    run_block(get_block("WebCamT"))
    columns = {"domain_column": "camera", "label_column": "cars", "image_column": "path"}
    problem = load_file("frames.csv", task="regression", target="410", **columns)
    assert problem.test.y.tolist() == problem.sources[0].y.tolist() == [0, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_headings_and_named_tests_exist(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked_path = page.parent / (path or page.name)
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked_path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").glob("*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []
