"""The Python API beside `train`: evaluating a run, and using its agent. Errors are `UsageError` and `RunError`."""

import importlib
import importlib.util
import weakref
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from vldac_lib import envs
from vldac_lib.config import Config, Device, to_builtin_value
from vldac_lib.interactive_agent import InteractiveAgent
from vldac_lib.resolve import resolve_config, resolve_env_names
from vldac_lib.run_directory import check_env_modules
from vldac_lib.trained_run import load_agent_spec


def evaluate(run: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Do what `eval.py RUN --json` does, and return its result. `options` are its flags, such as `episodes=50`."""
    command = importlib.import_module("vldac_lib.commands.eval")
    arguments = {name: to_builtin_value(value) for name, value in {"run": run, **options}.items()}
    return command.evaluate(command.EvalConfig(**arguments))


def load_agent(
    run_directory: str | Path,
    script: str | Path | None = None,
    checkpoint: str | int = "last",
    greedy: bool = False,
    device: Device = "auto",
) -> InteractiveAgent:
    """Return the trained agent of a run.

    Args:
        script: The fork that trained the run, if it has its own prompt builder.
        checkpoint: "last", "best", or the step of a kept adapter.
        greedy: Take the most likely token instead of sampling at the run's temperature.
    """
    import torch

    spec = load_agent_spec(run_directory, script)
    changes: dict[str, Any] = {"device": device}
    if hasattr(spec.config, "sampler"):  # an engine would not pay off for one prompt at a time
        changes["sampler"] = "transformers"
    config = resolve_config(replace(spec.config, **changes))
    check_env_modules(run_directory, config.env_names)
    prompt_builder = spec.make_prompt_builder(config)

    resources = ExitStack()
    with torch.random.fork_rng():  # building a model seeds torch
        agent_context = spec.loader.open_agent(config, prompt_builder, Path(run_directory), greedy, str(checkpoint))
        agent = resources.enter_context(agent_context)
    interactive_agent = InteractiveAgent(agent, prompt_builder, config.env_names, config.seed)
    weakref.finalize(interactive_agent, resources.close)
    return interactive_agent


def make_env(name: str, max_episode_steps: int | None = None) -> gym.Env:
    """Create the environment that `--env NAME` trains on, in this process."""
    # Torch imports Triton on demand, which crashes the process once MiniWorld has started OpenGL.
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")
    (env_name,) = resolve_env_names(Config(env=name))
    return envs.make_env(env_name, max_episode_steps)
