"""The value head: an MLP on the hidden state at the last prompt token."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vldac_lib.distributed import ProcessGroup

MAX_STANDARDIZED_INPUT = 5


def make_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class ValueHead(nn.Module):
    """Maps features [..., hidden_size] to values [...]. The attribute names are checkpoint keys."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, hidden_size: int, widths: Sequence[int], standardize_inputs: bool) -> None:
        super().__init__()
        sizes = [hidden_size, *widths]
        # Values start at zero, so that a rollout without reward has no advantages to normalize into noise.
        output_layer = make_zero_linear(sizes[-1], 1)
        self.mlp = nn.Sequential()
        for in_features, out_features in itertools.pairwise(sizes):
            self.mlp.append(nn.Linear(in_features, out_features))
            self.mlp.append(nn.ReLU())
        self.mlp.append(output_layer)
        self.standardize_inputs = standardize_inputs
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("deviation", torch.ones(hidden_size))

    def update_input_statistics(self, features: Tensor, process_group: ProcessGroup) -> None:
        """Standardize later inputs by the statistics of all ranks' `features`, [steps, hidden_size]."""
        if self.standardize_inputs:
            all_features = process_group.concatenate(features)
            self.mean = all_features.mean(0)
            self.deviation = all_features.std(0, correction=0) + 1e-4

    def forward(self, features: Tensor) -> Tensor:
        if self.standardize_inputs:
            features = (features - self.mean) / self.deviation
            features = features.clamp(-MAX_STANDARDIZED_INPUT, MAX_STANDARDIZED_INPUT)
        return self.mlp(features)[..., 0]
