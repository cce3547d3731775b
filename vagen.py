"""VAGEN (arXiv 2510.16907): PPO with rewards for describing and predicting the state, and Bi-Level GAE over tokens.

    python vagen.py --env sokoban

docs/vagen.md gives the method, its presets and each departure from the paper.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import vldac_lib as lib
import vldac_lib.vagen as vagen_lib  # like lib, it imports each name on first use
from vldac_lib import envs

if TYPE_CHECKING:
    from torch import Tensor

    from vldac_lib.distributed import ProcessGroup
    from vldac_lib.vagen.estimators import TokenTrajectories

    LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


@dataclass
class Config(vagen_lib.DialogueConfig):
    """Train a vision-language model as an agent with VAGEN. --gamma and --gae-lambda apply between turns."""

    base_script = "vagen"

    method: Literal["vagen"] = "vagen"
    """Identifies the method in the run's config.yaml."""

    # Advantages
    estimator: Literal["bi-level", "token", "turn", "mixed", "grpo"] = "bi-level"
    """bi-level: the paper's. token: masked token GAE. turn: one advantage per turn. mixed: the later code's."""
    token_gamma: float = lib.positive(1.0, maximum=1)
    """Discount per token."""
    token_lambda: float = lib.non_negative(1.0, maximum=1)
    """GAE's lambda per token."""
    value_clip: float = lib.positive(0.5)
    """The clip range of values."""
    group_size: int = lib.positive(8)
    """grpo: the number of episodes that share a task."""

    # Bonuses
    format_reward: float = lib.non_negative(0.5)
    """The reward for a well-formed reply with an admissible action."""
    belief_reward: float = lib.non_negative(0.5)
    """The weight of the perception's score, and of the prediction's."""
    repetition_penalty: float = lib.non_negative(0.1)
    """A frequent text that scores under 0.7 scores minus this instead. 0: it keeps its score."""
    bonus_per_turn: bool = False
    """Give the bonuses in full on every turn, as the paper does, although that rewards stalling."""

    # Judge
    judge: Literal["auto", "rule", "llm", "none"] = "auto"
    """auto: the rule judge on Sokoban and FrozenLake, and elsewhere the LLM judge, if there is a --judge-model."""
    judge_model: str = ""
    """The LLM judge: a Hugging Face name or a local directory, or the model's name at --judge-url."""
    judge_url: str = lib.resumable("")
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Its key is read from $JUDGE_API_KEY."""
    judge_timeout: float = lib.positive(30.0, maximum=86400, resumable=True)
    """Seconds that one request to the endpoint may take."""

    def get_method_presets(self) -> list[str]:
        return ["vagen-cpu" if self.small_worlds else "vagen"]

    def validate(self) -> None:
        super().validate()
        if not self.format:
            raise lib.UsageError("--format is None, but VAGEN needs one. For replies with no tags, use vldac.py.")
        if self.estimator == "grpo":
            lib.check_group_size(self.group_size, self.num_envs, len(self.env_names))
        if self.judge_url:
            vagen_lib.check_judge_url(self.judge_url)


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its directory."""
    with (
        lib.start_run(config, __file__, make_prompt_builder) as run,
        lib.make_env_pool(run.config, runtime=run.runtime, include_state=True) as env_pool,
    ):
        config = run.config
        process_group = run.runtime.process_group
        bonus_calculator = make_bonus_calculator(config, process_group)
        policy = lib.make_policy(config, run.prompt_builder, run.runtime, run.initial_adapter)
        learner = lib.make_learner(config, policy)
        sampler = lib.make_sampler(config, policy, run.prompt_builder)
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), run.prompt_builder)
        group_size = config.group_size if config.estimator == "grpo" else 1

        for update_index in run.iterate_updates(policy, learner, collector, bonuses=bonus_calculator):
            # 1. Collect whole episodes, and grade their replies.
            with sampler:
                rollout = collector.collect_groups(group_size, config.num_envs * config.rollout_steps)
            beliefs, bonuses, bonus_metrics = bonus_calculator.compute_bonuses(
                rollout.finished_episodes, env_pool.max_episode_steps
            )
            rewards = list(map(compute_reward, rollout.transitions, bonuses))

            # 2. Estimate one advantage per token. One reference pass gives the KL penalty and the value head's input.
            batch = learner.prepare_batch(rollout.completions, with_reference=True, with_ref_hidden_states=True)
            batch = add_advantages(config, policy, rollout, batch, rewards)
            if update_index == 0:
                policy.initialize_adapters(rollout.completions)

            # 3. Update. At first only the value head learns.
            loss_fn = compute_warmup_loss if update_index < config.warmup_updates else compute_loss
            metrics = learner.update(batch, partial(loss_fn, config, policy), update_index)

            # 4. Log, and save if a checkpoint is due.
            metrics["explained_variance"] = lib.compute_explained_variance(
                process_group.concatenate(batch.old_values[batch.value_mask]),
                process_group.concatenate(batch.returns[batch.value_mask]),
            )
            annotations = {"value": batch.old_values[:, 0].tolist(), "beliefs": beliefs, "bonuses": bonuses}
            run.log_update(rollout, {**batch.metrics, **bonus_metrics, **metrics}, annotations)
    return run.directory


def make_prompt_builder(config: Config) -> lib.PromptBuilder:
    return vagen_lib.make_prompt_builder(config)


# Rewards


def compute_reward(transition: lib.Transition, bonuses: Mapping[str, float]) -> float:
    """Return the reward to learn from. Logs and evaluation report the environment's own."""
    return transition.reward - transition.penalty + sum(bonuses.values())


def make_bonus_calculator(config: Config, process_group: ProcessGroup) -> vagen_lib.BonusCalculator:
    return vagen_lib.BonusCalculator(
        vagen_lib.make_tagged_format(config),
        make_judge(config),
        process_group,
        format_reward=config.format_reward,
        belief_reward=config.belief_reward,
        repetition_penalty=config.repetition_penalty,
        bonus_per_turn=config.bonus_per_turn,
    )


def make_judge(config: Config) -> vagen_lib.Judge | None:
    """Return the judge that `config.judge` selects, or None if beliefs earn no reward."""
    graded_sections = vagen_lib.get_graded_sections(vagen_lib.make_tagged_format(config))
    if config.judge == "none" or config.belief_reward == 0 or not graded_sections:
        return None

    non_grid_names = [name for name in config.env_names if name.removesuffix("-vagen") not in envs.GRID_ENVS]
    if config.judge == "rule":
        if any(name in envs.REGISTRY for name in non_grid_names):  # a user's environment may have grid states
            raise lib.UsageError(f"--env is {config.env}, but {vagen_lib.rule_judge.UNSUPPORTED_STATE_MESSAGE}")
        return vagen_lib.rule_judge.score_descriptions

    if config.judge == "auto" and not config.judge_url:
        if not non_grid_names:
            return vagen_lib.rule_judge.score_descriptions
        if not config.judge_model:
            print(f"warning: there is no world-model reward, as {config.env} needs a --judge-model.", file=sys.stderr)
            return None
    return vagen_lib.make_llm_judge(config.judge_model, config.judge_url, config.judge_timeout, config.device)


# Advantages


def add_advantages(
    config: Config, policy: lib.Policy, rollout: lib.Rollout, batch: lib.TokenBatch, rewards: Sequence[float]
) -> lib.TokenBatch:
    """Return `batch` with the columns that the losses read, given each turn's reward in `rewards`.

    The columns:
        value_mask: [steps, tokens], like loss_mask, but a reply in which every token was forced still has one value.
        old_values, returns: [steps, tokens], padded like value_mask.
        advantages: [steps, tokens], padded like loss_mask.
        mean_token_count: [steps], the mean number of values in a turn, over all ranks.
    """
    import torch

    process_group = policy.runtime.process_group
    turn_lengths = torch.tensor([len(states) for states in batch.ref_hidden_states], device=policy.device)
    value_mask = torch.arange(int(turn_lengths.max()), device=policy.device) < turn_lengths[:, None]
    loss_width = batch.loss_mask.shape[1]

    features = torch.cat(batch.ref_hidden_states).float()
    policy.value_head.update_input_statistics(features, process_group)
    with torch.no_grad():
        values = policy.value_head(features)
    log_ratios = values.new_zeros(value_mask.shape)
    log_ratios[:, :loss_width] = batch.old_logprobs - batch.ref_logprobs
    trajectories = vagen_lib.estimators.TokenTrajectories(
        values=values,
        kl_penalties=config.kl_coef * log_ratios[value_mask],
        turn_lengths=turn_lengths,
        rewards=values.new_tensor(rewards),
        episode_ends=torch.tensor(rollout.segment_ends, device=policy.device),
    )

    if config.estimator == "grpo":
        turn_advantages = values.new_tensor(compute_grpo_advantages(config, rollout, rewards, process_group))
        advantages = turn_advantages.repeat_interleave(turn_lengths) - trajectories.kl_penalties
        returns = values  # so the value loss is zero
    else:
        advantages, returns = compute_gae(config, trajectories)
        all_advantages = process_group.concatenate(advantages)
        advantages = lib.normalize_advantages(advantages, config.advantage_eps, population=all_advantages)

    return batch.with_columns(
        value_mask=value_mask,
        old_values=pad_tokens(values, value_mask),
        returns=pad_tokens(returns, value_mask),
        advantages=pad_tokens(advantages, value_mask)[:, :loss_width],
        mean_token_count=process_group.concatenate(turn_lengths).float().mean().expand(len(batch)),
    )


def compute_gae(config: Config, trajectories: TokenTrajectories) -> tuple[Tensor, Tensor]:
    """Return the advantages and the value targets of `config.estimator`, [tokens] each."""
    estimators = vagen_lib.estimators
    if config.estimator == "turn":
        return estimators.compute_turn_gae(trajectories, config.gamma, config.gae_lambda)
    if config.estimator == "bi-level":
        advantages = estimators.compute_bi_level_gae(
            trajectories, config.gamma, config.gae_lambda, config.token_gamma, config.token_lambda
        )
    elif config.estimator == "mixed":
        advantages = estimators.compute_mixed_gae(trajectories, config.gamma, config.gae_lambda)
    else:
        advantages = estimators.compute_token_gae(trajectories, config.token_gamma, config.token_lambda)
    return advantages, advantages + trajectories.values


def compute_grpo_advantages(
    config: Config, rollout: lib.Rollout, rewards: Sequence[float], process_group: ProcessGroup
) -> list[float]:
    """Return, for each turn, the return of its episode standardized within the episode's group."""
    episodes = rollout.finished_episodes
    remaining_rewards = iter(rewards)
    returns = [sum(itertools.islice(remaining_rewards, len(episode.transitions))) for episode in episodes]
    returns_by_group = lib.gather_group_returns(episodes, returns, process_group)
    advantages = []
    for episode, episode_return, group_returns in zip(episodes, returns, returns_by_group, strict=True):
        advantage = lib.compute_grpo_advantage(episode_return, group_returns, config.advantage_eps)
        advantages += [advantage] * len(episode.transitions)
    return advantages


def pad_tokens(token_values: Tensor, mask: Tensor) -> Tensor:
    """Map the concatenated `token_values` to the shape of `mask`, [steps, tokens], with zeros as padding."""
    return token_values.new_zeros(mask.shape).masked_scatter(mask, token_values)


# Losses


def compute_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> LossAndMetrics:
    """Return each turn's loss, and metrics, all [steps]. The KL penalty is in the advantages.

    loss = sum over tokens (PPO + value_coef * value loss - entropy_coef * entropy) / mean_token_count
    """
    value_loss = compute_value_loss(config, policy, batch)
    output = policy.compute_logprobs(batch)
    token_losses = lib.compute_ppo_loss(output.logprobs, batch.old_logprobs, batch.advantages, config.clip)
    weights = lib.compute_importance_weights(batch.old_logprobs, batch.sampler_logprobs, config.max_importance_weight)
    policy_loss = reduce_tokens(token_losses * weights, batch.loss_mask, batch)
    entropy = reduce_tokens(output.entropy, batch.loss_mask, batch)
    loss = policy_loss + config.value_coef * value_loss - config.entropy_coef * entropy

    kl = lib.estimate_kl(batch.old_logprobs, batch.ref_logprobs)
    update_kl = lib.estimate_kl(batch.old_logprobs, output.logprobs.detach())
    is_clipped = lib.compute_clip_fraction(output.logprobs, batch.old_logprobs, config.clip)
    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "kl": reduce_tokens(kl, batch.loss_mask, batch),
        "update_kl": reduce_tokens(update_kl, batch.loss_mask, batch),
        "clip_fraction": reduce_tokens(is_clipped, batch.loss_mask, batch),
    }
    return loss, metrics


def compute_warmup_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> LossAndMetrics:
    """Like `compute_loss`, with the value loss alone."""
    value_loss = compute_value_loss(config, policy, batch)
    zeros = value_loss.new_zeros(len(batch))
    metrics = {"policy_loss": zeros, "value_loss": value_loss, "kl": zeros, "update_kl": zeros, "clip_fraction": zeros}
    return config.value_coef * value_loss, metrics


def compute_value_loss(config: Config, policy: lib.Policy, batch: lib.TokenBatch) -> Tensor:
    """Return the value loss of each turn. The value head reads the reference policy, so no adapter gets a gradient."""
    import torch

    features = torch.cat(batch.ref_hidden_states).float()
    values = pad_tokens(policy.value_head(features), batch.value_mask)
    token_losses = lib.compute_clipped_value_loss(values, batch.old_values, batch.returns, config.value_clip)
    return reduce_tokens(token_losses, batch.value_mask, batch)


def reduce_tokens(token_values: Tensor, mask: Tensor, batch: lib.TokenBatch) -> Tensor:
    """Reduce [steps, tokens] to [steps], so that the mean over the rollout's steps is the mean over its tokens."""
    return lib.masked_sum(token_values, mask) / batch.mean_token_count


def main(argv: Sequence[str] | None = None) -> None:
    train(lib.parse_config(Config, argv))


if __name__ == "__main__":
    lib.run_command(main)
