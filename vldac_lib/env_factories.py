"""A resolved config as the constructor arguments of the environment pool and the collector. No torch here."""

from vldac_lib.config import BaseConfig
from vldac_lib.controls import Control
from vldac_lib.env_pool import EnvPool
from vldac_lib.env_server import EnvOptions
from vldac_lib.envs import list_data_settings
from vldac_lib.prompts import PromptBuilder
from vldac_lib.rollout import Agent, Collector, FrameRecording
from vldac_lib.runtime import Runtime


def make_env_pool(
    config: BaseConfig,
    scripted_policy: str | None = None,
    *,
    runtime: Runtime | None = None,
    control: Control | None = None,
    include_state: bool = False,
) -> EnvPool:
    """`EnvOptions` describes the other arguments."""
    data_paths = {setting: getattr(config, setting) for setting in list_data_settings(config.env_names)}
    options = EnvOptions(config.max_episode_steps, scripted_policy, control, include_state, data_paths)
    return EnvPool(config.env_names, config.num_envs, config.workers, config.env_timeout, options, runtime or Runtime())


def make_collector(
    config: BaseConfig,
    env_pool: EnvPool,
    agent: Agent,
    prompt_builder: PromptBuilder,
    blind: bool = False,
    frame_recording: FrameRecording = "sample",
) -> Collector:
    invalid_penalty = getattr(config, "invalid_penalty", 0.0)  # a method whose replies are always valid has none
    return Collector(env_pool, agent, prompt_builder, config.seed, invalid_penalty, blind, frame_recording)
