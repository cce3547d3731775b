"""The base class of the built-in environments: spaces, invalid actions, and the training/held-out task split."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from vldac_lib.envs import EVAL_SEED_START, EVAL_SET_STRIDE
from vldac_lib.errors import UsageError

T = TypeVar("T")

TASK_BUCKET_COUNT = 5  # tasks are hashed into this many buckets, and the first bucket is held out
TEXT_SAMPLE_MAX_LENGTH = 64  # bounds `AnyText.sample()` only


@contextmanager
def require_extra(remedy: str) -> Iterator[None]:
    """Convert the `ImportError` of an optional dependency into a `UsageError` that ends with `remedy`."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"{error}; {remedy}.") from None


class AnyText(gym.spaces.Text):
    """A text space that contains every string, whatever its length and characters."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


def is_held_out(content: object) -> bool:
    """Return whether the task with this `content` belongs to the held-out split.

    The hash is that of `repr(content)`, which for a NamedTuple includes the names of the class and its fields.
    Renaming those therefore changes the split.
    """
    checksum = zlib.crc32(repr(content).encode())
    return checksum % TASK_BUCKET_COUNT == 0


def select_held_out_task(eval_index: int, test_tasks: Sequence[T], tuning_tasks: Sequence[T]) -> T:
    """Return the task of a held-out episode: one of `test_tasks` in set 0, and of `tuning_tasks` in any other set."""
    set_index, index_in_set = divmod(eval_index, EVAL_SET_STRIDE)
    tasks = test_tasks if set_index == 0 else tuning_tasks
    if not tasks:
        raise UsageError(f"held-out set {set_index} has no tasks; see docs/environments.md.")
    return tasks[index_in_set % len(tasks)]


class BaseEnv(gym.Env):
    """An environment that follows the contract of `vldac_lib.envs`.

    A subclass implements `_reset_state`, `_apply_action` and `_get_observation`, and keeps `task`, `actions` and
    `success` up to date. An invalid action leaves the state unchanged and has reward 0.

    Args:
        image_shape: (height, width) of the observation's image, or None if it has none.
        has_text: Whether the observation has text.

    Attributes:
        task: The instruction of the current episode.
        actions: The valid actions in the current state, or None if any text is valid.
        success: Whether the current episode has reached its goal.
        eval_index: The episode's seed minus `EVAL_SEED_START`, or None in a training episode.
    """

    task = ""
    actions: Sequence[str] | None = None
    success = False

    def __init__(self, image_shape: tuple[int, int] | None, has_text: bool = False) -> None:
        spaces: dict[str, gym.Space] = {}
        if has_text:
            spaces["text"] = AnyText(TEXT_SAMPLE_MAX_LENGTH)
        if image_shape:
            spaces["image"] = gym.spaces.Box(0, 255, (*image_shape, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(spaces)
        self.action_space = AnyText(TEXT_SAMPLE_MAX_LENGTH)
        self.eval_index: int | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.eval_index = None
        if seed is not None and seed >= EVAL_SEED_START:
            self.eval_index = seed - EVAL_SEED_START
        self.success = False
        self._reset_state()
        return self._get_observation_and_full_info()

    def step(self, action: str) -> tuple[dict, float, bool, bool, dict]:
        reward = 0.0
        terminated = False
        if self._is_valid_action(action):
            reward, terminated = self._apply_action(action)
        observation, info = self._get_observation_and_full_info()
        truncated = False  # `make_env` adds Gymnasium's TimeLimit wrapper
        return observation, float(reward), terminated, truncated, info

    def _reset_state(self) -> None:
        """Start a new episode, with `self.np_random` as the only source of randomness."""
        raise NotImplementedError

    def _apply_action(self, action: str) -> tuple[float, bool]:
        """Apply a valid `action`, and return (reward, terminated)."""
        raise NotImplementedError

    def _get_observation(self) -> tuple[dict, dict]:
        """Return the observation, and the info entries other than `task`, `actions` and `success`."""
        raise NotImplementedError

    def _is_valid_action(self, action: str) -> bool:
        return self.actions is None or action in self.actions

    def _get_observation_and_full_info(self) -> tuple[dict, dict]:
        observation, extra_info = self._get_observation()
        actions = None if self.actions is None else list(self.actions)
        info = {"task": self.task, "actions": actions, "success": self.success, **extra_info}
        return observation, info

    def _sample_choice(self, options: Sequence[T]) -> T:
        """Return a uniformly sampled element of `options`. Unlike `np_random.choice`, this keeps its Python type."""
        index = int(self.np_random.integers(len(options)))
        return options[index]

    def _sample_task(self, generate: Callable[[], T], get_content: Callable[[T], object] = lambda task: task) -> T:
        """Return a task from the current episode's split, training or held-out, by rejection sampling.

        Args:
            generate: Returns a random task from either split.
            get_content: Returns the part of a task that determines its split. See `is_held_out`.
        """
        is_eval_episode = self.eval_index is not None
        while True:
            task = generate()
            if is_held_out(get_content(task)) == is_eval_episode:
                return task
