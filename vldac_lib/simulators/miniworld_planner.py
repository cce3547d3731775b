"""The MiniWorld expert: an A* search over the simulator's actions. The floor is the (x, z) plane, and y is up."""

import heapq
import math
from typing import Any

import numpy as np

CELLS_PER_STEP = 2  # the resolution of the visited set: cells per length of one forward step
GOAL_MARGIN_STEPS = 1.1  # the simulator counts the box as reached within this many maximum forward steps

# (estimated total cost, cost, x, z, net left turns, path). A plain tuple, since the search creates many.
SearchNode = tuple[float, int, float, float, int, str]
# A path is a string with one letter per action.
PATH_ACTIONS = {"l": "left", "r": "right", "f": "forward"}


def get_floor_position(entity: Any) -> list[float]:
    """Return [x, z] of a MiniWorld entity, in metres."""
    x, _, z = entity.pos.tolist()
    return [x, z]


def plan_path_to_box(simulator: Any) -> list[str]:
    """Return actions that take the agent of `simulator` to its box, or [] if it is there or no path is found.

    An edge of the search is any number of turns followed by one forward step, and costs one per action. Each small
    cell of the floor is expanded once, whatever the heading, so the path is short but not always the shortest.
    """
    agent = simulator.agent
    step_length = simulator.params.sample(None, "forward_step")  # without an RNG, `sample` returns the default
    turn_degrees = simulator.params.sample(None, "turn_step")
    edges = _list_edges(turn_degrees)
    goal = get_floor_position(simulator.box)
    goal_radius = agent.radius + simulator.box.radius + GOAL_MARGIN_STEPS * simulator.max_forward_step

    start_x, start_z = get_floor_position(agent)
    frontier: list[SearchNode] = [(0.0, 0, start_x, start_z, 0, "")]
    visited_cells = set()
    while frontier:
        _, cost, x, z, net_turns, path = heapq.heappop(frontier)
        cell = (round(CELLS_PER_STEP * x / step_length), round(CELLS_PER_STEP * z / step_length))
        if cell in visited_cells or not _is_walkable(simulator, x, z):
            continue
        if math.dist((x, z), goal) < goal_radius:
            return [PATH_ACTIONS[letter] for letter in path]
        visited_cells.add(cell)

        for turns, edge_path in edges:
            next_net_turns = net_turns + turns
            heading = agent.dir + math.radians(turn_degrees * next_net_turns)
            next_x = x + step_length * math.cos(heading)
            next_z = z - step_length * math.sin(heading)
            next_cost = cost + len(edge_path)
            estimated_cost = next_cost + math.dist((next_x, next_z), goal) / step_length
            heapq.heappush(frontier, (estimated_cost, next_cost, next_x, next_z, next_net_turns, path + edge_path))
    return []


def _list_edges(turn_degrees: float) -> list[tuple[int, str]]:
    """Return (left turns, path) for one forward step in each reachable direction. Right turns are negative."""
    turns_per_half_circle = round(180 / turn_degrees)
    edges = []
    for turns in range(1 - turns_per_half_circle, turns_per_half_circle + 1):
        turn_letter = "l" if turns > 0 else "r"
        edges.append((turns, turn_letter * abs(turns) + "f"))
    return edges


def _is_walkable(simulator: Any, x: float, z: float) -> bool:
    """Return whether the agent can stand at (x, z) without a collision, and off the street of Sidewalk."""
    position = np.array([x, 0, z])
    if simulator.intersect(simulator.agent, position, simulator.agent.radius):
        return False
    is_on_street = hasattr(simulator, "street") and simulator.street.point_inside(position)
    return not is_on_street
