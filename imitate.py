"""A supervised start: train on the actions of an environment's expert.

python imitate.py --env sokoban --total-steps 4096 --out runs/start
python vldac.py --env sokoban --init runs/start
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import vldac_lib as lib
import vldac_lib.vagen as vagen_lib  # like lib, it imports each name on first use

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Config(vagen_lib.DialogueConfig):
    """Train a vision-language model on the episodes of an environment's expert."""

    base_script = "imitate"

    method: Literal["imitation"] = "imitation"
    """Identifies the method in the run's config.yaml."""
    taught_tokens: int | None = lib.positive(None)
    """Train on only this many of each reply's first unforced tokens. None: on all."""

    def get_min_update_count(self) -> int:
        return 1  # there is no value head to warm up

    def get_warmup_steps(self) -> int:
        return 0

    def validate(self) -> None:
        super().validate()
        if self.context == "summary":
            raise lib.UsageError("--context is summary, but an expert writes no summaries; use dialogue or frames.")


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its directory."""
    include_state = config.format is not None  # the expert's tagged sections describe it
    with (
        lib.start_run(config, __file__, make_prompt_builder) as run,
        lib.make_env_pool(run.config, "expert", runtime=run.runtime, include_state=include_state) as env_pool,
    ):
        config = run.config
        policy = lib.make_policy(config, run.prompt_builder, run.runtime, run.initial_adapter)
        learner = lib.make_learner(config, policy)
        agent = vagen_lib.ExpertAgent(policy, config.reply)
        collector = lib.make_collector(config, env_pool, agent, run.prompt_builder)
        eval_sampler = lib.make_sampler(replace(config, sampler="transformers"), policy, run.prompt_builder)
        open_eval_agent = lib.SamplerAgent(eval_sampler).open

        for update_index in run.iterate_updates(policy, learner, collector, open_eval_agent=open_eval_agent):
            if config.context == "frames":
                rollout = collector.collect_steps(config.rollout_steps)
            else:  # a checkpoint cannot restore an unfinished dialogue
                rollout = collector.collect_groups(group_size=1, min_steps=config.num_envs * config.rollout_steps)
            if update_index == 0:
                policy.initialize_adapters(rollout.completions)

            completions = [truncate_targets(completion, config.taught_tokens) for completion in rollout.completions]
            batch = learner.prepare_supervised_batch(completions)
            metrics = learner.update(batch, partial(compute_loss, policy), update_index)
            run.log_update(rollout, {"value_loss": None, "kl": None, "logprob_gap": None, **metrics})
    return run.directory


def make_prompt_builder(config: Config) -> lib.PromptBuilder:
    return vagen_lib.make_prompt_builder(config)


def truncate_targets(completion: lib.Completion, token_count: int | None) -> lib.Completion:
    """Return `completion` with only its first `token_count` unforced tokens as targets. None keeps all."""
    return replace(
        completion,
        sampled_indices=completion.sampled_indices[:token_count],
        allowed_tokens=completion.allowed_tokens[:token_count],
    )


def compute_loss(policy: lib.Policy, batch: lib.TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each step's cross-entropy, under the temperature and the token masks that RL samples with, and metrics."""
    output = policy.compute_logprobs(batch)
    loss = -lib.masked_mean(output.logprobs, batch.loss_mask)
    return loss, {"policy_loss": loss, "entropy": lib.masked_mean(output.entropy, batch.loss_mask)}


def main(argv: Sequence[str] | None = None) -> None:
    train(lib.parse_config(Config, argv))


if __name__ == "__main__":
    lib.run_command(main)
