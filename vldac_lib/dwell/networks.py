"""The small trainable modules around the backbone. Their attribute names and layer indices are checkpoint keys."""

import torch
from torch import Tensor, nn

from vldac_lib.model.value_head import make_zero_linear

SLOT_PROJECTION_SIZE = 64
HEAD_WIDTH = 256


def make_position_embeddings(grid_size: int, hidden_size: int) -> Tensor:
    """Return [slots, hidden_size]: a random projection of each slot's row, column and their squares, plus noise.

    Squared distances are linear in those four, so one attention pattern finds a neighbour anywhere on the grid.
    """
    axis = torch.linspace(-1, 1, grid_size)
    coordinates = torch.cartesian_prod(axis, axis)
    basis = torch.cat([coordinates, coordinates.square()], dim=1)
    basis = (basis - basis.mean(0)) / (basis.std(0, correction=0) + 1e-6)
    projection = torch.randn(4, hidden_size)
    noise = torch.randn(grid_size**2, hidden_size)
    return 0.35 * basis @ projection + 0.1 * noise


def make_state_head(hidden_size: int, slot_count: int, output_size: int) -> nn.Sequential:
    """Return an MLP from [batch, slot_count, hidden_size] to [batch, output_size], whose outputs start at zero."""
    output_layer = make_zero_linear(HEAD_WIDTH, output_size)
    flattened_size = slot_count * SLOT_PROJECTION_SIZE
    return nn.Sequential(
        nn.LayerNorm(hidden_size),
        nn.Linear(hidden_size, SLOT_PROJECTION_SIZE),
        nn.GELU(),
        nn.Flatten(),
        nn.LayerNorm(flattened_size),
        nn.Linear(flattened_size, HEAD_WIDTH),
        nn.GELU(),
        output_layer,
    )


class Standardizer(nn.Module):
    """Standardizes a frozen encoder's features, [..., feature_size], most of which is the same in every frame."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_size))
        self.register_buffer("deviation", torch.ones(feature_size))

    def fit_statistics(self, features: Tensor) -> None:
        """Set the mean and the standard deviation from `features`, [samples, feature_size]."""
        std = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.deviation.copy_(std + 0.01 * std.mean() + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


class DynamicsModules(nn.Module):
    """The world model's weights outside its adapter.

    Attributes:
        scale: Standardizes the visual tokens.
        initial: The state before an episode's first observation, [slots, hidden_size].
        places: The slots' position embeddings, [slots, hidden_size].
        visual: The type embedding that distinguishes a visual token from a slot, [hidden_size].
        actions: The action embeddings, [action_count + 1, hidden_size]. The last is that of NO_ACTION.
        change: Maps a slot's final hidden state to its residual update.
        outcome: Maps a slot to its term of the reward logit and of the termination logit.
        rewards: The minimum and the maximum reward so far, [2].
    """

    rewards: Tensor

    def __init__(self, hidden_size: int, grid_size: int, action_count: int) -> None:
        super().__init__()
        self.scale = Standardizer(hidden_size)
        self.initial = nn.Parameter(torch.zeros(grid_size**2, hidden_size))
        self.places = nn.Parameter(make_position_embeddings(grid_size, hidden_size))
        self.visual = nn.Parameter(torch.randn(hidden_size) * 0.5)
        self.actions = nn.Parameter(torch.randn(action_count + 1, hidden_size) * 0.5)
        self.change = make_zero_linear(hidden_size, hidden_size)
        self.outcome = nn.Sequential(
            nn.Linear(hidden_size, SLOT_PROJECTION_SIZE), nn.GELU(), make_zero_linear(SLOT_PROJECTION_SIZE, 2)
        )
        self.register_buffer("rewards", torch.zeros(2))
