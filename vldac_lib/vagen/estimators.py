"""VAGEN's advantage estimators, as pure functions of whole episodes. They never bootstrap, even after truncation.

Their input has only the sampled tokens, concatenated, so neither observations nor padding can change a result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vldac_lib.objectives import Coefficient, compute_gae

MIXED_DISCOUNTED_WEIGHT = 0.75


class TokenTrajectories(NamedTuple):
    """The turns of consecutive episodes, and the sampled tokens of those turns."""

    values: Tensor  # [tokens], each read before its token
    kl_penalties: Tensor  # [tokens]
    turn_lengths: Tensor  # [turns], all 1 or more
    rewards: Tensor  # [turns]
    episode_ends: Tensor  # [turns], True for the last turn of an episode

    @property
    def first_token_indices(self) -> Tensor:
        return self.turn_lengths.cumsum(0) - self.turn_lengths

    @property
    def last_token_indices(self) -> Tensor:
        return self.turn_lengths.cumsum(0) - 1

    @property
    def last_token_mask(self) -> Tensor:
        """[tokens], True for the last token of a turn."""
        return self.scatter_to_last_tokens(torch.ones_like(self.episode_ends))

    def scatter_to_last_tokens(self, turn_values: Tensor) -> Tensor:
        """Map [turns] to [tokens], with zeros at all but each turn's last token."""
        return turn_values.new_zeros(len(self.values)).index_put((self.last_token_indices,), turn_values)


def compute_token_gae(trajectories: TokenTrajectories, token_gamma: float, token_lambda: float) -> Tensor:
    """Masked token GAE: one recursion over an episode's tokens, with all its reward on the last. Returns [tokens]."""
    episode_ends = trajectories.episode_ends
    episode_indices = episode_ends.cumsum(0) - episode_ends.long()
    episode_returns = torch.zeros_like(trajectories.rewards).index_add(0, episode_indices, trajectories.rewards)
    turn_rewards = torch.where(episode_ends, episode_returns[episode_indices], 0.0)

    token_rewards = trajectories.scatter_to_last_tokens(turn_rewards) - trajectories.kl_penalties
    terminal_mask = trajectories.scatter_to_last_tokens(episode_ends)
    return _compute_terminal_gae(token_rewards, trajectories.values, terminal_mask, token_gamma, token_lambda)


def compute_bi_level_gae(
    trajectories: TokenTrajectories, turn_gamma: float, turn_lambda: float, token_gamma: float, token_lambda: float
) -> Tensor:
    """Bi-Level GAE. Returns [tokens].

    GAE over turns gives the last token of each turn its advantage, and GAE over tokens propagates it within the turn.
    """
    turn_values = trajectories.values[trajectories.last_token_indices]
    turn_advantages = _compute_terminal_gae(
        trajectories.rewards, turn_values, trajectories.episode_ends, turn_gamma, turn_lambda
    )
    turn_returns = trajectories.scatter_to_last_tokens(turn_values + turn_advantages)

    last_token_mask = trajectories.last_token_mask
    token_rewards = torch.where(last_token_mask, turn_returns, -trajectories.kl_penalties)
    return _compute_terminal_gae(token_rewards, trajectories.values, last_token_mask, token_gamma, token_lambda)


def compute_turn_gae(trajectories: TokenTrajectories, turn_gamma: float, turn_lambda: float) -> tuple[Tensor, Tensor]:
    """GAE over turns. Returns the advantage and the return of each token's turn, [tokens] each."""
    # A value read after the first token would depend on the reply, and so cancel part of its advantage.
    turn_values = trajectories.values[trajectories.first_token_indices]
    turn_indices = torch.repeat_interleave(trajectories.turn_lengths)
    turn_rewards = trajectories.rewards.index_add(0, turn_indices, -trajectories.kl_penalties)
    advantages = _compute_terminal_gae(turn_rewards, turn_values, trajectories.episode_ends, turn_gamma, turn_lambda)
    returns = advantages + turn_values
    return advantages[turn_indices], returns[turn_indices]


def compute_mixed_gae(trajectories: TokenTrajectories, turn_gamma: float, turn_lambda: float) -> Tensor:
    """What VAGEN's later code calls Bi-Level GAE. Returns [tokens].

    It is a weighted mean of a token GAE that discounts only between turns, and of an undiscounted one.
    """
    token_rewards = trajectories.scatter_to_last_tokens(trajectories.rewards) - trajectories.kl_penalties
    terminal_mask = trajectories.scatter_to_last_tokens(trajectories.episode_ends)
    gammas = torch.where(trajectories.last_token_mask, turn_gamma, 1.0)
    lambdas = torch.where(trajectories.last_token_mask, turn_lambda, 1.0)
    discounted = _compute_terminal_gae(token_rewards, trajectories.values, terminal_mask, gammas, lambdas)
    undiscounted = _compute_terminal_gae(token_rewards, trajectories.values, terminal_mask, 1.0, 1.0)
    return MIXED_DISCOUNTED_WEIGHT * discounted + (1 - MIXED_DISCOUNTED_WEIGHT) * undiscounted


def _compute_terminal_gae(
    rewards: Tensor, values: Tensor, terminal_mask: Tensor, gamma: Coefficient, gae_lambda: Coefficient
) -> Tensor:
    """Return GAE over concatenated segments, each of which terminates where `terminal_mask` is True."""
    next_values = values.roll(-1)
    return compute_gae(rewards, values, next_values, terminal_mask, terminal_mask, gamma, gae_lambda)
