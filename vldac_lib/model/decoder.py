"""The layer loop over a model's own decoder layers, for packed batches, from any layer and with any adapter."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vldac_lib.model import families
from vldac_lib.model.attention import Layout
from vldac_lib.model.lora import LoraAdapters
from vldac_lib.model.views import CheckpointedLayer, make_view

ATTENTION_IMPLEMENTATION = "vldac_packed"


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. `layout` reaches it through the layer's keyword arguments."""
    if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return layout.attend(module.layer_idx, query, key, value, scale, kwargs.get("sliding_window")), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _attend)


class PackedRecurrentLayer(nn.Module):
    """Runs a recurrent token mixer, such as Qwen3.5's linear attention, on a packed batch."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor, layout: Layout, **_: Any) -> Tensor:
        return layout.run_recurrent(self.layer, hidden_states)


@dataclass(frozen=True)
class DecoderInputs:
    """What all layers of one pass share."""

    layout: Layout
    position_ids: Tensor | None  # [1, tokens], unless positions have three axes
    position_embeddings: list[Any]  # per layer
    image_mask: Tensor | None  # [tokens]
    deepstack_features: Sequence[Tensor]  # [image_tokens, hidden_size] to add after each of the first layers


class PackedDecoder:
    def __init__(self, model: Any, lora: LoraAdapters, gradient_checkpointing: bool) -> None:
        self.decoder = model.get_decoder()
        self.layer_count = len(self.decoder.layers)
        self.recurrent_modules = [layer.linear_attn for layer in self.decoder.layers if hasattr(layer, "linear_attn")]
        self._has_multimodal_positions = families.has_multimodal_positions(model)
        self._has_rotary_per_layer_type = "layer_type" in inspect.signature(self.decoder.rotary_emb.forward).parameters
        self._config = copy.copy(self.decoder.config)
        self._config._attn_implementation = ATTENTION_IMPLEMENTATION
        self._layers = {
            adapter: self._make_layer_views(substitutes, gradient_checkpointing)
            for adapter, substitutes in lora.substitutes.items()
        }

    def _make_layer_views(
        self, lora_substitutes: dict[nn.Module, Any], gradient_checkpointing: bool
    ) -> list[nn.Module]:
        substitutes = dict(lora_substitutes)
        for module in self.recurrent_modules:
            substitutes[module] = PackedRecurrentLayer(make_view(module, lora_substitutes))
        views = []
        for layer in self.decoder.layers:
            view = make_view(layer, substitutes)
            for module in view.modules():
                if hasattr(module, "config"):
                    module.config = self._config
            views.append(CheckpointedLayer(view) if gradient_checkpointing else view)
        return views

    def prepare_inputs(
        self,
        hidden_states: Tensor,
        position_ids: Tensor,
        layout: Layout,
        image_mask: Tensor | None = None,
        deepstack_features: Sequence[Tensor] = (),
    ) -> DecoderInputs:
        """`hidden_states` gives the dtype and device. `position_ids` is [tokens, axes]; one axis is always valid."""
        if self._has_multimodal_positions:
            rotary_positions = position_ids.T[:, None].expand(3, -1, -1)
        else:
            rotary_positions = position_ids.T
        rotary = self.decoder.rotary_emb
        if self._has_rotary_per_layer_type:
            layer_types = self._config.layer_types
            by_type = {name: rotary(hidden_states, rotary_positions, name) for name in set(layer_types)}
            position_embeddings = [by_type[name] for name in layer_types]
        else:
            position_embeddings = [rotary(hidden_states, rotary_positions)] * self.layer_count
        layer_position_ids = None if self._has_multimodal_positions else rotary_positions
        return DecoderInputs(layout, layer_position_ids, position_embeddings, image_mask, deepstack_features)

    def run_layers(
        self, hidden_states: Tensor, inputs: DecoderInputs, adapter: str, start_layer: int, end_layer: int
    ) -> Tensor:
        """Run the layers in `range(start_layer, end_layer)` on `hidden_states`, [tokens, hidden_size]."""
        layers = self._layers[adapter]
        hidden_states = hidden_states[None]
        for index in range(start_layer, end_layer):
            hidden_states = layers[index](
                hidden_states,
                attention_mask=None,
                position_ids=inputs.position_ids,
                position_embeddings=inputs.position_embeddings[index],
                layout=inputs.layout,
            )
            if index < len(inputs.deepstack_features):
                hidden_states = hidden_states.clone()
                hidden_states[0, inputs.image_mask] += inputs.deepstack_features[index]
        return hidden_states[0]

    def forward(self, hidden_states: Tensor, inputs: DecoderInputs, adapter: str, start_layer: int = 0) -> Tensor:
        """Run all layers from `start_layer` and the final norm. Input and output are [tokens, hidden_size]."""
        hidden_states = self.run_layers(hidden_states, inputs, adapter, start_layer, self.layer_count)
        return self.decoder.norm(hidden_states[None])[0]
