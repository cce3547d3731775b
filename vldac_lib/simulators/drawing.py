"""Text rendering in Pillow's bundled font, so that frames do not depend on the fonts installed on a machine."""

from functools import cache, lru_cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

LINE_HEIGHT = 1.25  # relative to the font size
FONT_SIZE_PER_BOLD_PIXEL = 30  # bold text has an outline of one pixel per this many pixels of font size
STAMP_CACHE_SIZE = 16384


@cache
def load_font(size: int) -> Any:
    """Return Pillow's bundled font at `size` pixels."""
    return ImageFont.load_default(size)


@lru_cache(STAMP_CACHE_SIZE)
def draw_stamp(text: str, size: int, bold: bool = False) -> Image.Image:
    """Return one line of `text` as an alpha mask (mode "L"), at a font size of `size` pixels.

    Rasterizing text is most of a frame's cost, so the mask is cached. Do not modify it.
    """
    font = load_font(size)
    stroke_width = size // FONT_SIZE_PER_BOLD_PIXEL if bold else 0
    width = round(font.getlength(text)) + 2 * stroke_width + 1
    height = round(LINE_HEIGHT * size) + 2 * stroke_width
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).text((stroke_width, stroke_width), text, fill=255, font=font, stroke_width=stroke_width)
    return mask


def draw_text(
    image: Image.Image, position: tuple[int, int], text: str, size: int, colour: str, bold: bool = False
) -> None:
    """Draw one line of `text` on `image`, with its top left corner at `position` (x, y)."""
    image.paste(colour, position, draw_stamp(text, size, bold))
