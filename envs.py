"""The environment contract, the registry of built-in environments, and the adapter for plain Gymnasium ones.

An environment is a `gymnasium.Env` whose observation is a dict with `image` (uint8, [height, width, 3], RGB) and/or
`text`, and whose action is a string. Its info holds `task`, `actions` (None if any text is valid) and, on the last
step, `success`. `reset(seed=)` determines the episode. docs/environments.md has an example.

Simulator workers import this module, so it must not import torch.
"""

import importlib
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import EnumMeta
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from vldac_lib.errors import UsageError

EVAL_SEED_START = 10**9  # training episodes have lower seeds, and held-out episodes this one or higher
EVAL_SET_STRIDE = 10**6  # between the first seeds of two held-out sets


# The contract


@dataclass(frozen=True)
class StepResult:
    """The validated result of one `reset` or `step`."""

    task: str
    actions: tuple[str, ...] | None
    image: np.ndarray | None
    text: str
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    actions_text: str = ""  # replaces the list of actions in the prompt
    labels: tuple[tuple[str, str], ...] = ()  # info["tasks"] and info["kind"], which are only reported
    scripted_action: str | None = None  # the expert's or the random policy's action, if requested
    state: Any = None  # info["state"], if requested; the built-in prompts never contain it
    scripted_state: Any = None  # the state after the expert's action

    def with_black_image(self) -> "StepResult":
        if self.image is None:
            return self
        return replace(self, image=np.zeros_like(self.image))


def validate_step_result(
    observation: Any, info: dict, reward: Any = 0.0, terminated: bool = False, truncated: bool = False
) -> StepResult:
    """Check the values that `reset` or `step` returned against the contract, and raise `UsageError` if they differ."""
    done = bool(terminated or truncated)
    if not follows_observation_contract(observation):
        raise UsageError("an observation must be a dict with an `image`, a `text` or both.")
    task = info.get("task", "")
    if not done and not (task and isinstance(task, str) and "actions" in info):
        raise UsageError("info must hold `task`, the instruction, and `actions`, a list of strings or None.")
    if terminated and "success" not in info:
        raise UsageError("info must hold `success` on the last step of an episode.")
    if not math.isfinite(reward):
        raise UsageError(f"the reward must be a finite number, not {reward}.")
    return StepResult(
        task=to_plain_str(task),
        actions=_validate_actions(info.get("actions"), done),
        image=_validate_image(observation.get("image")),
        text=to_plain_str(observation.get("text") or ""),
        reward=float(reward),
        terminated=bool(terminated),
        truncated=bool(truncated),
        success=done and bool(info.get("success")),
        actions_text=to_plain_str(info.get("actions_text", "")),
        labels=tuple((key, to_plain_str(info[key])) for key in ("tasks", "kind") if key in info),
    )


def follows_observation_contract(observation: Any) -> bool:
    if not isinstance(observation, dict):
        return False
    return observation.get("image") is not None or isinstance(observation.get("text"), str)


def is_image(value: Any) -> bool:
    """Return whether `value` is a uint8 array of shape [height, width] or [height, width, 3]."""
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8:
        return False
    return value.ndim >= 2 and value.shape[2:] in ((), (3,))


def to_plain_str(value: Any) -> str:
    """Return a built-in `str`. The trainer may be unable to unpickle a subclass, such as `np.str_` or a `StrEnum`."""
    text = value if isinstance(value, str) else str(value)
    return str.__str__(text)  # `str(text)` may keep the subclass, or give an enum member's name


def _validate_image(image: Any) -> np.ndarray | None:
    if image is None:
        return None
    if not (is_image(image) and image.ndim == 3 and image.size):
        dtype = getattr(image, "dtype", type(image).__name__)
        raise UsageError(
            f"`image` must be a uint8 array of shape (height, width, 3), not {dtype} of shape {np.shape(image)}."
        )
    return image.copy()  # the environment may reuse its buffer


def _validate_actions(actions: Any, done: bool) -> tuple[str, ...] | None:
    if actions is None:
        return None
    if not isinstance(actions, str):
        actions = tuple(actions)
        all_valid = all(isinstance(action, str) and action.strip() for action in actions)
        if all_valid and (actions or done):
            return tuple(map(to_plain_str, actions))
    raise UsageError("info['actions'] must be a list of one or more non-empty strings, or None.")


# The registry


@dataclass(frozen=True)
class EnvDefaults:
    """An environment's default for each `Config` field of the same name."""

    max_episode_steps: int | None = None
    frames: int | None = 1
    image_size: int = 256
    total_steps: int = 50_000
    max_answer_tokens: int | None = None


CPU_DEFAULTS = {"image_size": 64, "total_steps": 8192}


@dataclass(frozen=True)
class EnvRegistration:
    entry_point: str  # module:Class, relative to vldac_lib.simulators and imported on first use
    defaults: EnvDefaults
    kwargs: dict[str, Any] = field(default_factory=dict)
    cpu_defaults: dict[str, int] = field(default_factory=CPU_DEFAULTS.copy)  # applied by --small-worlds
    startup_timeout_seconds: int = 120
    data_setting: str | None = None  # the `Config` field that the constructor gets as `data_path`

    @property
    def qualified_entry_point(self) -> str:
        return f"vldac_lib.simulators.{self.entry_point}"


REGISTRY: dict[str, EnvRegistration] = {}
DATA_SETTINGS = ("alfworld_data", "webshop_data", "svg_data", "navigation_data")
ALFWORLD_DEFAULT_ROOT = "~/.cache/alfworld"  # alfworld-download's; importing alfworld also sets ALFWORLD_DATA to it
ALFWORLD_GAMES_DIRECTORY = "json_2.1.1"
GRID_ENVS = {"sokoban": "sokoban:Sokoban", "frozenlake": "frozenlake:FrozenLake"}

# 128 for the paper's four tasks, and otherwise mostly the simulator's own limit.
MINIWORLD_STEP_LIMITS = {
    **dict.fromkeys(("OneRoom", "Hallway", "FourRooms", "WallGap"), 128),
    **dict.fromkeys(("TMaze", "TMazeLeft", "TMazeRight", "YMaze", "YMazeLeft", "YMazeRight"), 280),
    **{"OneRoomS6": 100, "Sidewalk": 150, "Maze": 1536, "MazeS2": 96, "MazeS3": 216, "MazeS3Fast": 300},
}
MINIWORLD_COARSE_TASKS = ("OneRoomS6Fast", "OneRoom-Coarse", "Hallway-Coarse")


def register_env(name: str, entry_point: str, defaults: EnvDefaults, **options: Any) -> None:
    """Add a built-in environment. `options` are the other fields of `EnvRegistration`."""
    REGISTRY[name] = EnvRegistration(entry_point, defaults, **options)


def _register_miniworld() -> None:
    task_defaults = {task: EnvDefaults(limit, frames=4) for task, limit in MINIWORLD_STEP_LIMITS.items()}
    for task in MINIWORLD_COARSE_TASKS:
        task_defaults[task] = EnvDefaults(30, image_size=64, total_steps=8192)
    for task, defaults in task_defaults.items():
        kwargs = {"task": task, "max_episode_steps": defaults.max_episode_steps}
        register_env(f"miniworld-{task.lower()}", "miniworld:MiniWorld", defaults, kwargs=kwargs, cpu_defaults={})


def _register_games() -> None:
    register_env(
        "numberline",
        "cards:NumberLine",
        EnvDefaults(10, image_size=320),
        cpu_defaults=CPU_DEFAULTS | {"total_steps": 4096},
    )
    register_env(
        "ezpoints",
        "cards:Points",
        EnvDefaults(7, image_size=320),
        kwargs={"target": 12, "symbols": "+*", "max_formula_length": 5},
    )
    register_env(
        "points24",
        "cards:Points",
        EnvDefaults(22, image_size=320),
        kwargs={"target": 24, "symbols": "+-*/()", "max_formula_length": 20},
    )
    register_env(
        "blackjack",
        "cards:Blackjack",
        EnvDefaults(20, image_size=320),
        cpu_defaults=CPU_DEFAULTS | {"total_steps": 40960},
    )
    for name, entry_point in GRID_ENVS.items():
        register_env(name, entry_point, EnvDefaults(25))
        register_env(f"{name}-vagen", entry_point, EnvDefaults(3), kwargs={"max_moves": 3})
    register_env("babyai", "babyai:BabyAI", EnvDefaults(64))
    register_env("crafter", "crafter:Crafter", EnvDefaults(2000))


def _register_alfworld_and_webshop() -> None:
    splits = {"alfworld": "valid_seen", "alfworld-unseen": "valid_unseen", "alfworld-generated": None}
    for name, split in splits.items():
        setting = "alfworld_data" if split else None
        register_env(name, "alfworld.text:AlfWorld", EnvDefaults(50), kwargs={"split": split}, data_setting=setting)
    # The first start downloads Unity, or indexes the catalogue.
    register_env(
        "alfworld-thor",
        "alfworld.thor:AlfWorldThor",
        EnvDefaults(50, image_size=320),
        startup_timeout_seconds=3600,
        data_setting="alfworld_data",
    )
    register_env(
        "webshop",
        "webshop.env:WebShop",
        EnvDefaults(50, frames=2, image_size=512),
        cpu_defaults=CPU_DEFAULTS | {"frames": 1},
        startup_timeout_seconds=6 * 3600,
        data_setting="webshop_data",
    )


def _register_free_text_and_3d_tasks() -> None:
    register_env("spatial", "spatial:Spatial", EnvDefaults(11, frames=5, image_size=384, max_answer_tokens=96))
    skill_kwargs: dict[str, dict[str, Any]] = {"primitive-skill": {}}
    for kind in ("place", "stack", "align", "drawer"):
        skill_kwargs[f"primitive-skill-{kind}"] = {"kinds": (kind,)}
    for name, kwargs in skill_kwargs.items():
        defaults = EnvDefaults(3, max_answer_tokens=64)
        register_env(name, "primitive_skill:PrimitiveSkill", defaults, kwargs=kwargs, startup_timeout_seconds=300)
    # The first start downloads a model, or Unity.
    for name, kwargs, timeout_seconds in (("svg", {}, 600), ("svg-dreamsim", {"metric": "dreamsim"}, 3600)):
        register_env(
            name,
            "svg:Svg",
            EnvDefaults(2, image_size=320, max_answer_tokens=750),
            kwargs=kwargs,
            cpu_defaults=CPU_DEFAULTS | {"max_answer_tokens": 256},
            startup_timeout_seconds=timeout_seconds,
            data_setting="svg_data",
        )
    register_env(
        "navigation",
        "navigation:Navigation",
        EnvDefaults(30),
        startup_timeout_seconds=3600,
        data_setting="navigation_data",
    )


_register_miniworld()
_register_games()
_register_alfworld_and_webshop()
_register_free_text_and_3d_tasks()


def normalize_env_name(name: str) -> str:
    """Return the registry's spelling of a built-in environment, and any other name unchanged."""
    short_name = name.lower().removeprefix("miniworld:")
    short_name = re.sub(r"^(miniworld-\w+)-v0$", r"\1", short_name)
    if short_name in REGISTRY:
        return short_name
    if short_name.startswith("miniworld-"):
        choices = ", ".join(key for key in REGISTRY if key.startswith("miniworld-"))
        raise UsageError(f"{name} is not one of MiniWorld's go-to-the-box tasks. Choose from {choices}.")
    return name


def get_registration(name: str) -> EnvRegistration:
    """Return the registration of a built-in environment, or one with generic defaults for any other."""
    return REGISTRY.get(name) or EnvRegistration("", EnvDefaults(), cpu_defaults={})


def get_env_defaults(names: Sequence[str], use_cpu_defaults: bool = False) -> EnvDefaults:
    """Return the defaults of one environment or of a mixture.

    In a mixture each environment keeps its own step limit and frame count, so both are None.
    """
    all_defaults = []
    for name in names:
        registration = get_registration(name)
        overrides = registration.cpu_defaults if use_cpu_defaults else {}
        all_defaults.append(replace(registration.defaults, **overrides))
    if len(all_defaults) == 1:
        return all_defaults[0]
    return EnvDefaults(
        max_episode_steps=None,
        frames=None,
        image_size=max(defaults.image_size for defaults in all_defaults),
        total_steps=sum(defaults.total_steps for defaults in all_defaults),
        max_answer_tokens=max(defaults.max_answer_tokens or 0 for defaults in all_defaults) or None,
    )


def list_data_settings(names: Iterable[str]) -> list[str]:
    """Return those of `DATA_SETTINGS` that the environments `names` use."""
    used_settings = {get_registration(name).data_setting for name in names}
    return [setting for setting in DATA_SETTINGS if setting in used_settings]


def resolve_data_path(setting: str, value: str | None) -> str:
    """Return the absolute path that a data setting's `value` stands for, or "" for generated tasks.

    None stands for the environment variable of the setting's name, or else for ALFWorld's download directory.
    """
    if value is None:
        value = os.environ.get(setting.upper(), "")
        default_root = Path(ALFWORLD_DEFAULT_ROOT).expanduser()
        if setting == "alfworld_data" and Path(value or default_root).expanduser() == default_root:
            value = str(default_root) if (default_root / ALFWORLD_GAMES_DIRECTORY).is_dir() else ""
    return os.path.abspath(os.path.expanduser(value)) if value else ""


def import_simulators(names: Iterable[str]) -> None:
    """Import the built-in environments among `names`. Some native libraries cannot load after OpenGL has started."""
    for name in sorted(REGISTRY.keys() & set(names)):
        module_name = REGISTRY[name].qualified_entry_point.partition(":")[0]
        importlib.import_module(module_name)


def make_env(name: str, max_episode_steps: int | None = None, data_path: str | None = None) -> gym.Env:
    """Create an environment that follows the contract, with its default step limit unless one is given.

    Args:
        data_path: The value of its data setting, if it has one. See `resolve_data_path`.
    """
    name = normalize_env_name(name)
    if name not in REGISTRY:
        return _make_gymnasium_env(name, max_episode_steps)
    registration = REGISTRY[name]
    max_episode_steps = max_episode_steps or registration.defaults.max_episode_steps
    kwargs = dict(registration.kwargs)
    if "max_episode_steps" in kwargs:  # the simulator enforces a limit of its own
        kwargs["max_episode_steps"] = max_episode_steps
    if registration.data_setting:
        kwargs["data_path"] = resolve_data_path(registration.data_setting, data_path)
    spec = gym.envs.registration.EnvSpec(name, registration.qualified_entry_point, kwargs=kwargs)
    return gym.make(spec, max_episode_steps=max_episode_steps, disable_env_checker=True)


# Plain Gymnasium environments


def _make_gymnasium_env(env_id: str, max_episode_steps: int | None) -> gym.Env:
    options: dict[str, Any] = {"max_episode_steps": max_episode_steps, "disable_env_checker": True}
    try:
        env = gym.make(env_id, **options)
    except gym.error.UnregisteredEnv as error:
        short_names = ["miniworld", *(name for name in REGISTRY if not name.startswith("miniworld"))]
        raise UsageError(
            f"{error} Use a Gymnasium id, module:Id for your own, or a short name such as {', '.join(short_names)}."
        ) from None

    observation, info = env.reset(seed=0)
    action_space = getattr(env, "action_space", None)
    takes_text = action_space is None or isinstance(action_space, gym.spaces.Text)
    if takes_text or (isinstance(observation, dict) and "actions" in info):
        return env
    if not isinstance(action_space, gym.spaces.Discrete):
        raise UsageError(
            f"its action space is {action_space}. Only Discrete actions are adapted; see docs/environments.md."
        )
    if is_image(observation):
        return GymnasiumAdapter(env)
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise UsageError("it has neither an image observation nor rgb_array rendering; give it one of them.")
    env.close()
    return GymnasiumAdapter(gym.make(env_id, render_mode="rgb_array", **options))


class GymnasiumAdapter(gym.Wrapper):
    """Presents an ordinary Gymnasium environment with Discrete actions under the contract."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        unwrapped: Any = env.unwrapped
        action_space: Any = env.action_space
        values = range(action_space.start, action_space.start + action_space.n)
        if hasattr(unwrapped, "get_action_meanings"):
            names = [name.lower() for name in unwrapped.get_action_meanings()]
        elif isinstance(getattr(unwrapped, "actions", None), EnumMeta):
            names = [action.name for action in unwrapped.actions]
        else:
            names = [str(value) for value in values]
        self.action_values = dict(zip(names, values, strict=False))
        self.episode_return = 0.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.episode_return = 0.0
        raw_observation, _ = self.env.reset(seed=seed, options=options)
        return self.convert_observation(raw_observation)

    def step(self, action: str) -> tuple[dict, float, bool, bool, dict]:
        raw_observation, reward, terminated, truncated, raw_info = self.env.step(self.action_values[action])
        self.episode_return += float(reward)
        observation, info = self.convert_observation(raw_observation)
        info["success"] = raw_info.get("success", raw_info.get("is_success", self._reached_threshold()))
        return observation, float(reward), terminated, truncated, info

    def convert_observation(self, raw_observation: Any) -> tuple[dict, dict]:
        """Return the contract's observation and info. An observation that is no image is replaced by `render()`."""
        image = np.asarray(raw_observation if is_image(raw_observation) else self.env.render())
        if image.ndim == 2:
            image = np.repeat(image[..., None], 3, axis=-1)
        task = raw_observation.get("mission") if isinstance(raw_observation, dict) else None
        if not task:
            task = f"Play {self.spec.name if self.spec else 'this game'} and earn as much reward as you can."
        return {"image": image}, {"task": task, "actions": list(self.action_values)}

    def _reached_threshold(self) -> bool:
        threshold = self.spec.reward_threshold if self.spec else None
        if threshold is None:
            return self.episode_return > 0
        return self.episode_return >= threshold
