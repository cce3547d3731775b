"""Completing a config with its environments' canonical names and defaults."""

import importlib.util
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from vldac_lib import envs
from vldac_lib.config import BaseConfig
from vldac_lib.errors import UsageError

ConfigT = TypeVar("ConfigT", bound=BaseConfig)


def resolve_env_names(config: BaseConfig) -> list[str]:
    """Return the canonical name of each environment in `config.env`."""
    names = [name.strip() for name in config.env_names]
    if not all(names):
        raise UsageError(f"--env {config.env!r} has an empty name; give one environment, or several with commas.")
    aliases = config.get_env_aliases()
    return [envs.normalize_env_name(aliases.get(name.lower(), name)) for name in names]


def resolve_config(config: ConfigT) -> ConfigT:
    """Validate `config`, and return a copy in which the environments' defaults replace None. Idempotent."""
    config.validate()
    settings = vars(config)
    if settings.get("sampler") == "vllm" and not importlib.util.find_spec("vllm"):
        raise UsageError("--sampler vllm needs vLLM: install vldac's vllm extra, or use --sampler transformers.")

    env_names = resolve_env_names(config)
    if {"alfworld-thor", "navigation"} <= set(env_names):
        raise UsageError(
            f"--env is {config.env}, but alfworld-thor needs ai2thor 2 and navigation needs ai2thor 5, which cannot "
            "be installed together. Leave out one of them."
        )
    changes: dict[str, Any] = {"env": ",".join(env_names)}
    for name in envs.list_data_settings(env_names):
        changes[name] = envs.resolve_data_path(name, settings[name])
    for name, default in asdict(envs.get_env_defaults(env_names, config.small_worlds)).items():
        if name in settings and settings[name] is None:
            changes[name] = default
    model_path = Path(config.model).expanduser()
    if model_path.is_dir():
        changes["model"] = str(model_path.resolve())
    return replace(config, **changes)
