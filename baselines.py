"""VL-DAC's baselines, with the same policy, environments and optimizer: RL4VLM, LOOP and GRPO.

    python baselines.py --method rl4vlm --env miniworld

docs/baselines.md gives each objective, its source and the departures from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import vldac_lib as lib
from vldac_lib.presets import list_presets, split_preset_names

if TYPE_CHECKING:
    from torch import Tensor

    LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


@dataclass
class Config(lib.Config):
    """Train a vision-language model as an agent with RL4VLM, LOOP or GRPO."""

    base_script = "baselines"

    method: Literal["rl4vlm", "loop", "grpo"] = "rl4vlm"
    """Also applies the preset of this name, unless --config names a variant of it, such as rl4vlm-kl."""
    thought_coef: float = lib.non_negative(0.5)
    """RL4VLM: the weight of the thoughts in a step's log-probability."""
    stop_gradient: bool = False
    """RL4VLM: keep the value loss from training the adapter."""
    group_size: int = lib.positive(4)
    """LOOP and GRPO: the number of episodes that share a task."""

    @property
    def uses_groups(self) -> bool:
        return self.method != "rl4vlm"

    def get_method_presets(self) -> list[str]:
        named_presets = set(split_preset_names(self.config)) & set(list_presets())
        has_variant = any(name.startswith(self.method) for name in named_presets)
        return [] if has_variant or self.method not in list_presets() else [self.method]

    def validate(self) -> None:
        super().validate()
        if self.uses_groups:
            lib.check_group_size(self.group_size, self.num_envs, len(self.env_names))
            if self.warmup_updates:
                raise lib.UsageError(
                    f"--warmup-updates is {self.warmup_updates}, but {self.method} has no value head to warm up; "
                    "set it to 0."
                )


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its directory."""
    with (
        lib.start_run(config, __file__, make_prompt_builder) as run,
        lib.make_env_pool(run.config, runtime=run.runtime) as env_pool,
    ):
        config = run.config
        policy = lib.make_policy(config, run.prompt_builder, run.runtime, run.initial_adapter)
        learner = lib.make_learner(config, policy)
        sampler = lib.make_sampler(config, policy, run.prompt_builder)
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), run.prompt_builder)
        process_group = run.runtime.process_group

        for update_index in run.iterate_updates(policy, learner, collector):
            with sampler:
                if config.uses_groups:
                    rollout = collector.collect_groups(config.group_size, config.num_envs * config.rollout_steps)
                else:
                    rollout = collector.collect_steps(config.rollout_steps)
            is_warmup = update_index < config.warmup_updates
            batch = learner.prepare_batch(rollout.completions, with_reference=config.kl_coef > 0 and not is_warmup)
            metrics: dict[str, Any] = {"value_loss": None, "kl": None, **batch.metrics}
            annotations = {}

            if config.uses_groups:
                batch = add_group_advantages(config, policy, rollout, batch)
                loss_fn = compute_group_loss
            else:
                policy.value_head.update_input_statistics(batch.value_features, process_group)
                batch = add_rl4vlm_columns(config, policy, rollout, batch)
                loss_fn = compute_warmup_loss if is_warmup else compute_rl4vlm_loss
                annotations["value"] = batch.old_values.tolist()
                metrics["explained_variance"] = lib.compute_explained_variance(
                    process_group.concatenate(batch.old_values), process_group.concatenate(batch.returns)
                )
            if update_index == 0:
                policy.initialize_adapters(rollout.completions)

            metrics |= learner.update(batch, partial(loss_fn, config, policy), update_index)
            run.log_update(rollout, metrics, annotations)
    return run.directory


def make_prompt_builder(config: Config) -> lib.PromptBuilder:
    return lib.make_default_prompt_builder(config)


def compute_reward(transition: lib.Transition) -> float:
    return transition.reward - transition.penalty


# RL4VLM


def add_rl4vlm_columns(
    config: Config, policy: lib.Policy, rollout: lib.Rollout, batch: lib.TokenBatch
) -> lib.TokenBatch:
    """Add old_values, returns and advantages, [steps], and token_weights, [steps, tokens]."""
    step_values = lib.compute_values(policy, rollout, batch.value_features)
    rewards = step_values.values.new_tensor([compute_reward(transition) for transition in rollout.transitions])
    advantages = lib.compute_gae(rewards, *step_values, config.gamma, config.gae_lambda)
    all_advantages = policy.runtime.process_group.concatenate(advantages)
    return batch.with_columns(
        old_values=step_values.values,
        returns=advantages + step_values.values,
        advantages=lib.normalize_advantages(advantages, config.advantage_eps, population=all_advantages),
        token_weights=compute_token_weights(config, policy, batch.completions),
    )


def compute_token_weights(config: Config, policy: lib.Policy, completions: Sequence[lib.Completion]) -> Tensor:
    """Return thought_coef for each sampled token of the thoughts, and 1 for those of the action, [steps, tokens]."""
    rows = []
    for completion in completions:
        thought_length = policy.grammar.count_thought_tokens(completion.completion_ids)
        rows.append([config.thought_coef if index < thought_length else 1.0 for index in completion.sampled_indices])
    return lib.pad_rows(rows, policy.device)


def compute_rl4vlm_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> LossAndMetrics:
    """One PPO ratio per step, of thought_coef * log p(thoughts) + log p(action). The value loss trains the adapter."""
    output = policy.compute_logprobs(batch)
    logprobs = (batch.token_weights * output.logprobs).sum(-1)
    old_logprobs = (batch.token_weights * batch.old_logprobs).sum(-1)
    sampler_logprobs = (batch.token_weights * batch.sampler_logprobs).sum(-1)
    weights = lib.compute_importance_weights(old_logprobs, sampler_logprobs, config.max_importance_weight)
    policy_loss = lib.compute_ppo_loss(logprobs, old_logprobs, batch.advantages, config.clip) * weights

    values = policy.value_head(batch.value_features if config.stop_gradient else output.value_features)
    value_loss = lib.compute_clipped_value_loss(values, batch.old_values, batch.returns, config.clip)
    regularizer, metrics = compute_regularizer(config, output, batch)
    loss = policy_loss + config.value_coef * value_loss + regularizer
    metrics["clip_fraction"] = lib.compute_clip_fraction(logprobs, old_logprobs, config.clip)
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, **metrics}


def compute_warmup_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> LossAndMetrics:
    values = policy.value_head(batch.value_features)
    value_loss = lib.compute_clipped_value_loss(values, batch.old_values, batch.returns, config.clip)
    return config.value_coef * value_loss, {"policy_loss": value_loss.new_zeros(len(batch)), "value_loss": value_loss}


# LOOP and GRPO


def compute_group_advantage(config: Config, episode_return: float, group_returns: Sequence[float]) -> float:
    """LOOP: the return minus the mean of the group's others. GRPO: the return, standardized within its group."""
    if len(group_returns) < 2:  # crashes interrupted the others
        return 0.0
    if config.method == "loop":
        return episode_return - (sum(group_returns) - episode_return) / (len(group_returns) - 1)
    return lib.compute_grpo_advantage(episode_return, group_returns, config.advantage_eps)


def add_group_advantages(
    config: Config, policy: lib.Policy, rollout: lib.Rollout, batch: lib.TokenBatch
) -> lib.TokenBatch:
    """Add each step's episode advantage, and step_weights, both [steps].

    The weights turn a mean over steps into a mean over episodes of the mean over each episode's tokens.
    """
    import torch

    process_group = policy.runtime.process_group
    episodes = rollout.finished_episodes
    returns = [sum(map(compute_reward, episode.transitions)) for episode in episodes]
    group_returns = lib.gather_group_returns(episodes, returns, process_group)
    episode_advantages = list(map(partial(compute_group_advantage, config), returns, group_returns))

    episode_lengths = torch.tensor([len(episode.transitions) for episode in episodes], device=policy.device)
    token_counts_by_episode = batch.loss_mask.sum(1).split(episode_lengths.tolist())
    token_fractions = torch.cat([counts / counts.sum().clamp(min=1) for counts in token_counts_by_episode])
    mean_episode_length = process_group.concatenate(episode_lengths).float().mean()
    return batch.with_columns(
        advantages=torch.tensor(episode_advantages, device=policy.device).repeat_interleave(episode_lengths),
        step_weights=token_fractions * mean_episode_length,
    )


def compute_group_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> LossAndMetrics:
    """PPO on every token of an episode, with the episode's advantage. LOOP's clip is symmetric in the logarithm."""
    output = policy.compute_logprobs(batch)
    min_ratio = 1 / (1 + config.clip) if config.method == "loop" else None
    token_losses = lib.compute_ppo_loss(
        output.logprobs, batch.old_logprobs, batch.advantages[:, None], config.clip, min_ratio
    )
    weights = lib.compute_importance_weights(batch.old_logprobs, batch.sampler_logprobs, config.max_importance_weight)
    policy_loss = lib.masked_mean(token_losses * weights, batch.loss_mask)
    regularizer, metrics = compute_regularizer(config, output, batch)
    is_clipped = lib.compute_clip_fraction(output.logprobs, batch.old_logprobs, config.clip, min_ratio)
    metrics["clip_fraction"] = lib.masked_mean(is_clipped, batch.loss_mask)
    loss = batch.step_weights * (policy_loss + regularizer)
    return loss, {"policy_loss": batch.step_weights * policy_loss, **metrics}


def compute_regularizer(config: Config, output: lib.PolicyOutput, batch: lib.TokenBatch) -> LossAndMetrics:
    """Return the KL penalty minus the entropy bonus, each a mean over the step's tokens."""
    regularizer = -config.entropy_coef * lib.masked_mean(output.entropy, batch.loss_mask)
    update_kl = lib.estimate_kl(batch.old_logprobs, output.logprobs.detach())
    metrics = {"update_kl": lib.masked_mean(update_kl, batch.loss_mask)}
    if config.kl_coef:
        metrics["kl"] = lib.masked_mean(lib.estimate_kl(output.logprobs, batch.ref_logprobs), batch.loss_mask)
        regularizer = regularizer + config.kl_coef * metrics["kl"]
    return regularizer, metrics


def main(argv: Sequence[str] | None = None) -> None:
    train(lib.parse_config(Config, argv))


if __name__ == "__main__":
    lib.run_command(main)
