"""The base class of Sokoban and FrozenLake: four moves, one or more per action, and a shortest-path expert."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from vldac_lib.simulators.base import BaseEnv

Cell = tuple[int, int]  # (row, column)
State = TypeVar("State", bound=Hashable)

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}  # (row offset, column offset)


def get_adjacent_cell(cell: Cell, move: str) -> Cell:
    """Return the cell next to `cell` in the direction `move`, which may be outside the grid."""
    row, column = cell
    row_offset, column_offset = MOVES[move]
    return row + row_offset, column + column_offset


def find_shortest_path(
    start: State, get_next_state: Callable[[State, str], State], is_goal: Callable[[State], bool]
) -> list[str]:
    """Return the fewest moves from `start` to a goal state, by breadth-first search, or [] if none is reachable."""
    paths: dict[State, list[str]] = {start: []}
    queue = deque([start])
    while queue:
        state = queue.popleft()
        if is_goal(state):
            return paths[state]
        for move in MOVES:
            next_state = get_next_state(state, move)
            if next_state not in paths:
                paths[next_state] = [*paths[state], move]
                queue.append(next_state)
    return []


class GridEnv(BaseEnv):
    """A grid game whose action is a space-separated sequence of moves, such as "up up left".

    A subclass implements `_reset_state`, `_apply_move`, `_find_solution`, `_render_image` and `get_state`.

    Args:
        image_size: Height and width of the observation, in pixels.
        max_moves: Maximum number of moves in one action.
    """

    def __init__(self, image_size: int, max_moves: int) -> None:
        super().__init__((image_size, image_size))
        self.max_moves = max_moves
        actions = []
        for move_count in range(1, max_moves + 1):
            for moves in itertools.product(MOVES, repeat=move_count):
                actions.append(" ".join(moves))
        self.actions = actions

    def expert_action(self) -> str:
        """Return the first moves of a shortest solution, or an arbitrary move if there is no solution."""
        return " ".join(self._get_expert_moves()) or "up"

    def expert_state(self) -> dict:
        """Return the ground-truth state after the expert's action."""
        return self.get_state(self._get_expert_moves())

    def get_state(self, moves: Sequence[str] = ()) -> dict:
        """Return the ground-truth state after `moves`, a prefix of a solution, without changing the environment."""
        raise NotImplementedError

    def _apply_move(self, move: str) -> tuple[float, bool]:
        """Apply one of `MOVES`, and return (reward, terminated)."""
        raise NotImplementedError

    def _find_solution(self) -> list[str]:
        """Return the fewest moves that solve the game from the current state, or [] if it is unsolvable."""
        raise NotImplementedError

    def _render_image(self) -> np.ndarray:
        """Return the current frame: uint8, [image_size, image_size, 3]."""
        raise NotImplementedError

    def _get_expert_moves(self) -> list[str]:
        return self._find_solution()[: self.max_moves]

    def _apply_action(self, action: str) -> tuple[float, bool]:
        total_reward = 0.0
        for move in action.split():
            reward, terminated = self._apply_move(move)
            total_reward += reward
            if terminated:
                return total_reward, True
        return total_reward, False

    def _get_observation(self) -> tuple[dict, dict]:
        info: dict[str, object] = {"state": self.get_state()}
        if self.max_moves > 1:  # the list of actions is too long for a prompt
            info["actions_text"] = f"one to {self.max_moves} of {', '.join(MOVES)}, with spaces between them"
        return {"image": self._render_image()}, info
