"""The formulas that methods share, one pure function each."""

import torch
from torch import Tensor

Coefficient = float | Tensor  # one for all steps, or [steps]


def compute_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    segment_ends: Tensor,
    gamma: Coefficient,
    gae_lambda: Coefficient,
) -> Tensor:
    """Return generalized advantage estimates (Schulman et al. 2016). All tensors are [steps].

    Args:
        next_values: Value of the observation after each step. It bootstraps truncated episodes and cut rollouts.
        terminated: Whether the episode terminated, in which case `next_values` is ignored.
        segment_ends: Marks the last step of each segment of consecutive steps. The segments are concatenated.
    """
    deltas = rewards + gamma * torch.where(terminated, 0.0, next_values) - values
    decays = torch.as_tensor(gamma * gae_lambda, dtype=torch.float64).expand(len(deltas))
    steps = list(zip(deltas.tolist(), segment_ends.tolist(), decays.tolist(), strict=True))
    reversed_advantages = []
    advantage = 0.0
    for delta, is_segment_end, decay in reversed(steps):
        advantage = delta if is_segment_end else delta + decay * advantage
        reversed_advantages.append(advantage)
    return values.new_tensor(reversed_advantages[::-1])


def normalize_advantages(advantages: Tensor, eps: float, population: Tensor | None = None) -> Tensor:
    """Standardize `advantages` by the mean and standard deviation of `population` (default: themselves)."""
    # In float32, the rounding error of a constant's mean, divided by eps, would be of order one.
    population = (advantages if population is None else population).double()
    normalized = (advantages.double() - population.mean()) / (population.std(correction=0) + eps)
    return normalized.to(advantages.dtype)


def compute_explained_variance(values: Tensor, returns: Tensor) -> float:
    """Return the fraction of the variance of `returns` that `values` predict. Both are [steps]."""
    return float(1 - (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-12))


def compute_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, max_weight: float) -> Tensor:
    """Return truncated importance weights (Ionides 2008) from the sampler's policy to the trainer's, elementwise."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=max_weight)


def compute_ppo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, min_ratio: float | None = None
) -> Tensor:
    """Return PPO's clipped surrogate loss (Schulman et al. 2017), elementwise. `min_ratio` replaces 1 - clip."""
    ratio = (logprobs - old_logprobs).exp()
    clipped_ratio = ratio.clamp(min_ratio or 1 - clip, 1 + clip)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages)


def compute_clip_fraction(
    logprobs: Tensor, old_logprobs: Tensor, clip: float, min_ratio: float | None = None
) -> Tensor:
    """Return 1 where the ratio is outside the range of `compute_ppo_loss`, and else 0, elementwise."""
    ratio = (logprobs.detach() - old_logprobs).exp()
    return ((ratio < (min_ratio or 1 - clip)) | (ratio > 1 + clip)).float()


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Return the k3 estimate of KL(policy || reference) at tokens that the policy sampled, elementwise."""
    log_ratio = ref_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def compute_clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return the larger squared error of `values` and of `values` clipped to `old_values` ± `clip`, elementwise."""
    clipped_values = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2)


def compute_entropy(logprobs: Tensor) -> Tensor:
    """Return the entropy of the distributions along the last dimension."""
    # On a CPU, exp() is ten times as slow as softmax() where it underflows.
    return -(logprobs.softmax(-1) * logprobs).sum(-1)


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Reduce [steps, tokens] to [steps]. Masked-out entries may hold anything, even NaN."""
    return torch.where(mask, values, 0.0).sum(-1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Reduce [steps, tokens] to [steps]. A row with no unmasked token gives 0."""
    return masked_sum(values, mask) / mask.sum(-1).clamp(min=1)
