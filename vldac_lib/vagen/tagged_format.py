"""VAGEN's reply formats: tagged sections, such as <reasoning>...</reasoning>, and then <answer>...</answer>."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from vldac_lib.reply_formats import (
    Choice,
    DelimitedText,
    FixedText,
    FreeText,
    ReplyFormat,
    Segment,
    TextUntil,
    match_action,
)

# The sections before the answer, by the value of --format.
SECTIONS_BY_FORMAT: dict[str, tuple[str, ...]] = {
    "no-think": (),
    "free-think": ("reasoning",),
    "state-estimation": ("perception", "reasoning"),
    "transition-modelling": ("reasoning", "prediction"),
    "world-modelling": ("perception", "reasoning", "prediction"),
}
SECTION_DESCRIPTIONS = {
    "perception": "where each thing is, relative to you",
    "reasoning": "what to do next",
    "prediction": "where each thing will be after that, relative to you",
    "answer": "your action",
}
TAG_PATTERN = re.compile(f"(</?(?:{'|'.join(SECTION_DESCRIPTIONS)})>)")
ESCAPE_CHARACTER = "\0"  # sections have no escape sequences, so this excludes only NUL from them


@dataclass(frozen=True)
class TaggedFormat(ReplyFormat):
    """The `sections`, in order, and then the answer. Unless `constrained`, any text may be sampled."""

    sections: tuple[str, ...] = field(kw_only=True)
    constrained: bool = field(default=True, kw_only=True)

    # Tagged replies are long, and the hidden states of one token id vary as much as those of different ids.
    pools_reply_tokens: ClassVar[bool] = False

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.sections, "answer")

    @property
    def section_token_budget(self) -> int:
        """The sections share `max_reply_tokens` equally."""
        return max(1, self.max_reply_tokens // max(1, len(self.sections)))

    @property
    def instruction(self) -> str:
        return f"Reply in this form and nothing else: {self.format_sections(SECTION_DESCRIPTIONS)}"

    def get_segments(self, actions: Sequence[str] | None) -> list[Segment]:
        if not self.constrained:
            return [FreeText(self.min_reply_tokens, self.get_token_budget(actions))]

        segments: list[Segment] = [FixedText(f"<{self.tags[0]}>")]
        for tag, next_tag in itertools.pairwise(self.tags):
            delimiter = f"</{tag}><{next_tag}>"
            min_tokens = self.min_reply_tokens // len(self.sections)
            segments.append(DelimitedText(delimiter, ESCAPE_CHARACTER, min_tokens, self.section_token_budget))
        if actions is None:  # the answer may contain markup, such as SVG, so only the whole closing tag ends it
            segments.append(TextUntil("</answer>", self.answer_token_budget))
        else:
            segments.append(Choice(tuple(f"{action}</answer>" for action in actions)))
        return segments

    def parse_action(self, reply: str, actions: Sequence[str] | None) -> str | None:
        """Commas in the answer count as spaces, so `Up, left` names the action `up left`."""
        answer = self.parse_sections(reply).get("answer", "")
        answer_without_commas = " ".join(answer.replace(",", " ").split())
        return match_action(answer, actions, [answer_without_commas])

    def parse_sections(self, reply: str) -> dict[str, str]:
        """Return the text of each tag, the answer included.

        The result is empty unless `reply` has exactly this format's tags, in order, and only whitespace outside them.
        """
        parts = TAG_PATTERN.split(reply)  # outside text, opening tag, section text, closing tag, outside text, ...
        found_tags = "".join(parts[1::2])
        outside_text = "".join(parts[::4])
        if found_tags != self.format_sections({}) or outside_text.strip():
            return {}
        return {tag: text.strip() for tag, text in zip(self.tags, parts[2::4], strict=True)}

    def format_reply(self, action: str) -> str:
        return self.format_sections({"answer": action})

    def format_sections(self, texts: Mapping[str, str]) -> str:
        """Return a reply with `texts`, by tag. A tag without an entry is empty."""
        return "".join(f"<{tag}>{texts.get(tag, '')}</{tag}>" for tag in self.tags)

    def find_action_start(self, reply: str) -> int:
        """The thoughts end at the last <answer> tag. A reply without one is all thoughts."""
        index = reply.rfind("<answer>")
        return index if index >= 0 else len(reply)
