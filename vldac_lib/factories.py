"""A resolved config as the constructor arguments of the policy, the learner and the sampler."""

import sys

from torch import Tensor

from vldac_lib.config import Config
from vldac_lib.errors import UsageError
from vldac_lib.learner import Learner
from vldac_lib.logprob_gap import LogprobGapLimit
from vldac_lib.model import families
from vldac_lib.model.lora import LoraOptions
from vldac_lib.model.policy import Policy
from vldac_lib.optimizer import CosineSchedule
from vldac_lib.prompts import PromptBuilder
from vldac_lib.runtime import Runtime
from vldac_lib.samplers import Sampler, TransformersSampler
from vldac_lib.vllm_sampler import VllmSampler, VllmUnavailableError, is_vllm_available


def make_lora_options(config: Config) -> LoraOptions:
    whitened_modules, whitened_gain = config.get_whitening_options()
    return LoraOptions(
        rank=config.lora_rank,
        alpha=config.lora_alpha,
        modules=config.lora_modules,
        layers=config.lora_layers,
        whitened_modules=whitened_modules if config.lora_init == "whitened" else None,
        whitened_gain=whitened_gain,
    )


def make_policy(
    config: Config,
    prompt_builder: PromptBuilder,
    runtime: Runtime | None = None,
    initial_adapter: dict[str, Tensor] | None = None,
) -> Policy:
    assert config.image_size, "the config is not resolved"
    model, processor = families.load_model(config.model, config.dtype, config.device, config.image_size)
    return Policy(
        model,
        processor,
        prompt_builder.reply_format,
        make_lora_options(config),
        image_size=config.image_size,
        temperature=config.temperature,
        value_widths=config.value_widths,
        standardize_value_inputs=config.standardise_features,
        gradient_checkpointing=config.gradient_checkpointing,
        seed=config.seed,
        runtime=runtime or Runtime(),
        initial_adapter=initial_adapter,
    )


def make_gap_limit(config: Config) -> LogprobGapLimit:
    return LogprobGapLimit(config.dtype, config.temperature, config.max_logprob_gap)


def make_learner(config: Config, policy: Policy) -> Learner:
    decay_steps = max(config.total_steps or 1, config.min_lr_decay_steps)
    return Learner(
        policy,
        lr=config.lr,
        value_lr=config.value_lr or config.lr,
        lr_schedule=CosineSchedule(config.lr_decay_updates, decay_steps, config.lr_final_ratio),
        max_grad_norm=config.max_grad_norm,
        epochs=config.epochs,
        minibatch_size=config.minibatch_size,
        micro_batch_tokens=config.micro_batch_tokens,
        gap_limit=make_gap_limit(config),
        seed=config.seed,
    )


def make_sampler(config: Config, policy: Policy, prompt_builder: PromptBuilder, greedy: bool = False) -> Sampler:
    """Return the sampler that `config.sampler` asks for. With "auto", a failure of vLLM is only a warning."""
    max_dialogue_tokens = prompt_builder.max_dialogue_tokens
    if config.sampler == "vllm" or (config.sampler == "auto" and is_vllm_available(policy)):
        try:
            return VllmSampler(
                policy,
                num_envs=config.num_envs,
                max_images=max(max_dialogue_tokens or 0, *prompt_builder.frame_counts.values()),  # a token per image
                max_dialogue_tokens=max_dialogue_tokens,
                gap_limit=make_gap_limit(config),
                greedy=greedy,
            )
        except VllmUnavailableError as error:
            if config.sampler == "vllm":
                raise UsageError(f"--sampler vllm cannot be used: {error}. Use --sampler transformers.") from None
            print(f"warning: sampling with transformers, not vLLM: {error}.", file=sys.stderr)
    return TransformersSampler(policy, greedy, cache_dialogues=max_dialogue_tokens is not None)
