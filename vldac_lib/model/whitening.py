"""Whitened LoRA initialization: each A reads what observations vary in, and not the prompt template.

Only a few percent of a hidden state depend on the image. So a random A mostly reads the template, and RL learns how
often to take each action long before it learns to use the image. B is still zero, so the policy does not change.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from vldac_lib.distributed import ProcessGroup
from vldac_lib.model import packing
from vldac_lib.model.backend import TokenSequence
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters, LoraLinear
from vldac_lib.model.packed_backend import PackedBackend

MAX_FIT_TOKENS = 8192
OBSERVATION_LABEL = -1
MIN_RELATIVE_STD = 0.1  # limits the gain of directions that the observations barely span
RANK_TOLERANCE = 1e-3  # directions with a lower relative standard deviation are arbitrary, and are zeroed


class Whitener:
    """
    Args:
        pools_reply_tokens: Whether all occurrences of a token in replies are represented by their mean.
    """

    def __init__(
        self, backend: PackedBackend, lora: LoraAdapters, pools_reply_tokens: bool, process_group: ProcessGroup
    ) -> None:
        self.backend = backend
        self.lora = lora
        self.pools_reply_tokens = pools_reply_tokens
        self.process_group = process_group

    @torch.no_grad()
    def fit(self, sequences: Sequence[TokenSequence]) -> None:
        """Set each whitened A from `sequences`. An observation is what lies between the common start and end."""
        sequences = self._subsample(sequences)
        prompts = [prompt for prompt, _ in sequences]
        image_token_id = self.backend.image_token_id
        prefix_length = self.backend.get_shared_prefix_length(prompts)
        max_suffix_length = min(map(len, prompts)) - prefix_length - 1
        reversed_ids = torch.stack([prompt.input_ids.flip(0)[:max_suffix_length] for prompt in prompts])
        suffix_length = packing.count_common_text_tokens(reversed_ids, image_token_id)

        # A reply attends to text far more than to a frame. At full gain, each text token would enlarge an update.
        observations = [prompt.input_ids[prefix_length : len(prompt) - suffix_length] for prompt in prompts]
        text_token_count = fmean(int((token_ids != image_token_id).sum()) for token_ids in observations)
        gain = self.lora.options.whitened_gain / (1 + text_token_count)

        device = self.backend.model.device
        labels = torch.tensor(self._label_tokens(sequences, prefix_length, suffix_length), device=device)
        batch = packing.pack_sequences(sequences, range(len(sequences)), prefix_length, device)
        with ExitStack() as hooks:
            for layer in self.lora.whitened_layers:
                linear = self.lora.substitutes[DEFAULT_ADAPTER][layer]
                hooks.enter_context(linear.register_forward_pre_hook(partial(_fit_lora_a, labels, gain)))
            embeddings, inputs = self.backend.embed_batch(batch, self.backend.make_layout(batch))
            self.backend.decoder.forward(embeddings, inputs, DEFAULT_ADAPTER)

        state = {key: weight.cpu() for key, weight in self.lora.state_dict().items()}
        self.lora.load_state_dict(self.process_group.broadcast_from_main(lambda: state))

    def _subsample(self, sequences: Sequence[TokenSequence]) -> Sequence[TokenSequence]:
        prefix_length = self.backend.get_shared_prefix_length([prompt for prompt, _ in sequences])
        token_count = sum(len(prompt) + len(completion_ids) - prefix_length for prompt, completion_ids in sequences)
        return sequences[:: 1 + token_count // MAX_FIT_TOKENS]

    def _label_tokens(self, sequences: Sequence[TokenSequence], prefix_length: int, suffix_length: int) -> list[int]:
        """Label each packed token by its position in the template, by its id in a reply, or as an observation's."""
        template_length = prefix_length + suffix_length
        labels = list(range(prefix_length))
        for prompt, completion_ids in sequences:
            labels += [OBSERVATION_LABEL] * (len(prompt) - template_length)
            labels += reversed(range(prefix_length, template_length))
            unique_keys = range(len(labels), len(labels) + len(completion_ids))
            reply_keys = completion_ids if self.pools_reply_tokens else unique_keys
            labels += [template_length + key for key in reply_keys]
        return labels


def _fit_lora_a(labels: Tensor, gain: float, linear: LoraLinear, args: tuple[Tensor]) -> None:
    """Set the A of `linear` from its input, [1, tokens, in_features], whose tokens have `labels`."""
    inputs = args[0][0].double()
    in_features = inputs.shape[1]
    is_observation = labels == OBSERVATION_LABEL

    # Project the means of the other labels out of the observations.
    _, label_indices, counts = labels[~is_observation].unique(return_inverse=True, return_counts=True)
    sums = inputs.new_zeros(len(counts), in_features).index_add_(0, label_indices, inputs[~is_observation])
    template_basis = torch.linalg.svd(sums / counts[:, None], full_matrices=False).Vh[: in_features // 2]
    observations = inputs[is_observation]
    residuals = observations - observations @ template_basis.T @ template_basis

    _, stds, directions = torch.linalg.svd(residuals / len(residuals) ** 0.5, full_matrices=False)
    stds = stds[: len(linear.lora_a), None]
    largest_std = float(stds[0])
    whitened_directions = directions[: len(stds)] / stds.clamp(min=MIN_RELATIVE_STD * largest_std + 1e-6)
    is_spanned = stds > RANK_TOLERANCE * largest_std
    linear.lora_a.zero_()[: len(stds)] = gain * whitened_directions * is_spanned
