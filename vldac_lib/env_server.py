"""The inside of a simulator worker: it owns some environments and serves reset and step requests over a pipe."""

import contextlib
import json
import os
import signal
import threading
import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym

from vldac_lib import envs
from vldac_lib.controls import Control, make_controlled_env
from vldac_lib.envs import StepResult
from vldac_lib.errors import UsageError

Request = int | str  # a seed resets the environment, and an action steps it


@dataclass(frozen=True)
class EnvOptions:
    """
    Attributes:
        max_episode_steps: None keeps each environment's default.
        scripted_policy: The policy that is evaluated or imitated, if any. For "expert", and for "random" with
            free-text actions, each result carries the environment's `scripted_action`.
        include_state: Whether each result carries info["state"].
        data_paths: The value of each data setting that the environments use.
    """

    max_episode_steps: int | None = None
    scripted_policy: str | None = None
    control: Control | None = None
    include_state: bool = False
    data_paths: dict[str, str | None] = field(default_factory=dict)


class EnvLimits(NamedTuple):
    """What an environment declares at start-up. None means no limit."""

    max_episode_steps: int | None
    held_out_task_count: int | None  # in set 0
    tuning_task_count: int | None  # in the other sets


class Response(NamedTuple):
    value: Any = None
    error: str | None = None


def serve(pipe_descriptor: int) -> None:
    """Serve requests until the parent sends None or exits. The first exception is reported and ends the worker."""
    # Schedulers signal every process of a job, but the trainer decides when its workers stop.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe = Connection(pipe_descriptor)
    os.set_inheritable(pipe.fileno(), False)
    try:
        _serve_requests(pipe)
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send(Response(error=_describe_error(error)))


def _serve_requests(pipe: Connection) -> None:
    env_names, options = pipe.recv()
    unchecked_names = set(env_names.values())
    envs.import_simulators(unchecked_names)
    env_by_index = {}
    for env_index, name in env_names.items():
        data_path = options.data_paths.get(envs.get_registration(name).data_setting or "")
        env = make_controlled_env(partial(envs.make_env, name, options.max_episode_steps, data_path), options.control)
        env_by_index[env_index] = env
        if name in unchecked_names:  # one reset detects a broken environment at start-up
            unchecked_names.remove(name)
            _handle_request(env, envs.EVAL_SEED_START if options.scripted_policy else 0, options)
        max_episode_steps = env.spec.max_episode_steps if env.spec else None
        held_out_task_count = getattr(env.unwrapped, "held_out_tasks", None)
        tuning_task_count = getattr(env.unwrapped, "tuning_tasks", None)
        pipe.send(Response(EnvLimits(max_episode_steps, held_out_task_count, tuning_task_count)))

    while requests := pipe.recv():
        for env_index, request in requests.items():
            pipe.send(Response(_handle_request(env_by_index[env_index], request, options)))
    for env in env_by_index.values():
        env.close()


def _handle_request(env: gym.Env, request: Request, options: EnvOptions) -> StepResult:
    if isinstance(request, int):
        observation, info = env.reset(seed=request)
        result = envs.validate_step_result(observation, info)
    else:
        observation, reward, terminated, truncated, info = env.step(request)
        result = envs.validate_step_result(observation, info, reward, terminated, truncated)
    if not (result.terminated or result.truncated):
        result = _add_scripted_action(env, result, options)
    if options.include_state:
        result = replace(result, state=to_json_value(info.get("state")))
    return result


def _add_scripted_action(env: gym.Env, result: StepResult, options: EnvOptions) -> StepResult:
    is_expert = options.scripted_policy == "expert"
    is_random_text = options.scripted_policy == "random" and result.actions is None
    if not (is_expert or is_random_text):
        return result
    method_name = f"{options.scripted_policy}_action"
    if not env.has_wrapper_attr(method_name):
        raise UsageError(f"it has no {method_name}() method; add one, or choose another policy.")
    action = env.get_wrapper_attr(method_name)()
    result = replace(result, scripted_action=None if action is None else envs.to_plain_str(action))
    if is_expert and options.include_state and env.has_wrapper_attr("expert_state"):
        result = replace(result, scripted_state=to_json_value(env.get_wrapper_attr("expert_state")()))
    return result


def to_json_value(state: Any) -> Any:
    """Convert `state` to built-in types, because the trainer cannot import an environment's classes."""
    text = json.dumps(state, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return json.loads(text)


def _describe_error(error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    description = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError):
        return description
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{description} ({frame.filename}, line {frame.lineno})"


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns only when the parent's end of standard input closes
    os.killpg(0, signal.SIGKILL)
