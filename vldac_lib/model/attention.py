"""Attention over a packed batch, whose rows share a prefix.

The decoder sees one sequence, [prefix, row 0, row 1, ...]. So the prefix runs once, with its gradient, and no padding
passes through the layers. Only the operations that mix tokens need the row boundaries, which a layout holds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from vldac_lib.model.backend import PrefixCache


class LayerCache(NamedTuple):
    prefix_keys: Tensor  # [key_heads, prefix_length, head_size], like the next
    prefix_values: Tensor
    row_keys: Tensor  # [rows, key_heads, capacity, head_size], like the next
    row_values: Tensor


class PackedLayout:
    """The layout of one pass over a shared prefix and the rows that follow it.

    Args:
        row_lengths: Token count of each row, without the shared or cached prefix.
        bidirectional_mask: [tokens]. Each run of marked tokens attends to all of itself, as Gemma's images do.
        cached_prefixes: For each row, keys and values that lie before its tokens and start with the shared prefix.
        recurrent_cache: A transformers cache, for the state of recurrent layers. If it is given, the pass also
            stores the keys and values of attention layers in `layer_caches`.
    """

    def __init__(
        self,
        prefix_length: int,
        row_lengths: list[int],
        device: torch.device,
        bidirectional_mask: Tensor | None = None,
        cached_prefixes: Sequence[PrefixCache | None] | None = None,
        recurrent_cache: Any = None,
    ) -> None:
        self.prefix_length = prefix_length
        self.row_count = len(row_lengths)
        self.width = max(row_lengths)
        self.bidirectional_mask = bidirectional_mask
        self.cached_prefixes = cached_prefixes or [None] * self.row_count
        self.cached_lengths = [cached.length - prefix_length if cached else 0 for cached in self.cached_prefixes]
        self.recurrent_cache = recurrent_cache
        self.layer_caches: dict[int, LayerCache] = {}

        self.row_lengths = torch.tensor(row_lengths, device=device)
        self._row_offsets = (self.row_lengths.cumsum(0) - self.row_lengths)[:, None]
        columns = torch.arange(self.width, device=device)
        self._token_mask = columns < self.row_lengths[:, None]  # [rows, width]; False for padding
        self._pad_indices = torch.where(self._token_mask, self._row_offsets + columns, 0).flatten()
        self._unpad_indices = self._token_mask.flatten().nonzero()[:, 0]
        self._needs_padding = min(row_lengths) < self.width
        self._masks: dict[tuple[int | None, int], tuple[Tensor | None, Tensor]] = {}

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Map inputs of shape [1, heads, tokens, head_size] to an output of shape [1, tokens, heads, head_size]."""
        group_size = query.shape[1] // key.shape[1]
        is_plain_causal = self.recurrent_cache is None and self.bidirectional_mask is None and window is None
        if self.row_count == 1 and is_plain_causal:  # one long row needs no square mask
            key = key.repeat_interleave(group_size, 1)
            value = value.repeat_interleave(group_size, 1)
            return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale).transpose(1, 2)

        prefix_query, row_query = self._split(query)
        prefix_key, row_key = self._split(key)
        prefix_value, row_value = self._split(value)
        if any(self.cached_prefixes):
            row_key, row_value = self._prepend_cached(layer_index, row_key, row_value)
        if self.recurrent_cache is not None:
            tensors = (prefix_key[0], prefix_value[0], row_key, row_value)
            self.layer_caches[layer_index] = LayerCache(*(tensor.clone() for tensor in tensors))
        if (window, group_size) not in self._masks:
            self._masks[window, group_size] = (self._make_prefix_mask(window), self._make_row_mask(window, group_size))
        prefix_mask, row_mask = self._masks[window, group_size]

        row_count, head_count, width, head_size = row_query.shape
        row_key = torch.cat([prefix_key.expand(row_count, -1, -1, -1), row_key], dim=2)
        row_value = torch.cat([prefix_value.expand(row_count, -1, -1, -1), row_value], dim=2)
        # Query heads that share a key head are stacked along the sequence, which avoids copying the keys.
        stacked_query = row_query.reshape(row_count, -1, group_size * width, head_size)
        output = scaled_dot_product_attention(stacked_query, row_key, row_value, row_mask, scale=scale)
        output = output.reshape(row_count, head_count, width, -1).transpose(1, 2).flatten(0, 1)
        if self._needs_padding:
            output = output.index_select(0, self._unpad_indices)
        if self.prefix_length:
            prefix_output = scaled_dot_product_attention(
                prefix_query,
                prefix_key,
                prefix_value,
                prefix_mask,
                is_causal=prefix_mask is None,
                scale=scale,
                enable_gqa=True,
            )
            output = torch.cat([prefix_output[0].transpose(0, 1), output])
        return output[None]

    def run_recurrent(self, layer: Callable[..., Tensor], hidden_states: Tensor) -> Tensor:
        """Run a recurrent layer on whole rows, padded on the left with zeros, which leave its state at zero."""
        padding_lengths = (~self._token_mask).sum(1, keepdim=True)
        positions = torch.arange(self.prefix_length + self.width, device=hidden_states.device) - padding_lengths
        token_indices = torch.where(
            positions < self.prefix_length, positions.clamp(min=-1), self._row_offsets + positions
        )
        zero_and_tokens = pad(hidden_states[0], (0, 0, 1, 0))
        rows = zero_and_tokens.index_select(0, token_indices.flatten() + 1).unflatten(0, token_indices.shape)
        outputs = layer(rows, self.recurrent_cache)
        output_mask = positions >= self.prefix_length
        output_mask[0] = positions[0] >= 0  # the first row supplies the prefix
        return outputs[output_mask][None]

    def _split(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Split [1, heads, tokens, size] into [1, heads, prefix_length, size] and [rows, heads, width, size]."""
        tokens = packed[0].transpose(0, 1)
        prefix, rows = tokens.split([self.prefix_length, len(tokens) - self.prefix_length])
        if self._needs_padding:
            rows = rows.index_select(0, self._pad_indices)
        return prefix.transpose(0, 1)[None], rows.unflatten(0, self._token_mask.shape).transpose(1, 2)

    def _prepend_cached(self, layer_index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        padding = (0, 0, 0, max(self.cached_lengths))
        all_keys = pad(keys, padding)
        all_values = pad(values, padding)
        for row, (cached, length) in enumerate(zip(self.cached_prefixes, self.cached_lengths, strict=True)):
            if cached:
                cached_keys, cached_values = cached.layers[layer_index]
                all_keys[row, :, :length] = cached_keys[:, self.prefix_length :]
                all_keys[row, :, length : length + self.width] = keys[row]
                all_values[row, :, :length] = cached_values[:, self.prefix_length :]
                all_values[row, :, length : length + self.width] = values[row]
        return all_keys, all_values

    def _make_prefix_mask(self, window: int | None) -> Tensor | None:
        """Return what the prefix may attend to, or None if that is plain causal attention."""
        if not window or window >= self.prefix_length:
            return None
        positions = torch.arange(self.prefix_length, device=self.row_lengths.device)
        distances = positions[:, None] - positions
        return (distances >= 0) & (distances < window)

    def _make_row_mask(self, window: int | None, group_size: int) -> Tensor:
        """Return what the rows may attend to, [rows or 1, 1, group_size * width, keys]."""
        key_count = self.prefix_length + max(self.cached_lengths) + self.width
        key_positions = torch.arange(key_count, device=self.row_lengths.device)
        cached_lengths = self.cached_lengths if any(self.cached_prefixes) else [0]
        first_positions = self.prefix_length + key_positions.new_tensor(cached_lengths)[:, None]
        query_positions = (first_positions + key_positions[: self.width])[..., None]
        mask = key_positions <= query_positions  # padding is on the right, so this also hides it
        if self.bidirectional_mask is not None:
            row_tokens = self.bidirectional_mask[self.prefix_length :]
            in_block = row_tokens[self._pad_indices].view_as(self._token_mask) & self._token_mask
            query_blocks = in_block * (1 + (~in_block).cumsum(1))  # constant within a block, and 0 outside
            key_columns = (key_positions - first_positions + 1).clamp(0, self.width + 1)
            key_blocks = pad(query_blocks, (1, 1)).gather(1, key_columns.expand(self.row_count, -1))
            in_same_block = (query_blocks[..., None] == key_blocks[:, None]) & in_block[..., None]
            mask = mask | in_same_block
        if window:
            mask = mask & (key_positions > query_positions - window)
        return torch.cat([mask] * group_size, dim=1)[:, None]


class DecodeLayout:
    """The layout of one new token per row, over the keys and values that `prefill_layout` stored.

    A row's cache holds its prompt, padding up to `prompt_width`, and then its new tokens up to `length`.
    """

    GROWTH_TOKENS = 64

    def __init__(self, prefill_layout: PackedLayout) -> None:
        self.prefix_length = prefill_layout.prefix_length
        self.layer_caches = prefill_layout.layer_caches
        self.recurrent_cache = prefill_layout.recurrent_cache
        row_lengths = prefill_layout.row_lengths
        self.prompt_lengths = row_lengths + row_lengths.new_tensor(prefill_layout.cached_lengths)
        self.prompt_width = max(prefill_layout.cached_lengths) + prefill_layout.width
        self.length = self.prompt_width
        self.capacity = self.prompt_width
        self._disallowed_masks: dict[int | None, Tensor] = {}

    def advance(self, rows: list[int]) -> None:
        """Keep only `rows`, which may repeat, and reserve the position of their next token."""
        if rows != list(range(len(self.prompt_lengths))):
            indices = self.prompt_lengths.new_tensor(rows)
            self.prompt_lengths = self.prompt_lengths[indices]
            self.recurrent_cache.reorder_cache(indices)
            self._transform_rows(lambda tensor: tensor[indices])
        if self.length == self.capacity:
            self.capacity += self.GROWTH_TOKENS
            self._transform_rows(lambda tensor: pad(tensor, (0, 0, 0, self.GROWTH_TOKENS)).contiguous())
        self.length += 1
        self._disallowed_masks.clear()

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Map inputs of shape [1, heads, rows, head_size] to an output of shape [1, rows, heads, head_size]."""
        cache = self.layer_caches[layer_index]
        row_keys = cache.row_keys[:, :, : self.length]
        row_values = cache.row_values[:, :, : self.length]
        row_keys[:, :, -1] = key[0].transpose(0, 1)
        row_values[:, :, -1] = value[0].transpose(0, 1)
        if window not in self._disallowed_masks:
            self._disallowed_masks[window] = self._make_disallowed_mask(window)

        row_count, key_head_count, _, head_size = row_keys.shape
        grouped_query = query[0].transpose(0, 1).reshape(row_count, key_head_count, -1, head_size) * scale
        prefix_scores = torch.einsum("bhgd,hpd->bhgp", grouped_query, cache.prefix_keys)
        scores = torch.cat([prefix_scores, grouped_query @ row_keys.mT], dim=-1)
        scores.masked_fill_(self._disallowed_masks[window], -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
        prefix_weights, row_weights = weights.split([self.prefix_length, self.length], dim=-1)
        output = torch.einsum("bhgp,hpd->bhgd", prefix_weights, cache.prefix_values) + row_weights @ row_values
        return output.reshape(1, row_count, -1, row_values.shape[-1])

    def run_recurrent(self, layer: Callable[..., Tensor], hidden_states: Tensor) -> Tensor:
        return layer(hidden_states.transpose(0, 1), self.recurrent_cache).transpose(0, 1)

    def get_prefix_cache(self, row: int) -> PrefixCache:
        prompt_length = int(self.prompt_lengths[row])

        def join(prefix: Tensor, rows: Tensor) -> Tensor:
            new_tokens = rows[row, :, self.prompt_width : self.length]
            return torch.cat([prefix, rows[row, :, :prompt_length], new_tokens], dim=1)

        layers = {}
        for index, cache in self.layer_caches.items():
            layers[index] = (join(cache.prefix_keys, cache.row_keys), join(cache.prefix_values, cache.row_values))
        return PrefixCache(self.prefix_length + prompt_length + self.length - self.prompt_width, layers)

    def _transform_rows(self, transform: Callable[[Tensor], Tensor]) -> None:
        for index, cache in self.layer_caches.items():
            self.layer_caches[index] = cache._replace(
                row_keys=transform(cache.row_keys), row_values=transform(cache.row_values)
            )

    def _make_disallowed_mask(self, window: int | None) -> Tensor:
        """Return what the new tokens may not attend to, [rows, 1, 1, prefix_length + length]."""
        columns = torch.arange(-self.prefix_length, self.length, device=self.prompt_lengths.device)
        prompt_lengths = self.prompt_lengths[:, None]
        is_prompt_column = columns < self.prompt_width
        mask = is_prompt_column & (columns >= prompt_lengths)
        if window:
            skipped_padding = is_prompt_column * (self.prompt_width - prompt_lengths)
            mask |= self.length - 1 - columns - skipped_padding >= window
        return mask[:, None, None]


Layout = PackedLayout | DecodeLayout
