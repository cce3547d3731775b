"""The rule judge for Sokoban and FrozenLake: it parses a description into relations, and scores them by F1."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy

from vldac_lib.errors import UsageError

GridState = dict[str, Any]  # the (row, column) of `player`, and of `goal` and `holes` or of `box` and `target`

UNSUPPORTED_STATE_MESSAGE = (
    "the rule judge supports only the states of Sokoban and FrozenLake. Use --judge llm or none."
)

# The weight of each kind of object in the score.
FROZENLAKE_WEIGHTS = {"goal": 0.7, "hole": 0.3}
SOKOBAN_WEIGHTS = {"box": 0.5, "target": 0.5}

VERTICAL_SIGNS = {"above": -1, "same": 0, "below": 1}
HORIZONTAL_SIGNS = {"left": -1, "same": 0, "right": 1}

OBJECT_KEYWORDS = ("goal", "hole", "box")  # Sokoban's target is parsed as a goal
KEYWORD_PATTERNS = {
    "goal": "goals?|targets?|gift",
    "hole": "holes?",
    "box": "box|boxes|crate",
    "player": "player|figure|you|i|me",
    "above": "above|up|upper|north",
    "below": "below|down|lower|beneath|under|south",
    "left": "left|west",
    "right": "right|east",
    "aligned": r"same|here|on|onto|at|reach\w*",
    "negation": r"no|not|never|cannot|\w+n't",
}
KEYWORD_REGEX = re.compile(
    "|".join(rf"\b(?P<{keyword}>{pattern})\b" for keyword, pattern in KEYWORD_PATTERNS.items()), re.IGNORECASE
)


class Relation(NamedTuple):
    """The sign of an object's offset from the player on each axis. None matches no sign."""

    kind: str
    vertical: int | None
    horizontal: int | None


def score_descriptions(cases: Sequence[tuple[str, Any]]) -> list[float]:
    """Return the F1 of each pair of a description and a true state. This function is a `Judge`."""
    if not all(is_grid_state(state) for _, state in cases):
        raise UsageError(UNSUPPORTED_STATE_MESSAGE)
    return [compute_f1(parse_relations(description), state) for description, state in cases]


# True states


def is_grid_state(state: Any) -> bool:
    if not isinstance(state, dict):
        return False
    return state.keys() >= {"player", "goal", "holes"} or state.keys() >= {"player", "box", "target"}


def get_true_relations(state: GridState) -> list[Relation]:
    if "box" in state:
        objects = [("box", state["box"]), ("target", state["target"])]
    else:
        objects = [("goal", state["goal"])]
        objects += [("hole", position) for position in state["holes"]]
    player_row, player_column = state["player"]
    relations = []
    for kind, (row, column) in objects:
        relations.append(Relation(kind, _get_sign(row - player_row), _get_sign(column - player_column)))
    return relations


def describe_state(state: GridState) -> str:
    """Return the shortest description that scores 1, such as `goal above left, hole below`."""
    clauses = []
    for relation in get_true_relations(state):
        directions = []
        if relation.vertical:
            directions.append("above" if relation.vertical < 0 else "below")
        if relation.horizontal:
            directions.append("left" if relation.horizontal < 0 else "right")
        clauses.append(f"{relation.kind} {' '.join(directions) or 'here'}")
    return ", ".join(clauses)


def _get_sign(offset: int) -> int:
    if offset == 0:
        return 0
    return 1 if offset > 0 else -1


# Parsing


def parse_relations(description: str) -> list[Relation]:
    relations = []
    for sentence in re.split(r"[.;!?\n]", description):
        relations += _parse_sentence(sentence)
    return relations


def _parse_sentence(sentence: str) -> list[Relation]:
    """An object takes the directions that follow it, or else, if it is the first object, those that precede it."""
    leading_keywords: list[str] = []
    mentions: list[tuple[str, list[str]]] = []  # each object, with the keywords between it and the next
    for match in KEYWORD_REGEX.finditer(sentence):
        keyword = str(match.lastgroup)
        if keyword in OBJECT_KEYWORDS:
            mentions.append((keyword, []))
        elif mentions:
            mentions[-1][1].append(keyword)
        else:
            leading_keywords.append(keyword)

    relations = []
    for index, (kind, keywords) in enumerate(mentions):
        # In "the box is left of the target", the direction is relative to the next object, not to the player.
        next_has_no_direction = index + 1 < len(mentions) and not _has_direction(mentions[index + 1][1])
        is_relative_to_player = "player" in keywords or not next_has_no_direction
        if _has_direction(keywords) and is_relative_to_player:
            if leading_keywords == ["negation"]:  # "no hole is below"
                keywords = [*keywords, "negation"]
            relations.append(_make_relation(kind, keywords, is_reversed=False))
        elif index == 0 and _has_direction(leading_keywords):
            player_is_subject = leading_keywords[0] == "player"  # "you are below the goal" puts the goal above
            relations.append(_make_relation(kind, leading_keywords, is_reversed=player_is_subject))
    return relations


def _has_direction(keywords: Sequence[str]) -> bool:
    return any(keyword not in ("player", "negation") for keyword in keywords)


def _make_relation(kind: str, keywords: Sequence[str], is_reversed: bool) -> Relation:
    if "negation" in keywords:
        return Relation(kind, None, None)
    vertical = _parse_axis(keywords, VERTICAL_SIGNS, is_reversed)
    horizontal = _parse_axis(keywords, HORIZONTAL_SIGNS, is_reversed)
    return Relation(kind, vertical, horizontal)


def _parse_axis(keywords: Sequence[str], signs_by_direction: dict[str, int], is_reversed: bool) -> int | None:
    """Return the sign that `keywords` give one axis: 0 if they name neither direction, and None if both."""
    signs = {signs_by_direction[keyword] for keyword in keywords if keyword in signs_by_direction}
    if len(signs) > 1:
        return None
    sign = signs.pop() if signs else 0
    return -sign if is_reversed else sign


# Scoring


def compute_f1(claims: Sequence[Relation], state: GridState) -> float:
    """Return the weighted mean F1 of the kinds of object that `claims` or `state` contain."""
    is_sokoban = "box" in state
    weights = SOKOBAN_WEIGHTS if is_sokoban else FROZENLAKE_WEIGHTS
    true_relations = get_true_relations(state)

    weighted_scores = []
    used_weights = []
    for kind, weight in weights.items():
        synonyms = ("goal", "target") if kind in ("goal", "target") else (kind,)
        claimed = [relation for relation in claims if relation.kind in synonyms]
        expected = [relation for relation in true_relations if relation.kind in synonyms]
        if claimed or expected:
            match_count = _count_matches(claimed, expected, allow_half_matches=not is_sokoban)
            f1 = 2 * match_count / (len(claimed) + len(expected))
            weighted_scores.append(weight * f1)
            used_weights.append(weight)
    return sum(weighted_scores) / sum(used_weights)


def _count_matches(claimed: Sequence[Relation], expected: Sequence[Relation], allow_half_matches: bool) -> float:
    """Return the total of the best one-to-one matching. A half match is a pair that agrees on one axis only."""
    if not claimed or not expected:
        return 0.0
    pair_scores = []
    for claim in claimed:
        pair_scores.append([_score_pair(claim, relation, allow_half_matches) for relation in expected])
    rows, columns = scipy.optimize.linear_sum_assignment(pair_scores, maximize=True)
    return sum(pair_scores[row][column] for row, column in zip(rows, columns, strict=True))


def _score_pair(claim: Relation, relation: Relation, allow_half_matches: bool) -> float:
    axis_matches = (claim.vertical == relation.vertical, claim.horizontal == relation.horizontal)
    if all(axis_matches):
        return 1.0
    return 0.5 if allow_half_matches and any(axis_matches) else 0.0
