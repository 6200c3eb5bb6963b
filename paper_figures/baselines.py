"""Other adaptation methods, each as a loss function for must.train: same network, augmentation and optimizer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import must
from must import Batch, Losses
from must_da.config import Config
from must_da.models import TARGET


def create_single_network_losses(loss: Tensor, mask: Tensor | None = None) -> Losses:
    """A method with one network trains it in the role of the teacher."""
    zero = torch.zeros_like(loss)
    return Losses(teacher=loss, student=zero, confident=zero if mask is None else mask.mean())


def compute_fixmatch_losses(teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
    """Sohn et al., 2020: one network learns its own confident predictions, on strong views."""
    l_source = must.source_loss(teacher(batch.x, batch.source), batch.y)
    label, mask = must.label_target(teacher, batch, config)
    l_target = must.pseudo_label_loss(teacher(batch.z_strong, TARGET), label, mask)
    return create_single_network_losses(l_source + l_target, mask)


def compute_distillation_losses(teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
    """KD: the teacher learns only the sources, and the student learns its soft predictions on the target."""
    with torch.no_grad():
        soft_label = teacher(batch.z, TARGET).softmax(dim=1)
    l_student = F.cross_entropy(student(batch.z_strong, TARGET), soft_label)
    return must.source_only_losses(teacher, student, batch, config)._replace(student=l_student)


def compute_self_ensembling_losses(teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
    """French et al., 2018: one network agrees with a moving average of its weights, which `student` stores."""
    with torch.no_grad():
        for average, weight in zip(student.parameters(), teacher.parameters(), strict=True):
            average.lerp_(weight, 0.03)
        averaged_output = student(batch.z, TARGET)
        _, mask = must.pseudo_labels(averaged_output, config)
    l_target = must.student_loss(teacher(batch.z_strong, TARGET), averaged_output, mask)
    l_source = must.source_loss(teacher(batch.x, batch.source), batch.y)
    return create_single_network_losses(l_source + l_target, mask)


class DannLosses:
    """Ganin et al., 2016: a discriminator classifies the domain of the last features, with a reversed gradient.

    An instance has the discriminator's weights, so it serves one training run.
    """

    REVERSAL_WEIGHT = 0.1
    discriminator: nn.Module | None = None

    def __call__(self, teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
        classifier = [layer for layer in teacher.modules() if isinstance(layer, nn.Linear)][-1]
        if self.discriminator is None:
            self.discriminator = nn.Sequential(nn.Linear(classifier.in_features, 64), nn.ReLU(), nn.Linear(64, 1))
            self.discriminator.to(batch.x.device)
            self.optimizer = torch.optim.Adam(self.discriminator.parameters(), 1e-3)
        self.optimizer.step()  # Applies the gradients of the previous step.
        self.optimizer.zero_grad()

        recorded: list[Tensor] = []
        with classifier.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0].float())):
            l_source = must.source_loss(teacher(batch.x, batch.source), batch.y)
            teacher(batch.z_strong, TARGET)  # Without augmentation, the discriminator would only detect its absence.
        features = torch.cat(recorded)  # (2 N, D)
        reversed_features = features.detach() * (1 + self.REVERSAL_WEIGHT) - features * self.REVERSAL_WEIGHT
        is_target = torch.arange(len(features), device=features.device) >= len(batch.x)
        l_domain = F.binary_cross_entropy_with_logits(self.discriminator(reversed_features)[:, 0], is_target.float())
        return create_single_network_losses(l_source + l_domain)


def create_method(name: str) -> must.LossFunction:
    methods: dict[str, must.LossFunction] = {
        "MUST": must.must_losses,
        "KD": compute_distillation_losses,
        "FixMatch": compute_fixmatch_losses,
        "SE": compute_self_ensembling_losses,
        "DANN": DannLosses(),
    }
    return methods[name]
