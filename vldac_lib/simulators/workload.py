"""The environments of the speed benchmark: MiniWorld's OneRoom with an instruction as long as the paper's.

They accept any text as an action, so the training loops that bench.py compares do the same work whatever the model
generates.
"""

import gymnasium as gym

from vldac_lib.simulators.miniworld import MiniWorld

MAX_EPISODE_STEPS = 128
REWARD_MODULUS = 7

# With the reply format and SmolVLM's template, this makes the 238 tokens that precede the first frame.
TASK = (
    "You are an agent in a three-dimensional room with four walls, a floor and a ceiling, which you see from "
    "your own point of view. Somewhere on the floor stands a red box, and your goal is to reach it in as few "
    "steps as you can. On each step you may turn left, turn right, move forward or move back. A turn changes "
    "the direction that you face by a small angle and leaves you where you are. A move takes you a short way "
    "along that direction, unless a wall is in the way. If you cannot see the box, keep turning the same way "
    "until it comes into view. If it is to one side, turn towards it. If it is straight ahead, move forward. "
    "Compare your last views to tell whether your last actions brought you closer, and whether you are stuck "
    "against a wall. The episode ends when you reach the box or run out of steps. First think about what you "
    "see and what it means for your route, and then choose exactly one of the four actions that are described "
    "above."
)
ONE_TURN_TASK = TASK.partition(" A move takes")[0]


class Workload(MiniWorld):
    """Turns left on every action, so that every step has a new frame."""

    def __init__(self) -> None:
        super().__init__("OneRoom", MAX_EPISODE_STEPS)
        self.task = TASK
        self.actions = None

    def _apply_action(self, action: str) -> tuple[float, bool]:
        return super()._apply_action("left")


class OneTurn(Workload):
    """A single-turn image task, which TRL can also run."""

    def __init__(self) -> None:
        super().__init__()
        self.task = ONE_TURN_TASK

    def _apply_action(self, action: str) -> tuple[float, bool]:
        reward = len(action) % REWARD_MODULUS  # arbitrary: it only has to vary within a group
        return reward, True


gym.register("OneTurn-v0", "vldac_lib.simulators.workload:OneTurn")
gym.register("Workload-v0", "vldac_lib.simulators.workload:Workload", max_episode_steps=MAX_EPISODE_STEPS)
