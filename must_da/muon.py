"""Muon (Jordan et al., 2024) for convolutions: orthogonalized momentum, with each filter as one row of a matrix.

torch.optim.Muon computes the same update, but only for matrices and always in bf16, which doubles the time of a
training step on a CPU without native bf16.
"""

from typing import Any

import torch
from torch import Tensor, nn

from must_da.config import Config

LR_FACTOR = 15  # An orthogonal update has smaller entries than Adam's.
MOMENTUM = 0.9


def orthogonalize_filters(filters: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of filters (out, in, H, W) towards 1, with three Newton-Schulz iterations."""
    matrix = filters.permute(0, 2, 3, 1).flatten(1).to(dtype)
    row_count, column_count = matrix.shape
    is_tall = row_count > column_count
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(3):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    x = x.float()
    if is_tall:
        x = x.T * (row_count / column_count) ** 0.5
    return x.reshape(row_count, *filters.shape[2:], -1).permute(0, 3, 1, 2)


def compute_directions(gradients: list[Tensor], momenta: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    nesterov_momenta = torch._foreach_lerp(gradients, momenta, MOMENTUM)
    return [orthogonalize_filters(momentum, dtype) for momentum in nesterov_momenta]


class Muon(torch.optim.Optimizer):
    def __init__(self, filters: list[nn.Parameter], config: Config) -> None:
        super().__init__(filters, {"lr": LR_FACTOR * config.lr, "weight_decay": config.weight_decay})
        self.compute_directions = torch.compile(compute_directions, mode="reduce-overhead", disable=not config.compile)
        self.dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:  # The student has no gradients during the warm-up.
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = self.compute_directions(gradients, momenta, self.dtype)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_mul_(directions, group["lr"])
        torch._foreach_sub_(weights, directions)
