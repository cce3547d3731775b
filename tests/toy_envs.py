"""Environments as a user would write them, with no import from vldac."""

import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Colors(gym.Env):
    """The correct action is `left` for a red image and `right` for a blue one. Only the image tells which."""

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.all_correct = True
        return self.get_observation()

    def get_observation(self):
        self.correct_action = ("left", "right")[self.np_random.integers(2)]
        image = self.np_random.integers(0, 60, (16, 16, 3), dtype=np.uint8)
        image[..., 0 if self.correct_action == "left" else 2] += 190
        return {"image": image}, {"task": "Name the colour.", "actions": ["left", "right"], "state": "SECRET"}

    def step(self, action):
        self.step_count += 1
        is_correct = action == self.correct_action
        self.all_correct &= is_correct
        observation, info = self.get_observation()
        terminated = self.step_count >= self.length
        return observation, float(is_correct), terminated, False, {**info, "success": self.all_correct}

    def expert_action(self):
        return self.correct_action


class Counter(gym.Env):
    """Text only: its seed and step count. Each step gives a reward of 1, and an episode has 1 + seed % 7 steps."""

    def __init__(self, endless=False):
        self.endless = endless

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        self.step_count = 0
        return self.get_observation()

    def get_observation(self):
        info = {"task": "Count.", "actions": ["left", "right"], "success": True}
        return {"text": f"{self.seed} {self.step_count}"}, info

    def step(self, action):
        self.step_count += 1
        observation, info = self.get_observation()
        terminated = not self.endless and self.step_count > self.seed % 7
        return observation, 1.0, terminated, False, info


class Faulty(Counter):
    """Fails as $FAULT says on an episode's third step: always, or only once if $FAULT_ONCE names a marker file."""

    def step(self, action):
        if self.step_count == 2 and self.should_fail():
            subprocess.Popen(["sleep", "600"])  # a simulator's child process, which must not outlive it
            if os.environ["FAULT"] == "exit":
                os._exit(7)
            if os.environ["FAULT"] == "hang":
                time.sleep(600)
            raise RuntimeError("simulated failure")
        return super().step(action)

    def should_fail(self):
        try:
            if marker_path := os.environ.get("FAULT_ONCE"):
                Path(marker_path).touch(exist_ok=False)  # atomic, so only one of two simultaneous workers fails
        except FileExistsError:
            return False
        return True


class Unseeded(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=time.time_ns())


class HugeReward(Colors):
    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, 1e30 * self.np_random.random(), terminated, truncated, info


class Noise(gym.Env):
    """The benchmark's workload without a simulator: a long instruction, any text, and a new frame on every step."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.get_observation()

    def get_observation(self):
        image = self.np_random.integers(0, 256, (60, 80, 3), dtype=np.uint8)
        return {"image": image}, {"task": "Walk to the red box. " * 30, "actions": None}

    def step(self, action):
        observation, info = self.get_observation()
        return observation, self.np_random.random(), False, False, info


class FloatImage(Colors):
    def get_observation(self):
        observation, info = super().get_observation()
        return {"image": observation["image"] / 255}, info


class Plain(gym.Env):
    """An ordinary Gymnasium environment: image observations, and the Discrete actions 5 and 6."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(2, start=5)

    def get_action_meanings(self):
        return ["STAY", "JUMP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(5)[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, (16, 16, 3), dtype=np.uint8), float(action == 6), False, False, {}


class LongText(Counter):
    """From the step `first_long_step` on, the text of an even seed exceeds a tiny model's context."""

    def __init__(self, first_long_step):
        super().__init__(endless=True)
        self.first_long_step = first_long_step

    def get_observation(self):
        observation, info = super().get_observation()
        is_long = self.step_count >= self.first_long_step and (self.seed % 2 == 0 or self.first_long_step == 0)
        return {"text": "x " * 3000} if is_long else observation, info


gym.register("LongText-v0", LongText, kwargs={"first_long_step": 4}, max_episode_steps=6)
gym.register("AlwaysLongText-v0", LongText, kwargs={"first_long_step": 0})
gym.register("Plain-v0", Plain, max_episode_steps=8)
gym.register("Colors-v0", Colors)
gym.register("LongColors-v0", Colors, kwargs={"length": 7})
gym.register("Counter-v0", Counter)
gym.register("Endless-v0", Counter, kwargs={"endless": True}, max_episode_steps=3)
gym.register("Faulty-v0", Faulty)
gym.register("AlwaysFaulty-v0", Faulty, kwargs={"endless": True})
gym.register("Unseeded-v0", Unseeded, kwargs={"endless": True})
gym.register("Noise-v0", Noise)
gym.register("HugeReward-v0", HugeReward)
gym.register("FloatImage-v0", FloatImage)
