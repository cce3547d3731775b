"""VAGEN's bonuses: a reward for a valid reply, and world-model rewards for its graded beliefs."""

import sys
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from vldac_lib.distributed import ProcessGroup
from vldac_lib.rollout import Episode, Transition
from vldac_lib.vagen.beliefs import GRADED_SECTIONS, Belief, Judge, StepBeliefs, grade_beliefs
from vldac_lib.vagen.tagged_format import TaggedFormat

BONUS_NAMES = ("format", *GRADED_SECTIONS)
RECENT_TEXT_COUNT = 1000  # per section
FREQUENT_TEXT_COUNT = 5  # the most common recent texts, which the repetition penalty applies to
MIN_UNPENALIZED_SCORE = 0.7
FAILED_EPISODE_WEIGHT = 0.5  # of the belief bonuses

StepBonuses = dict[str, float]  # by name in BONUS_NAMES


class BonusResult(NamedTuple):
    beliefs: list[StepBeliefs]  # per transition, episode after episode
    bonuses: list[StepBonuses]  # likewise
    metrics: dict[str, float | None]  # over all ranks


class BonusCalculator:
    """Computes bonuses. Its state is the recent texts that the repetition penalty looks up.

    Args:
        judge: With None, beliefs earn no bonus.
        The other arguments are the settings of vagen.py.
    """

    def __init__(
        self,
        reply_format: TaggedFormat,
        judge: Judge | None,
        process_group: ProcessGroup,
        *,
        format_reward: float,
        belief_reward: float,
        repetition_penalty: float,
        bonus_per_turn: bool,
    ) -> None:
        self.reply_format = reply_format
        self.judge = judge
        self.process_group = process_group
        self.format_reward = format_reward
        self.belief_reward = belief_reward
        self.repetition_penalty = repetition_penalty
        self.bonus_per_turn = bonus_per_turn
        self._recent_texts: dict[str, deque[str]] = {
            section: deque(maxlen=RECENT_TEXT_COUNT) for section in GRADED_SECTIONS
        }

    def compute_bonuses(self, episodes: Sequence[Episode], max_episode_steps: Mapping[int, int]) -> BonusResult:
        """Grade the finished `episodes`. `max_episode_steps` has the step limit of each environment index."""
        self._disable_judge_without_states(episodes)
        transitions = [transition for episode in episodes for transition in episode.transitions]
        step_beliefs = grade_beliefs(self.reply_format, transitions, self.judge)
        judged_beliefs = self._gather_judged_beliefs(step_beliefs)
        for section, belief in judged_beliefs:
            self._recent_texts[section].append(belief["said"])
        frequent_texts = self._find_frequent_texts()

        step_bonuses: list[StepBonuses] = []
        for episode in episodes:
            episode_bonuses = []
            for step_index, transition in enumerate(episode.transitions, start=len(step_bonuses)):
                episode_bonuses.append(self._compute_step_bonuses(transition, step_beliefs[step_index], frequent_texts))
            if not self.bonus_per_turn:
                episode_bonuses = average_bonuses(episode, episode_bonuses, max_episode_steps[episode.env_index])
            step_bonuses += episode_bonuses

        metrics = self._compute_bonus_metrics(step_bonuses, len(episodes)) | _compute_judge_metrics(judged_beliefs)
        return BonusResult(step_beliefs, step_bonuses, metrics)

    def state_dict(self) -> dict[str, list[str]]:
        return {section: list(texts) for section, texts in self._recent_texts.items()}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._recent_texts = {section: deque(texts, RECENT_TEXT_COUNT) for section, texts in state.items()}

    def _disable_judge_without_states(self, episodes: Sequence[Episode]) -> None:
        has_states = any(episode.transitions[0].observation.state is not None for episode in episodes)
        if self.judge is not None and not has_states:
            print(
                "\nwarning: there is no world-model reward, as the environment has no info['state'].", file=sys.stderr
            )
            self.judge = None

    def _gather_judged_beliefs(self, step_beliefs: Sequence[StepBeliefs]) -> list[tuple[str, Belief]]:
        """Return the section and the belief of each text that any rank sent to the judge."""
        judged_beliefs = []
        for beliefs_by_section in step_beliefs:
            for section, belief in beliefs_by_section.items():
                if "score" in belief:
                    judged_beliefs.append((section, belief))
        return self.process_group.gather_items(judged_beliefs)

    def _find_frequent_texts(self) -> dict[str, set[str]]:
        frequent_texts = {}
        for section, texts in self._recent_texts.items():
            most_common = Counter(texts).most_common(FREQUENT_TEXT_COUNT)
            frequent_texts[section] = {text for text, count in most_common if count > 1}
        return frequent_texts

    def _compute_step_bonuses(
        self, transition: Transition, beliefs_by_section: StepBeliefs, frequent_texts: Mapping[str, set[str]]
    ) -> StepBonuses:
        if transition.prompt.is_summary:
            return {}
        bonuses = {"format": 0.0 if transition.action is None else self.format_reward}
        for section, belief in beliefs_by_section.items():
            score = belief.get("score")
            if score is None:
                continue
            is_repeated_error = belief["said"] in frequent_texts[section] and score < MIN_UNPENALIZED_SCORE
            if is_repeated_error and self.repetition_penalty > 0:
                score = -self.repetition_penalty
            bonuses[section] = self.belief_reward * score
        return bonuses

    def _compute_bonus_metrics(self, step_bonuses: list[StepBonuses], episode_count: int) -> dict[str, float | None]:
        """Return the mean per episode of each bonus."""
        all_bonuses = self.process_group.gather_items(step_bonuses)
        total_episode_count = sum(self.process_group.all_gather(episode_count))
        metrics: dict[str, float | None] = {}
        for name in BONUS_NAMES:
            metrics[f"{name}_bonus"] = sum(bonuses.get(name, 0.0) for bonuses in all_bonuses) / total_episode_count
        return metrics


def average_bonuses(episode: Episode, step_bonuses: Sequence[StepBonuses], max_episode_steps: int) -> list[StepBonuses]:
    """Rescale an episode's `step_bonuses` so that they sum to their mean per turn. In full, they would reward stalling.

    The belief bonuses are also weighted: by 1 for a success on the first turn, falling towards 1/2 for one at the step
    limit, and by 1/2 for a failure of any length, so that failing early gains nothing.

    Each turn gets what it would in a failure at the step limit, and the last also gets the remainder. If a turn's
    reward depended on later actions, the advantages would not credit those actions with it.
    """
    turn_count = len(episode.env_transitions)
    belief_weight = FAILED_EPISODE_WEIGHT
    if episode.observation.success:
        belief_weight = 1 - (turn_count - 1) / (2 * max_episode_steps)

    averaged_bonuses: list[StepBonuses] = [{} for _ in step_bonuses]
    for name in BONUS_NAMES:
        if name == "format":
            turn_scale = 1 / max_episode_steps
            episode_scale = 1 / turn_count
        else:
            turn_scale = FAILED_EPISODE_WEIGHT / max_episode_steps
            episode_scale = belief_weight / turn_count

        for bonuses, averaged in zip(step_bonuses, averaged_bonuses, strict=True):
            if name in bonuses:
                averaged[name] = bonuses[name] * turn_scale
        total = sum(bonuses.get(name, 0.0) for bonuses in step_bonuses)
        remainder = total * (episode_scale - turn_scale)
        if remainder != 0:  # a summary never ends an episode, so the last step is a turn
            averaged_bonuses[-1][name] = averaged_bonuses[-1].get(name, 0.0) + remainder
    return averaged_bonuses


def _compute_judge_metrics(judged_beliefs: Sequence[tuple[str, Belief]]) -> dict[str, float | None]:
    failure_count = 0
    scores_by_section: dict[str, list[float]] = {section: [] for section in GRADED_SECTIONS}
    for section, belief in judged_beliefs:
        if belief["score"] is None:
            failure_count += 1
        else:
            scores_by_section[section].append(belief["score"])

    metrics: dict[str, float | None] = {"judge_failures": failure_count}
    for section, scores in scores_by_section.items():
        metrics[f"{section}_score"] = fmean(scores) if scores else None
    return metrics
