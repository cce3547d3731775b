"""MiniWorld's go-to-the-box tasks, rendered headless."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import gymnasium as gym
import pyglet

from vldac_lib.errors import UsageError
from vldac_lib.simulators.base import BaseEnv
from vldac_lib.simulators.miniworld_planner import get_floor_position, plan_path_to_box

ACTIONS = ("left", "right", "forward", "back")  # indexed by the simulator's action
COARSE_PARAMS = {"forward_step": 0.9, "turn_step": 30}  # the simulator's defaults are 0.15 metres and 15 degrees
APPEARANCE_PARAMS = ["sky_color", "light_pos", "light_color", "light_ambient"]
# The simulator allocates a frame buffer of the window's size, which observations do not use.
MINIMAL_WINDOW = {"window_width": 8, "window_height": 8}
OPENGL_HELP = "On Debian or Ubuntu: sudo apt-get install -y libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglu1-mesa"


@contextmanager
def require_opengl() -> Iterator[None]:
    """Select headless rendering on Linux, and convert a failure in the block into a `UsageError`.

    Import the `miniworld` package and construct its environments inside this context.
    """
    pyglet.options["headless"] = sys.platform == "linux"
    try:
        with redirect_stdout(io.StringIO()):  # the simulator prints warnings about multisampling
            yield
    except Exception as error:  # pyglet has no common exception type for a missing library or driver
        raise UsageError(f"MiniWorld could not open OpenGL ({error!r}). {OPENGL_HELP}") from error


def restore_static_geometry(simulator: Any) -> None:
    """Make the OpenGL context of `simulator` current, and recompile its display list. Call this before rendering.

    All simulators in a process share one display list, which holds the walls of the last one to compile it.
    """
    simulator.shadow_window.switch_to()
    simulator._render_static()


def _make_simulator(task: str) -> Any:
    level_name, _, coarse_suffix = task.partition("-")
    options: dict[str, Any] = dict(MINIMAL_WINDOW)
    with require_opengl():
        from miniworld.params import DEFAULT_PARAMS

        if coarse_suffix:
            params = DEFAULT_PARAMS.copy()
            for name, value in COARSE_PARAMS.items():
                params.set(name, value)
            options["params"] = params
        return gym.make(f"MiniWorld-{level_name}-v0", **options).unwrapped


class MiniWorld(BaseEnv):
    """Walk to the red box. The reward is the simulator's: positive on reaching it, and higher in fewer steps.

    Args:
        task: A MiniWorld level, such as "OneRoom". With the suffix "-Coarse" it uses `COARSE_PARAMS`.
        max_episode_steps: The caller's step limit. The simulator's limit, which scales the reward, is raised to it.
    """

    def __init__(self, task: str, max_episode_steps: int) -> None:
        self.simulator = _make_simulator(task)
        self.simulator.max_episode_steps = max(self.simulator.max_episode_steps, max_episode_steps)
        super().__init__(self.simulator.observation_space.shape[:2])
        # The paper adds `back` to the simulator's three actions. The Fast variants keep the three.
        self.actions = ACTIONS[:3] if task.endswith("Fast") else ACTIONS
        self.task = "Walk to the red box."
        if task == "Sidewalk":
            self.task = "Walk to the red box without stepping on the street."
        self.expert_plan: list[str] = []  # cached for as long as the agent follows it
        self.has_random_appearance = False

    def expert_action(self) -> str:
        if not self.expert_plan:
            self.expert_plan = plan_path_to_box(self.simulator) or ["left"]
        return self.expert_plan[0]

    def redraw(self) -> None:
        """Randomize the textures, colours and lighting of all later episodes. Layouts and dynamics do not change."""
        self.has_random_appearance = True

    def _reset_state(self) -> None:
        self.expert_plan = []
        self.simulator.shadow_window.switch_to()
        self.simulator.np_random = self.np_random
        self.image, _ = self.simulator.reset()
        if self.has_random_appearance:
            self._randomize_appearance()

    def _randomize_appearance(self) -> None:
        # The simulator's `domain_rand` option would also change the start pose and the step sizes.
        simulator = self.simulator
        simulator.params.sample_many(self.np_random, simulator, APPEARANCE_PARAMS)
        for entity in simulator.entities:
            entity.randomize(simulator.params, self.np_random)
        for room in simulator.rooms:
            room._gen_static_data(simulator.params, self.np_random)
        simulator._render_static()
        self.image = simulator.render_obs()

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if self.expert_plan and self.expert_plan[0] == action:
            self.expert_plan = self.expert_plan[1:]
        else:
            self.expert_plan = []
        restore_static_geometry(self.simulator)
        self.image, reward, terminated, _, _ = self.simulator.step(ACTIONS.index(action))
        self.success = reward > 0
        return reward, terminated

    def _get_observation(self) -> tuple[dict, dict]:
        agent = self.simulator.agent
        state = {
            "agent": get_floor_position(agent),
            "heading": float(agent.dir),
            "box": get_floor_position(self.simulator.box),
        }
        return {"image": self.image.copy()}, {"state": state}
