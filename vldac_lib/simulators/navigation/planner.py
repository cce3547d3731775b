"""The agent's moves on the floor plane, and the shortest path to a target. Lengths are in metres."""

import math
from collections import deque
from collections.abc import Sequence

Position = dict[str, float]  # AI2-THOR's x, y and z, where y is up
FloorPoint = tuple[float, float]  # x and z

MOVE_DISTANCE = 0.5
GRID_SPACING = 0.25  # between the reachable positions that AI2-THOR reports
SUCCESS_DISTANCE = 1.5
MOVE_ANGLES = {"move ahead": 0, "move right": 90, "move back": 180, "move left": 270}  # clockwise from the heading


def project_to_floor(position: Position) -> FloorPoint:
    return position["x"], position["z"]


def is_near_target(point: FloorPoint, target: FloorPoint) -> bool:
    return math.dist(point, target) <= SUCCESS_DISTANCE


def find_shortest_path(
    reachable_positions: Sequence[Position], start: FloorPoint, heading: float, target: FloorPoint
) -> list[str]:
    """Search breadth-first for the fewest moves that end within `SUCCESS_DISTANCE` of `target`, without rotating.

    Args:
        reachable_positions: The grid of positions where the agent can stand.
        heading: The agent's rotation in degrees, clockwise from the z axis.

    Returns:
        Keys of `MOVE_ANGLES`. The list is empty if `target` is unreachable or `start` is already near it.
    """
    origin_x, origin_z = project_to_floor(reachable_positions[0])

    def get_cell(x: float, z: float) -> tuple[int, int]:
        return round((x - origin_x) / GRID_SPACING), round((z - origin_z) / GRID_SPACING)

    free_cells = {get_cell(position["x"], position["z"]) for position in reachable_positions}
    visited_cells = {get_cell(*start)}
    queue: deque[tuple[FloorPoint, list[str]]] = deque([(start, [])])
    while queue:
        point, path = queue.popleft()
        if is_near_target(point, target):
            return path
        x, z = point
        for move, move_angle in MOVE_ANGLES.items():
            direction = math.radians(heading + move_angle)
            dx = MOVE_DISTANCE * math.sin(direction)
            dz = MOVE_DISTANCE * math.cos(direction)
            end_cell = get_cell(x + dx, z + dz)
            if end_cell in visited_cells or end_cell not in free_cells:
                continue
            midpoint_cell = get_cell(x + dx / 2, z + dz / 2)  # a move spans two cells
            if midpoint_cell in free_cells:
                visited_cells.add(end_cell)
                queue.append(((x + dx, z + dz), [*path, move]))
    return []
