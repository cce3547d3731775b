"""The action language: one or two skills, such as `pick(0,50,20)|place(80,-40,23)`."""

import re
from typing import NamedTuple

Point = tuple[int, int, int]

MAX_SKILLS_PER_ACTION = 2
SKILL_POINT_COUNTS = {"pick": 1, "place": 1, "push": 2}
AXIS_LIMITS = {"x": (-200, 200), "y": (-250, 250), "z": (10, 200)}  # inclusive
SKILL_PATTERN = re.compile(r"(?P<name>pick|place|push)\((?P<coordinates>-?\d{1,4}(?:,-?\d{1,4}){2,5})\)")

_LIMITS_TEXT = ", ".join(f"{axis} from {low} to {high}" for axis, (low, high) in AXIS_LIMITS.items())
ACTION_RULES = (
    "An action is one or two of pick(x,y,z), place(x,y,z) and push(x1,y1,z1,x2,y2,z2), with | between them. "
    f"In millimetres, x runs towards you, y to your right and z up: {_LIMITS_TEXT}."
)


class Skill(NamedTuple):
    name: str
    points: list[Point]


def parse_skills(action: str) -> list[Skill]:
    """Return the skills in `action`, or an empty list if any is malformed or outside `AXIS_LIMITS`."""
    compact_action = "".join(action.lower().split())
    skill_texts = compact_action.split("|")
    if len(skill_texts) > MAX_SKILLS_PER_ACTION:
        return []
    skills = []
    for skill_text in skill_texts:
        skill = _parse_skill(skill_text)
        if skill is None:
            return []
        skills.append(skill)
    return skills


def format_skills(skills: list[Skill]) -> str:
    """Return the action that `parse_skills` converts to `skills`."""
    skill_texts = []
    for skill in skills:
        coordinates = ",".join(f"{x},{y},{z}" for x, y, z in skill.points)
        skill_texts.append(f"{skill.name}({coordinates})")
    return "|".join(skill_texts)


def _parse_skill(text: str) -> Skill | None:
    match = SKILL_PATTERN.fullmatch(text)
    if match is None:
        return None
    name = match["name"]
    coordinates = [int(coordinate) for coordinate in match["coordinates"].split(",")]
    if len(coordinates) != 3 * SKILL_POINT_COUNTS[name]:
        return None
    points = []
    for start in range(0, len(coordinates), 3):
        x, y, z = coordinates[start : start + 3]
        points.append((x, y, z))
    if not all(_is_within_limits(point) for point in points):
        return None
    return Skill(name, points)


def _is_within_limits(point: Point) -> bool:
    return all(low <= value <= high for value, (low, high) in zip(point, AXIS_LIMITS.values(), strict=True))
