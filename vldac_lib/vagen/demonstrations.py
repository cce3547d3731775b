"""Supervised targets: the actions of an environment's expert, as completions in the policy's reply format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vldac_lib.envs import StepResult
from vldac_lib.grammar import ANY_TEXT_OR_STOP, AllowedTokens, Grammar, is_forced
from vldac_lib.model.batch import Completion
from vldac_lib.model.policy import Policy
from vldac_lib.model.prompt_encoder import EncodedPrompt
from vldac_lib.prompts import Prompt
from vldac_lib.rollout import Episode
from vldac_lib.samplers import TransformersSampler
from vldac_lib.vagen import rule_judge
from vldac_lib.vagen.tagged_format import TaggedFormat


@dataclass(frozen=True)
class ExpertAgent:
    """An `Agent` that takes each observation's `scripted_action`. Its "sampled" tokens are the ones to train on.

    Attributes:
        reply_mode: The setting `reply`.
    """

    policy: Policy
    reply_mode: str

    def __call__(self, episodes: Sequence[Episode], rngs: Sequence[np.random.Generator]) -> list[Completion]:
        prompts = [episode.prompt for episode in episodes]
        actions = [episode.observation.scripted_action or "" for episode in episodes]
        section_texts = [make_expert_sections(episode.observation) for episode in episodes]
        if self.reply_mode == "thoughts" and not all(section_texts):
            return self._sample_thoughts(prompts, actions, rngs)

        completions = []
        for prompt, action, texts in zip(self.policy.encode_prompts(prompts), actions, section_texts, strict=True):
            completions.append(self._write_reply(prompt, action, texts))
        return completions

    def _sample_thoughts(
        self, prompts: Sequence[Prompt], actions: Sequence[str], rngs: Sequence[np.random.Generator]
    ) -> list[Completion]:
        """The expert has no thoughts, so the policy samples its own before each action. They are not trained on."""
        forced_prompts = [replace(prompt, actions=(action,)) for prompt, action in zip(prompts, actions, strict=True)]
        samples = TransformersSampler(self.policy).generate(forced_prompts, rngs)
        completions = []
        for prompt, sample in zip(prompts, samples, strict=True):
            encoded_prompt = replace(sample.prompt, source=prompt)
            thought_length = self.policy.grammar.count_thought_tokens(sample.completion_ids)
            completions.append(
                self._make_completion(encoded_prompt, sample.completion_ids, sample.text, thought_length)
            )
        return completions

    def _write_reply(self, prompt: EncodedPrompt, action: str, section_texts: Mapping[str, str]) -> Completion:
        grammar = self.policy.grammar
        reply_format = self.policy.reply_format
        if isinstance(reply_format, TaggedFormat):
            text = grammar.reply_prefix + reply_format.format_sections({**section_texts, "answer": action})
        else:
            text = grammar.reply_prefix + reply_format.format_reply(action)

        if self.reply_mode == "thoughts":
            token_ids = encode_tagged_reply(grammar, section_texts, action)
        else:
            token_ids = grammar.encode(text) + grammar.stop_token_ids[:1]
        return self._make_completion(prompt, token_ids, text, first_trained_index=0)

    def _make_completion(
        self, prompt: EncodedPrompt, token_ids: Sequence[int], text: str, first_trained_index: int
    ) -> Completion:
        """Mark the tokens from `first_trained_index` on as sampled, except those that the grammar forces."""
        sampled_indices = []
        allowed_tokens = []
        for index, allowed in enumerate(self._get_constraints(prompt.source, token_ids)):
            if index >= first_trained_index and not is_forced(allowed):
                sampled_indices.append(index)
                allowed_tokens.append(allowed)
        return Completion(prompt, tuple(token_ids), text, tuple(sampled_indices), tuple(allowed_tokens))

    def _get_constraints(self, prompt: Prompt, token_ids: Sequence[int]) -> list[AllowedTokens]:
        """Return the constraint that each token is trained under."""
        if self.reply_mode == "free" or not prompt.actions:
            return [ANY_TEXT_OR_STOP] * len(token_ids)
        matcher = self.policy.grammar.make_matcher(prompt)
        constraints = []
        for token_id in token_ids:
            assert matcher.allowed_tokens is not None
            constraints.append(matcher.allowed_tokens)
            matcher.accept_token(token_id)
        return constraints


def make_expert_sections(observation: StepResult) -> dict[str, str]:
    """Return the expert's text for each tagged section, or nothing if the rule judge cannot describe the state."""
    if not rule_judge.is_grid_state(observation.state) or not observation.scripted_state:
        return {}
    return {
        "perception": rule_judge.describe_state(observation.state),
        "reasoning": f"go {observation.scripted_action}",
        "prediction": rule_judge.describe_state(observation.scripted_state),
    }


def encode_tagged_reply(grammar: Grammar, section_texts: Mapping[str, str], action: str) -> list[int]:
    """Return the tokens that constrained sampling would give for this reply. Each section is cut to its budget."""
    reply_format = grammar.reply_format
    assert isinstance(reply_format, TaggedFormat)
    closing_token_id = grammar.encode("</")[0]
    section_token_ids = []
    for section in reply_format.sections:
        section_token_ids += grammar.encode(section_texts[section])[: reply_format.section_token_budget - 1]
        section_token_ids.append(closing_token_id)

    # With a single admissible action, the grammar forces every token outside the sections.
    matcher = grammar.make_matcher(Prompt("", actions=(action,)))
    unused_token_ids = iter(section_token_ids)
    token_ids = []
    while (allowed_tokens := matcher.allowed_tokens) is not None:
        token_id = next(unused_token_ids) if isinstance(allowed_tokens, str) else allowed_tokens[0]
        token_ids.append(token_id)
        matcher.accept_token(token_id)
    return token_ids
