"""The Python interface: the inputs of `fit`, and the Result's predictions now and after load_result."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    create_frame,
    create_review_frame,
    generate_blobs,
    split_frame,
    write_image_directories,
    write_transformer,
)
from torch import nn

import must
from must_da import export
from must_da.console import UserError
from must_da.data import Domain, read_image
from must_da.inference import create_session


def assert_predicts_raw_inputs(result, x, **keywords):
    for current in (result, must.load_result("run", **keywords)):
        np.testing.assert_allclose(current.predict_proba(x), result.predictions, atol=1e-5)
        np.testing.assert_array_equal(current.predictions, result.predictions)


def test_data_frames_are_matched_by_column_name(capsys):
    frame = create_frame(
        colour=np.resize(["red", "blue", None, "red"], 300), noise=np.random.default_rng(1).random(300)
    )
    frame.loc[::20, "noise"] = np.nan
    *sources, target = split_frame(frame)
    target = replace(target, x=target.x.iloc[:, ::-1])
    result = must.fit(sources, target, out="run")
    assert (result.predict(target.x) == target.y).mean() == result.metrics["student"] > 0.85
    assert "Chose " in capsys.readouterr().err
    assert_predicts_raw_inputs(result, target.x.rename(columns=str.upper))


def test_lists_of_texts():
    *sources, target = (replace(domain, x=list(domain.x["note"])) for domain in split_frame(create_review_frame()))
    result = must.fit(
        sources, target, backbone=write_transformer("./bert", "bert"), steps=100, rehearse=False, out="run"
    )
    assert result.predict(["very good product", "bad product"]).tolist() == ["yes", "no"]
    assert_predicts_raw_inputs(result, target.x)


def test_image_paths_uint8_arrays_and_float_tensors_train_the_same_model():
    paths = [sorted(directory.rglob("*.png")) for directory in sorted(write_image_directories("images").iterdir())]
    arrays = [np.stack([read_image(path, 16) for path in group]) for group in paths]
    tensors = [torch.from_numpy(array).permute(0, 3, 1, 2) / 255 for array in arrays]
    predictions = []
    for inputs in (arrays, tensors, paths):
        *sources, target = (Domain(str(i), x, [path.parent.name for path in paths[i]]) for i, x in enumerate(inputs))
        result = must.fit(sources, target, backbone="cnn4", image_size=16, steps=5, rehearse=False, device="cpu")
        predictions += [result.predictions, result.predict_proba(target.x)]
    np.testing.assert_allclose(predictions, [predictions[0]] * 6, atol=1e-6)


def test_an_offset_as_large_as_unix_seconds_changes_nothing():
    domains = [generate_blobs(str(seed), 200, seed) for seed in range(3)]
    *sources, target = (replace(domain, x=domain.x.astype(np.float64) + 1.7e9) for domain in domains)
    result = must.fit(sources, target, steps=100, recipe="source-only", out="run")
    expected = must.fit(domains[:2], domains[2], steps=100, recipe="source-only").predictions
    np.testing.assert_allclose(result.predictions, expected, atol=1e-3)
    assert result.predict(target.x).dtype.kind == "i"
    assert_predicts_raw_inputs(result, target.x)
    export.export(result.model, "model.onnx")
    np.testing.assert_allclose(
        create_session("model.onnx", "cpu").run(None, {"features": target.x})[0], expected, atol=1e-3
    )


class Classifier(nn.Module):
    def __init__(self, norm_class=nn.BatchNorm1d):
        super().__init__()
        self.norm = norm_class(3)
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        return self.linear(self.norm(x))


def test_a_module_comes_back_in_its_own_class_with_the_targets_statistics():
    target = generate_blobs("t", 200, 1, shift=3)
    result = must.fit(
        [generate_blobs("a", 200, 0)], target, Classifier(), steps=100, lr=0.03, rehearse=False, out="run", device="cpu"
    )
    assert type(result.student) is Classifier and type(result.student.norm) is nn.BatchNorm1d
    np.testing.assert_allclose(
        result.student(torch.from_numpy(target.x)).softmax(1).detach(), result.predictions, atol=1e-5
    )
    assert_predicts_raw_inputs(result, target.x, network=Classifier())


class BatchNormWithRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class ClassifierWithAuxiliaryOutput(Classifier):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


@pytest.mark.parametrize(
    "module, message",
    [
        (Classifier(BatchNormWithRelu), "BatchNormWithRelu"),
        (ClassifierWithAuxiliaryOutput(), "tuple"),
        (nn.Linear(3, 1), "2 outputs"),
    ],
)
def test_an_unsupported_module_is_refused_with_the_cause(module, message):
    with pytest.raises(UserError, match=message):
        must.fit([generate_blobs("a", 20, 0)], generate_blobs("t", 20, 1), module)


def test_an_explicit_method_always_runs():
    calls = []

    def count_calls(*arguments):
        calls.append(1)
        return must.must_losses(*arguments)

    must.fit([generate_blobs("a", 50, 0)], generate_blobs("t", 50, 1), method=count_calls, steps=20)
    assert len(calls) == 15


def test_a_module_gets_the_columns_of_numeric_data_frames_in_one_order():
    source, target = (generate_blobs(name, 100, seed) for seed, name in enumerate("at"))
    frames = [replace(domain, x=pd.DataFrame(domain.x, columns=list("uvw"))) for domain in (source, target)]
    frames[1] = replace(frames[1], x=frames[1].x[["w", "u", "v"]])
    module = Classifier()
    actual, expected = (must.fit([a], t, module, steps=10).predictions for a, t in (frames, (source, target)))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
