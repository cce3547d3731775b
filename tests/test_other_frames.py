"""--other-frames is refused where it would show each episode its own frames."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Counter

import eval as eval_script
from vldac_lib.controls import make_controlled_env
from vldac_lib.env_server import EnvLimits
from vldac_lib.envs import EVAL_SEED_START
from vldac_lib.errors import UsageError


class Brightness(gym.Env):
    """The frame's brightness is the seed modulo `state_count`. The frame's buffer is reused."""

    def __init__(self, state_count):
        self.state_count = state_count
        self.image = np.zeros((4, 4, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.image[:] = seed % self.state_count
        return {"image": self.image}, {"task": "Wait.", "actions": ["wait"]}


def test_a_deterministic_reset_is_refused():
    with pytest.raises(UsageError, match=r"same frame for 32 seeds.*Use --blind"):
        make_controlled_env(lambda: Brightness(1), "other_frames")


def test_an_environment_without_images_is_refused():
    with pytest.raises(UsageError, match="no image for --other-frames"):
        make_controlled_env(Counter, "other_frames")


def test_two_initial_states_suffice():
    env = make_controlled_env(lambda: Brightness(2), "other_frames")
    observation, _ = env.reset(seed=EVAL_SEED_START)
    assert env.unwrapped.image.max() == 0
    assert observation["image"].min() == 1


def test_a_tuning_set_of_one_task_is_refused():
    env_pool = SimpleNamespace(limits_by_name={"svg": EnvLimits(2, 5, 1)})
    with pytest.raises(UsageError, match="set 1 of svg has one"):
        eval_script.select_seeds(eval_script.EvalConfig(other_frames=True, seed=1), "svg", env_pool)
