"""How the agent of a Dwell run is rebuilt. Importing this module does not import torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vldac_lib.agent_loader import AgentLoader
from vldac_lib.dwell.config import WorldModelConfig
from vldac_lib.prompts import PromptBuilder
from vldac_lib.reply_formats import ActionFormat
from vldac_lib.rollout import Agent


def make_action_prompt_builder(env_names: Sequence[str]) -> PromptBuilder:
    """Return a builder of one-frame prompts, to which a reply is an action's name."""
    return PromptBuilder(ActionFormat(), dict.fromkeys(env_names, 1))


class DwellAgentLoader(AgentLoader):
    config_class = WorldModelConfig
    has_text_policy = False

    def make_prompt_builder(self, config: WorldModelConfig) -> PromptBuilder:
        return make_action_prompt_builder(config.env_names)

    @contextmanager
    def open_agent(
        self,
        config: WorldModelConfig,
        prompt_builder: PromptBuilder,
        run_directory: Path | None,
        greedy: bool,
        checkpoint_name: str = "last",
    ) -> Iterator[Agent]:
        from vldac_lib.dwell.agent import DwellAgent
        from vldac_lib.dwell.factories import load_world_model

        assert run_directory is not None, "only a text policy has a base model to evaluate"
        model = load_world_model(config, run_directory, checkpoint_name)
        yield DwellAgent(model, prompt_builder.reply_format, greedy=greedy, evicts_features=True)
