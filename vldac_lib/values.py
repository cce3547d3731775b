"""The value head's estimates for a rollout, for every method with one value per environment step."""

from typing import NamedTuple

import torch
from torch import Tensor

from vldac_lib.errors import PromptTooLongError
from vldac_lib.model.policy import Policy
from vldac_lib.rollout import Rollout


class StepValues(NamedTuple):
    """The arguments of `compute_gae` that follow the rewards. All are [steps]."""

    values: Tensor
    next_values: Tensor
    terminated: Tensor
    segment_ends: Tensor


@torch.no_grad()
def compute_values(policy: Policy, rollout: Rollout, value_features: Tensor) -> StepValues:
    """Return the value before and after each step, given the steps' `value_features`, [steps, hidden_size]."""
    values = policy.value_head(value_features)
    terminated = torch.tensor(rollout.terminated, device=values.device)
    segment_ends = torch.tensor(rollout.segment_ends, device=values.device)

    # Within a segment, the next value is the next step's. An episode that was truncated or cut off would have
    # continued, so the observation that followed its last step is evaluated instead.
    next_values = values.roll(-1)
    bootstrap_indices = (segment_ends & ~terminated).nonzero()[:, 0].tolist()
    env_count = len({transition.env_index for transition in rollout.transitions})
    while True:
        next_prompts = [rollout.next_prompts[index] for index in bootstrap_indices]
        try:
            next_features = policy.compute_value_features(next_prompts, batch_size=env_count)
            break
        except PromptTooLongError as error:  # the episode ends there, and its last value is the best estimate
            index = bootstrap_indices.pop([prompt is error.prompt for prompt in next_prompts].index(True))
            next_values[index] = values[index]
    next_values[bootstrap_indices] = policy.value_head(next_features)
    return StepValues(values, next_values, terminated, segment_ends)
