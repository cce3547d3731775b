"""Prompts, and the builder that makes them from observations. A fork subclasses `PromptBuilder` to change them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from vldac_lib.config import Config
from vldac_lib.envs import StepResult, get_env_defaults
from vldac_lib.reply_formats import ActionFormat, JsonFormat, ReplyFormat


class DialogueTurn(NamedTuple):
    """An earlier turn of a dialogue."""

    prompt: "Prompt"
    completion_ids: tuple[int, ...]  # exactly as sampled
    token_count: int  # that the turn added to the dialogue


class UserMessage(NamedTuple):
    previous_completion_ids: tuple[int, ...] | None  # None for the first message
    instruction: str
    images: tuple[np.ndarray, ...]
    text: str


@dataclass(frozen=True)
class Prompt:
    """A user message: `instruction`, `images`, then `text`. A batch computes its common leading tokens once."""

    instruction: str
    images: tuple[np.ndarray, ...] = ()
    text: str = ""
    actions: tuple[str, ...] | None = None  # constrains the reply; None allows any text as the action
    history: tuple[DialogueTurn, ...] = ()  # the turns before this message
    summary_tokens: int = 0  # if above 0, the reply is free text of at most this length, and takes no action

    @property
    def is_summary(self) -> bool:
        return self.summary_tokens > 0

    @property
    def all_images(self) -> tuple[np.ndarray, ...]:
        earlier_images = [image for turn in self.history for image in turn.prompt.images]
        return (*earlier_images, *self.images)

    def get_messages(self) -> list[UserMessage]:
        """Return the messages of the history and this one. Each omits the instruction lines of its predecessor."""
        messages = []
        previous_completion_ids = None
        previous_lines: list[str] = []
        for prompt, completion_ids, _ in (*self.history, DialogueTurn(self, (), 0)):
            lines = prompt.instruction.split("\n")
            new_lines = [line for line in lines if line not in previous_lines]
            messages.append(UserMessage(previous_completion_ids, "\n".join(new_lines), prompt.images, prompt.text))
            previous_completion_ids = completion_ids
            previous_lines = lines
        return messages

    def extends(self, other: "Prompt", completion_ids: Sequence[int]) -> bool:
        """Return whether this prompt starts, token for token, with `other` followed by `completion_ids`."""
        if len(self.history) != len(other.history) + 1:
            return False
        last_turn = self.history[-1]
        return last_turn.prompt is other and last_turn.completion_ids[: len(completion_ids)] == tuple(completion_ids)


class PastStep(Protocol):
    """What a prompt builder knows of an earlier step of the episode."""

    @property
    def observation(self) -> StepResult: ...
    @property
    def prompt(self) -> Prompt: ...
    @property
    def reply(self) -> str: ...
    @property
    def action(self) -> str | None: ...
    @property
    def reward(self) -> float: ...


@dataclass(frozen=True)
class PromptBuilder:
    """Builds prompts from the task, the admissible actions, the latest frames and the observation's text.

    A builder must be a pure function of its arguments, because a resumed run replays its unfinished episodes.
    """

    reply_format: ReplyFormat
    frame_counts: Mapping[str, int]  # by environment name

    @property
    def max_dialogue_tokens(self) -> int | None:
        """The token limit of a prompt with a `history`, or None if prompts have none."""
        return None

    def build_first_prompt(self, env_name: str, observation: StepResult) -> Prompt:
        return self._build_prompt(env_name, observation, ())

    def build_next_prompt(
        self, env_name: str, observation: StepResult, steps: Sequence[PastStep], completion: Any
    ) -> Prompt:
        """Return the prompt for `observation`, which follows the episode's `steps`.

        Args:
            steps: Oldest first. The `action` of a step is None if its reply was invalid.
            completion: The agent's output for the last step: a `Completion`, unless the reply was scripted.
        """
        return self._build_prompt(env_name, observation, steps[-1].prompt.images, steps[-1].action is not None)

    def _build_prompt(
        self, env_name: str, observation: StepResult, images: tuple[np.ndarray, ...], is_new_frame: bool = True
    ) -> Prompt:
        if observation.image is not None and is_new_frame:
            # The first frame of an episode also fills the positions of earlier ones.
            images = images or (observation.image,) * self.frame_counts[env_name]
            images = (*images[1:], observation.image)
        lines = [self.reply_format.instruction, f"Task: {observation.task}"]
        if len(images) > 1:
            lines.append(f"The images are your last {len(images)} views, oldest first.")
        if actions_text := observation.actions_text or ", ".join(observation.actions or ()):
            lines.append(f"Actions: {actions_text}.")
        return Prompt("\n".join(lines), images, observation.text, observation.actions)


def make_reply_format(config: Config) -> ReplyFormat:
    budgets = (config.min_reply_tokens, config.max_reply_tokens, config.max_answer_tokens)
    if config.reply == "action":
        return ActionFormat(*budgets)
    return JsonFormat(*budgets, constrained=config.reply == "thoughts")


def get_frame_counts(config: Config) -> dict[str, int]:
    """Return the number of frames in a prompt for each environment of a resolved config."""
    frame_counts = {}
    for name in config.env_names:
        frame_counts[name] = config.frames or get_env_defaults([name], config.small_worlds).frames or 1
    return frame_counts


def make_default_prompt_builder(config: Config) -> PromptBuilder:
    return PromptBuilder(make_reply_format(config), get_frame_counts(config))
