"""Environments whose actions, task and text are instances of `str` subclasses."""

import enum

import gymnasium as gym
import numpy as np


class StrEnumWord(enum.StrEnum):
    LEFT = "left"
    RIGHT = "right"
    TASK = "Go left."
    TEXT = "A corridor."


# Unlike a StrEnum, its `str()` is the member's name.
MixinEnumWord = enum.Enum("MixinEnumWord", {word.name: word.value for word in StrEnumWord}, type=str)

STRING_TYPES = {"NumpyStrings": np.str_, "StrEnumStrings": StrEnumWord, "MixinEnumStrings": MixinEnumWord}


class Corridor(gym.Env):
    """Each episode has two steps, and `left` gives a reward of 1."""

    def __init__(self, string_type):
        self.string_type = string_type

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.get_observation()

    def get_observation(self):
        actions = [self.string_type("left"), self.string_type("right")]
        info = {"task": self.string_type("Go left."), "actions": actions, "success": True}
        return {"text": self.string_type("A corridor.")}, info

    def step(self, action):
        self.step_count += 1
        observation, info = self.get_observation()
        return observation, float(action == "left"), self.step_count == 2, False, info


for name, string_type in STRING_TYPES.items():
    gym.register(f"{name}-v0", Corridor, kwargs={"string_type": string_type})
