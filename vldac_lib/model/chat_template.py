"""Rendering prompts in a model's chat template, and the tokens that the template puts around a reply."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vldac_lib.errors import PromptTooLongError
from vldac_lib.prompts import Prompt, UserMessage

MAX_CHARACTERS_PER_TOKEN = 64
DEFAULT_CONTEXT_LENGTH = 2**20
SENTINEL = "\ue000"  # stands for a message's text when the template is probed
SENTINEL_EXCHANGE = [{"role": role, "content": [{"type": "text", "text": SENTINEL}]} for role in ("user", "assistant")]


def make_escaper(control_tokens: Iterable[str]) -> Callable[[str], str]:
    """Return a function that inserts a zero-width space into each control token in a text, so that it stays text."""
    patterns = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in control_tokens if len(token) > 1]
    return partial(re.compile("|".join(patterns) or "(?!)").sub, "\\g<0>\u200b")


class ChatTemplate:
    """
    Attributes:
        control_tokens: The text of each special token, by id.
        stop_token_ids: The tokens that end a reply. The first is the template's own, if it has one.
        reply_prefix: The space that belongs to the first token of a reply, if any.
        generation_suffix: Closes a thinking block that the template always opens.
        end_of_turn_ids: The control token that the template puts after a reply, or nothing.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        text_config = model.config.get_text_config()
        self.context_length: int = getattr(text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH
        self.control_tokens: dict[int, str] = {}
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.content.replace("▁", " ").strip():  # Gemma's added tokens include runs of white space
                self.control_tokens[token_id] = token.content
        self._escape = make_escaper(self.control_tokens.values())

        user_message = SENTINEL_EXCHANGE[0]
        generation_prompt = self.apply_template([user_message], add_generation_prompt=True)
        before_reply = self.apply_template(SENTINEL_EXCHANGE).rpartition(SENTINEL)[0]
        extra_text = before_reply.removeprefix(generation_prompt) if before_reply.startswith(generation_prompt) else ""
        self.generation_suffix = extra_text.rstrip(" ")
        self.reply_prefix = extra_text.removeprefix(self.generation_suffix)

        after_reply = self.apply_template([*SENTINEL_EXCHANGE, user_message]).split(SENTINEL)[2]
        self.end_of_turn_ids = tuple(self._filter_control_tokens(self.encode(after_reply.lstrip())[:1]))
        eos_token_id = model.generation_config.eos_token_id
        eos_token_ids = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
        self.stop_token_ids = self._filter_control_tokens(
            [*self.end_of_turn_ids, *eos_token_ids, self.tokenizer.eos_token_id]
        )

        bos_token = self.tokenizer.bos_token
        adds_bos = bos_token and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        self._missing_bos = bos_token if adds_bos and not generation_prompt.startswith(bos_token) else ""

    def _filter_control_tokens(self, token_ids: Iterable[int]) -> list[int]:
        return [token_id for token_id in dict.fromkeys(token_ids) if token_id in self.control_tokens]

    def apply_template(self, messages: list[dict], add_generation_prompt: bool = False) -> str:
        # The template's own thinking block would fall outside the reply formats.
        options = {"enable_thinking": False} if "enable_thinking" in self.processor.chat_template else {}
        return self.processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, **options)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_untemplated(self, text: str) -> tuple[int, ...]:
        """Return the tokens of an environment's `text` outside any message."""
        self._check_character_count(len(text))
        token_ids = self.encode(self._escape(text))
        if len(token_ids) > self.context_length:
            raise self._make_length_error(f"{len(token_ids)} tokens")
        return tuple(token_ids)

    def render_message(self, instruction: str, image_count: int, text: str, follows_reply: bool = False) -> str:
        """Return one user message, with a placeholder per image, up to where the reply starts.

        If `follows_reply`, the result starts where the previous reply ends.
        """
        content = [{"type": "text", "text": self._escape(instruction)}, *[{"type": "image"}] * image_count]
        if text:
            separator = "\n" if instruction and not image_count else ""
            content.append({"type": "text", "text": separator + self._escape(text)})
        message = {"role": "user", "content": content}
        if not follows_reply:
            rendered = self.apply_template([message], add_generation_prompt=True)
            return self._missing_bos + rendered + self.generation_suffix
        rendered = self.apply_template([*SENTINEL_EXCHANGE, message], add_generation_prompt=True)
        after_reply = rendered.split(SENTINEL, 2)[2] + self.generation_suffix
        return after_reply.lstrip() if self.end_of_turn_ids else after_reply

    def render_messages(self, prompt: Prompt) -> list[str]:
        texts = []
        for message in prompt.get_messages():
            follows_reply = message.previous_completion_ids is not None
            texts.append(self.render_message(message.instruction, len(message.images), message.text, follows_reply))
        return texts

    def get_preceding_ids(self, message: UserMessage) -> tuple[int, ...]:
        """Return the sampled tokens before `message`, without an end-of-turn token, with which its text starts."""
        token_ids = message.previous_completion_ids or ()
        return token_ids[:-1] if token_ids[-1:] == self.end_of_turn_ids else token_ids

    def find_image_placeholder(self) -> str:
        """Return the text that stands for an image in `render_message`, for the processor to expand."""
        rendered = self.render_message("", 1, "")
        candidates = [getattr(self.processor, name, None) for name in ("image_token", "boi_token")]
        return next(candidate for candidate in candidates if candidate and candidate in rendered)

    def check_length(self, prompt: Prompt, token_count: int, reply_token_budget: int) -> None:
        if token_count + reply_token_budget > self.context_length:
            raise self._make_length_error(f"{token_count} tokens", prompt)

    def check_text_size(self, prompt: Prompt) -> None:
        """Refuse an enormous prompt before it is tokenized."""
        self._check_character_count(len(prompt.instruction) + len(prompt.text), prompt)

    def _check_character_count(self, character_count: int, prompt: Prompt | None = None) -> None:
        if character_count > MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise self._make_length_error(f"{character_count} characters", prompt)

    def _make_length_error(self, size: str, prompt: Prompt | None = None) -> PromptTooLongError:
        length_flag = "--context-tokens" if prompt and prompt.history else "--frames"
        return PromptTooLongError(
            f"a prompt of {size} and its reply do not fit the model's context of {self.context_length} tokens. "
            f"Shorten the environment's text, or start a new run with a lower {length_flag}, --image-size or "
            "--max-reply-tokens.",
            prompt,
        )
