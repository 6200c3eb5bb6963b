"""The Result of a finished run: evaluating it, saving it in the run directory, and loading it again."""

import copy
import csv
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import nn

from must_da import runs, user_data
from must_da.config import Config, Options
from must_da.console import UserError, get_world_size
from must_da.data import FULL_INTENSITY_RANGE, Problem, compute_metric, has_images
from must_da.files import write_atomically
from must_da.models import (
    TARGET,
    DomainBatchNorm,
    InferenceModel,
    ModelCard,
    MultiDomainNetwork,
    StandardizeFeatures,
    TrainState,
    create_body,
    get_network_names,
    predict_outputs,
)
from must_da.predict import format_predictions, get_prediction_header
from must_da.preprocessing import create_converter
from must_da.resnet import ResNet, parse_resnet_depth
from must_da.transformer import create_transformer


class ModelRole(StrEnum):
    """Which network a run exports."""

    STUDENT = "student"
    TEACHER = "teacher"
    SOURCE_ONLY = "source-only"  # The teacher of a run that used no target sample.


class Metrics(TypedDict):
    """The content of metrics.json. docs/serving.md describes the keys."""

    metric: str
    student: float | None
    teacher: float | None
    balanced_accuracy: float | None
    shipped: str
    target: str
    recipe: str
    protocol: str
    world_size: int
    domains: list[dict[str, Any]]
    train_seconds: float
    choose_seconds: float
    device: str
    reasons: list[str]
    selection: list[runs.LogRow]
    settings: Options


@dataclass
class Result:
    teacher: nn.Module  # With a user's module, these two are instances of its class, with the target's statistics.
    student: nn.Module
    model: InferenceModel  # The model that export.export writes.
    predictions: np.ndarray  # Its probabilities (N, C), or values (N, 1), on the target.
    classes: list[str]
    metrics: Metrics

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return probabilities (N, C), in the order of `classes`, for inputs in the form that `fit` takes."""
        if not self.classes:
            raise UserError("a regression has no probabilities; call predict")
        return self.compute_outputs(x)

    def predict(self, x: Any) -> np.ndarray:
        """Return labels or values, (N,), for inputs in the form that `fit` takes."""
        outputs = self.compute_outputs(x)
        if not self.classes:
            return outputs[:, 0]
        return np.array(self.model.card.get("class_labels") or self.classes)[outputs.argmax(axis=1)]

    def compute_outputs(self, x: Any) -> np.ndarray:
        card = self.model.card
        inputs = user_data.convert_for_model(x, card["encoding"], card["shape"], bool(card["image_size"]))
        inputs = create_converter(self.model.front, card["encoding"], card["image_size"])(inputs)
        mean, scale = card["units"]
        return predict_outputs(self.model.network, inputs) * scale + mean


def restore_module(network: MultiDomainNetwork, module: nn.Module) -> nn.Module:
    """Return a copy of the user's `module` with the weights of `network` and the target's batch norm statistics."""
    weights = network.body.state_dict()
    for name, layer in network.body.named_modules():
        if isinstance(layer, DomainBatchNorm):
            weights[f"{name}.running_mean"] = layer.means[TARGET]
            weights[f"{name}.running_var"] = layer.variances[TARGET]
    restored = copy.deepcopy(module).to(next(network.parameters()).device)
    restored.load_state_dict(weights, strict=False)
    return restored.eval()


def create_result(
    networks: Sequence[MultiDomainNetwork],
    model: InferenceModel,
    predictions: np.ndarray,
    metrics: Metrics,
    module: nn.Module | None,
) -> Result:
    """`networks` are the teacher and the student. A student that was never trained is replaced by the teacher."""
    if not Config(**metrics["settings"]).coupled_steps:
        networks = [networks[0], networks[0]]
    teacher, student = (network.eval() if module is None else restore_module(network, module) for network in networks)
    return Result(teacher, student, model.eval(), predictions, model.card["classes"], metrics)


def evaluate_run(
    run: runs.Run,
    state: TrainState,
    role: ModelRole,
    front: nn.Module,
    raw_problem: Problem,
    problem: Problem,
    module: nn.Module | None,
) -> Result:
    """Predict the test samples with the last step's networks, and score them on the target's labels."""
    config = run.config
    teacher_name, student_name = get_network_names(config)
    teacher_predictions = predict_outputs(state.teacher.eval(), problem.test.x, problem)
    network, network_name, predictions = state.teacher, teacher_name, teacher_predictions
    if role == ModelRole.STUDENT:
        network, network_name = state.student, student_name
        predictions = predict_outputs(network, problem.test.x, problem)
    if not np.isfinite(predictions).all():
        raise UserError(f"the predictions are not finite: training diverged at --lr {config.lr:g}; use a lower --lr")

    image_size = config.image_size if has_images(raw_problem.target.x) else 0
    card = ModelCard(
        target=config.target,
        classes=problem.classes,
        class_labels=list(problem.class_labels),
        encoding=problem.encoding,
        image_size=image_size,
        shape=[image_size, image_size, 3]
        if image_size
        else list(raw_problem.target.x.shape[1:] or problem.target.x.shape[1:]),
        units=list(problem.compute_label_scaling()),
        frozen=config.backbone if config.freeze == "yes" else "",
        architecture=getattr(front, "architecture", None),
        network=network_name if module is None else "",
        network_shape=list(problem.target.x.shape[1:]),
    )
    domains = [("source", source) for source in problem.sources] + [("target", problem.target), ("test", problem.test)]
    metrics = Metrics(
        metric="accuracy" if problem.classes else "mae",
        student=compute_metric(predictions, problem.test.y),
        teacher=compute_metric(teacher_predictions, problem.test.y),
        balanced_accuracy=compute_metric(predictions, problem.test.y, balanced=True) if problem.classes else None,
        shipped=role.value,
        target=config.target,
        recipe=config.recipe,
        protocol="transductive" if problem.test.x is problem.target.x else "inductive",
        world_size=get_world_size(),
        domains=[
            {"name": domain.name, "role": domain_role, "origin": domain.origin, "size": len(domain)}
            for domain_role, domain in domains
        ],
        train_seconds=run.train_seconds,
        choose_seconds=run.choose_seconds,
        device=state.device.type,
        reasons=run.reasons,
        selection=run.selection,
        settings=asdict(config),
    )
    model = InferenceModel(network, front, card)
    return create_result([state.teacher, state.student], model, predictions, metrics, module)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_log(path: Path, rows: Sequence[runs.LogRow]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([row.get(name, "") for name in header] for row in rows))


def save_result(run: runs.Run, state: TrainState, problem: Problem, result: Result) -> None:
    directory = Path(run.config.out)
    runs.save_checkpoint(run, state, result.model, result.predictions)
    write_log(directory / "log.csv", run.log)
    if run.selection:
        write_log(directory / "selection.csv", run.selection)
    names = map(problem.get_test_name, range(len(problem.test)))
    rows = format_predictions(names, result.predictions, problem.classes)
    write_csv(directory / "predictions.csv", get_prediction_header(), rows)
    write_atomically(directory / "metrics.json", (json.dumps(result.metrics, indent=2) + "\n").encode())


def read_metrics(directory: str | Path) -> Metrics:
    path = Path(directory, "metrics.json")
    try:
        return json.loads(path.read_text())
    except ValueError as error:
        raise UserError(
            f"{path} is damaged; delete it and pass --resume --out {directory} to write it again"
        ) from error


def create_empty_front(card: ModelCard, weights: dict[str, torch.Tensor]) -> nn.Module:
    if card.get("architecture"):
        return create_transformer(card["architecture"], card["image_size"])
    if card["frozen"]:
        return ResNet(parse_resnet_depth(card["frozen"]))
    if "front.mean" in weights:
        return StandardizeFeatures(weights["front.mean"][None])
    return nn.Identity()


def load_result(run_directory: str | Path, network: nn.Module | None = None) -> Result:
    """Load a finished run on the CPU. If `fit` was given a `network`, pass an instance of it again."""
    checkpoint = runs.read_checkpoint(run_directory)
    if "model" not in checkpoint or not runs.is_finished(run_directory):
        raise UserError(f"{run_directory} is unfinished; finish it with --resume --out {run_directory}")
    card = checkpoint["card"]
    if not card["network"] and network is None:
        raise UserError(f"{run_directory} trained your own module; in Python, pass it to load_result as `network`")
    metrics = read_metrics(run_directory)
    output_count = len(card["classes"]) or 1

    def load_network(name: str, weights: dict[str, torch.Tensor]) -> MultiDomainNetwork:
        body = create_body(name, card["network_shape"], output_count) if network is None else copy.deepcopy(network)
        domain_count = next((len(tensor) for key, tensor in weights.items() if key.endswith(".means")), 1)
        loaded = MultiDomainNetwork(body, domain_count).cpu()
        loaded.load_state_dict({key: tensor for key, tensor in weights.items() if key.startswith("body.")})
        return loaded

    teacher_name, student_name = get_network_names(Config(**checkpoint["config"]))
    teacher = load_network(teacher_name, checkpoint["teacher"])
    student = load_network(student_name, checkpoint["student"])
    front = create_empty_front(card, checkpoint["model"])
    front_weights = {key: tensor for key, tensor in checkpoint["model"].items() if key.startswith("front.")}
    front.load_state_dict({key.removeprefix("front."): tensor for key, tensor in front_weights.items()})
    if runs.get_encoding_version(checkpoint) == 1 and card["image_size"]:
        card["encoding"]["intensity_range"] = FULL_INTENSITY_RANGE
    model = InferenceModel(student if metrics["shipped"] == ModelRole.STUDENT else teacher, front, card)
    predictions = checkpoint.get("predictions", torch.empty(0, output_count))  # Format 1 has only predictions.csv.
    return create_result([teacher, student], model, predictions.numpy(), metrics, network)
