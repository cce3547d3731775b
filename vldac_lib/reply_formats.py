"""The formats of a reply: what the prompt asks for, what may be sampled, and how the action is parsed.

A reply is only ever parsed as data.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

# A format describes its valid replies as a list of segments, which grammar.py enforces token by token.


@dataclass(frozen=True)
class FixedText:
    text: str


@dataclass(frozen=True)
class Choice:
    """One of `options`. It ends the reply."""

    options: tuple[str, ...]


@dataclass(frozen=True)
class FreeText:
    """Any text up to a stop token. It is the whole reply."""

    min_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class DelimitedText:
    """Text that contains neither the first character of `delimiter` nor `escape_character`, and then `delimiter`."""

    delimiter: str
    escape_character: str
    min_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class TextUntil:
    """Any text up to and including `suffix`, which is appended if `max_tokens` are reached first."""

    suffix: str
    max_tokens: int


Segment = FixedText | Choice | FreeText | DelimitedText | TextUntil


@dataclass(frozen=True)
class ReplyFormat(ABC):
    """The token budgets are those of `Config`."""

    min_reply_tokens: int = 0
    max_reply_tokens: int = 256
    max_answer_tokens: int | None = None

    # Whether whitening may represent all occurrences of a token in replies by their mean hidden state.
    pools_reply_tokens: ClassVar[bool] = True

    @property
    @abstractmethod
    def instruction(self) -> str:
        """The line of the prompt that asks for this format."""

    @abstractmethod
    def get_segments(self, actions: Sequence[str] | None) -> list[Segment]:
        """Return the valid replies, given the admissible `actions` (None: any text is an action)."""

    @abstractmethod
    def parse_action(self, reply: str, actions: Sequence[str] | None) -> str | None:
        """Return the one admissible action that `reply` names, in the environment's spelling, or None."""

    @abstractmethod
    def format_reply(self, action: str) -> str:
        """Return a reply that takes `action`, for scripted policies."""

    @abstractmethod
    def find_action_start(self, reply: str) -> int:
        """Return the index of the character at which the thoughts end."""

    @property
    def answer_token_budget(self) -> int:
        return self.max_answer_tokens or self.max_reply_tokens

    def get_token_budget(self, actions: Sequence[str] | None) -> int:
        """Return the number of context tokens to reserve for a reply."""
        return self.max_reply_tokens + (self.max_answer_tokens or 0)


def match_action(name: str, actions: Sequence[str] | None, other_spellings: Sequence[str] = ()) -> str | None:
    """Return the action that equals `name`, or else the only one that equals it or another spelling in any case."""
    name = name.strip()
    if actions is None:
        return name or None
    for action in actions:
        if action.strip() == name:
            return action
    spellings = {spelling.casefold() for spelling in (name, *other_spellings)}
    matches = {action for action in actions if action.strip().casefold() in spellings}
    return matches.pop() if len(matches) == 1 else None


@dataclass(frozen=True)
class ActionFormat(ReplyFormat):
    """The action alone."""

    @property
    def instruction(self) -> str:
        return "Reply with one action."

    def get_segments(self, actions: Sequence[str] | None) -> list[Segment]:
        if actions is None:
            return [FreeText(self.min_reply_tokens, self.answer_token_budget)]
        return [Choice(tuple(actions))]

    def parse_action(self, reply: str, actions: Sequence[str] | None) -> str | None:
        return match_action(reply, actions)

    def format_reply(self, action: str) -> str:
        return action

    def find_action_start(self, reply: str) -> int:
        return 0

    def get_token_budget(self, actions: Sequence[str] | None) -> int:
        return 1 if actions else self.answer_token_budget


JSON_PREFIX = '{"thoughts": "'
JSON_SEPARATOR = '", "action": "'
JSON_SUFFIX = '"}'


@dataclass(frozen=True)
class JsonFormat(ReplyFormat):
    """The paper's format: a JSON object with thoughts and an action. Unless `constrained`, any text may be sampled."""

    constrained: bool = True

    @property
    def instruction(self) -> str:
        example = f"{JSON_PREFIX}what you see and what to do next{JSON_SEPARATOR}one action{JSON_SUFFIX}"
        return f"Reply with this JSON and nothing else: {example}"

    def get_segments(self, actions: Sequence[str] | None) -> list[Segment]:
        if not self.constrained:
            return [FreeText(self.min_reply_tokens, self.get_token_budget(actions))]
        thoughts = DelimitedText(JSON_SEPARATOR, "\\", self.min_reply_tokens, self.max_reply_tokens)
        answer: Segment
        if actions is None:
            answer = DelimitedText(JSON_SUFFIX, "\\", 1, self.answer_token_budget)
        else:
            answer = Choice(tuple(_escape_json(action) + JSON_SUFFIX for action in actions))
        return [FixedText(JSON_PREFIX), thoughts, answer]

    def parse_action(self, reply: str, actions: Sequence[str] | None) -> str | None:
        return match_action(_read_action_field(reply), actions)

    def format_reply(self, action: str) -> str:
        return JSON_PREFIX + JSON_SEPARATOR + _escape_json(action) + JSON_SUFFIX

    def find_action_start(self, reply: str) -> int:
        """The thoughts end at the last action key. A reply without one is all thoughts."""
        key_starts = [match.start() for match in re.finditer(r'(?<=")action"\s*:', reply)]
        return max(key_starts, default=len(reply))


def _escape_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _read_action_field(reply: str) -> str:
    """Return the value of the only `action` key of the JSON object `reply`, or an empty string."""
    code_block = re.fullmatch(r"```(?:json)?(.*)```", reply.strip(), re.DOTALL)
    json_text = code_block[1] if code_block else reply
    try:
        # Objects are read as tuples of pairs, because a dict would hide the first of two actions.
        pairs = json.loads(json_text, object_pairs_hook=tuple, parse_int=str, strict=False)
    except (ValueError, RecursionError):
        return ""
    if not isinstance(pairs, tuple):
        return ""
    values = [value for key, value in pairs if key == "action"]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else ""
