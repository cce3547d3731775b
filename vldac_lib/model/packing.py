"""Packing sequences into one unpadded row of tokens: [shared prefix, rest of row 0, rest of row 1, ...]."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vldac_lib.model.backend import PrefixCache, TokenSequence
from vldac_lib.model.prompt_encoder import EncodedPrompt, ImageFeatures


@dataclass(frozen=True)
class PackedBatch:
    """A row is a sequence that is really computed. Several sequences may share one."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens, axes]
    images: list[ImageFeatures]  # in the order of their tokens
    prefix_length: int
    row_lengths: list[int]  # without the shared or cached prefix
    cached_prefixes: list[PrefixCache | None]  # per row
    row_sequences: list[int]  # per row: the index of the sequence whose tokens it holds
    sequence_rows: list[int]  # per sequence: its row
    last_prompt_indices: list[int]  # per sequence: the index of its last prompt token in `input_ids`

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Pack one [length, ...] tensor per sequence in the same way as the tokens."""
        row_tensors = [tensors[index] for index in self.row_sequences]
        return _pack_rows(row_tensors, self.prefix_length, self.row_lengths)

    def split(self, packed: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each sequence's shared prefix and row of `packed`, [tokens, ...]."""
        prefix, *rows = packed.split([self.prefix_length, *self.row_lengths])
        return [(prefix, rows[row]) for row in self.sequence_rows]


def count_common_text_tokens(token_ids: Tensor, image_token_id: int) -> int:
    """Return the number of leading columns of `token_ids`, [rows, length], that hold one non-image token."""
    is_common = ((token_ids == token_ids[0]) & (token_ids != image_token_id)).all(0)
    return int(is_common.cumprod(0).sum())


def get_shared_prefix_length(prompts: Sequence[EncodedPrompt], image_token_id: int) -> int:
    """Return the number of leading text tokens common to all `prompts`, leaving each at least one other token."""
    max_length = min(map(len, prompts)) - 1
    return count_common_text_tokens(torch.stack([prompt.input_ids[:max_length] for prompt in prompts]), image_token_id)


def assign_rows(sequences: Sequence[TokenSequence], merge_turns: bool) -> list[int]:
    """Return, for each sequence, the index of the sequence that is computed in its place.

    Identical sequences are computed once. With `merge_turns`, so are the consecutive turns of a dialogue.
    """
    hosts = list(range(len(sequences)))
    if merge_turns:
        for index in reversed(range(len(sequences) - 1)):
            prompt, completion_ids = sequences[index]
            if sequences[index + 1].prompt.source.extends(prompt.source, completion_ids):
                hosts[index] = hosts[index + 1]
    keys = []
    for prompt, completion_ids in sequences:
        keys.append((prompt.input_ids.numpy().tobytes(), tuple(map(id, prompt.images)), tuple(completion_ids)))
    host_by_key = {keys[host]: host for host in hosts}
    return [host_by_key[keys[host]] for host in hosts]


def pack_sequences(
    sequences: Sequence[TokenSequence],
    hosts: Sequence[int],
    prefix_length: int,
    device: torch.device,
    cached_prefixes: Sequence[PrefixCache | None] | None = None,
) -> PackedBatch:
    """
    Args:
        hosts: The result of `assign_rows`.
        prefix_length: Number of leading tokens shared by all sequences, computed once.
        cached_prefixes: Keys and values of each sequence's earlier turns, whose tokens are left out.
    """
    row_by_host = {host: row for row, host in enumerate(dict.fromkeys(hosts))}
    row_prefixes = [cached_prefixes[host] if cached_prefixes else None for host in row_by_host]
    row_ids = []
    row_positions = []
    row_lengths = []
    images: list[ImageFeatures] = []
    for host, cached_prefix in zip(row_by_host, row_prefixes, strict=True):
        prompt, completion_ids = sequences[host]
        assert prompt.position_ids is not None
        completion_positions = prompt.position_ids[:, -1:] + 1 + torch.arange(len(completion_ids))
        row_ids.append(torch.cat([prompt.input_ids, prompt.input_ids.new_tensor(completion_ids)]))
        row_positions.append(torch.cat([prompt.position_ids, completion_positions], dim=1).T)
        row_lengths.append(len(row_ids[-1]) - (cached_prefix.length if cached_prefix else prefix_length))
        cached_image_count = len(prompt.images) - len(prompt.source.images) if cached_prefix else 0
        images += prompt.images[cached_image_count:]

    row_ends = list(itertools.accumulate(row_lengths, initial=prefix_length))[1:]
    sequence_rows = [row_by_host[host] for host in hosts]
    last_prompt_indices = []
    for (prompt, _), row in zip(sequences, sequence_rows, strict=True):
        later_token_count = len(row_ids[row]) - len(prompt)
        last_prompt_indices.append(row_ends[row] - later_token_count - 1)
    return PackedBatch(
        input_ids=_pack_rows(row_ids, prefix_length, row_lengths).to(device),
        position_ids=_pack_rows(row_positions, prefix_length, row_lengths).to(device),
        images=images,
        prefix_length=prefix_length,
        row_lengths=row_lengths,
        cached_prefixes=row_prefixes,
        row_sequences=list(row_by_host),
        sequence_rows=sequence_rows,
        last_prompt_indices=last_prompt_indices,
    )


def _pack_rows(row_tensors: Sequence[Tensor], prefix_length: int, row_lengths: Sequence[int]) -> Tensor:
    suffixes = [tensor[len(tensor) - length :] for tensor, length in zip(row_tensors, row_lengths, strict=True)]
    return torch.cat([row_tensors[0][:prefix_length], *suffixes])


def embed_tokens(model: Any, input_ids: Tensor, images: Sequence[ImageFeatures]) -> tuple[Tensor, list[Tensor]]:
    """Return the input embeddings with `images` in place, [tokens, hidden_size], and any deepstack features."""
    image_mask = input_ids == model.config.image_token_id
    embeddings = model.get_input_embeddings()(input_ids.masked_fill(image_mask, 0))
    if not images:
        return embeddings, []
    features = torch.cat([image.features for image in images]).to(embeddings.dtype)
    image_embeddings, *deepstack_features = features.split(embeddings.shape[1], dim=-1)
    embeddings[image_mask] = image_embeddings
    return embeddings, deepstack_features
