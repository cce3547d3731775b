"""VL-DAC (arXiv 2508.04280): PPO on every generated token, with one advantage per environment step.

    python vldac.py --env miniworld

The whole method is in this file, in the order in which it runs. To change it, copy the file to any directory;
docs/forks.md has examples. vldac_lib/config.py declares the settings, and docs/algorithm.md gives the objective.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import vldac_lib as lib  # imports each name on first use, so --help does not wait for torch
from vldac_lib import RunError, UsageError, evaluate, load_agent, make_env

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Config", "RunError", "UsageError", "evaluate", "load_agent", "make_env", "train"]


@dataclass
class Config(lib.Config):
    """Train a vision-language model as an agent with VL-DAC."""

    # A fork declares its own settings here. Each becomes a flag and a YAML key.


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its directory."""
    with (
        lib.start_run(config, __file__, make_prompt_builder) as run,
        lib.make_env_pool(run.config, runtime=run.runtime) as env_pool,
    ):
        config = run.config  # with the environment's defaults filled in
        policy = lib.make_policy(config, run.prompt_builder, run.runtime, run.initial_adapter)
        learner = lib.make_learner(config, policy)
        sampler = lib.make_sampler(config, policy, run.prompt_builder)
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), run.prompt_builder)
        process_group = run.runtime.process_group

        for update_index in run.iterate_updates(policy, learner, collector):
            # 1. Collect. Episodes continue across updates.
            with sampler:
                rollout = collector.collect_steps(config.rollout_steps)
            is_warmup = update_index < config.warmup_updates
            batch = learner.prepare_batch(rollout.completions, with_reference=config.kl_coef > 0 and not is_warmup)

            # 2. Estimate one advantage per step.
            policy.value_head.update_input_statistics(batch.value_features, process_group)
            batch = add_advantages(config, policy, rollout, batch)
            if update_index == 0:
                policy.initialize_adapters(rollout.completions)

            # 3. Update. At first only the value head learns, so that the policy never follows its noise.
            loss_fn = compute_warmup_loss if is_warmup else compute_loss
            metrics = learner.update(batch, partial(loss_fn, config, policy), update_index)

            # 4. Log, and save if a checkpoint is due.
            metrics["explained_variance"] = lib.compute_explained_variance(
                process_group.concatenate(batch.old_values), process_group.concatenate(batch.returns)
            )
            run.log_update(rollout, {"kl": None, **metrics, **batch.metrics}, {"value": batch.old_values.tolist()})
    return run.directory


def make_prompt_builder(config: Config) -> lib.PromptBuilder:
    """Return what turns observations into prompts, in training and in evaluation."""
    return lib.make_default_prompt_builder(config)


def compute_reward(config: Config, transition: lib.Transition) -> float:
    """Return the reward to learn from. Logs and evaluation report the environment's own."""
    return transition.reward - transition.penalty


def add_advantages(config: Config, policy: lib.Policy, rollout: lib.Rollout, batch: lib.TokenBatch) -> lib.TokenBatch:
    """Return `batch` with the columns old_values, returns and advantages, [steps] each, from GAE over steps."""
    # A step's value is read at its last prompt token, so the reply cannot change it.
    values, next_values, terminated, segment_ends = lib.compute_values(policy, rollout, batch.value_features)
    rewards = values.new_tensor([compute_reward(config, transition) for transition in rollout.transitions])
    advantages = lib.compute_gae(
        rewards, values, next_values, terminated, segment_ends, config.gamma, config.gae_lambda
    )
    all_advantages = policy.runtime.process_group.concatenate(advantages)
    return batch.with_columns(
        old_values=values,
        returns=advantages + values,
        advantages=lib.normalize_advantages(advantages, config.advantage_eps, population=all_advantages),
    )


def compute_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each step's loss, and metrics, all [steps].

    loss = mean over tokens (PPO + kl_coef * KL - entropy_coef * entropy) + value_coef * value loss
    """
    output = policy.compute_logprobs(batch)  # [steps, tokens]
    policy_loss = compute_policy_loss(config, output.logprobs, batch)
    value_loss = compute_value_loss(config, policy, batch)
    loss = policy_loss + config.value_coef * value_loss
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss}

    if config.kl_coef:
        metrics["kl"] = lib.masked_mean(lib.estimate_kl(output.logprobs, batch.ref_logprobs), batch.loss_mask)
        loss = loss + config.kl_coef * metrics["kl"]
    if config.entropy_coef:
        loss = loss - config.entropy_coef * lib.masked_mean(output.entropy, batch.loss_mask)

    update_kl = lib.estimate_kl(batch.old_logprobs, output.logprobs.detach())
    metrics["update_kl"] = lib.masked_mean(update_kl, batch.loss_mask)
    is_clipped = lib.compute_clip_fraction(output.logprobs, batch.old_logprobs, config.clip)
    metrics["clip_fraction"] = lib.masked_mean(is_clipped, batch.loss_mask)
    return loss, metrics


def compute_policy_loss(config: Config, logprobs: Tensor, batch: lib.TokenBatch) -> Tensor:
    """Return the PPO loss of each step. Every token has its own ratio, and shares its step's advantage."""
    token_losses = lib.compute_ppo_loss(logprobs, batch.old_logprobs, batch.advantages[:, None], config.clip)
    # vLLM rounds differently from the trainer, so it samples a slightly different policy. Otherwise the weights are 1.
    weights = lib.compute_importance_weights(batch.old_logprobs, batch.sampler_logprobs, config.max_importance_weight)
    return lib.masked_mean(token_losses * weights, batch.loss_mask)


def compute_value_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> Tensor:
    """Return the value loss of each step. The features have no gradient, so it cannot reach the adapters."""
    values = policy.value_head(batch.value_features)
    return lib.compute_clipped_value_loss(values, batch.old_values, batch.returns, config.clip)


def compute_warmup_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Like `compute_loss`, with the value loss alone. The policy has not changed yet, so its KL is zero."""
    value_loss = compute_value_loss(config, policy, batch)
    zeros = value_loss.new_zeros(len(batch))
    metrics = {"policy_loss": zeros, "value_loss": value_loss, "kl": zeros, "update_kl": zeros, "clip_fraction": zeros}
    return config.value_coef * value_loss, metrics


def main(argv: Sequence[str] | None = None) -> None:
    train(lib.parse_config(Config, argv))


if __name__ == "__main__":
    lib.run_command(main)
