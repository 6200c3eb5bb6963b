"""Convert a finished run to one ONNX file, and write the file only if onnxruntime reproduces PyTorch's outputs.

python export.py [RUN] [--fp16] [--fixed-size] [--out FILE]
"""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from must_da import encoding, results, runs
from must_da.console import ArgumentParser, UserError, handle_cli_errors, logger
from must_da.files import write_atomically
from must_da.inference import create_session
from must_da.models import TARGET, DomainBatchNorm, InferenceModel, ModelCard
from must_da.predict import FORMAT_VERSION
from must_da.report import format_score
from must_da.transformer import Bert

# The largest accepted difference from PyTorch, in probability or in standard deviations of the label.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 3e-2


class TargetBatchNorm(nn.Module):
    """Batch norm with the target's statistics as constants. The exporter folds it into the preceding convolution."""

    mean: Tensor
    variance: Tensor

    def __init__(self, norm: DomainBatchNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        self.register_buffer("mean", norm.means[TARGET].clone())
        self.register_buffer("variance", norm.variances[TARGET].clone())

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            return F.batch_norm(x, self.mean, self.variance, self.weight, self.bias, training=False, eps=self.eps)
        x = (x - self.mean) * (self.variance + self.eps).rsqrt()  # (N, D)
        if self.weight is None:
            return x
        return x * self.weight + self.bias


class HalfPrecision(nn.Module):
    """Run `module` in float16, with float32 inputs and outputs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.half()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.module(*(x.half() if x.is_floating_point() else x for x in inputs)).float()


def prepare_model(model: InferenceModel, fp16: bool) -> InferenceModel:
    """Return a copy of `model` without the sources' batch norm statistics."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, DomainBatchNorm):
            model.set_submodule(name, TargetBatchNorm(layer))
    model.network.norms = []
    if fp16:
        model.network.body = HalfPrecision(model.network.body)
    if fp16 and model.card["frozen"]:
        model.front = HalfPrecision(model.front)
    return model.eval()


def generate_test_inputs(model: InferenceModel) -> Iterator[dict[str, Tensor]]:
    """Yield named inputs in batches of several shapes. The first is the example from which the graph is traced."""
    generator = torch.Generator().manual_seed(0)
    card = model.card
    size = card["image_size"]
    for batch_size, height, width in ((2, size, size), (1, size + 13, 2 * size + 5), (5, size // 2 + 1, size - 3)):
        if size:  # Smooth random images.
            noise = torch.rand(batch_size, 3, 6, 6, generator=generator)
            images = F.interpolate(noise, (height, width) if model.resizes_images else (size, size), mode="bilinear")
            yield {"images": (255 * images).byte().permute(0, 2, 3, 1).contiguous()}
        elif isinstance(model.front, Bert):
            shape = (batch_size, 30 * batch_size)
            lengths = torch.randint(1, shape[1] + 1, (batch_size, 1), generator=generator)
            inputs = {"input_ids": torch.randint(model.front.architecture["vocab_size"], shape, generator=generator)}
            inputs["attention_mask"] = (torch.arange(shape[1]) < lengths).long()
            if feature_count := encoding.count_encoded_features(card["encoding"]):
                inputs["features"] = torch.rand(batch_size, feature_count, generator=generator)
            yield inputs
        else:
            x = torch.randn(batch_size, *card["shape"], generator=generator)
            if card["network"]:  # Our MLPs start with batch norm. Inputs outside its range saturate the softmax.
                input_norm = model.network.norms[0]
                x = x * input_norm.variances[TARGET].sqrt() + input_norm.means[TARGET]
            yield {"features": x * getattr(model.front, "scale", 1) + getattr(model.front, "mean", 0)}


def convert_to_onnx(model: InferenceModel, fp16: bool) -> onnx.ModelProto:
    example = next(generate_test_inputs(model))
    axes = {
        "images": "NHW" if model.resizes_images else "N",
        "input_ids": "NT",
        "attention_mask": "NT",
        "features": "N",
    }
    first_shape, *other_shapes = (dict(enumerate(axes[name])) for name in example)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists optional packages that are not installed.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            prepare_model(model, fp16),
            tuple(example.values()),
            input_names=list(example),
            output_names=["probabilities" if model.card["classes"] else "values"],
            dynamic_shapes=(first_shape, tuple(other_shapes)) if other_shapes else (first_shape,),
            opset_version=encoding.OPSET_VERSION,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph: Any = proto.graph
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del element.metadata_props[:]  # They contain file paths of this machine.
    return proto


def measure_difference(model: InferenceModel, proto: onnx.ModelProto) -> float:
    """Return the largest absolute difference between the outputs of `proto` in onnxruntime and of `model`."""
    session = create_session(proto.SerializeToString(), "cpu")
    differences = []
    for inputs in generate_test_inputs(model):
        actual = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
        with torch.no_grad():
            expected = model(*inputs.values()).numpy()
        differences.append(np.abs(actual - expected).max())
    return float(np.max(differences))


def add_metadata(proto: onnx.ModelProto, card: ModelCard) -> None:
    stored_encoding = card["encoding"].copy()
    metadata = {"format": "1" if "columns" in stored_encoding else str(FORMAT_VERSION), "target": card["target"]}
    if "tokenizer" in stored_encoding:
        metadata["tokenizer"] = stored_encoding.pop("tokenizer")
    metadata["classes"] = json.dumps(card["classes"])
    metadata["encoding"] = json.dumps(stored_encoding)
    metadata["image_size"] = json.dumps(card["image_size"])
    onnx.helper.set_model_props(proto, metadata)


def export(model: InferenceModel, path: str | Path, fp16: bool = False, fixed_size: bool = False) -> float:
    """Write `model` to `path`, and return its largest measured difference from PyTorch.

    fixed_size=True: the graph takes only images of the training size, and has no Resize, which TensorRT rejects.
    """
    if fixed_size and not model.card["image_size"]:
        raise UserError("--fixed-size applies only to image models; omit it")
    model = copy.deepcopy(model).cpu().eval()
    model.resizes_images = not fixed_size
    proto = convert_to_onnx(model, fp16)

    difference = measure_difference(model, proto)
    mean, scale = model.card["units"]
    tolerance = (FP16_TOLERANCE if fp16 else FP32_TOLERANCE) * scale + 1e-6 * abs(mean)
    if not difference <= tolerance:  # Also true for NaN.
        remedy = "export without --fp16" if fp16 else "upgrade onnxruntime and onnxscript"
        raise UserError(f"the ONNX model differs from PyTorch by {difference:.2g}, so nothing was written; {remedy}")

    if encoding.count_encoded_features(model.card["encoding"]):  # The same graph computed the features in training.
        encoding.prepend_encoder(proto, model.card["encoding"])
    add_metadata(proto, model.card)
    write_atomically(Path(path), proto.SerializeToString())
    return difference


@handle_cli_errors
def main() -> None:
    parser = ArgumentParser(description="Write a run's model as one ONNX file, verified against PyTorch.")
    parser.add_argument(
        "run", nargs="?", type=Path, help="a run directory; by default the latest finished run in runs/"
    )
    parser.add_argument("--fp16", action="store_true", help="16-bit weights, for GPUs; writes RUN/student-fp16.onnx")
    parser.add_argument("--fixed-size", action="store_true", help="take only images of the training size, for TensorRT")
    parser.add_argument("--out", type=Path, help="the file to write, instead of RUN/student.onnx")
    arguments = parser.parse_args()
    directory = arguments.run or runs.find_latest_run(finished=True)
    path = arguments.out or directory / ("student-fp16.onnx" if arguments.fp16 else "student.onnx")
    if path.suffix != ".onnx":
        raise UserError(f"--out is {path}; give a file name that ends in .onnx")

    result = results.load_result(directory)
    metrics = result.metrics
    score = format_score(metrics["student"], metrics["metric"])
    logger.info(f"Exporting the {metrics['shipped']} model of {directory}: target {metrics['target']}, {score}")
    difference = export(result.model, path, arguments.fp16, arguments.fixed_size)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.2f} MB); it matches PyTorch within {difference:.1e}")


if __name__ == "__main__":
    main()
