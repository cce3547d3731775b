"""Sokoban on a 6 x 6 grid with one box, as in VAGEN and Dwell. Levels are random, and filtered by a solver."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from vldac_lib.simulators.grid import Cell, GridEnv, find_shortest_path, get_adjacent_cell

GRID_SIZE = 6  # cells, including the outer wall
TILE_SIZE = 32  # pixels
INTERIOR_CELLS = list(itertools.product(range(1, GRID_SIZE - 1), range(1, GRID_SIZE - 1)))
WALL_PROBABILITY = 0.25  # of each interior cell
MAX_SOLUTION_LENGTH = 5

MOVE_REWARD = -0.1
BOX_ON_TARGET_REWARD = 1
LEVEL_SOLVED_REWARD = 10

WALL_COLOUR = "#a0452c"
WALL_LINE_COLOUR = "#c8b8a8"
WALL_LINES = ((0, 0, 31, 0), (0, 16, 31, 16), (8, 0, 8, 16), (24, 16, 24, 31))  # a brick pattern
BOX_COLOUR = "#f0c020"
BOX_OUTLINE_COLOUR = "#805000"
PLAYER_COLOUR = "#30e040"


class Level(NamedTuple):
    """An immutable game state. Its field names are the keys of info["state"]."""

    floor: tuple[Cell, ...]  # every cell that is not a wall
    target: Cell
    box: Cell
    player: Cell

    def apply_move(self, move: str) -> "Level":
        """Return the state after `move`, which is this state if a wall blocks the player or the box."""
        player = get_adjacent_cell(self.player, move)
        box = self.box
        if player == box:
            box = get_adjacent_cell(box, move)
        if player in self.floor and box in self.floor:
            return self._replace(player=player, box=box)
        return self

    def is_solved(self) -> bool:
        return self.box == self.target

    def find_solution(self) -> list[str]:
        return find_shortest_path(self, Level.apply_move, Level.is_solved)


@cache
def render_tile(is_floor: bool, has_target: bool, has_box: bool, has_player: bool) -> np.ndarray:
    """Return the image of one cell: uint8, [TILE_SIZE, TILE_SIZE, 3]."""
    image = Image.new("RGB", (TILE_SIZE, TILE_SIZE), "black" if is_floor else WALL_COLOUR)
    draw = ImageDraw.Draw(image)
    if not is_floor:
        for line in WALL_LINES:
            draw.line(line, fill=WALL_LINE_COLOUR)
    if has_target:
        draw.rectangle((2, 2, 29, 29), outline="red", width=3)
        draw.circle((16, 16), radius=4, fill="red")
    if has_box:
        draw.rectangle((5, 5, 26, 26), fill=BOX_COLOUR, outline=BOX_OUTLINE_COLOUR, width=2)
        draw.line((6, 6, 25, 25, 25, 6, 6, 25), fill=BOX_OUTLINE_COLOUR, width=2)
    if has_player:
        draw.circle((16, 9), radius=5, fill=PLAYER_COLOUR)
        draw.polygon((16, 11, 26, 27, 6, 27), fill=PLAYER_COLOUR)
    return np.array(image)


class Sokoban(GridEnv):
    """The held-out split is by floor and target, so no held-out level is a later state of a training level."""

    task = "You are the green figure. Push the yellow box onto the red target. You cannot pull it, or pass walls."

    def __init__(self, max_moves: int = 1) -> None:
        super().__init__(GRID_SIZE * TILE_SIZE, max_moves)

    def get_state(self, moves: Sequence[str] = ()) -> dict:
        level = self.level
        for move in moves:
            level = level.apply_move(move)
        return level._asdict()

    def _reset_state(self) -> None:
        self.level = self._sample_task(self._generate_level, lambda level: (level.floor, level.target))

    def _generate_level(self) -> Level:
        """Return a random level that can be solved in at most `MAX_SOLUTION_LENGTH` moves."""
        while True:
            floor = tuple(cell for cell in INTERIOR_CELLS if self.np_random.random() > WALL_PROBABILITY)
            if len(floor) < 3:  # the target, the box and the player each need a cell
                continue
            target_index, box_index, player_index = self.np_random.permutation(len(floor))[:3]
            level = Level(floor, target=floor[target_index], box=floor[box_index], player=floor[player_index])
            solution = level.find_solution()
            if solution and len(solution) <= MAX_SOLUTION_LENGTH:
                return level

    def _apply_move(self, move: str) -> tuple[float, bool]:
        self.level = self.level.apply_move(move)
        self.success = self.level.is_solved()
        reward = MOVE_REWARD
        if self.success:
            reward += BOX_ON_TARGET_REWARD + LEVEL_SOLVED_REWARD
        return reward, self.success

    def _find_solution(self) -> list[str]:
        return self.level.find_solution()

    def _render_image(self) -> np.ndarray:
        level = self.level
        row_images = []
        for row in range(GRID_SIZE):
            tiles = []
            for column in range(GRID_SIZE):
                cell = (row, column)
                tile = render_tile(cell in level.floor, cell == level.target, cell == level.box, cell == level.player)
                tiles.append(tile)
            row_images.append(np.hstack(tiles))
        return np.vstack(row_images)
