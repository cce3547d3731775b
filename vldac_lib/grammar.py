"""Which tokens may come next in a reply. The sampler records each constraint, and the trainer applies the same."""

import bisect
from collections.abc import Generator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from vldac_lib.prompts import Prompt
from vldac_lib.reply_formats import Choice, DelimitedText, FixedText, FreeText, ReplyFormat, Segment, TextUntil

# Token ids, or the name of a mask over the vocabulary. A single id is a forced token.
AllowedTokens = tuple[int, ...] | str
ANY_TEXT = "text"
ANY_TEXT_OR_STOP = "text or stop"

# Yields what is allowed next, is sent the token that was taken, and returns when its part of the reply is complete.
_Steps = Generator[AllowedTokens, int, None]


def is_forced(allowed_tokens: AllowedTokens) -> bool:
    return isinstance(allowed_tokens, tuple) and len(allowed_tokens) == 1


class GrammarMatcher:
    """Follows one reply token by token. `allowed_tokens` is None once the reply is complete."""

    def __init__(self, steps: _Steps) -> None:
        self._steps = steps
        self.allowed_tokens: AllowedTokens | None = next(steps)

    def accept_token(self, token_id: int) -> None:
        try:
            self.allowed_tokens = self._steps.send(token_id)
        except StopIteration:
            self.allowed_tokens = None


class Grammar:
    """Translates the segments of `reply_format` into token constraints.

    Args:
        chat_template: The model's `ChatTemplate`.
        vocab_size: The width of the logits, which may exceed the tokenizer's length.
    """

    def __init__(self, reply_format: ReplyFormat, chat_template: Any, vocab_size: int, device: torch.device) -> None:
        self.reply_format = reply_format
        self.vocab_size = vocab_size
        self.device = device
        self.tokenizer = chat_template.tokenizer
        self.reply_prefix: str = chat_template.reply_prefix
        self.stop_token_ids: list[int] = chat_template.stop_token_ids
        self.encode = lru_cache(4096)(self._encode_continuation)
        self._control_token_ids = {token_id for token_id in chat_template.control_tokens if token_id < vocab_size}

        has_token = torch.arange(vocab_size, device=device) < len(self.tokenizer)
        text_mask = has_token & ~self.get_mask(tuple(self._control_token_ids))
        stop_mask = self.get_mask(tuple(self.stop_token_ids))
        self._named_masks = {ANY_TEXT: text_mask, ANY_TEXT_OR_STOP: text_mask | stop_mask}
        self._delimiter_remainders: dict[tuple[str, str], dict[int, str]] = {}
        for segment in reply_format.get_segments(None):  # at start-up, since it decodes the whole vocabulary
            if isinstance(segment, DelimitedText):
                self._prepare_delimited_text(segment)

    def get_mask(self, allowed_tokens: AllowedTokens) -> Tensor:
        """Return a boolean mask of shape [vocab_size]."""
        if isinstance(allowed_tokens, str):
            return self._named_masks[allowed_tokens]
        token_ids = torch.tensor(allowed_tokens, dtype=torch.long, device=self.device)
        return torch.zeros(self.vocab_size, dtype=torch.bool, device=self.device).index_fill_(0, token_ids, True)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of a reply, without its stop token."""
        if token_ids and token_ids[-1] in self.stop_token_ids:
            token_ids = token_ids[:-1]
        return self.tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)

    def count_thought_tokens(self, token_ids: Sequence[int]) -> int:
        """Return the number of a reply's tokens that lie wholly before its action."""
        action_start = self.reply_format.find_action_start(self.decode(token_ids))
        if action_start == 0:
            return 0
        token_counts = range(1, len(token_ids) + 1)
        return bisect.bisect(token_counts, action_start, key=lambda count: len(self.decode(token_ids[:count])))

    def make_matcher(self, prompt: Prompt) -> GrammarMatcher:
        """Return a matcher for the replies to `prompt`."""
        if prompt.is_summary:
            return GrammarMatcher(self._match_free_text(FreeText(1, prompt.summary_tokens)))
        return GrammarMatcher(self._match_segments(self.reply_format.get_segments(prompt.actions)))

    def _encode_continuation(self, text: str) -> list[int]:
        """Return the tokens of `text` within a reply. At the start of a text, SentencePiece would add a space."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        anchor_length = len(self.tokenizer.encode("\0", **options))
        return self.tokenizer.encode("\0" + text, **options)[anchor_length:]

    @cached_property
    def _token_texts(self) -> list[str]:
        token_count = min(self.vocab_size, len(self.tokenizer))
        return self.tokenizer.batch_decode([[token_id] for token_id in range(token_count)])

    def _prepare_delimited_text(self, segment: DelimitedText) -> tuple[str, str, dict[int, str]]:
        """Return the names of the masks without and with closing tokens, and what each of those leaves to force.

        A closing token, such as `.",`, ends the text and starts the delimiter.
        """
        key = (segment.delimiter, segment.escape_character)
        inside_name = f"text before {key!r}"
        closing_name = f"text or {key!r}"
        if key not in self._delimiter_remainders:
            excluded_ids = []
            remainders = {}
            for token_id, text in enumerate(self._token_texts):
                if segment.escape_character in text:
                    excluded_ids.append(token_id)
                elif segment.delimiter[0] in text:
                    excluded_ids.append(token_id)
                    tail = text[text.find(segment.delimiter[0]) :]
                    if segment.delimiter.startswith(tail) and token_id not in self._control_token_ids:
                        remainders[token_id] = segment.delimiter.removeprefix(tail)
            self._delimiter_remainders[key] = remainders
            self._named_masks[inside_name] = self._named_masks[ANY_TEXT] & ~self.get_mask(tuple(excluded_ids))
            self._named_masks[closing_name] = self._named_masks[inside_name] | self.get_mask(tuple(remainders))
        return inside_name, closing_name, self._delimiter_remainders[key]

    def _match_segments(self, segments: Sequence[Segment]) -> _Steps:
        # Fixed text is held back until the next free segment, so that it is tokenized together with what follows it.
        pending_text = self.reply_prefix
        for segment in segments:
            match segment:
                case FixedText():
                    pending_text += segment.text
                case FreeText():
                    yield from self._match_free_text(segment)
                    return
                case Choice():
                    yield from self._match_one_of([pending_text + option for option in segment.options], stop=True)
                    return
                case DelimitedText():
                    yield from self._match_one_of([pending_text], stop=False)
                    pending_text = yield from self._match_delimited_text(segment)
                case TextUntil():
                    yield from self._match_one_of([pending_text], stop=False)
                    pending_text = yield from self._match_text_until(segment)
        yield from self._match_one_of([pending_text], stop=True)

    def _match_one_of(self, texts: list[str], stop: bool) -> _Steps:
        """Descend the trie of the tokens of `texts`. A final stop token distinguishes `go` from `go north`."""
        ending = self.stop_token_ids[:1] if stop else []
        candidates = [self.encode(text) + ending for text in texts]
        while candidates[0]:
            token_id = yield tuple(sorted({candidate[0] for candidate in candidates}))
            candidates = [candidate[1:] for candidate in candidates if candidate[0] == token_id]

    def _match_free_text(self, segment: FreeText) -> _Steps:
        for token_count in range(segment.max_tokens):
            token_id = yield ANY_TEXT if token_count < segment.min_tokens else ANY_TEXT_OR_STOP
            if token_id in self.stop_token_ids:
                return

    def _match_delimited_text(self, segment: DelimitedText) -> Generator[AllowedTokens, int, str]:
        """Return the part of the delimiter that was not sampled."""
        inside_name, closing_name, remainders = self._prepare_delimited_text(segment)
        for token_count in range(segment.max_tokens):
            token_id = yield inside_name if token_count < segment.min_tokens else closing_name
            if token_id in remainders:
                return remainders[token_id]
        return segment.delimiter

    def _match_text_until(self, segment: TextUntil) -> Generator[AllowedTokens, int, str]:
        """Return the suffix if it was not sampled."""
        token_ids = []
        for _ in range(segment.max_tokens):
            token_ids.append((yield ANY_TEXT))
            if segment.suffix in self.decode(token_ids[-len(segment.suffix) :]):
                return ""
        return segment.suffix
