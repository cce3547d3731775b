"""Multi-turn prompts: the whole dialogue, or the dialogue since the policy's last summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vldac_lib import prompts
from vldac_lib.envs import StepResult
from vldac_lib.prompts import DialogueTurn, PastStep, Prompt, PromptBuilder
from vldac_lib.rollout import ScriptedReply
from vldac_lib.vagen.config import DialogueConfig
from vldac_lib.vagen.tagged_format import SECTIONS_BY_FORMAT, TaggedFormat

SUMMARY_REQUEST = (
    "Do not act now. Summarise what you have learned and done, for the turns to come will see nothing else."
)
INVALID_REPLY_NOTICE = "Your last reply was invalid, and nothing happened."


@dataclass(frozen=True)
class DialoguePromptBuilder(PromptBuilder):
    """Keeps an episode's earlier turns in `Prompt.history`.

    Attributes:
        context_tokens: The length that a dialogue must stay below.
        summary_tokens: The token budget of the summary that replaces a full dialogue. With 0, the older half of its
            turns is dropped instead.
    """

    context_tokens: int
    summary_tokens: int = 0

    @property
    def max_dialogue_tokens(self) -> int:
        return self.context_tokens

    def build_next_prompt(
        self, env_name: str, observation: StepResult, steps: Sequence[PastStep], completion: Any
    ) -> Prompt:
        if isinstance(completion, ScriptedReply):  # it has no tokens to put in a history
            return super().build_next_prompt(env_name, observation, steps, completion)

        last_step = steps[-1]
        prompt = self.build_first_prompt(env_name, observation)
        if last_step.prompt.is_summary:
            return _prepend_line(prompt, f"Your summary so far: {last_step.reply}")

        earlier_turns = last_step.prompt.history
        dialogue_length = len(completion.prompt) + len(completion.completion_ids)
        turn_length = dialogue_length - sum(turn.token_count for turn in earlier_turns)
        history = (*earlier_turns, DialogueTurn(last_step.prompt, completion.completion_ids, turn_length))

        # The first turn's length includes the instruction, which the next turn does not repeat.
        expected_turn_length = turn_length if earlier_turns else len(completion.completion_ids)
        if dialogue_length + expected_turn_length >= self.context_tokens:
            if self.summary_tokens:
                instruction = last_step.prompt.instruction
                return Prompt(instruction, text=SUMMARY_REQUEST, history=history, summary_tokens=self.summary_tokens)
            # Dropping one turn at a time would change the prefix, and so invalidate the KV cache, on every turn.
            kept_count = len(history) // 2
            history = history[len(history) - kept_count :]

        if last_step.action is None:
            prompt = _prepend_line(prompt, INVALID_REPLY_NOTICE)
        return replace(prompt, history=history)


def _prepend_line(prompt: Prompt, line: str) -> Prompt:
    return replace(prompt, text=f"{line}\n{prompt.text}".strip())


def make_tagged_format(config: DialogueConfig) -> TaggedFormat:
    assert config.format, "the config has no --format"
    return TaggedFormat(
        config.min_reply_tokens,
        config.max_reply_tokens,
        config.max_answer_tokens,
        sections=SECTIONS_BY_FORMAT[config.format],
        constrained=config.reply == "thoughts",
    )


def make_prompt_builder(config: DialogueConfig) -> PromptBuilder:
    """Return the builder for `config.format` and `config.context`."""
    reply_format = make_tagged_format(config) if config.format else prompts.make_reply_format(config)
    if config.context == "frames":
        return PromptBuilder(reply_format, prompts.get_frame_counts(config))

    summary_tokens = 0
    if config.context == "summary":
        summary_tokens = max(1, min(config.max_reply_tokens, config.context_tokens // 4))
    frame_counts = dict.fromkeys(config.env_names, 1)  # the earlier frames are in the earlier turns
    return DialoguePromptBuilder(reply_format, frame_counts, config.context_tokens, summary_tokens)
