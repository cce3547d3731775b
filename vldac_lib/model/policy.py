"""A vision-language model as a policy: log-probabilities of sampled tokens, next-token distributions and values."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vldac_lib.errors import UsageError
from vldac_lib.grammar import AllowedTokens, Grammar
from vldac_lib.linear import freeze_and_enable_cpu_kernels
from vldac_lib.model.backend import Backend, ForwardOutput, TokenSequence, select_logits
from vldac_lib.model.backend_check import UnsupportedModelError, make_fallback_backend, make_packed_backend
from vldac_lib.model.batch import Completion, TokenBatch
from vldac_lib.model.chat_template import ChatTemplate
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters, LoraOptions
from vldac_lib.model.packed_backend import PackedBackend
from vldac_lib.model.prompt_encoder import EncodedPrompt, PromptEncoder
from vldac_lib.model.value_head import ValueHead
from vldac_lib.model.views import call_with_recomputation
from vldac_lib.model.whitening import Whitener
from vldac_lib.objectives import compute_entropy
from vldac_lib.prompts import Prompt
from vldac_lib.reply_formats import ReplyFormat
from vldac_lib.runtime import Runtime

MAX_LOGITS_PER_CHUNK = 2**26
SAFE_WEIGHT_MAGNITUDE = 1  # trained weights below it cannot make a float32 or bfloat16 output overflow
MASKED_LOGIT = -1e30  # its probability is exactly zero, and unlike -inf it keeps the entropy finite


@dataclass(frozen=True)
class PolicyOutput:
    logprobs: Tensor  # [steps, tokens], padded like the batch's loss_mask
    entropy: Tensor  # [steps, tokens]
    forward_output: ForwardOutput

    @property
    def value_features(self) -> Tensor:
        """The hidden states at the last prompt token, [steps, hidden_size], with their gradient."""
        return self.forward_output.get_value_features()

    def get_token_hidden_states(self, completions: Sequence[Completion]) -> list[Tensor]:
        """Return each completion's states before its sampled tokens, or at its last prompt token if it has none."""
        hidden_states = []
        for completion, last_prompt_index in zip(completions, self.forward_output.last_prompt_indices, strict=True):
            indices = [last_prompt_index + index for index in completion.sampled_indices or (0,)]
            hidden_states.append(self.forward_output.hidden_states[indices])
        return hidden_states


class Policy:
    """Adds adapters to `model`, and a value head beside it.

    Args:
        seed: Determines the initial adapter and value head.
        initial_adapter: Weights to start from, which also become the reference policy.
    """

    adapter_is_policy = True

    def __init__(
        self,
        model: Any,
        processor: Any,
        reply_format: ReplyFormat,
        lora_options: LoraOptions,
        *,
        image_size: int,
        temperature: float,
        value_widths: Sequence[int],
        standardize_value_inputs: bool,
        gradient_checkpointing: bool,
        seed: int,
        runtime: Runtime,
        initial_adapter: dict[str, Tensor] | None = None,
    ) -> None:
        self.model = model
        self.processor = processor
        self.reply_format = reply_format
        self.temperature = temperature
        self.runtime = runtime
        self.device: torch.device = model.device
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        self.chat_template = ChatTemplate(model, processor)
        self.grammar = Grammar(reply_format, self.chat_template, vocab_size, self.device)
        self.prompt_encoder = PromptEncoder(model, self.chat_template, image_size, runtime)

        freeze_and_enable_cpu_kernels(model, runtime.profiler)
        torch.manual_seed(seed)
        self.lora = LoraAdapters(model, lora_options, runtime.profiler, initial_state=initial_adapter)
        self.value_head = ValueHead(hidden_size, value_widths, standardize_value_inputs).to(self.device)

        backend_arguments = (model, self.lora, self.prompt_encoder, gradient_checkpointing)
        packed_backend = None
        try:
            packed_backend = make_packed_backend(*backend_arguments)
        except UnsupportedModelError as error:
            print(f"warning: {model.name_or_path} runs one prompt at a time, unpacked: {error}.", file=sys.stderr)
        self.backend: Backend = packed_backend or make_fallback_backend(*backend_arguments)
        self._whitener = self._make_whitener(packed_backend)

    def _make_whitener(self, backend: PackedBackend | None) -> Whitener | None:
        if not self.lora.whitened_layers:
            return None
        if backend is None:
            raise UsageError("--lora-init whitened needs a model that can be packed. Use --lora-init random.")
        for recurrent_module in backend.decoder.recurrent_modules:
            if not set(recurrent_module.modules()).isdisjoint(self.lora.whitened_layers):
                raise UsageError("--lora-init whitened cannot fit recurrent --lora-modules. Use --lora-init random.")
        if self.lora.has_initial_state:  # its B is not zero, so another A would be another policy
            return None
        return Whitener(backend, self.lora, self.reply_format.pools_reply_tokens, self.runtime.process_group)

    def initialize_adapters(self, completions: Sequence[Completion]) -> None:
        """Fit whitened adapters, if there are any, to the first rollout. The policy does not change."""
        if self._whitener:
            self._whitener.fit([completion.sequence for completion in completions])

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        """Raise `PromptTooLongError` if a prompt and its reply exceed the model's context."""
        for prompt in prompts:
            self.chat_template.check_text_size(prompt)
        encoded_prompts = self.backend.encode_prompts(prompts)
        for prompt, encoded_prompt in zip(prompts, encoded_prompts, strict=True):
            reply_token_budget = self.reply_format.get_token_budget(prompt.actions)
            self.chat_template.check_length(prompt, len(encoded_prompt), reply_token_budget)
        return encoded_prompts

    def compute_logprobs(self, batch: TokenBatch, adapter: str = DEFAULT_ADAPTER) -> PolicyOutput:
        """Return each sampled token's log-probability, under the temperature and the mask it was sampled with."""
        sequences = [completion.sequence for completion in batch.completions]
        has_frozen_states = all(states is not None for states in batch.frozen_hidden_states)
        output = self.backend.forward(sequences, adapter, batch.frozen_hidden_states if has_frozen_states else None)

        output_indices = []
        token_ids = []
        allowed_tokens: list[AllowedTokens] = []
        for completion, last_prompt_index in zip(batch.completions, output.last_prompt_indices, strict=True):
            output_indices += [last_prompt_index + index for index in completion.sampled_indices]
            token_ids += [completion.completion_ids[index] for index in completion.sampled_indices]
            allowed_tokens += completion.allowed_tokens
        logprobs, entropy = self._score_in_chunks(output.logit_inputs[output_indices], allowed_tokens, token_ids)

        # The two stay separate tensors, so that a loss without the entropy does not pay for its gradient.
        zeros = logprobs.new_zeros(batch.loss_mask.shape)
        padded_logprobs = zeros.masked_scatter(batch.loss_mask, logprobs)
        padded_entropy = zeros.masked_scatter(batch.loss_mask, entropy)
        return PolicyOutput(padded_logprobs, padded_entropy, output)

    def _score_in_chunks(
        self, logit_inputs: Tensor, allowed_tokens: list[AllowedTokens], token_ids: list[int]
    ) -> tuple[Tensor, Tensor]:
        chunk_size = max(1, MAX_LOGITS_PER_CHUNK // self.grammar.vocab_size)
        if len(token_ids) <= chunk_size or not _needs_whole_vocabulary(allowed_tokens):
            return self._score_tokens(logit_inputs, allowed_tokens, token_ids)
        # The logits are too large to keep, so the backward pass computes those of each chunk again.
        logprobs = []
        entropies = []
        for start in range(0, len(token_ids), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_logprobs, chunk_entropy = call_with_recomputation(
                self._score_tokens, logit_inputs[chunk], allowed_tokens[chunk], token_ids[chunk]
            )
            logprobs.append(chunk_logprobs)
            entropies.append(chunk_entropy)
        return torch.cat(logprobs), torch.cat(entropies)

    def _score_tokens(
        self, logit_inputs: Tensor, allowed_tokens: list[AllowedTokens], token_ids: list[int]
    ) -> tuple[Tensor, Tensor]:
        logprobs, column_ids = self.compute_distribution(logit_inputs, allowed_tokens, self.backend.compute_logits)
        columns = torch.searchsorted(column_ids, column_ids.new_tensor(token_ids))
        return logprobs.gather(1, columns[:, None])[:, 0], compute_entropy(logprobs)

    def compute_distribution(
        self,
        logit_inputs: Tensor,
        allowed_tokens: Sequence[AllowedTokens],
        compute_logits: Callable[[Tensor, Tensor | None], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return the next token's float32 log-probabilities, [rows, columns], and each column's token id.

        The samplers and the trainer all call this. `compute_logits` is like `Backend.compute_logits`.
        """
        column_ids = None
        if not _needs_whole_vocabulary(allowed_tokens):
            candidate_ids = sorted({token_id for allowed in allowed_tokens for token_id in allowed})
            column_ids = torch.tensor(candidate_ids, dtype=torch.long, device=self.device)
        logits = compute_logits(logit_inputs, column_ids).float() / self.temperature

        mask_indices = {allowed: index for index, allowed in enumerate(dict.fromkeys(allowed_tokens))}
        if mask_indices:
            masks = torch.stack([self.grammar.get_mask(allowed) for allowed in mask_indices])
            disallowed_mask = ~select_logits(masks, column_ids)
            if len(mask_indices) > 1:
                disallowed_mask = disallowed_mask[[mask_indices[allowed] for allowed in allowed_tokens]]
            logits.masked_fill_(disallowed_mask, MASKED_LOGIT)
        if column_ids is None:
            column_ids = torch.arange(self.grammar.vocab_size, device=self.device)
        return logits.log_softmax(-1), column_ids

    @torch.no_grad()
    def compute_value_features(self, prompts: Sequence[Prompt], batch_size: int) -> Tensor:
        """Return the value head's input for `prompts`, [prompts, hidden_size]."""
        features = [self.value_head.mean.new_empty(0, len(self.value_head.mean))]
        for start in range(0, len(prompts), batch_size):
            encoded_prompts = self.encode_prompts(prompts[start : start + batch_size])
            output = self.backend.forward([TokenSequence(prompt) for prompt in encoded_prompts], DEFAULT_ADAPTER)
            features.append(output.get_value_features())
        return torch.cat(features)

    @torch.no_grad()
    def has_finite_outputs(self, replies: Sequence[Completion]) -> bool:
        """Return whether the log-probabilities and the value of the first of `replies` are finite."""
        weights = [*self.lora.parameters(), *self.value_head.parameters()]
        if all(weight.abs().max() < SAFE_WEIGHT_MAGNITUDE for weight in weights):
            return True
        output = self.compute_logprobs(TokenBatch.from_completions(replies[:1], self.device))
        values = self.value_head(output.value_features)
        return bool(output.logprobs.isfinite().all() and values.isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        return {
            "adapters": self.lora.state_dict(),
            "value": self.value_head.state_dict(),
            "encoder": self.prompt_encoder.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lora.load_state_dict(state["adapters"])
        self.value_head.load_state_dict(state["value"])
        self.prompt_encoder.load_state_dict(state["encoder"])


def _needs_whole_vocabulary(allowed_tokens: Sequence[AllowedTokens]) -> bool:
    return any(isinstance(allowed, str) for allowed in allowed_tokens)
