"""The four kinds of task: their instructions, initial layouts and goals. Nothing here needs the simulator."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from vldac_lib.simulators.primitive_skill.skills import Point

INSTRUCTIONS = {
    "place": "Put the red cube on the red mat, and the green cube on the green mat.",
    "stack": "Put the red cube on the green cube, and then the purple cube on the red cube.",
    "align": "Move both cubes to within 10 mm of x = 0.",
    "drawer": "Put the apple in the drawer, and push the drawer shut.",
}
OBJECT_NAMES = {  # without the drawer, which is positioned separately
    "place": ("red cube", "green cube", "red mat", "green mat"),
    "stack": ("red cube", "green cube", "purple cube"),
    "align": ("red cube", "green cube"),
    "drawer": ("apple",),
}
GOALS_PER_TASK = 2
STAGES_PER_GOAL = 2  # holding the object, and having released it at its target

OBJECT_HALF_SIZE = 20  # half a cube's edge, and the apple's radius
DRAWER_TRAVEL = 110  # the drawer closes along +x, away from the arm
DRAWER_HALF_DEPTH = 55  # of its interior, along x
DRAWER_HALF_WIDTH = 70  # along y
DRAWER_FLOOR_HEIGHT = 8

MIN_CLEARANCE = 100  # between objects, so that the open gripper fits
MIN_ALIGN_OFFSET = 40  # from x = 0, so that no cube of an align task starts at its goal

MAT_TOLERANCE = 30
ALIGN_TOLERANCE = 10
HEIGHT_TOLERANCE = 5
DRAWER_CLOSED_TOLERANCE = 15


class Goal(NamedTuple):
    """An object must be released within `tolerance` of `target`, on each axis."""

    object_name: str
    target: Point
    tolerance: Point


def is_mat(object_name: str) -> bool:
    return object_name.endswith("mat")


def sample_layout(kind: str, rng: np.random.Generator) -> dict[str, Point]:
    """Return the initial position of each object of a task of `kind`, by rejection sampling."""
    while True:
        layout = {}
        for name in OBJECT_NAMES[kind]:
            x = int(rng.integers(-130, 111))
            y = int(rng.integers(-200, 201))
            z = 0 if is_mat(name) else OBJECT_HALF_SIZE
            layout[name] = (x, y, z)
        if kind == "drawer":
            x = int(rng.integers(-40, 21))
            y = int(rng.integers(-120, 121))
            layout["drawer"] = (x, y, 0)
        if _is_valid_layout(kind, layout):
            return layout


def _is_valid_layout(kind: str, layout: dict[str, Point]) -> bool:
    if kind == "drawer":
        y_distance = abs(layout["drawer"][1] - layout["apple"][1])
        return y_distance - DRAWER_HALF_WIDTH >= MIN_CLEARANCE
    if kind == "align":
        red_x, red_y, _ = layout["red cube"]
        green_x, green_y, _ = layout["green cube"]
        return abs(red_y - green_y) >= MIN_CLEARANCE and min(abs(red_x), abs(green_x)) >= MIN_ALIGN_OFFSET
    pairs = itertools.combinations(layout.values(), 2)
    return all(math.dist(first[:2], second[:2]) >= MIN_CLEARANCE for first, second in pairs)


def get_pending_goals(
    kind: str, layout: dict[str, Point], positions: dict[str, Point], held_object: str | None
) -> list[Goal]:
    """Return the goals that do not count as reached yet, in the order in which to reach them.

    Args:
        layout: The initial position of each object.
        positions: The current position of each object.
        held_object: The name of the object in the gripper, or None.
    """
    first_goal, second_goal = _build_goals(kind, layout, positions)
    # The second goal of these tasks counts only once the first is reached.
    is_ordered = kind in ("stack", "drawer")
    if is_ordered and not _is_reached(first_goal, positions, held_object):
        return [first_goal, second_goal]
    return [goal for goal in (first_goal, second_goal) if not _is_reached(goal, positions, held_object)]


def count_completed_stages(kind: str, pending_goals: list[Goal], held_object: str | None) -> int:
    """Return `STAGES_PER_GOAL` for each reached goal, plus one if the gripper holds an object that may move next."""
    stage_count = STAGES_PER_GOAL * (GOALS_PER_TASK - len(pending_goals))
    next_goals = pending_goals[:1] if kind == "stack" else pending_goals
    if any(goal.object_name == held_object for goal in next_goals):
        stage_count += 1
    return stage_count


def _is_reached(goal: Goal, positions: dict[str, Point], held_object: str | None) -> bool:
    if goal.object_name == held_object:
        return False
    axes = zip(positions[goal.object_name], goal.target, goal.tolerance, strict=True)
    return all(abs(actual - target) <= tolerance for actual, target, tolerance in axes)


def _build_goals(kind: str, layout: dict[str, Point], positions: dict[str, Point]) -> tuple[Goal, Goal]:
    """Return the two goals of a task. Their targets follow the current `positions`."""

    def build_on_top_goal(name: str, support_name: str, height: int, tolerance: int) -> Goal:
        x, y, z = positions[support_name]
        return Goal(name, target=(x, y, z + height), tolerance=(tolerance, tolerance, HEIGHT_TOLERANCE))

    def build_align_goal(name: str) -> Goal:
        _, y, _ = positions[name]
        return Goal(name, target=(0, y, OBJECT_HALF_SIZE), tolerance=(ALIGN_TOLERANCE, 0, HEIGHT_TOLERANCE))

    if kind == "place":
        return (
            build_on_top_goal("red cube", "red mat", height=OBJECT_HALF_SIZE, tolerance=MAT_TOLERANCE),
            build_on_top_goal("green cube", "green mat", height=OBJECT_HALF_SIZE, tolerance=MAT_TOLERANCE),
        )
    if kind == "stack":
        return (
            build_on_top_goal("red cube", "green cube", height=2 * OBJECT_HALF_SIZE, tolerance=OBJECT_HALF_SIZE),
            build_on_top_goal("purple cube", "red cube", height=2 * OBJECT_HALF_SIZE, tolerance=OBJECT_HALF_SIZE),
        )
    if kind == "align":
        return build_align_goal("red cube"), build_align_goal("green cube")

    drawer_x, drawer_y, drawer_z = positions["drawer"]
    apple_goal = Goal(
        "apple",
        target=(drawer_x, drawer_y, DRAWER_FLOOR_HEIGHT + OBJECT_HALF_SIZE),
        tolerance=(DRAWER_HALF_DEPTH, DRAWER_HALF_WIDTH, HEIGHT_TOLERANCE),
    )
    closed_x = layout["drawer"][0] + DRAWER_TRAVEL
    drawer_goal = Goal("drawer", target=(closed_x, drawer_y, drawer_z), tolerance=(DRAWER_CLOSED_TOLERANCE, 0, 0))
    return apple_goal, drawer_goal
