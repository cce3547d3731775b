"""Choosing a backend at start-up. One is used only if it reproduces the logits of the model's own forward pass."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vldac_lib.model.backend import Backend, TokenSequence
from vldac_lib.model.fallback_backend import FallbackBackend, make_model_views
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters
from vldac_lib.model.packed_backend import PackedBackend
from vldac_lib.model.prompt_encoder import PromptEncoder
from vldac_lib.prompts import Prompt

MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # RMS, over the logits' standard deviation

BackendT = TypeVar("BackendT", bound=Backend)


class UnsupportedModelError(Exception):
    """A backend fails on this model, or disagrees with it."""


def make_probe_prompts() -> list[Prompt]:
    """Return prompts for start-up checks: with two images and none, of unequal length, with a common start."""
    images = []
    for shape in ((6, 8, 3), (9, 6, 3)):
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        images.append(pixels.repeat(10, 0).repeat(10, 1))
    return [Prompt("Say what you see.", tuple(images), "Be brief."), Prompt("Say what you see.", (), "A red box.")]


def make_packed_backend(
    model: Any, lora: LoraAdapters, prompt_encoder: PromptEncoder, gradient_checkpointing: bool
) -> PackedBackend:
    """Return a checked packed backend, or raise `UnsupportedModelError`."""
    oracle = FallbackBackend({DEFAULT_ADAPTER: model}, prompt_encoder.chat_template)
    try:
        return _make_checked(lambda: PackedBackend(model, lora, prompt_encoder, gradient_checkpointing), oracle)
    finally:
        prompt_encoder.retain_images([])


def make_fallback_backend(
    model: Any, lora: LoraAdapters, prompt_encoder: PromptEncoder, gradient_checkpointing: bool
) -> FallbackBackend:
    """Return the fallback backend, with the model's KV cache if decoding from it passes the check."""
    models = make_model_views(model, lora, gradient_checkpointing)
    uncached_backend = FallbackBackend(models, prompt_encoder.chat_template, use_cache=False)
    try:
        return _make_checked(lambda: FallbackBackend(models, prompt_encoder.chat_template), uncached_backend)
    except UnsupportedModelError as error:
        print(f"warning: {model.name_or_path} decodes without a KV cache: {error}.", file=sys.stderr)
        return uncached_backend


@torch.no_grad()
def _make_checked(make_backend: Callable[[], BackendT], oracle: FallbackBackend) -> BackendT:
    completion_ids = oracle.chat_template.encode("I see a red box.")[:3]
    sequences = [TokenSequence(prompt, completion_ids) for prompt in oracle.encode_prompts(make_probe_prompts())]
    expected_logits = oracle.forward(sequences, DEFAULT_ADAPTER).logit_inputs
    try:
        backend = make_backend()
        _check_backend(backend, sequences, expected_logits)
    except (torch.OutOfMemoryError, UnsupportedModelError):
        raise
    except Exception as error:  # any architecture may arrive here, and may fail in any way
        raise UnsupportedModelError(f"{type(error).__name__}: {error}") from error
    return backend


def _check_backend(backend: Backend, expected_sequences: Sequence[TokenSequence], expected_logits: Tensor) -> None:
    """Compute the logits of the sequences as the sampler would, and again as the trainer would."""
    prompts = backend.encode_prompts([sequence.prompt.source for sequence in expected_sequences])
    sequences = []
    for prompt, expected_sequence in zip(prompts, expected_sequences, strict=True):
        if not torch.equal(prompt.input_ids, expected_sequence.prompt.input_ids):
            raise UnsupportedModelError("its processor does not expand each image independently")
        sequences.append(TokenSequence(prompt, expected_sequence.completion_ids))

    sampler_outputs = []
    frozen_states = []
    batch_size = backend.max_decode_batch_size or len(sequences)
    for start in range(0, len(sequences), batch_size):
        logit_inputs, batch_frozen_states = _decode_sequences(backend, sequences[start : start + batch_size])
        sampler_outputs.append(logit_inputs)
        frozen_states += batch_frozen_states

    output = backend.forward(sequences, DEFAULT_ADAPTER, frozen_states or None)
    output_length = len(sequences[0].completion_ids) + 1
    indices = [start + offset for start in output.last_prompt_indices for offset in range(output_length)]
    expected = expected_logits.float()
    for logit_inputs in (torch.cat(sampler_outputs), output.logit_inputs[indices]):
        differences = backend.compute_logits(logit_inputs, None) - expected
        error = float(differences.square().mean().sqrt() / expected.std(-1).mean())
        if not error <= MAX_RELATIVE_ERROR[output.hidden_states.dtype]:
            raise UnsupportedModelError(f"its logits would be off by {error:.1%}")


def _decode_sequences(backend: Backend, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[Tensor]]:
    """Return the logit inputs from each last prompt token on, concatenated, and any frozen hidden states."""
    output, cache = backend.prefill([TokenSequence(prompt) for prompt, _ in sequences], [None] * len(sequences))
    steps = [output.logit_inputs[output.last_prompt_indices]]
    active_mask = torch.ones(len(sequences), dtype=torch.bool)
    for token_ids in torch.tensor([sequence.completion_ids for sequence in sequences]).T:
        steps.append(backend.decode(token_ids, active_mask, cache))
    frozen_states = [cache.get_frozen_hidden_states(index) for index in range(len(sequences))]
    return torch.stack(steps, dim=1).flatten(0, 1), [states for states in frozen_states if states is not None]
