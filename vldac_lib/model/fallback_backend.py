"""The backend for any model: unmodified transformers, one sequence at a time. It is also the packed one's oracle."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from vldac_lib.model import families
from vldac_lib.model.backend import ForwardOutput, KVCache, PrefixCache, TokenSequence, select_logits
from vldac_lib.model.chat_template import ChatTemplate
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters
from vldac_lib.model.prompt_encoder import EncodedPrompt
from vldac_lib.model.views import CheckpointedLayer, make_view
from vldac_lib.prompts import Prompt


def make_model_inputs(model: Any, chat_template: ChatTemplate, prompt: Prompt, completion_ids: Sequence[int]) -> Any:
    """Return the model's arguments. In masks and token types, a completion's tokens repeat the prompt's last."""
    texts = chat_template.render_messages(prompt)
    messages = prompt.get_messages()
    inputs = families.run_processor(chat_template.processor, ["".join(texts)], [prompt.all_images])
    message_inputs = [inputs]
    if prompt.history:
        message_inputs = [
            families.run_processor(chat_template.processor, [text], [message.images])
            for text, message in zip(texts, messages, strict=True)
        ]
    replies = [*map(chat_template.get_preceding_ids, messages[1:]), completion_ids]

    token_shape = inputs["input_ids"].shape
    for name, tensor in inputs.items():
        if not name.endswith(("_ids", "attention_mask")) or tensor.shape[:2] != token_shape:
            continue
        pieces = []
        for message_input, reply_ids in zip(message_inputs, replies, strict=True):
            pieces.append(message_input[name])
            pieces.append(tensor.new_tensor([reply_ids]) if name == "input_ids" else tensor[:, [-1] * len(reply_ids)])
        inputs[name] = torch.cat(pieces, dim=1)
    return inputs.to(model.device, model.dtype)


def make_model_views(model: Any, lora: LoraAdapters, gradient_checkpointing: bool) -> dict[str, Any]:
    """Return a view of the whole model for each adapter."""
    views = {}
    for adapter, lora_substitutes in lora.substitutes.items():
        substitutes = dict(lora_substitutes)
        if gradient_checkpointing:
            for layer in model.get_decoder().layers:
                substitutes[layer] = CheckpointedLayer(make_view(layer, lora_substitutes))
        views[adapter] = make_view(model, substitutes)
    return views


@dataclass
class FallbackKVCache:
    prompt: EncodedPrompt
    completion_ids: list[int]
    model_cache: transformers.Cache | None

    def get_frozen_hidden_states(self, index: int) -> Tensor | None:
        return None

    def get_prefix_cache(self, index: int) -> PrefixCache | None:
        return None


class FallbackBackend:
    """A `Backend` whose logit inputs are the logits.

    Args:
        models: The model to call for each adapter.
        use_cache: If False, `decode` computes the whole sequence again.
    """

    merges_dialogue_turns = False
    max_decode_batch_size: int | None = 1  # some models keep the position offset of the last prompt as an attribute

    def __init__(self, models: dict[str, Any], chat_template: ChatTemplate, use_cache: bool = True) -> None:
        self.models = models
        self.chat_template = chat_template
        self.use_cache = use_cache
        parameter_names = inspect.signature(models[DEFAULT_ADAPTER].forward).parameters
        # The argument's name depends on the version of transformers.
        self._cache_argument = "cache" if "cache" in parameter_names else "past_key_values"

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        encoded_prompts = []
        for prompt in prompts:
            inputs = make_model_inputs(self.models[DEFAULT_ADAPTER], self.chat_template, prompt, ())
            encoded_prompts.append(EncodedPrompt(prompt, inputs["input_ids"][0].cpu()))
        return encoded_prompts

    def get_shared_prefix_length(self, prompts: Sequence[EncodedPrompt]) -> int:
        return 0

    def forward(
        self, sequences: Sequence[TokenSequence], adapter: str, frozen_hidden_states: Sequence[Tensor] | None = None
    ) -> ForwardOutput:
        hidden_states = []
        logits = []
        last_prompt_indices = [0]
        for sequence in sequences:
            output, _ = self._run_sequence(sequence, adapter, use_cache=False)
            hidden_states.append(output.hidden_states)
            logits.append(output.logit_inputs)
            last_prompt_indices.append(last_prompt_indices[-1] + len(output.hidden_states))
        return ForwardOutput(torch.cat(hidden_states), torch.cat(logits), last_prompt_indices[:-1])

    def compute_frozen_hidden_states(self, sequences: Sequence[TokenSequence]) -> Sequence[Tensor | None]:
        return [None] * len(sequences)

    def prefill(
        self, sequences: Sequence[TokenSequence], cached_prefixes: Sequence[PrefixCache | None]
    ) -> tuple[ForwardOutput, KVCache]:
        (sequence,) = sequences
        output, model_cache = self._run_sequence(sequence, DEFAULT_ADAPTER, self.use_cache)
        return output, FallbackKVCache(sequence.prompt, list(sequence.completion_ids), model_cache)

    def decode(self, token_ids: Tensor, active_mask: Tensor, cache: KVCache) -> Tensor:
        assert isinstance(cache, FallbackKVCache)
        cache.completion_ids.append(int(token_ids))
        if cache.model_cache is None:
            return self.forward([TokenSequence(cache.prompt, cache.completion_ids)], DEFAULT_ADAPTER).logit_inputs[-1:]
        model = self.models[DEFAULT_ADAPTER]
        cache_argument = {self._cache_argument: cache.model_cache}
        return model(input_ids=token_ids[None].to(model.device), use_cache=True, **cache_argument).logits[0]

    def compute_logits(self, logit_inputs: Tensor, token_ids: Tensor | None) -> Tensor:
        return select_logits(logit_inputs, token_ids)

    def _run_sequence(self, sequence: TokenSequence, adapter: str, use_cache: bool) -> tuple[ForwardOutput, Any]:
        """Return the output from the last prompt token on, and the model's cache if `use_cache`."""
        model = self.models[adapter]
        inputs = make_model_inputs(model, self.chat_template, sequence.prompt.source, sequence.completion_ids)
        output_length = len(sequence.completion_ids) + 1
        head_inputs = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            outputs = model(**inputs, logits_to_keep=output_length, use_cache=use_cache)
        output = ForwardOutput(head_inputs[-1][0, -output_length:], outputs.logits[0, -output_length:], [0])
        return output, outputs.get(self._cache_argument) if use_cache else None
