"""How the agent of a trained run is rebuilt. A method with other settings, prompts or models subclasses the loader."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from vldac_lib.config import BaseConfig, Config
from vldac_lib.episode_files import Annotation
from vldac_lib.errors import UsageError
from vldac_lib.prompts import PromptBuilder, make_default_prompt_builder
from vldac_lib.rollout import Agent, Episode, SamplerAgent
from vldac_lib.run_directory import load_run_config, read_script_record

# The loader of each built-in script, imported on first use.
LOADER_ENTRY_POINTS = {
    "vldac": "vldac_lib.agent_loader:AgentLoader",
    "baselines": "vldac_lib.agent_loader:AgentLoader",
    "imitate": "vldac_lib.vagen.agent_loader:DialogueAgentLoader",
    "vagen": "vldac_lib.vagen.agent_loader:DialogueAgentLoader",
    "dwell": "vldac_lib.dwell.agent_loader:DwellAgentLoader",
}


class EpisodeGrade(NamedTuple):
    f1: dict[str, float]  # added to the episode's outcome, by section of the reply
    annotations: Sequence[Annotation]  # per transition


class AgentLoader:
    """Loads a text policy whose adapter is all of it. Importing a loader must not import torch."""

    config_class: type[BaseConfig] = Config  # the settings that the agent depends on
    has_text_policy = True  # whether the base model with the adapter is the policy

    def make_prompt_builder(self, config: Any) -> PromptBuilder:
        return make_default_prompt_builder(config)

    def needs_state(self, config: Any) -> bool:
        """Return whether `grade_episode` reads the environment's true state."""
        return False

    def grade_episode(self, config: Any, episode: Episode) -> EpisodeGrade | None:
        """Return the method's own scores of an evaluation episode, if it has any."""
        return None

    @contextmanager
    def open_agent(
        self,
        config: Any,
        prompt_builder: PromptBuilder,
        run_directory: Path | None,
        greedy: bool,
        checkpoint_name: str = "last",
    ) -> Iterator[Agent]:
        """Yield the trained agent of `run_directory`, or the base model's if that is None.

        `checkpoint_name` is "last", "best" or a step.
        """
        from vldac_lib import checkpoint, factories

        adapter = checkpoint.load_adapter(run_directory, checkpoint_name) if run_directory else None
        policy = factories.make_policy(config, prompt_builder)
        if adapter is not None:
            policy.lora.load_state_dict(adapter)
        with factories.make_sampler(config, policy, prompt_builder, greedy) as sampler:
            yield SamplerAgent(sampler)


def get_agent_loader(base_script: str) -> AgentLoader:
    module_name, _, class_name = LOADER_ENTRY_POINTS[base_script].partition(":")
    return getattr(importlib.import_module(module_name), class_name)()


def load_adapter_config(run_directory: str | Path) -> Config:
    """Return the settings of a run whose adapter is its whole policy, as --init, export and harnesses require."""
    base_script = read_script_record(run_directory).base
    if not get_agent_loader(base_script).has_text_policy:
        raise UsageError(
            f"{run_directory} is a run of {base_script}.py, whose policy writes no text. Name another run."
        )
    return load_run_config(Config, run_directory)
