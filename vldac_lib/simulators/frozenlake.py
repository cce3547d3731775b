"""Gymnasium's FrozenLake, 4 x 4 and not slippery, with a random start, goal and holes, as in VAGEN and Dwell."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from vldac_lib.simulators.grid import Cell, GridEnv, find_shortest_path, get_adjacent_cell

GRID_SIZE = 4  # cells
TILE_SIZE = 64  # pixels
CELLS = list(itertools.product(range(GRID_SIZE), range(GRID_SIZE)))  # indexed by the simulator's state
HOLE_PROBABILITY = 0.2  # of each cell other than the start and the goal
REWARD_SCALE = 10  # the simulator's reward is 1 at the goal and otherwise 0
SIMULATOR_ACTIONS = {"left": 0, "down": 1, "right": 2, "up": 3}


class Lake(NamedTuple):
    """A map without its start. The held-out split hashes its `repr`, so keep the names of the class and its fields."""

    holes: tuple[Cell, ...]
    goal: Cell

    def find_path(self, start: Cell) -> list[str]:
        """Return the fewest moves from `start` to the goal that avoid the holes, or [] if it is unreachable."""
        return find_shortest_path(start, self._get_next_safe_cell, lambda cell: cell == self.goal)

    def format_rows(self, start: Cell) -> list[str]:
        """Return the map in the simulator's `desc` format: S is the start, G the goal, H a hole and F ice."""
        letters = dict.fromkeys(self.holes, "H")
        letters[self.goal] = "G"
        letters[start] = "S"
        rows = []
        for row in range(GRID_SIZE):
            row_letters = [letters.get((row, column), "F") for column in range(GRID_SIZE)]
            rows.append("".join(row_letters))
        return rows

    def _get_next_safe_cell(self, cell: Cell, move: str) -> Cell:
        next_cell = get_adjacent_cell(cell, move)
        if next_cell in CELLS and next_cell not in self.holes:
            return next_cell
        return cell


class FrozenLakeTask(NamedTuple):
    lake: Lake
    start: Cell


class FrozenLake(GridEnv):
    """Reward: 10 at the goal, and otherwise 0. The episode terminates at the goal or in a hole."""

    task = "You are the figure. Walk over the ice to the goal, and do not fall into a hole."

    def __init__(self, max_moves: int = 1) -> None:
        super().__init__(GRID_SIZE * TILE_SIZE, max_moves)
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame then renders without a display
        self.simulator: Any = None

    @property
    def player(self) -> Cell:
        return CELLS[self.simulator.s]

    def get_state(self, moves: Sequence[str] = ()) -> dict:
        player = self.player
        for move in moves:
            player = get_adjacent_cell(player, move)
        return {"player": player, "holes": self.lake.holes, "goal": self.lake.goal}

    def _reset_state(self) -> None:
        self.lake, start = self._sample_task(self._generate_task, lambda task: task.lake)
        simulator = FrozenLakeEnv(render_mode="rgb_array", desc=self.lake.format_rows(start), is_slippery=False)
        if self.simulator is not None:
            _copy_sprites(self.simulator, simulator)
        simulator.reset(seed=0)
        self.simulator = simulator

    def _generate_task(self) -> FrozenLakeTask:
        """Return a random lake and a start from which its goal is reachable."""
        while True:
            shuffled_cells = [CELLS[index] for index in self.np_random.permutation(len(CELLS))]
            start, goal, *other_cells = shuffled_cells
            holes = [cell for cell in other_cells if self.np_random.random() < HOLE_PROBABILITY]
            lake = Lake(tuple(sorted(holes)), goal)
            if lake.find_path(start):
                return FrozenLakeTask(lake, start)

    def _apply_move(self, move: str) -> tuple[float, bool]:
        _, reward, terminated, _, _ = self.simulator.step(SIMULATOR_ACTIONS[move])
        self.success = reward > 0
        return REWARD_SCALE * reward, terminated

    def _find_solution(self) -> list[str]:
        return self.lake.find_path(self.player)

    def _render_image(self) -> np.ndarray:
        return np.ascontiguousarray(self.simulator.render())


def _copy_sprites(source: FrozenLakeEnv, destination: FrozenLakeEnv) -> None:
    """Share the sprites that `source` has loaded, so that each new lake does not read them from disk again."""
    for name, value in vars(source).items():
        if name.endswith(("img", "imgs")):
            setattr(destination, name, value)
