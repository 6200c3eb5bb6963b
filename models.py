"""Per-domain batch norm, the networks, the training state with its optimizers, and the model for inference.

Shapes: N samples, C classes (1 for a regression), D features, and images of H × W pixels.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from must_da.config import Config
from must_da.console import UserError
from must_da.data import Encoding, Inputs, Problem, iterate_chunks, load_dense, sample_domain
from must_da.muon import Muon
from must_da.resnet import ResNet, load_imagenet_weights, parse_resnet_depth

TARGET = -1  # The domain index of the target. The sources have the indices 0 to K - 1.
BATCH_NORM_MOMENTUM = 0.1

# ---------------------------------------------------------------------------------------------------------------------
# Per-domain batch norm (section 3 of the paper)


class DomainBatchNorm(nn.Module):
    """Batch norm with one row of running statistics for each domain.

    The scale and shift are shared, because the target's own would never receive a supervised gradient.
    target_uses_source_stats=True: normalize target batches with the running statistics of the sources.
    """

    means: Tensor  # (domain_count, channels)
    variances: Tensor

    def __init__(self, norm: _BatchNorm, domain_count: int, target_uses_source_stats: bool = False) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        self.momentum = BATCH_NORM_MOMENTUM
        self.target_uses_source_stats = target_uses_source_stats
        self.domain = TARGET  # MultiDomainNetwork sets this and use_running_stats before each forward pass.
        self.use_running_stats = False
        mean = torch.zeros(norm.num_features) if norm.running_mean is None else norm.running_mean
        variance = torch.ones(norm.num_features) if norm.running_var is None else norm.running_var
        self.register_buffer("means", mean.repeat(domain_count, 1))
        self.register_buffer("variances", variance.repeat(domain_count, 1))

    def forward(self, x: Tensor) -> Tensor:
        use_source_stats = self.target_uses_source_stats and self.domain == TARGET
        use_batch_stats = self.training and not self.use_running_stats and not use_source_stats
        mean = self.means[self.domain]  # A view, which F.batch_norm updates in place if use_batch_stats is True.
        variance = self.variances[self.domain]
        return F.batch_norm(x, mean, variance, self.weight, self.bias, use_batch_stats, self.momentum, self.eps)


def compute_class_frequencies(output: Tensor) -> Tensor:
    """Return how often each class is predicted, (C,). Mean probabilities would be biased towards uniform."""
    return (output == output.amax(dim=1, keepdim=True)).float().mean(dim=0)


class ClassAlignment(nn.Module):
    """Distribution alignment (Berthelot et al., 2020), which keeps self-training from drifting towards one class.

    Each prediction is multiplied by prior / running_mean, where `prior` has the class frequencies that the teacher
    predicts for the target after the warm-up, and running_mean has those that the network predicted recently.
    """

    prior: Tensor  # (C,)
    running_mean: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.full((class_count,), 1 / class_count))
        self.register_buffer("running_mean", self.prior.clone())

    def forward(self, logits: Tensor) -> Tensor:
        self.running_mean.lerp_(compute_class_frequencies(logits), 0.05)
        smoothing = 0.1 / len(self.prior)  # Limits the correction of rare classes.
        return logits + ((self.prior + smoothing) / (self.running_mean + smoothing)).log()


class MultiDomainNetwork(nn.Module):
    """A teacher or a student: the module `body`, with each batch norm replaced by a DomainBatchNorm."""

    def __init__(self, body: nn.Module, domain_count: int, use_bf16: bool = False) -> None:
        super().__init__()
        self.body = body
        self.domain_count = domain_count
        self.use_bf16 = use_bf16
        self.alignment: ClassAlignment | None = None
        self.norms: list[DomainBatchNorm] = []
        first_layer = next(module for module in body.modules() if not list(module.children()))
        for name, layer in list(self.named_modules()):
            if isinstance(layer, _BatchNorm):
                if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                    raise UserError(f"{type(layer).__name__} overrides batch norm's forward; split it into two layers")
                # Only the input's source statistics stay valid in the student, which sees no source batch.
                target_uses_source_stats = domain_count == 1 and layer is first_layer
                self.norms.append(DomainBatchNorm(layer, domain_count, target_uses_source_stats))
                self.set_submodule(name, self.norms[-1])

    def forward(self, x: Tensor, domain: int = TARGET, use_running_stats: bool = False) -> Tensor:
        """Return logits (N, C). use_running_stats=True: normalize as in evaluation, and update no statistics."""
        for norm in self.norms:
            norm.domain = domain
            norm.use_running_stats = use_running_stats
        use_autocast = self.use_bf16 and self.training
        with torch.autocast(x.device.type, torch.bfloat16) if use_autocast else nullcontext():
            output = self.body(x)
        if use_autocast:
            output = output.float()
        if self.alignment is not None and use_running_stats:
            output = self.alignment(output)
        return output


# ---------------------------------------------------------------------------------------------------------------------
# Networks


class StandardizeImage(nn.Module):
    """Subtract each image's mean colour and scale it to unit variance, which removes most lighting differences."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(dim=(2, 3), keepdim=True)
        pixels = centred.permute(0, 2, 3, 1)  # (N, H, W, 3), which is the order in memory.
        return F.layer_norm(pixels, pixels.shape[1:], eps=1e-4).permute(0, 3, 1, 2)


class StandardizeFeatures(nn.Module):
    """Standardize each feature with its mean and standard deviation in `x`, (N, D)."""

    mean: Tensor
    scale: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        std = x.double().std(dim=0, correction=0).to(x.dtype)
        self.register_buffer("mean", x.double().mean(dim=0).to(x.dtype))
        self.register_buffer("scale", torch.where(std > 0, std, 1))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.scale).float()


def create_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def create_cnn(width: int, image_size: int, output_count: int) -> nn.Sequential:
    """(N, 3, H, W) to (N, C): stages that halve the resolution down to 4 × 4, average pooling and a linear layer."""
    layers: list[nn.Module] = [StandardizeImage()]
    layers += create_conv_block(3, width, kernel_size=4, stride=2)  # (N, width, H / 2, W / 2)
    layers += create_conv_block(width, width, kernel_size=3, stride=1)
    channels = width
    resolution = image_size // 2
    while resolution > 4:
        out_channels = min(2 * channels, 4 * width)
        layers += create_conv_block(channels, out_channels, kernel_size=3, stride=2)
        layers += create_conv_block(out_channels, out_channels, kernel_size=3, stride=1)
        channels = out_channels
        resolution = (resolution + 1) // 2
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]  # (N, channels)
    if output_count == 1:  # Removes the offset that a domain's fixed background adds to a regression's values.
        layers.append(nn.BatchNorm1d(channels))
    return nn.Sequential(*layers, nn.Linear(channels, output_count))


def create_mlp(width: int, feature_count: int, output_count: int) -> nn.Sequential:
    """(N, D) to (N, C), with batch norm on the input as in section 5.1."""
    return nn.Sequential(
        nn.BatchNorm1d(feature_count, eps=0.05, affine=False),  # The large eps limits the gain on rare features.
        nn.Linear(feature_count, width),
        nn.ReLU(),
        nn.Linear(width, output_count),
    )


def create_deep_mlp(width: int, feature_count: int, output_count: int, dropout: float) -> nn.Sequential:
    """(N, D) to (N, C), with two hidden layers, for the features of a table."""
    layers: list[nn.Module] = [nn.BatchNorm1d(feature_count, eps=1.0, affine=False)]  # Centres, and hardly scales.
    for in_features in (feature_count, width):
        layers += [nn.Linear(in_features, width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(width, output_count))


def create_body(name: str, input_shape: Sequence[int], output_count: int, dropout: float = 0.0) -> nn.Module:
    """Create the network `name` with random weights, for samples of input_shape (H, W, 3) or (D,)."""
    match = re.fullmatch(r"([a-z]+)([1-9]\d{0,3})", name)
    family, width = (match[1], int(match[2])) if match else ("", 0)
    is_image = len(input_shape) == 3
    if family == "cnn" and is_image:
        return create_cnn(width, input_shape[0], output_count)
    if family == "resnet" and is_image:
        return ResNet(parse_resnet_depth(name), output_count)
    if family == "mlp" and len(input_shape) == 1:
        return create_mlp(width, input_shape[0], output_count)
    if family == "deep" and len(input_shape) == 1:
        return create_deep_mlp(width, input_shape[0], output_count, dropout)
    choices = "cnn<width>, as in cnn16, or resnet18|34|50|101|152" if is_image else "mlp<width> or deep<width>"
    raise UserError(f"{name!r} is not a network for this data; use {choices}")


# ---------------------------------------------------------------------------------------------------------------------
# The training state


@dataclass
class TrainState:
    teacher: MultiDomainNetwork  # f_θ
    student: MultiDomainNetwork  # f_φ
    teacher_optimizers: list[Optimizer]
    student_optimizers: list[Optimizer]
    has_same_architecture: bool  # If True, the student starts as a copy of the teacher after the warm-up.
    is_user_module: bool
    step: int = 0  # The number of completed steps.

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.teacher_optimizers + self.student_optimizers

    @property
    def device(self) -> torch.device:
        return next(self.teacher.parameters()).device

    def get_final_network(self, config: Config) -> MultiDomainNetwork:
        """Return the student, or the teacher if `config` never trains the student."""
        return self.student if config.coupled_steps else self.teacher


def get_network_names(config: Config) -> tuple[str, str]:
    """Return the architectures of the teacher and of the student."""
    teacher_name = config.head if config.freeze == "yes" else config.backbone
    student_name = config.student or teacher_name
    if not config.coupled_steps:  # Only the teacher is trained and exported, so it gets the requested size.
        return student_name, student_name
    return teacher_name, student_name


def create_train_state(
    problem: Problem, config: Config, device: torch.device, module: nn.Module | None = None
) -> TrainState:
    """Create the two networks that `config` names, or two copies of the user's `module`, and their optimizers."""

    def create_network(name: str, domain_count: int) -> MultiDomainNetwork:
        if module is None:
            body = create_body(name, problem.target.x.shape[1:], problem.output_count, config.dropout)
            if isinstance(body, ResNet):
                load_imagenet_weights(body, config.weights if name == config.backbone else "")
            body.to(memory_format=torch.channels_last)
        else:
            body = copy.deepcopy(module)
        network = MultiDomainNetwork(body, domain_count, config.precision == "bf16")
        if config.align_classes and problem.classes:
            network.alignment = ClassAlignment(len(problem.classes))
        return network.to(device).train()

    torch.manual_seed(config.seed)
    teacher_name, student_name = get_network_names(config)
    has_same_architecture = module is not None or teacher_name == student_name
    domain_count = len(problem.sources) + 1 if config.domain_statistics else 1
    teacher = create_network(teacher_name, domain_count)
    # A student that is not a copy has no source statistics, so it needs a separate row for the target.
    student = create_network(student_name, domain_count if has_same_architecture else 2)
    teacher_optimizers = create_optimizers(teacher, config)
    student_optimizers = create_optimizers(student, config)
    return TrainState(
        teacher, student, teacher_optimizers, student_optimizers, has_same_architecture, module is not None
    )


def create_optimizers(network: nn.Module, config: Config) -> list[Optimizer]:
    """Create SGD, AdamW, or Muon for the hidden convolutions with AdamW for all other parameters."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    device = parameters[0].device
    filters = []
    if config.optimizer == "muon":
        filters = [parameter for parameter in parameters if parameter.ndim == 4][1:]  # Excludes the input layer.
    filter_ids = set(map(id, filters))
    parameters = [parameter for parameter in parameters if id(parameter) not in filter_ids]

    common: dict[str, Any] = dict(lr=config.lr, weight_decay=config.weight_decay, fused=device.type in ("cpu", "cuda"))
    optimizers: list[Optimizer]
    if config.optimizer == "sgd":
        optimizers = [torch.optim.SGD(parameters, momentum=0.9, **common)]
    else:
        optimizers = [torch.optim.AdamW(parameters, **common)]
    if filters:
        optimizers.append(Muon(filters, config))
    for optimizer in optimizers:
        group = optimizer.param_groups[0]
        group["peak_lr"] = group["lr"]
    return optimizers


def set_learning_rate(state: TrainState, config: Config) -> None:
    """Increase the learning rate linearly over the first 5% of the steps, then decrease it linearly to zero."""
    ramp_up = (state.step + 1) / (0.05 * config.steps)
    ramp_down = (config.steps - state.step) / (0.95 * config.steps)
    for optimizer in state.optimizers:
        group = optimizer.param_groups[0]
        group["lr"] = min(1, ramp_up, ramp_down) * group["peak_lr"]


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation and inference


def convert_input(x: Tensor) -> Tensor:
    """Convert uint8 images (N, H, W, 3) to floats (N, 3, H, W) in [0, 1]. Features are returned unchanged."""
    if x.dtype == torch.uint8:
        return x.permute(0, 3, 1, 2).float() / 255  # The memory layout stays channels-last.
    return x


def compute_prediction(output: Tensor) -> Tensor:
    """Return the paper's f(x): class probabilities (N, C), or a regression's values (N, 1)."""
    is_regression = output.shape[1] == 1
    return output if is_regression else output.softmax(dim=1)


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[torch.device]:
    """Disable gradients and training behaviour temporarily. Yields the network's device."""
    was_training = network.training
    try:
        with torch.no_grad():
            network.eval()
            yield next(network.parameters()).device
    finally:
        network.train(was_training)


def predict_outputs(network: MultiDomainNetwork, x: Inputs, problem: Problem | None = None) -> np.ndarray:
    """Return probabilities (N, C), or values (N, 1), which are in the label's units if `problem` is given."""
    predictions = []
    with evaluation_mode(network) as device:
        for chunk in iterate_chunks(x):
            inputs = convert_input(torch.from_numpy(chunk).to(device))
            predictions.append(compute_prediction(network(inputs, TARGET)))
    mean, scale = problem.compute_label_scaling() if problem else (0, 1)
    return torch.cat(predictions).cpu().numpy() * scale + mean


def estimate_target_statistics(network: MultiDomainNetwork, x: Inputs) -> None:
    """Set the target's batch norm statistics, if it has its own, to their mean over up to 4,096 samples of `x`."""
    if network.domain_count == 1:
        return
    permutation = np.random.default_rng(0).permutation(x.shape[0])
    indices = np.resize(permutation, np.clip(x.shape[0], 2, 4096))  # Batch norm needs at least two samples.
    with evaluation_mode(network) as device:
        for batch_count, batch_indices in enumerate(np.array_split(indices, max(1, len(indices) // 128)), start=1):
            for norm in network.norms:
                norm.training = True
                norm.momentum = 1 / batch_count  # Makes the running mean a cumulative mean.
            inputs = torch.from_numpy(load_dense(x[batch_indices])).to(device)
            network(convert_input(inputs), TARGET)
    for norm in network.norms:
        norm.momentum = BATCH_NORM_MOMENTUM


def recalibrate_batch_norm(network: MultiDomainNetwork, problem: Problem) -> None:
    """Replace the running statistics, which lag behind the weights and differ between processes."""
    estimate_target_statistics(network, problem.target.x)
    if distributed.is_initialized():
        for norm in network.norms:
            distributed.broadcast(norm.means, src=0)
            distributed.broadcast(norm.variances, src=0)


def initialize_student(state: TrainState, problem: Problem) -> None:
    """After the warm-up, set the prior of class alignment, and copy the teacher's weights if they fit the student."""
    if state.teacher.alignment is not None and state.student.alignment is not None:
        sample = sample_domain(problem.target, 4096, np.random.default_rng(0))
        prior = compute_class_frequencies(torch.from_numpy(predict_outputs(state.teacher, sample.x)))
        for buffer in (*state.teacher.alignment.buffers(), *state.student.alignment.buffers()):
            buffer.copy_(prior)
    if state.has_same_architecture:
        state.student.load_state_dict(state.teacher.state_dict())


class ModelCard(TypedDict):
    """Describes an InferenceModel, and is sufficient to rebuild it from a checkpoint."""

    target: str
    classes: list[str]
    class_labels: NotRequired[list[Any]]
    encoding: Encoding
    image_size: int  # 0 unless the inputs are images.
    shape: list[int]  # The shape of one input sample.
    units: list[float]  # The mean and standard deviation of a regression's labels.
    frozen: str  # The name of the frozen backbone, if any.
    architecture: NotRequired[Any]  # The transformer.Architecture of that backbone, unless it is a ResNet.
    network: str  # The name for create_body; empty for a user's module.
    network_shape: list[int]  # The input_shape for create_body.


class InferenceModel(nn.Module):
    """The exported model: raw target inputs to probabilities (N, C), or to values (N, 1) in the label's units."""

    def __init__(self, network: MultiDomainNetwork, front: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.network = network
        self.front = front  # Fixed preprocessing: a frozen backbone, StandardizeFeatures or the identity.
        self.card = card
        self.resizes_images = True

    def forward(self, x: Tensor, *other_inputs: Tensor) -> Tensor:
        """x is uint8 images (N, H, W, 3), features (N, D), or token IDs (N, T) with their mask in other_inputs."""
        size = self.card["image_size"]
        x = convert_input(x)
        if size and self.resizes_images:
            x = F.interpolate(x, (size, size), mode="bilinear", antialias=True)
        output = self.network(self.front(x, *other_inputs), TARGET)
        mean, scale = self.card["units"]
        return compute_prediction(output) * scale + mean
