"""Evaluation controls that test whether a policy uses its images. They change frames, never the dynamics."""

from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from vldac_lib.envs import EVAL_SEED_START, validate_step_result
from vldac_lib.errors import UsageError

Control = Literal["other_frames", "redrawn"]

PROBE_SEED_COUNT = 32  # equal first frames for this many seeds mean that `reset` is deterministic


def make_controlled_env(make_env: Callable[[], gym.Env], control: Control | None) -> gym.Env:
    env = make_env()
    if control == "other_frames":
        check_frames_differ(env)
        return OtherFrames(env, make_env())
    if control == "redrawn":
        if not env.has_wrapper_attr("redraw"):
            raise UsageError("it has no redraw() method for --redrawn; among built-in ones, only MiniWorld has.")
        env.get_wrapper_attr("redraw")()
    return env


def check_frames_differ(env: gym.Env) -> None:
    """Raise `UsageError` unless the first frame depends on the seed. Otherwise `OtherFrames` would change nothing."""
    observation, info = env.reset(seed=EVAL_SEED_START)
    first_image = validate_step_result(observation, info).image
    if first_image is None:
        raise UsageError("its first observation has no image for --other-frames to replace. Leave out that flag.")
    for seed in range(EVAL_SEED_START + 1, EVAL_SEED_START + PROBE_SEED_COUNT):
        observation, _ = env.reset(seed=seed)
        if not np.array_equal(observation.get("image"), first_image):
            return
    raise UsageError(
        f"its reset gives the same frame for {PROBE_SEED_COUNT} seeds, so --other-frames would show each episode its "
        "own frames. Use --blind instead."
    )


class OtherFrames(gym.Wrapper):
    """Shows the frames of `frame_env`, which runs the next seed with the same actions, and further seeds as needed."""

    def __init__(self, env: gym.Env, frame_env: gym.Env) -> None:
        super().__init__(env)
        self.frame_env = frame_env
        self.frame_seed = 0
        self.frame_observation: dict[str, Any] = {}
        self.frame_info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.frame_seed = seed or 0
        self._reset_frame_env()
        observation, info = self.env.reset(seed=seed, options=options)
        return self._replace_image(observation), info

    def step(self, action: str) -> tuple[dict, Any, bool, bool, dict]:
        self._step_frame_env(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._replace_image(observation), reward, terminated, truncated, info

    def close(self) -> None:
        self.frame_env.close()
        super().close()

    def _reset_frame_env(self) -> None:
        self.frame_seed += 1
        self.frame_observation, self.frame_info = self.frame_env.reset(seed=self.frame_seed)

    def _step_frame_env(self, action: str) -> None:
        admissible_actions = self.frame_info["actions"]
        if admissible_actions and action not in admissible_actions:
            action = admissible_actions[0]
        self.frame_observation, _, terminated, truncated, self.frame_info = self.frame_env.step(action)
        if terminated or truncated:
            self._reset_frame_env()

    def _replace_image(self, observation: dict) -> dict:
        return {**observation, "image": self.frame_observation.get("image")}
