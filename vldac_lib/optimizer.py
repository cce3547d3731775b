"""Adam with gradient clipping, and the learning-rate schedule."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vldac_lib.errors import RunError


@dataclass(frozen=True)
class CosineSchedule:
    """A factor that falls from 1 to `final_ratio`, over `decay_updates` or, if that is None, over `decay_steps`."""

    decay_updates: int | None
    decay_steps: int
    final_ratio: float

    def get_lr_multiplier(self, update_index: int, step_count: int) -> float:
        """`step_count` is the number of environment steps that earlier updates trained on."""
        progress = update_index / self.decay_updates if self.decay_updates else step_count / self.decay_steps
        cosine = (1 + math.cos(math.pi * min(1, progress))) / 2
        return self.final_ratio + (1 - self.final_ratio) * cosine


def make_adam(*parameter_groups: Iterable[nn.Parameter]) -> torch.optim.Adam:
    return torch.optim.Adam([{"params": list(group)} for group in parameter_groups], eps=1e-7, fused=True)


def set_learning_rates(optimizer: torch.optim.Optimizer, learning_rates: Sequence[float]) -> None:
    group: dict[str, Any]
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        group["lr"] = learning_rate


def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> float:
    """Clip the joint gradient norm of `parameters` to `max_norm`, and return it as it was."""
    norm = float(nn.utils.clip_grad_norm_(parameters, max_norm))
    if not math.isfinite(norm):
        raise RunError(f"the gradient is not finite (norm {norm}). Lower --lr, or the script's other learning rates.")
    return norm
