"""The world model's accuracy on episodes that it has not been trained on."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from vldac_lib.dwell.actions import NO_ACTION
from vldac_lib.dwell.replay import ReplayEpisode
from vldac_lib.dwell.sequence_sampler import SequenceSampler
from vldac_lib.dwell.world_model import WorldModel

HELD_OUT_CURSOR_COUNT = 64
MAX_IMAGINED_EPISODES = 64


class _OpenLoopPredictions(NamedTuple):
    """Each field is [predictions]."""

    depths: Tensor  # the number of actions since the prediction's last posterior
    errors: Tensor  # the mean squared error to the true posterior
    no_change_errors: Tensor  # the same for that last posterior
    predicted_rewards: Tensor
    continue_probs: Tensor
    rewards: Tensor
    terminated: Tensor


@torch.no_grad()
def evaluate_open_loop(model: WorldModel, sampler: SequenceSampler, horizon: int) -> dict[str, float]:
    """Return the metrics of the prior after 1 to `horizon` logged actions of the episodes in `sampler`."""
    predictions = _predict_open_loop(model, sampler, horizon)
    metrics = {"effective_rank": compute_effective_rank(sampler.posterior_states.flatten(0, 1))}
    for depth in predictions.depths.unique().tolist():
        depth_mask = predictions.depths == depth
        metrics[f"open_loop_error/{depth}"] = float(predictions.errors[depth_mask].mean())
        metrics[f"no_change_error/{depth}"] = float(predictions.no_change_errors[depth_mask].mean())
    if len(predictions.depths):
        threshold = model.reward_range.mean()
        metrics["reward_accuracy"] = compute_balanced_accuracy(
            predictions.predicted_rewards > threshold, predictions.rewards > threshold
        )
        metrics["termination_accuracy"] = compute_balanced_accuracy(
            predictions.continue_probs < 0.5, predictions.terminated
        )
    return metrics


def _predict_open_loop(model: WorldModel, sampler: SequenceSampler, horizon: int) -> _OpenLoopPredictions:
    """Unroll the prior from the sampler's current posteriors, and from the first of each episode that follows."""
    start_states = sampler.posterior_states
    prior_states = start_states
    depths = torch.zeros(len(start_states), dtype=torch.long, device=model.device)
    steps = []
    for _ in range(horizon + 1):  # the first step of a new sampler only starts its episodes
        batch = sampler.sample_transitions()
        state_mask = batch.valid_mask[:, None, None]
        depths = torch.where(batch.valid_mask, depths + 1, 0)
        prior_states = model.compute_prior(prior_states, batch.actions, batch.tasks)
        prior_states = torch.where(state_mask, prior_states, batch.next_states)
        start_states = torch.where(state_mask, start_states, batch.next_states)
        predicted_rewards, continue_probs = model.predict_outcomes(prior_states)
        step = _OpenLoopPredictions(
            depths=depths,
            errors=(prior_states - batch.next_states).square().mean((1, 2)),
            no_change_errors=(start_states - batch.next_states).square().mean((1, 2)),
            predicted_rewards=predicted_rewards,
            continue_probs=continue_probs,
            rewards=batch.rewards,
            terminated=batch.terminated,
        )
        steps.append(step)

    predictions = _OpenLoopPredictions(*map(torch.cat, zip(*steps, strict=True)))
    within_horizon = (predictions.depths > 0) & (predictions.depths <= horizon)
    return _OpenLoopPredictions(*(column[within_horizon] for column in predictions))


def compute_balanced_accuracy(predictions: Tensor, labels: Tensor) -> float:
    """Return the mean recall of the classes in `labels`. A constant prediction scores 0.5, however rare a class is."""
    is_correct = (predictions == labels).float()
    return fmean(float(is_correct[labels == label].mean()) for label in labels.unique())


def compute_effective_rank(samples: Tensor) -> float:
    """Return the effective rank (Roy and Vetterli 2007) of `samples`, [sample_count, size], after centring them."""
    singular_values = torch.linalg.svdvals(samples - samples.mean(0))
    distribution = singular_values / singular_values.sum().clamp(min=1e-12)
    entropy = torch.special.entr(distribution).sum()
    return float(entropy.exp())


@torch.no_grad()
def compare_returns(model: WorldModel, episodes: Sequence[ReplayEpisode]) -> dict[str, float]:
    """Return the mean return of the policy's new `episodes`, and that of the same policy in imagination.

    The imagined episodes start from the same first observations, and are at most as long as the longest real one.
    """
    episodes = episodes[:MAX_IMAGINED_EPISODES]
    if not episodes:
        return {}
    observations = [episode[0].observation for episode in episodes]
    tasks = [observation.task for observation in observations]
    actions = torch.full((len(episodes),), NO_ACTION, device=model.device)
    states = model.compute_posterior(model.dynamics.initial, actions, observations)

    total_imagined_reward = 0.0
    max_step_count = max(map(len, episodes)) - 1
    for _ in range(max_step_count):
        step = model.imagine_step(states, tasks)
        total_imagined_reward += float(step.rewards.sum())
        continue_mask = torch.rand(len(tasks)).to(model.device) < step.continue_probs
        states = step.next_states[continue_mask]
        tasks = list(itertools.compress(tasks, continue_mask.tolist()))
        if not tasks:
            break
    real_returns = [sum(step.reward for step in episode) for episode in episodes]
    return {"imagined_return": total_imagined_reward / len(episodes), "real_return": fmean(real_returns)}
