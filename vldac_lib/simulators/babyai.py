"""BabyAI (Chevalier-Boisvert et al. 2019): one Minigrid level for each of BALROG's five kinds of task."""

from typing import Any

import gymnasium as gym

from vldac_lib.simulators.base import BaseEnv, require_extra

with require_extra('install it with pip install ".[babyai]"'):
    from minigrid.utils.baby_ai_bot import BabyAIBot

ACTIONS = ("left", "right", "forward", "pick up", "drop", "toggle")  # indexed by the simulator's action
LEVEL_BY_KIND = {
    "goto": "GoToLocal",
    "pickup": "PickupLoc",
    "open": "OpenDoorColor",
    "putnext": "PutNextLocal",
    "sequence": "GoToSeqS5R2",
}
TILE_SIZE = 32  # pixels
VIEW_SIZE = 7  # tiles
IMAGE_SIZE = VIEW_SIZE * TILE_SIZE


class BabyAI(BaseEnv):
    """Each episode samples a kind of task, which info["kind"] reports. The image is the agent's egocentric view."""

    actions = ACTIONS

    def __init__(self) -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE))
        self.simulator_by_kind: dict[str, Any] = {}
        for kind, level in LEVEL_BY_KIND.items():
            self.simulator_by_kind[kind] = gym.make(f"BabyAI-{level}-v0").unwrapped
        self.bot: Any = None
        self.cached_expert_action: str | None = None

    def expert_action(self) -> str:
        # Minigrid's bot assumes that each action it returns is taken, so it is queried at most once a step.
        if self.cached_expert_action is None:
            self.cached_expert_action = self._query_bot()
        return self.cached_expert_action

    def _query_bot(self) -> str:
        if self.bot is None:
            self.bot = BabyAIBot(self.simulator)
        action_index = self.bot.replan()
        if action_index == self.simulator.actions.done:  # a no-op that is not among `ACTIONS`
            return "left"
        return ACTIONS[action_index]

    def _reset_state(self) -> None:
        self.kind = self._sample_choice(list(LEVEL_BY_KIND))
        self.simulator = self.simulator_by_kind[self.kind]
        self.simulator.np_random = self.np_random
        self.simulator.reset()
        self.task = f"You are the red triangle, facing up. {self.simulator.mission.capitalize()}."
        self.bot = None
        self.cached_expert_action = None

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if action != self.cached_expert_action:
            self.bot = None  # its plan is no longer valid
        self.cached_expert_action = None
        _, reward, terminated, _, _ = self.simulator.step(ACTIONS.index(action))
        self.success = reward > 0
        return reward, terminated

    def _get_observation(self) -> tuple[dict, dict]:
        image = self.simulator.get_frame(tile_size=TILE_SIZE, agent_pov=True)
        x, y = self.simulator.agent_pos
        state = {"agent": [int(x), int(y)], "heading": int(self.simulator.agent_dir)}
        return {"image": image}, {"kind": self.kind, "state": state}
