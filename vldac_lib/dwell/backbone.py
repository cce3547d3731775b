"""The frozen VLM as a transformer over continuous tokens, with one adapter for the policy and one for the dynamics."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from vldac_lib.errors import UsageError
from vldac_lib.linear import freeze_and_enable_cpu_kernels
from vldac_lib.model.attention import PackedLayout
from vldac_lib.model.backend_check import UnsupportedModelError, make_packed_backend
from vldac_lib.model.chat_template import ChatTemplate
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters, LoraOptions
from vldac_lib.model.prompt_encoder import PromptEncoder
from vldac_lib.runtime import Runtime

POLICY_ADAPTER = DEFAULT_ADAPTER
WORLD_MODEL_ADAPTER = "world"
PLACEHOLDER_ID = -1  # marks the position of a continuous token among token ids
MAX_CACHED_TEXTS = 4096


def keep_layers(decoder: Any, layer_indices: Sequence[int]) -> None:
    """Remove all layers but `layer_indices` from a language model, in place."""
    layer_count = len(decoder.layers)
    is_increasing = list(layer_indices) == sorted(set(layer_indices))
    if not is_increasing or max(layer_indices) >= layer_count:
        raise UsageError(
            f"--layers must increase, and lie within this model's 0 to {layer_count - 1}; it is {list(layer_indices)}."
        )
    decoder.layers = nn.ModuleList(decoder.layers[index] for index in layer_indices)
    if layer_types := getattr(decoder.config, "layer_types", None):
        decoder.config.layer_types = [layer_types[index] for index in layer_indices]
    decoder.config.num_hidden_layers = len(layer_indices)
    for new_index, layer in enumerate(decoder.layers):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = new_index


def get_common_prefix_length(rows: Sequence[tuple[int, ...]]) -> int:
    """Return the number of leading token ids that all `rows` share."""
    prefix_length = 0
    for column in zip(*set(rows), strict=False):
        if len(set(column)) > 1:
            break
        prefix_length += 1
    return prefix_length


class Backbone:
    """Freezes `model` and adds both adapters to it, in place. Their initial weights come from torch's generator."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        lora_options: LoraOptions,
        *,
        image_size: int,
        gradient_checkpointing: bool,
        runtime: Runtime,
    ) -> None:
        self.model = model
        self.processor = processor
        self.device: torch.device = model.device
        chat_template = ChatTemplate(model, processor)
        self.prompt_encoder = PromptEncoder(model, chat_template, image_size, runtime)
        self._tokenize = lru_cache(MAX_CACHED_TEXTS)(chat_template.encode_untemplated)

        freeze_and_enable_cpu_kernels(model, runtime.profiler)
        self.lora = LoraAdapters(model, lora_options, runtime.profiler, extra_adapters=[WORLD_MODEL_ADAPTER])
        try:
            self._decoder = make_packed_backend(model, self.lora, self.prompt_encoder, gradient_checkpointing).decoder
        except UnsupportedModelError as error:
            raise UsageError(
                f"Dwell cannot pass slots through {model.name_or_path}: {error}. Name another --model."
            ) from None

    def forward(self, texts: Sequence[str], tokens: Tensor, adapter: str, output_length: int) -> Tensor:
        """Run the decoder on each text followed by its continuous tokens, packed into one batch.

        Text attends causally, and the prefix that all texts share runs once. A row's continuous tokens attend to its
        text and to each other in both directions.

        Args:
            tokens: [rows, token_count, hidden_size].

        Returns:
            The float32 final hidden states of each row's last tokens, [rows, output_length, hidden_size].
        """
        row_count, token_count, _ = tokens.shape
        text_ids = [self._tokenize(text) for text in texts]
        prefix_length = get_common_prefix_length(text_ids)
        packed_ids = list(text_ids[0][:prefix_length])
        packed_positions = list(range(prefix_length))
        row_lengths = []
        for row_text_ids in text_ids:
            row_ids = [*row_text_ids[prefix_length:], *[PLACEHOLDER_ID] * token_count]
            packed_ids += row_ids
            packed_positions += range(prefix_length, prefix_length + len(row_ids))
            row_lengths.append(len(row_ids))
        input_ids = torch.tensor(packed_ids, device=self.device)
        position_ids = torch.tensor(packed_positions, device=self.device)[:, None]

        placeholder_mask = input_ids == PLACEHOLDER_ID
        placeholder_indices = placeholder_mask.nonzero()[:, 0]
        embeddings = self.model.get_input_embeddings()(input_ids.clamp(min=0))
        embeddings = embeddings.index_copy(0, placeholder_indices, tokens.flatten(0, 1).to(embeddings.dtype))

        layout = PackedLayout(prefix_length, row_lengths, self.device, bidirectional_mask=placeholder_mask)
        decoder_inputs = self._decoder.prepare_inputs(embeddings, position_ids, layout)
        hidden_states = self._decoder.forward(embeddings, decoder_inputs, adapter)

        output_indices = placeholder_indices.view(row_count, token_count)[:, -output_length:]
        outputs = hidden_states.index_select(0, output_indices.flatten())
        return outputs.float().unflatten(0, output_indices.shape)
