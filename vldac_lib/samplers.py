"""Token selection, and the transformers sampler.

A sampler only supplies logits. The masks, the temperature and the random draw are the same code for all samplers, and
none reads the checkpoint's sampling defaults (top-k, penalties). So the trainer scores the distribution that was
sampled.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from vldac_lib.errors import RunError
from vldac_lib.grammar import AllowedTokens, Grammar, is_forced
from vldac_lib.model.backend import PrefixCache, TokenSequence
from vldac_lib.model.batch import Completion
from vldac_lib.model.policy import Policy
from vldac_lib.model.prompt_encoder import EncodedPrompt
from vldac_lib.objectives import compute_entropy
from vldac_lib.prompts import Prompt


class Sampler(Protocol):
    """Generate inside `with sampler:`, and train outside it. Entering loads the policy's current adapter."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def generate(self, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator]) -> list[Completion]:
        """Each completion uses only its own generator, so it does not depend on the rest of the batch."""


class SampledToken(NamedTuple):
    token_id: int
    logprob: float = 0.0
    entropy: float = 0.0


class SequenceState:
    """A completion in progress. `completion_ids` runs ahead of the model by any tokens that the grammar forced."""

    def __init__(self, prompt: EncodedPrompt, grammar: Grammar, rng: np.random.Generator) -> None:
        self.prompt = prompt
        self.grammar = grammar
        self.rng = rng
        self.matcher = grammar.make_matcher(prompt.source)
        self.completion_ids: list[int] = []
        self.sampled_indices: list[int] = []
        self.sampled_constraints: list[AllowedTokens] = []
        self.sampled_tokens: list[SampledToken] = []
        self._append_forced_tokens()
        self.num_computed_tokens = 0 if self.is_finished else len(self.completion_ids)
        self.uniform_draw = rng.random()  # for the next sampled token

    @property
    def is_finished(self) -> bool:
        return self.matcher.allowed_tokens is None

    @property
    def has_pending_tokens(self) -> bool:
        """Whether the model's next input is a forced token, so that nothing is sampled."""
        return self.num_computed_tokens < len(self.completion_ids)

    def get_sequence(self) -> TokenSequence:
        return TokenSequence(self.prompt, self.completion_ids[: self.num_computed_tokens])

    def advance(self, token: SampledToken) -> None:
        """Accept the token that `sample_tokens` returned. Unless the sequence is finished, it is the next input."""
        assert self.matcher.allowed_tokens is not None
        if not self.has_pending_tokens:
            self.sampled_indices.append(len(self.completion_ids))
            self.sampled_constraints.append(self.matcher.allowed_tokens)
            self.sampled_tokens.append(token)
            self._append_token(token.token_id)
            self._append_forced_tokens()
            self.uniform_draw = self.rng.random()
        self.num_computed_tokens += 1

    def to_completion(
        self, value_features: Tensor | None = None, frozen_hidden_states: Tensor | None = None
    ) -> Completion:
        return Completion(
            prompt=self.prompt,
            completion_ids=tuple(self.completion_ids),
            text=self.grammar.decode(self.completion_ids),
            sampled_indices=tuple(self.sampled_indices),
            allowed_tokens=tuple(self.sampled_constraints),
            logprobs=tuple(token.logprob for token in self.sampled_tokens),
            entropies=tuple(token.entropy for token in self.sampled_tokens),
            value_features=value_features,
            frozen_hidden_states=frozen_hidden_states,
        )

    def _append_token(self, token_id: int) -> None:
        self.completion_ids.append(token_id)
        self.matcher.accept_token(token_id)

    def _append_forced_tokens(self) -> None:
        while (allowed_tokens := self.matcher.allowed_tokens) and is_forced(allowed_tokens):
            self._append_token(int(allowed_tokens[0]))


def start_sequences(
    policy: Policy, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator]
) -> list[SequenceState]:
    encoded_prompts = policy.encode_prompts(prompts)
    return [SequenceState(prompt, policy.grammar, rng) for prompt, rng in zip(encoded_prompts, rngs, strict=True)]


def sample_tokens(
    policy: Policy,
    states: Sequence[SequenceState],
    logit_inputs: Tensor,
    compute_logits: Callable[[Tensor, Tensor | None], Tensor],
    greedy: bool,
) -> list[SampledToken]:
    """Return each sequence's next input token, given `logit_inputs` of shape [sequences, width].

    No state changes, so a repeated call gives the same tokens. The token of a finished sequence is arbitrary.
    """
    tokens = [SampledToken(0)] * len(states)
    constraints = {}
    for row, state in enumerate(states):
        if state.has_pending_tokens:
            tokens[row] = SampledToken(state.completion_ids[state.num_computed_tokens])
        elif state.matcher.allowed_tokens is not None:
            constraints[row] = state.matcher.allowed_tokens
    if not constraints:
        return tokens

    rows = list(constraints)
    logprobs, column_ids = policy.compute_distribution(logit_inputs[rows], list(constraints.values()), compute_logits)
    entropies = compute_entropy(logprobs)
    if not entropies.isfinite().all():
        raise RunError("the model's logits are not finite. Lower --lr, or check the model's weights and --dtype.")
    if greedy:
        columns = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative_probs = logprobs.softmax(-1).cumsum(-1, dtype=torch.float64)
        draws = cumulative_probs.new_tensor([[states[row].uniform_draw] for row in rows])
        columns = torch.searchsorted(cumulative_probs, draws * cumulative_probs[:, -1:], right=True)

    token_ids = column_ids[columns[:, 0]].tolist()
    token_logprobs = logprobs.gather(1, columns)[:, 0].tolist()
    for row, token_id, logprob, entropy in zip(rows, token_ids, token_logprobs, entropies.tolist(), strict=True):
        tokens[row] = SampledToken(token_id, logprob, entropy)
    return tokens


class TransformersSampler:
    """A `Sampler` that decodes with the trainer's own model.

    Args:
        greedy: Take the most likely token instead of sampling.
        cache_dialogues: Keep the keys and values of each call's completions for the turns that follow them.
    """

    def __init__(self, policy: Policy, greedy: bool = False, cache_dialogues: bool = False) -> None:
        self.policy = policy
        self.greedy = greedy
        self.cache_dialogues = cache_dialogues
        # By prompt identity and completion. Holding the prompt keeps its id from being reused.
        self._cached_prefixes: dict[tuple[int, tuple[int, ...]], tuple[Prompt, PrefixCache]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cached_prefixes.clear()  # the weights may change

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], rngs: Sequence[np.random.Generator]) -> list[Completion]:
        with self.policy.runtime.profiler.measure("sampling"):
            states = start_sequences(self.policy, prompts, rngs)
            batch_size = self.policy.backend.max_decode_batch_size or len(states)
            completions = []
            for start in range(0, len(states), batch_size):
                completions += self._generate_batch(states[start : start + batch_size])
            return completions

    def _generate_batch(self, states: list[SequenceState]) -> list[Completion]:
        backend = self.policy.backend
        output, cache = backend.prefill([state.get_sequence() for state in states], self._pop_cached_prefixes(states))
        value_features = output.get_value_features()
        last_indices = [
            last_prompt_index + state.num_computed_tokens
            for last_prompt_index, state in zip(output.last_prompt_indices, states, strict=True)
        ]
        logit_inputs = output.logit_inputs[last_indices]

        completions: dict[int, Completion] = {}
        while True:
            tokens = sample_tokens(self.policy, states, logit_inputs, backend.compute_logits, self.greedy)
            for index, state in enumerate(states):
                if not state.is_finished:
                    state.advance(tokens[index])
                if state.is_finished and index not in completions:
                    frozen_hidden_states = cache.get_frozen_hidden_states(index)
                    completions[index] = state.to_completion(value_features[index], frozen_hidden_states)
                    if self.cache_dialogues and (prefix_cache := cache.get_prefix_cache(index)):
                        key = (id(state.prompt.source), completions[index].completion_ids)
                        self._cached_prefixes[key] = (state.prompt.source, prefix_cache)
            if len(completions) == len(states):
                return [completions[index] for index in range(len(states))]
            token_ids = torch.tensor([token.token_id for token in tokens])
            active_mask = torch.tensor([not state.is_finished for state in states])
            logit_inputs = backend.decode(token_ids, active_mask, cache)

    def _pop_cached_prefixes(self, states: Sequence[SequenceState]) -> list[PrefixCache | None]:
        cached_prefixes = [self._find_cached_prefix(state.prompt.source) for state in states]
        self._cached_prefixes.clear()
        return cached_prefixes

    def _find_cached_prefix(self, prompt: Prompt) -> PrefixCache | None:
        if not prompt.history:
            return None
        last_turn = prompt.history[-1]
        entry = self._cached_prefixes.get((id(last_turn.prompt), last_turn.completion_ids))
        if entry is None:
            return None
        previous_prompt, prefix_cache = entry
        return prefix_cache if prompt.extends(previous_prompt, ()) else None
