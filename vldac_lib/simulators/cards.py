"""Gym-Cards (Zhai et al. 2024, RL4VLM), implemented from its rules: NumberLine, EZPoints, Points24 and Blackjack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from vldac_lib.simulators.base import BaseEnv
from vldac_lib.simulators.blackjack_strategy import (
    DEALER_STAND_TOTAL,
    MAX_TOTAL,
    compute_action_values,
    compute_stand_reward,
    get_hand_total,
    summarize_hand,
)
from vldac_lib.simulators.deck import FACE_RANKS, MAX_CARD_VALUE, RANKS, SUITS, Card, render_block_card, render_card
from vldac_lib.simulators.drawing import draw_text
from vldac_lib.simulators.formulas import evaluate_formula, find_formula

IMAGE_SIZE = 300  # pixels
IMAGE_SHAPE = (IMAGE_SIZE, IMAGE_SIZE)
TABLE_COLOUR = "#35654d"


class NumberLine(BaseEnv):
    """Reward: 1 for reaching the target, 0 for another step towards it, and -1 for any other step."""

    MAX_NUMBER = 5
    FONT_SIZE = 44

    task = "Move the current number to the target: + adds one, and - takes one away."
    actions = ("-", "+")

    def __init__(self) -> None:
        super().__init__(IMAGE_SHAPE)

    def expert_action(self) -> str:
        return "+" if self.current < self.target else "-"

    def _reset_state(self) -> None:
        self.current, self.target = self.np_random.integers(self.MAX_NUMBER + 1, size=2).tolist()
        if self.current == self.target:
            self.target = (self.target + 1) % self.MAX_NUMBER

    def _apply_action(self, action: str) -> tuple[float, bool]:
        is_towards_target = action == self.expert_action()
        if action == "+":
            self.current = min(self.current + 1, self.MAX_NUMBER)
        else:
            self.current = max(self.current - 1, 0)
        self.success = self.current == self.target
        if self.success:
            return 1.0, True
        reward = 0.0 if is_towards_target else -1.0
        return reward, False

    def _get_observation(self) -> tuple[dict, dict]:
        image = Image.new("RGB", IMAGE_SHAPE, "white")
        draw_text(image, (30, 60), f"Target: {self.target}", self.FONT_SIZE, "black", bold=True)
        draw_text(image, (30, 180), f"Current: {self.current}", self.FONT_SIZE, "black", bold=True)
        state = {"target": self.target, "current": self.current}
        return {"image": np.array(image)}, {"state": state}


class PointsLayout(NamedTuple):
    """The sizes in a frame of `Points`, in pixels."""

    card_width: int
    card_stride: int  # between the left edges of two adjacent cards
    font_size: int


class Points(BaseEnv):
    """Write a formula that equals `target` and uses each card once, one symbol a step.

    Reward: 10 for a correct formula, and -1 for an incorrect or overlong one, or for a number with no unused card.

    Args:
        target: 12 for EZPoints, which deals two cards, or 24 for Points24, which deals four.
        symbols: The operators and parentheses that are valid actions.
        max_formula_length: The episode fails on the step after the formula exceeds this many symbols.
    """

    EZPOINTS_TARGET = 12
    SUCCESS_REWARD = 10.0
    ERROR_REWARD = -1.0
    TWO_CARD_LAYOUT = PointsLayout(card_width=135, card_stride=148, font_size=20)
    FOUR_CARD_LAYOUT = PointsLayout(card_width=67, card_stride=74, font_size=16)
    LEFT_MARGIN = 5
    FORMULA_POSITION = (10, 258)

    def __init__(self, target: int, symbols: str, max_formula_length: int) -> None:
        super().__init__(IMAGE_SHAPE, has_text=True)
        self.target = target
        self.symbols = symbols
        self.max_formula_length = max_formula_length
        self.is_ezpoints = target == self.EZPOINTS_TARGET
        number_actions = [str(number) for number in range(1, MAX_CARD_VALUE + 1)]
        self.actions = (*number_actions, *symbols, "=")
        self.task = (
            f"Write a formula that equals {target} and uses each card once, one symbol a step, and finish it with =. "
            "A counts 1; J, Q and K count 10."
        )

    def expert_action(self) -> str:
        """Return the next symbol of a solution, or "=" if it is complete, does not exist or was not followed."""
        sorted_values = tuple(_sort_card_values(self.cards))
        solution = find_formula(sorted_values, self.symbols, self.target)
        written_symbols = self._get_written_symbols()
        written_count = len(written_symbols)
        if written_count < len(solution) and solution[:written_count] == written_symbols:
            return solution[written_count]
        return "="

    def _reset_state(self) -> None:
        if self.is_ezpoints:
            # There are too few pairs of values to hold any out, so the split includes ranks and suits.
            self.cards = self._sample_task(self._deal_two_cards, sorted)
        else:
            self.cards = self._sample_task(self._deal_four_cards, _sort_card_values)
        # A rejected number is stored as "": it is not shown, but counts towards `max_formula_length`.
        self.formula: list[str] = []

    def _deal_two_cards(self) -> list[Card]:
        """Return two cards whose values have `target` as their sum or product."""
        first_rank = self._sample_choice(RANKS[1:])  # an ace would need a card of value 11 or 12
        first_value = min(first_rank, MAX_CARD_VALUE)
        divides_target = self.target % first_value == 0
        if divides_target and self.np_random.random() < 0.5:
            second_rank = self.target // first_value
        else:
            second_rank = self.target - first_value
        ranks = self._sample_choice([(first_rank, second_rank), (second_rank, first_rank)])
        return [Card(rank, self._sample_choice(SUITS)) for rank in ranks]

    def _deal_four_cards(self) -> list[Card]:
        """Return four independent random cards, which may have no solution."""
        cards = []
        for _ in range(4):
            rank = self._sample_choice(RANKS)
            suit = self._sample_choice(SUITS)
            cards.append(Card(rank, suit))
        return cards

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if len(self.formula) > self.max_formula_length:
            return self.ERROR_REWARD, True

        card_numbers = [str(card.value) for card in self.cards]
        if action == "=":
            formula_numbers = [symbol for symbol in self.formula if symbol.isdigit()]
            uses_every_card = sorted(formula_numbers) == sorted(card_numbers)
            self.success = uses_every_card and evaluate_formula(self.formula) == self.target
            reward = self.SUCCESS_REWARD if self.success else self.ERROR_REWARD
            return reward, True

        if action.isdigit() and self.formula.count(action) >= card_numbers.count(action):
            self.formula.append("")
            return self.ERROR_REWARD, False
        self.formula.append(action)
        return 0.0, False

    def _get_observation(self) -> tuple[dict, dict]:
        text = "Formula: " + " ".join(self._get_written_symbols())
        state = {
            "cards": [card.name for card in self.cards],
            "numbers": [card.value for card in self.cards],
            "formula": list(self.formula),
        }
        return {"image": self._render_table(text), "text": text}, {"state": state}

    def _get_written_symbols(self) -> tuple[str, ...]:
        return tuple(symbol for symbol in self.formula if symbol)

    def _render_table(self, formula_text: str) -> np.ndarray:
        layout = self.TWO_CARD_LAYOUT if self.is_ezpoints else self.FOUR_CARD_LAYOUT
        image = Image.new("RGB", IMAGE_SHAPE, TABLE_COLOUR)
        for index, card in enumerate(self.cards):
            card_image = render_card(card, layout.card_width)
            left = self.LEFT_MARGIN + index * layout.card_stride
            top = (IMAGE_SIZE - card_image.height) // 2
            image.paste(card_image, (left, top), mask=card_image)
        draw_text(image, self.FORMULA_POSITION, formula_text, layout.font_size, "white")
        return np.array(image)


def _sort_card_values(cards: Sequence[Card]) -> list[int]:
    return sorted(card.value for card in cards)


class Blackjack(BaseEnv):
    """Blackjack with an infinite deck. Reward: 1 for a win, 0 for a tie and -1 for a loss.

    The dealer's face-down card is sampled only when the player stands, so it cannot leak into an observation.
    """

    # In pixels.
    CARD_WIDTH = 97
    MAX_CARD_STRIDE = 101  # between the left edges of two adjacent cards
    MAX_CARD_OFFSET = 193  # between the left edges of a row's first and last cards
    LEFT_MARGIN = 2
    DEALER_ROW_TOP = 7
    PLAYER_ROW_TOP = 157

    task = "Play blackjack: get nearer to 21 than the dealer without going over. A counts 1 or 11; J, Q and K count 10."
    actions = ("stand", "hit")

    def __init__(self) -> None:
        super().__init__(IMAGE_SHAPE)

    def expert_action(self) -> str:
        hard_total, has_ace = summarize_hand(self.hand)
        action_values = compute_action_values(hard_total, has_ace, self.upcard.value)
        return "hit" if action_values["hit"] > action_values["stand"] else "stand"

    def _reset_state(self) -> None:
        self.upcard = self._deal_card()  # the dealer's visible card
        self.hand = [self._deal_card(), self._deal_card()]

    def _deal_card(self) -> Card:
        """Return a random card. A card of value 10 is always a jack, queen or king."""
        rank = self._sample_choice(RANKS)
        if rank >= MAX_CARD_VALUE:
            rank = self._sample_choice(FACE_RANKS)
        return Card(rank, self._sample_choice(SUITS))

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if action == "hit":
            self.hand.append(self._deal_card())
            if get_hand_total(self.hand) > MAX_TOTAL:
                return -1.0, True
            return 0.0, False

        dealer_hand = [self.upcard]
        while get_hand_total(dealer_hand) < DEALER_STAND_TOTAL:
            dealer_hand.append(self._deal_card())
        reward = compute_stand_reward(get_hand_total(self.hand), get_hand_total(dealer_hand))
        self.success = reward > 0
        return reward, True

    def _get_observation(self) -> tuple[dict, dict]:
        image = Image.new("RGB", IMAGE_SHAPE, TABLE_COLOUR)
        self._draw_row(image, [self.upcard, None], self.DEALER_ROW_TOP)
        self._draw_row(image, sorted(self.hand, reverse=True), self.PLAYER_ROW_TOP)
        state = {
            "dealer": self.upcard.name,
            "player": [card.name for card in self.hand],
            "total": get_hand_total(self.hand),
        }
        return {"image": np.array(image)}, {"state": state}

    def _draw_row(self, image: Image.Image, cards: Sequence[Card | None], top: int) -> None:
        """Draw two or more `cards` from left to right, overlapping if necessary to fit. None is a face-down card."""
        stride = min(self.MAX_CARD_STRIDE, self.MAX_CARD_OFFSET // (len(cards) - 1))
        for index, card in enumerate(cards):
            card_image = render_block_card(card, self.CARD_WIDTH)
            image.paste(card_image, (self.LEFT_MARGIN + index * stride, top), mask=card_image)
