"""A page as rows of styled elements, and its rendering as text and as a screenshot."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from vldac_lib.simulators.drawing import draw_stamp

# In pixels.
IMAGE_SIZE = 640
MARGIN = 10
FONT_SIZE = 14
LINE_HEIGHT = 19
ROW_SPACING = 3
WORD_SPACING = 3
BUTTON_SPACING = 10
BUTTON_CORNER_RADIUS = 3

MAX_WORD_LENGTH = 60  # the screenshot truncates longer words and labels


@dataclass(frozen=True)
class Style:
    text_color: str
    background_color: str | None = None

    @property
    def is_clickable(self) -> bool:
        return self.background_color is not None


TEXT = Style("black")
HEADING = Style("#0b4f8a")
PRICE = Style("#b12704")
BUTTON = Style("white", "#2e7d32")
LINK = Style("#0645ad", "#e8f0fe")
OPTION = Style("black", "#e0e0e0")
SELECTED_OPTION = Style("white", "#424242")


class Element(NamedTuple):
    text: str
    style: Style


Row = list[Element]
Page = list[Row]


def iterate_elements(page: Page) -> Iterator[Element]:
    return itertools.chain.from_iterable(page)


def render_text(page: Page) -> str:
    """Return the texts of all elements, joined with WebShop's separator."""
    texts = []
    for element in iterate_elements(page):
        text = element.text.strip()
        if element.style is SELECTED_OPTION:
            text += " (chosen)"
        texts.append(text)
    return " [SEP] ".join(texts)


def render_screenshot(page: Page) -> np.ndarray:
    """Return `page` as a uint8 array of shape [IMAGE_SIZE, IMAGE_SIZE, 3].

    Each row wraps at the right margin, and lines below the bottom edge are dropped. Markup is drawn as plain text.
    """
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    draw = ImageDraw.Draw(image)
    top = MARGIN
    for row in page:
        left = MARGIN
        for word, style in _iterate_words(row):
            mask = draw_stamp(word[:MAX_WORD_LENGTH], FONT_SIZE)
            if left > MARGIN and left + mask.width > IMAGE_SIZE - MARGIN:
                left = MARGIN
                top += LINE_HEIGHT
            if top > IMAGE_SIZE:
                return np.array(image)
            spacing = WORD_SPACING
            if style.is_clickable:
                padded_box = (left - 3, top, left + mask.width + 2, top + LINE_HEIGHT - 2)
                draw.rounded_rectangle(padded_box, radius=BUTTON_CORNER_RADIUS, fill=style.background_color)
                spacing = BUTTON_SPACING
            image.paste(style.text_color, (left, top), mask)
            left += mask.width + spacing
        top += LINE_HEIGHT + ROW_SPACING
    return np.array(image)


def _iterate_words(row: Row) -> Iterator[tuple[str, Style]]:
    """Yield the units between which a line can wrap: each word of plain text, and each whole clickable label."""
    for element in row:
        words = element.text.split()
        if element.style.is_clickable:
            words = [" ".join(words)]
        for word in words:
            yield word, element.style
