"""Crafter (Hafner 2021): survive and unlock achievements.

The main metric is the return. Crafter defines no success, so here it is `SUCCESS_ACHIEVEMENT_COUNT` achievements.
"""

from collections import deque
from typing import Any

from vldac_lib.simulators.base import BaseEnv, require_extra

with require_extra('install it with pip install ".[crafter]"'):
    import crafter

IMAGE_SIZE = 252  # pixels: nine tiles of 28
SUCCESS_ACHIEVEMENT_COUNT = 7  # out of 22
SIMULATOR_SEED_COUNT = 2**31
ACTIONS = tuple(name.replace("_", " ") for name in crafter.constants.actions)  # indexed by the simulator's action
MOVES = {"move left": (-1, 0), "move right": (1, 0), "move up": (0, -1), "move down": (0, 1)}  # (dx, dy)

# The expert's goals, each in the order in which it pursues them.
EXPERT_WOOD_COUNT = 4  # for a table and both tools
EXPERT_TOOL_ACTIONS = {"wood_pickaxe": "make wood pickaxe", "wood_sword": "make wood sword"}
EXPERT_ITEM_SOURCES = {"sapling": "grass", "drink": "water", "stone": "stone"}


class DeterministicCrafterEnv(crafter.Env):
    """Crafter's environment, made reproducible from its seed.

    The original selects creatures to despawn from a set, whose order depends on their memory addresses.
    """

    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        sorted_entities = sorted(objs, key=lambda entity: tuple(entity.pos))
        super()._balance_chunk(chunk, sorted_entities)


class Crafter(BaseEnv):
    """The reward is the simulator's. The episode terminates when the player dies."""

    task = (
        "Survive and unlock as many achievements as you can: collect wood, saplings, water, stone, coal and iron, "
        "place a table, make tools, eat, fight and sleep. `do` acts on the tile that you face."
    )
    actions = ACTIONS

    def __init__(self) -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE))

    def expert_action(self) -> str:
        """Pursue the first few achievements in a fixed order, using the full map. The expert ignores survival."""
        achievements = self.simulator._unlocked
        player = self.simulator._player
        inventory = player.inventory

        if "place_table" not in achievements:
            if inventory["wood"] < EXPERT_WOOD_COUNT:
                return self._navigate_and_act("tree", "do")
            return self._navigate_and_act("grass", "place table")

        nearby_materials, _ = self.simulator._world.nearby(player.pos, 1)
        for tool, action in EXPERT_TOOL_ACTIONS.items():
            if inventory[tool] == 0 and "table" in nearby_materials:
                return action
        if inventory["sapling"] > 0 and "place_plant" not in achievements:
            return self._navigate_and_act("grass", "place plant")
        for item, material in EXPERT_ITEM_SOURCES.items():
            if f"collect_{item}" not in achievements:
                return self._navigate_and_act(material, "do")
        if "place_stone" not in achievements:
            return self._navigate_and_act("path", "place stone")
        return "noop"

    def _navigate_and_act(self, target_material: str, action: str) -> str:
        """Return `action` if the player faces an unoccupied tile of `target_material`.

        Otherwise return the first move of a shortest path to such a pose, or "noop" if there is none.
        """
        tile_map = self.simulator._world  # [x, y] -> (material, entity or None)
        player = self.simulator._player
        start_pose = (tuple(player.pos), tuple(player.facing))
        queue = deque([(start_pose, "")])  # (pose, first move of the path to it)
        visited_poses = set()
        while queue:
            (position, facing), first_move = queue.popleft()
            x, y = position
            facing_dx, facing_dy = facing
            if tile_map[x + facing_dx, y + facing_dy] == (target_material, None):
                return first_move or action

            for move, (dx, dy) in MOVES.items():
                adjacent_position = (x + dx, y + dy)
                material, entity = tile_map[adjacent_position]
                is_walkable = material in crafter.constants.walkable and entity in (None, player)
                next_position = adjacent_position if is_walkable else position  # a blocked move still turns
                next_pose = (next_position, (dx, dy))
                if material != "lava" and next_pose not in visited_poses:
                    visited_poses.add(next_pose)
                    queue.append((next_pose, first_move or move))
        return "noop"

    def _reset_state(self) -> None:
        seed = int(self.np_random.integers(SIMULATOR_SEED_COUNT))
        self.simulator = DeterministicCrafterEnv(size=IMAGE_SIZE, length=None, seed=seed)
        self.image = self.simulator.reset()

    def _apply_action(self, action: str) -> tuple[float, bool]:
        self.image, reward, is_dead, _ = self.simulator.step(ACTIONS.index(action))
        self.success = len(self.simulator._unlocked) >= SUCCESS_ACHIEVEMENT_COUNT
        return reward, bool(is_dead)

    def _get_observation(self) -> tuple[dict, dict]:
        state = {
            "inventory": dict(self.simulator._player.inventory),
            "achievements": sorted(self.simulator._unlocked),
        }
        return {"image": self.image.copy()}, {"state": state}
