"""Playing cards and their images."""

from functools import cache
from typing import NamedTuple

from PIL import Image, ImageDraw

from vldac_lib.simulators.drawing import load_font

SUITS = "CDHS"  # clubs, diamonds, hearts, spades
RED_SUITS = "DH"
RANKS = range(1, 14)
RANK_NAMES = ("A", "2", "3", "4", "5", "6", "7", "8", "9", "10", "J", "Q", "K")
ACE = 1
FACE_RANKS = (11, 12, 13)
MAX_CARD_VALUE = 10

# Cards are drawn on a canvas of this size and then downsampled. Coordinates below are pixels of the canvas.
CANVAS_WIDTH = 250
CANVAS_HEIGHT = 350
ASPECT_RATIO = CANVAS_HEIGHT / CANVAS_WIDTH
RED_SUIT_COLOUR = "#d01020"
BACK_COLOUR = "#27408b"
FACE_PANEL_COLOUR = "#f0d070"

# A pip is one suit symbol. For each rank: the pips' positions in each outer column and in the middle column,
# from 0 (the top row) to 1 (the bottom row).
PIP_LAYOUTS: dict[int, tuple[list[float], list[float]]] = {
    1: ([], [0.5]),
    2: ([], [0, 1]),
    3: ([], [0, 0.5, 1]),
    4: ([0, 1], []),
    5: ([0, 1], [0.5]),
    6: ([0, 0.5, 1], []),
    7: ([0, 0.5, 1], [0.25]),
    8: ([0, 0.5, 1], [0.25, 0.75]),
    9: ([0, 1 / 3, 2 / 3, 1], [0.5]),
    10: ([0, 1 / 3, 2 / 3, 1], [1 / 6, 5 / 6]),
}
PIP_COLUMN_XS = (102, 155, 208)
PIP_TOP_Y = 122
PIP_COLUMN_HEIGHT = 186

# The discs and polygons of each suit's pip, as (x, y) offsets from its centre in units of its radius.
PIP_DISC_RADIUS = 0.48
PIP_DISCS = {
    "C": [(-0.47, 0.2), (0.47, 0.2), (0, -0.52)],
    "D": [],
    "H": [(-0.45, -0.45), (0.45, -0.45)],
    "S": [(-0.47, 0.2), (0.47, 0.2)],
}
PIP_STEM = [(0, -0.2), (0.3, 1), (-0.3, 1)]
PIP_POLYGONS: dict[str, list[list[tuple[float, float]]]] = {
    "C": [PIP_STEM],
    "D": [[(0, -1), (0.8, 0), (0, 1), (-0.8, 0)]],
    "H": [[(-0.87, -0.2), (0, -0.4), (0.87, -0.2), (0, 1)]],
    "S": [PIP_STEM, [(-0.87, -0.05), (0, 0.2), (0.87, -0.05), (0, -1)]],
}

# The blocks of `render_block_card` fill two columns from the bottom left.
BLOCK_WIDTH = 108
BLOCK_HEIGHT = 49
BLOCK_GAP = 6
FIRST_BLOCK_LEFT = 14
FIRST_BLOCK_BOTTOM = 338


class Card(NamedTuple):
    """A playing card. EZPoints' held-out split hashes its `repr`, so keep the names of the class and its fields."""

    rank: int  # 1 (ace) to 13 (king)
    suit: str

    @property
    def value(self) -> int:
        return min(self.rank, MAX_CARD_VALUE)

    @property
    def rank_name(self) -> str:
        return RANK_NAMES[self.rank - 1]

    @property
    def name(self) -> str:
        """The suit followed by the rank, such as "SQ" or "H10"."""
        return self.suit + self.rank_name

    @property
    def colour(self) -> str:
        return RED_SUIT_COLOUR if self.suit in RED_SUITS else "black"


@cache
def render_card(card: Card | None, width: int) -> Image.Image:
    """Return an RGBA image of `card` in the conventional design, `width` pixels wide. None is a face-down card."""
    image, draw = _create_blank_card()
    if card is None:
        draw.rounded_rectangle((16, 16, 233, 333), radius=10, fill=BACK_COLOUR)
        return _resize_card(image, width)

    draw.text((12, 2), card.rank_name, fill=card.colour, font=load_font(84), stroke_width=2)
    _draw_pip(draw, card, x=36, y=PIP_TOP_Y, radius=22)
    if card.rank in FACE_RANKS:
        _draw_face_panel(draw, card)
    else:
        _draw_pip_columns(draw, card)
    return _resize_card(image, width)


@cache
def render_block_card(card: Card | None, width: int) -> Image.Image:
    """Like `render_card`, but with one large block per point, so that the value is legible in a downsampled frame."""
    if card is None:
        return render_card(None, width)
    image, draw = _create_blank_card()
    draw.text((10, 0), card.rank_name, fill="black", font=load_font(50), stroke_width=1)
    _draw_pip(draw, card, x=220, y=30, radius=18)
    for block_index in range(card.value):
        row, column = divmod(block_index, 2)
        left = FIRST_BLOCK_LEFT + column * (BLOCK_WIDTH + BLOCK_GAP)
        bottom = FIRST_BLOCK_BOTTOM - row * (BLOCK_HEIGHT + BLOCK_GAP)
        draw.rounded_rectangle((left, bottom - BLOCK_HEIGHT, left + BLOCK_WIDTH, bottom), radius=10, fill="black")
    return _resize_card(image, width)


def _create_blank_card() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGBA", (CANVAS_WIDTH, CANVAS_HEIGHT))
    draw = ImageDraw.Draw(image)
    bounds = (0, 0, CANVAS_WIDTH - 1, CANVAS_HEIGHT - 1)
    draw.rounded_rectangle(bounds, radius=18, fill="white", outline="grey", width=3)
    return image, draw


def _resize_card(image: Image.Image, width: int) -> Image.Image:
    height = round(ASPECT_RATIO * width)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def _draw_face_panel(draw: ImageDraw.ImageDraw, card: Card) -> None:
    draw.rectangle((76, 96, 232, 332), fill=FACE_PANEL_COLOUR, outline=card.colour, width=4)
    draw.text((154, 175), card.rank_name, fill=card.colour, font=load_font(140), anchor="mm", stroke_width=3)
    _draw_pip(draw, card, x=154, y=285, radius=32)


def _draw_pip_columns(draw: ImageDraw.ImageDraw, card: Card) -> None:
    outer_column, middle_column = PIP_LAYOUTS[card.rank]
    columns = (outer_column, middle_column, outer_column)
    for x, positions in zip(PIP_COLUMN_XS, columns, strict=True):
        for position in positions:
            _draw_pip(draw, card, x=x, y=PIP_TOP_Y + PIP_COLUMN_HEIGHT * position, radius=27)


def _draw_pip(draw: ImageDraw.ImageDraw, card: Card, x: float, y: float, radius: float) -> None:
    """Draw the suit symbol of `card`, centred on (x, y)."""
    for dx, dy in PIP_DISCS[card.suit]:
        draw.circle((x + radius * dx, y + radius * dy), PIP_DISC_RADIUS * radius, fill=card.colour)
    for offsets in PIP_POLYGONS[card.suit]:
        vertices = [(x + radius * dx, y + radius * dy) for dx, dy in offsets]
        draw.polygon(vertices, fill=card.colour)
