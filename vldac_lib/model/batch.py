"""Sampled replies: one `Completion`, and a `TokenBatch` of them as the tensors that a loss function reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vldac_lib.grammar import AllowedTokens
from vldac_lib.model.backend import TokenSequence
from vldac_lib.model.prompt_encoder import EncodedPrompt
from vldac_lib.prompts import Prompt


@dataclass(frozen=True)
class Completion:
    """A prompt and the exact tokens generated for it. A token is "sampled" unless the grammar forced it."""

    prompt: EncodedPrompt
    completion_ids: tuple[int, ...]
    text: str
    sampled_indices: tuple[int, ...]  # into completion_ids
    allowed_tokens: tuple[AllowedTokens, ...]  # per sampled token, like the next two
    logprobs: tuple[float, ...] = ()
    entropies: tuple[float, ...] = ()
    # By-products of sampling with the trainer's own model:
    value_features: Tensor | None = None  # [hidden_size]
    frozen_hidden_states: Tensor | None = None  # [token_count, hidden_size], the first LoRA layer's input

    @property
    def source_prompt(self) -> Prompt:
        return self.prompt.source

    @property
    def sequence(self) -> TokenSequence:
        """The tokens that the model computes: the prompt, and the completion before its last sampled token."""
        length = self.sampled_indices[-1] if self.sampled_indices else 0
        return TokenSequence(self.prompt, self.completion_ids[:length])

    @property
    def token_count(self) -> int:
        return len(self.prompt) + len(self.sequence.completion_ids)


def pad_rows(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """Return one number per sampled token of each completion as a float32 tensor, [steps, tokens]."""
    tensors = [torch.tensor(row, dtype=torch.float32) for row in rows]
    return pad_sequence(tensors, batch_first=True).to(device)


@dataclass(frozen=True)
class TokenBatch:
    """Columns with one entry per environment step. `batch[indices]` selects steps, and `batch.NAME` reads a column.

    `Learner.prepare_batch` provides these columns, in which "tokens" are the sampled ones, padded to one width:
        loss_mask: [steps, tokens], False for padding.
        old_logprobs: [steps, tokens], under the trainer's policy before the update.
        sampler_logprobs: [steps, tokens], as the sampler computed them.
        ref_logprobs: [steps, tokens], under the reference policy, or None.
        value_features: [steps, hidden_size], at the last prompt token, without gradient.
    A script adds its own, such as advantages, with `with_columns`.
    """

    completions: Sequence[Completion]
    columns: Mapping[str, Tensor | Sequence[Any] | None]
    metrics: Mapping[str, float] = field(default_factory=dict)  # of the whole batch's preparation

    @classmethod
    def from_completions(cls, completions: Sequence[Completion], device: torch.device) -> "TokenBatch":
        """Return a batch with only the columns that `Policy.compute_logprobs` needs."""
        lengths = torch.tensor([len(completion.sampled_indices) for completion in completions])
        loss_mask = torch.arange(int(lengths.max())) < lengths[:, None]
        frozen_hidden_states = [completion.frozen_hidden_states for completion in completions]
        return cls(completions, {"loss_mask": loss_mask.to(device), "frozen_hidden_states": frozen_hidden_states})

    def with_columns(self, **columns: Tensor | Sequence[Any] | None) -> "TokenBatch":
        """Return a batch with these columns added or replaced."""
        for name, column in columns.items():
            if column is not None and len(column) != len(self):
                raise ValueError(f"the column {name} has {len(column)} entries, but the batch has {len(self)} steps")
        return replace(self, columns={**self.columns, **columns})

    def __len__(self) -> int:
        return len(self.completions)

    def __getitem__(self, indices: Sequence[int]) -> "TokenBatch":
        indices = list(indices)
        columns: dict[str, Tensor | Sequence[Any] | None] = {}
        for name, column in self.columns.items():
            if column is None:
                columns[name] = None
            elif isinstance(column, Tensor):
                columns[name] = column[indices]
            else:
                columns[name] = [column[index] for index in indices]
        return TokenBatch([self.completions[index] for index in indices], columns)

    def __getattr__(self, name: str) -> Any:
        columns = vars(self).get("columns", {})
        if name not in columns:
            raise AttributeError(f"the batch has no column {name!r}; its columns are {', '.join(columns)}")
        return columns[name]
