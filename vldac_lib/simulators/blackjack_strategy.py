"""Hand totals and the optimal policy of Blackjack with an infinite deck, by dynamic programming.

A hand is summarized by `hard_total`, the sum of its cards with every ace counted as 1, and `has_ace`.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from vldac_lib.simulators.deck import ACE, MAX_CARD_VALUE, RANKS, Card

MAX_TOTAL = 21
DEALER_STAND_TOTAL = 17
SOFT_ACE_BONUS = 10  # one ace may count 11 instead of 1
CARD_VALUES = [min(rank, MAX_CARD_VALUE) for rank in RANKS]  # one per rank, so all are equally likely


def summarize_hand(hand: Sequence[Card]) -> tuple[int, bool]:
    """Return (hard_total, has_ace)."""
    hard_total = sum(card.value for card in hand)
    has_ace = any(card.rank == ACE for card in hand)
    return hard_total, has_ace


def get_best_total(hard_total: int, has_ace: bool) -> int:
    """Return the total with one ace counted as 11, if there is one and the hand does not bust."""
    soft_total = hard_total + SOFT_ACE_BONUS
    if has_ace and soft_total <= MAX_TOTAL:
        return soft_total
    return hard_total


def get_hand_total(hand: Sequence[Card]) -> int:
    return get_best_total(*summarize_hand(hand))


def compute_stand_reward(player_total: int, dealer_total: int) -> float:
    """Return 1 for a win, 0 for a tie and -1 for a loss, given final totals and a player who has not bust."""
    if dealer_total > MAX_TOTAL:
        return 1.0
    return float(np.sign(player_total - dealer_total))


@cache
def compute_stand_value(player_total: int, dealer_hard_total: int, dealer_has_ace: bool) -> float:
    """Return the expected reward of standing on `player_total`, given the dealer's cards so far."""
    dealer_total = get_best_total(dealer_hard_total, dealer_has_ace)
    if dealer_total >= DEALER_STAND_TOTAL:
        return compute_stand_reward(player_total, dealer_total)
    next_values = []
    for card_value in CARD_VALUES:
        next_has_ace = dealer_has_ace or card_value == ACE
        next_values.append(compute_stand_value(player_total, dealer_hard_total + card_value, next_has_ace))
    return sum(next_values) / len(next_values)


@cache
def compute_action_values(hard_total: int, has_ace: bool, upcard_value: int) -> dict[str, float]:
    """Return the optimal Q-values of "stand" and "hit". `upcard_value` is that of the dealer's visible card."""
    next_values = []
    for card_value in CARD_VALUES:
        next_hard_total = hard_total + card_value
        if next_hard_total > MAX_TOTAL:
            next_values.append(-1.0)
        else:
            next_has_ace = has_ace or card_value == ACE
            next_action_values = compute_action_values(next_hard_total, next_has_ace, upcard_value)
            next_values.append(max(next_action_values.values()))
    hit_value = sum(next_values) / len(next_values)

    player_total = get_best_total(hard_total, has_ace)
    stand_value = compute_stand_value(player_total, upcard_value, upcard_value == ACE)
    return {"stand": stand_value, "hit": hit_value}
