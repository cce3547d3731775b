"""The interface between a policy and the code that runs its language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from vldac_lib.model.prompt_encoder import EncodedPrompt
from vldac_lib.prompts import Prompt


class TokenSequence(NamedTuple):
    prompt: EncodedPrompt
    completion_ids: Sequence[int] = ()


class PrefixCache(NamedTuple):
    """The keys and values of a dialogue so far, which its next turn need not compute again."""

    length: int
    layers: dict[int, tuple[Tensor, Tensor]]  # by layer index; each [key_heads, length, head_size]


@dataclass(frozen=True)
class ForwardOutput:
    """
    Attributes:
        hidden_states: The decoder's output, [tokens, hidden_size].
        logit_inputs: What `Backend.compute_logits` takes, [tokens, width].
        last_prompt_indices: Each sequence's last prompt token in both tensors. Its completion tokens follow it.
        frozen_pieces: For each sequence, the pieces of the first LoRA layer's input, if they can be reused.
    """

    hidden_states: Tensor
    logit_inputs: Tensor
    last_prompt_indices: list[int]
    frozen_pieces: Sequence[Sequence[Tensor]] | None = None

    def get_value_features(self) -> Tensor:
        """Return the hidden state at each sequence's last prompt token, [sequences, hidden_size], in float32."""
        return self.hidden_states[self.last_prompt_indices].float()


class KVCache(Protocol):
    """The state of one batch while it decodes. A sequence keeps its index in the batch throughout.

    Read a sequence's results before the next `decode` in which it is inactive.
    """

    def get_frozen_hidden_states(self, index: int) -> Tensor | None:
        """Return the first LoRA layer's input, [length, hidden_size], if a later pass can start from it."""

    def get_prefix_cache(self, index: int) -> PrefixCache | None:
        """Return the sequence's keys and values, if a later `prefill` can use them."""


class Backend(Protocol):
    merges_dialogue_turns: bool  # whether consecutive turns of a dialogue cost one pass over the last
    max_decode_batch_size: int | None

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]: ...

    def get_shared_prefix_length(self, prompts: Sequence[EncodedPrompt]) -> int:
        """Return the number of leading tokens that a batch of `prompts` computes only once."""

    def forward(
        self, sequences: Sequence[TokenSequence], adapter: str, frozen_hidden_states: Sequence[Tensor] | None = None
    ) -> ForwardOutput:
        """Run the decoder on `sequences`.

        Args:
            frozen_hidden_states: Input to the first LoRA layer, [length, hidden_size] per sequence.
                If given, the layers below it are skipped.
        """

    def compute_frozen_hidden_states(self, sequences: Sequence[TokenSequence]) -> Sequence[Tensor | None]:
        """Return what `forward` takes as `frozen_hidden_states`, or None where nothing can be reused."""

    def prefill(
        self, sequences: Sequence[TokenSequence], cached_prefixes: Sequence[PrefixCache | None]
    ) -> tuple[ForwardOutput, KVCache]:
        """Like `forward` with the default adapter, and also return the cache for `decode`."""

    def decode(self, token_ids: Tensor, active_mask: Tensor, cache: KVCache) -> Tensor:
        """Append one token to each active sequence, and return the next logit inputs, [batch_size, width].

        `token_ids` and `active_mask` are [batch_size], on the CPU. An inactive sequence never becomes active again,
        and its output is undefined.
        """

    def compute_logits(self, logit_inputs: Tensor, token_ids: Tensor | None) -> Tensor:
        """Return the logits of `token_ids`, [rows, len(token_ids)], or of the whole vocabulary for None."""


def select_logits(logits: Tensor, token_ids: Tensor | None) -> Tensor:
    """The `compute_logits` of a backend whose logit inputs are already logits."""
    return logits if token_ids is None else logits[:, token_ids]
