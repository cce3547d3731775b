"""How the runs of vagen.py and imitate.py are loaded and graded for evaluation. No torch here."""

from vldac_lib.agent_loader import AgentLoader, EpisodeGrade
from vldac_lib.prompts import PromptBuilder
from vldac_lib.rollout import Episode
from vldac_lib.vagen import beliefs, dialogue, rule_judge
from vldac_lib.vagen.config import DialogueConfig


class DialogueAgentLoader(AgentLoader):
    config_class = DialogueConfig

    def make_prompt_builder(self, config: DialogueConfig) -> PromptBuilder:
        return dialogue.make_prompt_builder(config)

    def needs_state(self, config: DialogueConfig) -> bool:
        return config.format is not None

    def grade_episode(self, config: DialogueConfig, episode: Episode) -> EpisodeGrade | None:
        """On a grid, return the rule judge's F1, whichever judge the run was trained with."""
        if config.format is None or not rule_judge.is_grid_state(episode.observation.state):
            return None
        reply_format = dialogue.make_tagged_format(config)
        step_beliefs = beliefs.grade_beliefs(reply_format, episode.transitions, rule_judge.score_descriptions)
        f1 = beliefs.compute_mean_scores(reply_format, episode.transitions, step_beliefs)
        return EpisodeGrade(f1, [{"beliefs": beliefs_by_section} for beliefs_by_section in step_beliefs])
