"""The answer of the spatial task, a map of coloured boxes: its text format, and the score of VAGEN's SpatialGym."""

import itertools
import math
import re
from statistics import fmean
from typing import NamedTuple

COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
FACINGS = ("east", "north", "west", "south")  # anticlockwise from the x axis
COMPASS_SECTOR_COUNT = 8
SCORE_SCALE = 10

# One entry is a colour, x, y and a facing, separated by any punctuation. Every repetition is bounded.
_COLOUR_PATTERN = rf"\b({'|'.join(COLOURS)})(?: box)?"
_COORDINATE_PATTERN = r"[^\w-]{1,9}(-?\d{1,6}(?:\.\d{1,9})?)"
_FACING_PATTERN = rf"\W{{1,9}}({'|'.join(FACINGS)})\b"
_ENTRY_REGEX = re.compile(_COLOUR_PATTERN + _COORDINATE_PATTERN + _COORDINATE_PATTERN + _FACING_PATTERN)


class Pose(NamedTuple):
    """The pose of a box. The held-out split hashes its `repr`, so keep the names of the class and its fields."""

    x: float  # metres east of the agent's start
    y: float  # metres north of the agent's start
    facing: str

    @property
    def position(self) -> tuple[float, float]:
        return self.x, self.y


BoxMap = dict[str, Pose]  # keyed by colour


def parse_map(text: str) -> BoxMap:
    """Parse entries such as "red 2 -3 north" from prose or JSON. The last entry of a colour overrides earlier ones."""
    box_map = {}
    for colour, x, y, facing in _ENTRY_REGEX.findall(text.lower()):
        box_map[colour] = Pose(float(x), float(y), facing)
    return box_map


def format_map(box_map: BoxMap) -> str:
    """Return `box_map` in the form "red 2 -3 north, blue -4 0 east"."""
    entries = [f"{colour} {pose.x:g} {pose.y:g} {pose.facing}" for colour, pose in box_map.items()]
    return ", ".join(entries)


def score_map(predicted_map: BoxMap, true_map: BoxMap, observed_count: int) -> dict[str, float]:
    """Compare `predicted_map` with `true_map`, after the agent has had `observed_count` of the boxes in view.

    Returns:
        Four components from 0 to 1, in which a box missing from `predicted_map` counts as wrong, and their total.
        direction: The fraction of pairs of boxes with the correct relative compass direction.
        facing: The fraction of boxes with the correct facing.
        position: Decays exponentially with the root-mean-square position error.
        coverage: The fraction of boxes observed.
        score: 10 times the components' mean, with chance accuracy subtracted from direction and facing.
            The maximum is 9.0625.
    """
    matched_colours = [colour for colour in true_map if colour in predicted_map]
    direction = _score_directions(predicted_map, true_map, matched_colours)
    facing = _score_facings(predicted_map, true_map, matched_colours)
    position = _score_positions(predicted_map, true_map, matched_colours)
    coverage = observed_count / len(true_map)

    direction_above_chance = max(0, direction - 1 / COMPASS_SECTOR_COUNT)
    facing_above_chance = max(0, facing - 1 / len(FACINGS))
    score = SCORE_SCALE * (direction_above_chance + facing_above_chance + position + coverage) / 4
    return {"direction": direction, "facing": facing, "position": position, "coverage": coverage, "score": score}


def _score_directions(predicted_map: BoxMap, true_map: BoxMap, matched_colours: list[str]) -> float:
    correct_count = 0
    for first, second in itertools.combinations(matched_colours, 2):
        predicted_sector = _get_compass_sector(predicted_map[first], predicted_map[second])
        true_sector = _get_compass_sector(true_map[first], true_map[second])
        if predicted_sector == true_sector:
            correct_count += 1
    pair_count = math.comb(len(true_map), 2)
    return correct_count / pair_count


def _get_compass_sector(origin: Pose, target: Pose) -> int | None:
    """Return the direction from `origin` to `target`, from 0 (east) to 7 anticlockwise, or None if they coincide."""
    if origin.position == target.position:
        return None
    bearing_degrees = math.degrees(math.atan2(target.y - origin.y, target.x - origin.x))
    sector_degrees = 360 / COMPASS_SECTOR_COUNT
    return round(bearing_degrees / sector_degrees) % COMPASS_SECTOR_COUNT


def _score_facings(predicted_map: BoxMap, true_map: BoxMap, matched_colours: list[str]) -> float:
    correct_count = 0
    for colour in matched_colours:
        if predicted_map[colour].facing == true_map[colour].facing:
            correct_count += 1
    return correct_count / len(true_map)


def _score_positions(predicted_map: BoxMap, true_map: BoxMap, matched_colours: list[str]) -> float:
    if not matched_colours:
        return 0.0
    squared_errors = []
    for colour in matched_colours:
        error = math.dist(predicted_map[colour].position, true_map[colour].position)
        squared_errors.append(error**2)
    rms_error = fmean(squared_errors) ** 0.5
    rms_distance_from_start = fmean(pose.x**2 + pose.y**2 for pose in true_map.values()) ** 0.5
    similarity = math.exp(-rms_error / rms_distance_from_start)
    return similarity * len(matched_colours) / len(true_map)
