"""The baseline of the speed benchmarks: VL-DAC as its released code computes it.

There is one environment and one sample per pass. Every pass is a stock transformers call that starts from the pixels.
"""

import time
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from torch import Tensor, nn

from vldac_lib import objectives
from vldac_lib.config import Config
from vldac_lib.env_factories import make_env_pool
from vldac_lib.env_pool import EnvPool
from vldac_lib.envs import StepResult
from vldac_lib.factories import make_lora_options
from vldac_lib.model import families
from vldac_lib.model.chat_template import ChatTemplate
from vldac_lib.model.fallback_backend import make_model_inputs
from vldac_lib.model.lora import make_peft_config
from vldac_lib.model.value_head import ValueHead
from vldac_lib.prompts import Prompt, PromptBuilder
from vldac_lib.reply_formats import ReplyFormat

ADAM_EPS = 1e-7


@dataclass(frozen=True)
class PlainStep:
    """One step of the rollout. It is also the `PastStep` that the prompt builder reads."""

    observation: StepResult
    prompt: Prompt
    reply: str
    reward: float
    completion_ids: Tensor  # [reply_length]
    old_logprobs: Tensor  # [reply_length]
    ref_logprobs: Tensor  # [reply_length]
    old_value: Tensor  # [1]

    @property
    def action(self) -> str:
        """The environment receives the reply unparsed."""
        return self.reply


class PlainPolicy:
    """A stock PEFT model with a value head, whose replies have exactly `reply_length` tokens.

    Attributes:
        flop_count: Counted as linear.py does: the products with frozen weights, forward and backward.
    """

    def __init__(self, config: Config, reply_length: int) -> None:
        self.temperature = config.temperature
        self.reply_length = reply_length
        self.base_model, self.processor = families.load_model(
            config.model, config.dtype, config.device, config.image_size
        )
        peft_config = make_peft_config(self.base_model, make_lora_options(config))
        self.model: Any = peft.get_peft_model(self.base_model, peft_config).eval()
        hidden_size = self.base_model.config.get_text_config().hidden_size
        self.value_head = ValueHead(hidden_size, config.value_widths, standardize_inputs=False)
        self.value_head.to(self.base_model.device)
        self.chat_template = ChatTemplate(self.base_model, self.processor)

        self.flop_count = 0
        for module in self.model.modules():
            if type(module) is nn.Linear and not module.weight.requires_grad:
                module.register_forward_hook(self._count_flops)

    def _count_flops(self, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs = arguments[0]
        pass_count = 2 if inputs.requires_grad else 1
        self.flop_count += pass_count * 2 * inputs.numel() * layer.out_features

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        parameters = [*self.model.parameters(), *self.value_head.parameters()]
        return [parameter for parameter in parameters if parameter.requires_grad]

    def make_inputs(self, prompt: Prompt, completion_ids: Tensor | None = None) -> Any:
        token_ids = [] if completion_ids is None else completion_ids.tolist()
        return make_model_inputs(self.base_model, self.chat_template, prompt, token_ids)

    def generate(self, prompt: Prompt) -> Tensor:
        """Return sampled token ids, [reply_length]."""
        sequences = self.model.generate(
            **self.make_inputs(prompt),
            do_sample=True,
            temperature=self.temperature,
            top_k=0,
            top_p=1.0,
            suppress_tokens=list(self.chat_template.control_tokens),
            min_new_tokens=self.reply_length,
            max_new_tokens=self.reply_length,
        )
        return sequences[0, -self.reply_length :]

    def compute_logprobs_and_value(self, prompt: Prompt, completion_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of `completion_ids`, [reply_length], and the value of `prompt`, [1]."""
        output = self.model(**self.make_inputs(prompt, completion_ids), output_hidden_states=True, use_cache=False)
        last_prompt_index = -self.reply_length - 1
        logits = output.logits[0, last_prompt_index:-1].float() / self.temperature
        logprobs = logits.log_softmax(-1).gather(1, completion_ids[:, None])[:, 0]
        value_features = output.hidden_states[-1][:, last_prompt_index].detach().float()
        return logprobs, self.value_head(value_features)


def time_plain_loop(
    config: Config, reply_format: ReplyFormat, step_count: int, reply_length: int, include_state: bool = False
) -> dict[str, float]:
    """Return the speed of collecting `step_count` steps and updating on them, under the resolved `config`.

    Args:
        reply_format: Supplies the prompt's instruction. Sampling is not constrained to it.
        include_state: Whether the environment also returns its true state, as it does in the timed run.
    """
    policy = PlainPolicy(config, reply_length)
    optimizer = torch.optim.Adam(policy.get_trainable_parameters(), config.lr, eps=ADAM_EPS)
    env_name = config.env_names[0]
    prompt_builder = PromptBuilder(reply_format, {env_name: config.frames or 1})

    with make_env_pool(replace(config, num_envs=1), include_state=include_state) as env_pool, torch.no_grad():
        observation = env_pool.reset({0: 0})[0]
        assert observation
        prompt = prompt_builder.build_first_prompt(env_name, observation)
        inputs = policy.make_inputs(prompt)
        prompt_length = inputs["input_ids"].shape[1]
        policy.model.generate(**inputs, max_new_tokens=2)  # the first call is slow, so it is not timed

        policy.flop_count = 0
        start_time = time.perf_counter()
        steps = collect_steps(config, policy, env_pool, prompt_builder, observation, prompt, step_count)
    update_policy(config, policy, optimizer, steps)
    seconds = time.perf_counter() - start_time
    return {
        "steps": step_count,
        "seconds": seconds,
        "prompt_tokens": prompt_length,
        "reply_tokens": reply_length,
        "steps_per_second": step_count / seconds,
        "gflops_per_second": policy.flop_count / 1e9 / seconds,
    }


def collect_steps(
    config: Config,
    policy: PlainPolicy,
    env_pool: EnvPool,
    prompt_builder: PromptBuilder,
    observation: StepResult,
    prompt: Prompt,
    step_count: int,
) -> list[PlainStep]:
    """Take `step_count` steps in environment 0, starting from `observation` and its `prompt`."""
    steps = []
    for _ in range(step_count):
        completion_ids = policy.generate(prompt)
        old_logprobs, old_value = policy.compute_logprobs_and_value(prompt, completion_ids)
        ref_logprobs = old_logprobs
        if config.kl_coef:
            with policy.model.disable_adapter():
                ref_logprobs, _ = policy.compute_logprobs_and_value(prompt, completion_ids)

        reply = policy.processor.decode(completion_ids)
        result = env_pool.step({0: reply})[0]
        assert result
        steps.append(
            PlainStep(observation, prompt, reply, result.reward, completion_ids, old_logprobs, ref_logprobs, old_value)
        )
        observation = result
        prompt = prompt_builder.build_next_prompt(env_pool.env_names[0], observation, steps, completion=None)
    return steps


def update_policy(
    config: Config, policy: PlainPolicy, optimizer: torch.optim.Optimizer, steps: list[PlainStep]
) -> None:
    """Run `config.epochs` epochs of PPO on `steps`, accumulating gradients one step at a time."""
    values = torch.cat([step.old_value for step in steps])
    rewards = values.new_tensor([step.reward for step in steps])
    # The last step counts as terminal. That saves the pass for the last observation's value, whose cost a real
    # rollout would spread over hundreds of steps.
    is_last_step = torch.arange(len(steps), device=values.device) == len(steps) - 1
    advantages = objectives.compute_gae(
        rewards, values, values.roll(-1), is_last_step, is_last_step, config.gamma, config.gae_lambda
    )
    returns = advantages + values
    advantages = objectives.normalize_advantages(advantages, config.advantage_eps)

    parameters = optimizer.param_groups[0]["params"]
    for _ in range(config.epochs):
        for index, step in enumerate(steps):
            logprobs, value = policy.compute_logprobs_and_value(step.prompt, step.completion_ids)
            ppo_losses = objectives.compute_ppo_loss(logprobs, step.old_logprobs, advantages[index], config.clip)
            token_losses = ppo_losses + config.kl_coef * objectives.estimate_kl(logprobs, step.ref_logprobs)
            value_loss = objectives.compute_clipped_value_loss(value, step.old_value, returns[index], config.clip)
            loss = token_losses.mean() + config.value_coef * value_loss
            (loss / config.minibatch_size).backward()

            if (index + 1) % config.minibatch_size == 0 or index == len(steps) - 1:
                nn.utils.clip_grad_norm_(parameters, config.max_grad_norm).item()  # item() synchronizes the device
                optimizer.step()
                optimizer.zero_grad()
