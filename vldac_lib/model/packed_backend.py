"""The fast backend, on any device: cached image features, and one packed pass in which a shared prefix runs once."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vldac_lib.model import families, packing
from vldac_lib.model.attention import DecodeLayout, PackedLayout
from vldac_lib.model.backend import ForwardOutput, KVCache, PrefixCache, TokenSequence
from vldac_lib.model.decoder import DecoderInputs, PackedDecoder
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters
from vldac_lib.model.packing import PackedBatch
from vldac_lib.model.prompt_encoder import EncodedPrompt, PromptEncoder
from vldac_lib.prompts import Prompt

SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


class PackedKVCache:
    """Identical sequences share a row until the first `decode`, and the rows of finished sequences are dropped."""

    def __init__(self, batch: PackedBatch, layout: PackedLayout, output: ForwardOutput, has_recurrence: bool) -> None:
        self.layout = DecodeLayout(layout)
        self.sequence_rows = dict(enumerate(batch.sequence_rows))
        last_token_indices = list(itertools.accumulate(batch.row_lengths, initial=batch.prefix_length - 1))[1:]
        self.position_ids = batch.position_ids[last_token_indices]  # [rows, axes]
        self.frozen_pieces = [list(pieces) for pieces in output.frozen_pieces or ()]
        self.has_recurrence = has_recurrence

    def advance(self, active_indices: list[int]) -> None:
        """Give each of these sequences a row, in this order, with a position for its next token."""
        rows = [self.sequence_rows[index] for index in active_indices]
        self.layout.advance(rows)
        self.position_ids = self.position_ids[rows] + 1
        self.sequence_rows = {index: row for row, index in enumerate(active_indices)}

    def get_frozen_hidden_states(self, index: int) -> Tensor | None:
        return torch.cat(self.frozen_pieces[index]) if self.frozen_pieces else None

    def get_prefix_cache(self, index: int) -> PrefixCache | None:
        return None if self.has_recurrence else self.layout.get_prefix_cache(self.sequence_rows[index])


class PackedBackend:
    """A `Backend`. Create it with `make_packed_backend`, which checks it against the model's own forward pass."""

    merges_dialogue_turns = True
    max_decode_batch_size: int | None = None

    def __init__(
        self, model: Any, lora: LoraAdapters, prompt_encoder: PromptEncoder, gradient_checkpointing: bool
    ) -> None:
        layer_types = getattr(model.get_decoder().config, "layer_types", None) or ()
        if unsupported_types := set(layer_types) - SUPPORTED_LAYER_TYPES:
            raise NotImplementedError(f"it has {' and '.join(sorted(unsupported_types))} layers")
        self.model = model
        self.prompt_encoder = prompt_encoder
        self.decoder = PackedDecoder(model, lora, gradient_checkpointing)
        self.first_lora_layer = lora.first_layer
        self.image_token_id: int = model.config.image_token_id
        self.has_bidirectional_images = model.config.model_type in families.BIDIRECTIONAL_IMAGE_MODELS
        self._embedding = model.get_input_embeddings()
        self._lm_head = model.get_output_embeddings()

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        return self.prompt_encoder.encode_prompts(prompts)

    def get_shared_prefix_length(self, prompts: Sequence[EncodedPrompt]) -> int:
        return packing.get_shared_prefix_length(prompts, self.image_token_id)

    def forward(
        self, sequences: Sequence[TokenSequence], adapter: str, frozen_hidden_states: Sequence[Tensor] | None = None
    ) -> ForwardOutput:
        batch = self._pack(sequences)
        embeddings, inputs = self.embed_batch(batch, self.make_layout(batch))
        if frozen_hidden_states is None:
            packed_frozen_states = self._run_frozen_layers(embeddings, inputs)
        else:
            packed_frozen_states = batch.pack(frozen_hidden_states)
        return self._run_lora_layers(sequences, batch, packed_frozen_states, inputs, adapter)

    def compute_frozen_hidden_states(self, sequences: Sequence[TokenSequence]) -> Sequence[Tensor | None]:
        if not self._can_reuse_frozen_states(sequences):
            return [None] * len(sequences)
        batch = self._pack(sequences)
        embeddings, inputs = self.embed_batch(batch, self.make_layout(batch))
        return [torch.cat(pieces) for pieces in batch.split(self._run_frozen_layers(embeddings, inputs))]

    def prefill(
        self, sequences: Sequence[TokenSequence], cached_prefixes: Sequence[PrefixCache | None]
    ) -> tuple[ForwardOutput, KVCache]:
        if all(cached_prefixes):
            prefix_length = 0
        else:
            shared_length = self.get_shared_prefix_length([prompt for prompt, _ in sequences])
            prefix_length = min([shared_length, *(cached.length for cached in cached_prefixes if cached)])
        hosts = packing.assign_rows(sequences, merge_turns=False)
        batch = packing.pack_sequences(sequences, hosts, prefix_length, self.model.device, cached_prefixes)
        layout = self.make_layout(batch, DynamicCache(config=self.decoder.decoder.config))
        embeddings, inputs = self.embed_batch(batch, layout)
        frozen_states = self._run_frozen_layers(embeddings, inputs)
        output = self._run_lora_layers(sequences, batch, frozen_states, inputs, DEFAULT_ADAPTER)
        return output, PackedKVCache(batch, layout, output, has_recurrence=bool(self.decoder.recurrent_modules))

    def decode(self, token_ids: Tensor, active_mask: Tensor, cache: KVCache) -> Tensor:
        assert isinstance(cache, PackedKVCache)
        active_indices = active_mask.nonzero()[:, 0].tolist()
        cache.advance(active_indices)
        embeddings = self._embedding(token_ids[active_mask].to(self.model.device))
        inputs = self.decoder.prepare_inputs(embeddings, cache.position_ids, cache.layout)
        frozen_states = self._run_frozen_layers(embeddings, inputs)
        if cache.frozen_pieces:
            for index, piece in zip(active_indices, frozen_states.split(1), strict=True):
                cache.frozen_pieces[index].append(piece)
        hidden_states = self.decoder.forward(frozen_states, inputs, DEFAULT_ADAPTER, self.first_lora_layer)
        outputs = hidden_states.new_zeros(len(token_ids), hidden_states.shape[1])
        outputs[active_indices] = hidden_states
        return outputs

    def compute_logits(self, logit_inputs: Tensor, token_ids: Tensor | None) -> Tensor:
        if token_ids is None:
            return self._lm_head(logit_inputs)
        bias = None if self._lm_head.bias is None else self._lm_head.bias[token_ids]
        return torch.nn.functional.linear(logit_inputs, self._lm_head.weight[token_ids], bias)

    def make_layout(self, batch: PackedBatch, recurrent_cache: Any = None) -> PackedLayout:
        return PackedLayout(
            batch.prefix_length,
            batch.row_lengths,
            self.model.device,
            bidirectional_mask=batch.input_ids == self.image_token_id if self.has_bidirectional_images else None,
            cached_prefixes=batch.cached_prefixes,
            recurrent_cache=recurrent_cache,
        )

    def embed_batch(self, batch: PackedBatch, layout: PackedLayout) -> tuple[Tensor, DecoderInputs]:
        """Return the input of the first layer, [tokens, hidden_size], and the inputs that all layers share."""
        embeddings, deepstack_features = packing.embed_tokens(self.model, batch.input_ids, batch.images)
        image_mask = batch.input_ids == self.image_token_id
        inputs = self.decoder.prepare_inputs(embeddings, batch.position_ids, layout, image_mask, deepstack_features)
        return embeddings, inputs

    def _pack(self, sequences: Sequence[TokenSequence]) -> PackedBatch:
        prefix_length = self.get_shared_prefix_length([prompt for prompt, _ in sequences])
        hosts = packing.assign_rows(sequences, merge_turns=True)
        return packing.pack_sequences(sequences, hosts, prefix_length, self.model.device)

    def _can_reuse_frozen_states(self, sequences: Sequence[TokenSequence]) -> bool:
        # In a dialogue, each turn would hold a copy of the states of all earlier turns.
        return self.first_lora_layer > 0 and not any(prompt.source.history for prompt, _ in sequences)

    def _run_frozen_layers(self, embeddings: Tensor, inputs: DecoderInputs) -> Tensor:
        return self.decoder.run_layers(embeddings, inputs, DEFAULT_ADAPTER, 0, self.first_lora_layer)

    def _run_lora_layers(
        self,
        sequences: Sequence[TokenSequence],
        batch: PackedBatch,
        frozen_states: Tensor,
        inputs: DecoderInputs,
        adapter: str,
    ) -> ForwardOutput:
        hidden_states = self.decoder.forward(frozen_states, inputs, adapter, self.first_lora_layer)
        frozen_pieces = batch.split(frozen_states) if self._can_reuse_frozen_states(sequences) else None
        return ForwardOutput(hidden_states, hidden_states, batch.last_prompt_indices, frozen_pieces)
