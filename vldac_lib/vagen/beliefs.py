"""Beliefs: the perception and prediction sections of a reply, graded against the environment's true state."""

import json
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from vldac_lib.rollout import Transition
from vldac_lib.vagen import rule_judge
from vldac_lib.vagen.tagged_format import TaggedFormat

GRADED_SECTIONS = ("perception", "prediction")

# Maps pairs of a description and a true state to scores from 0 to 1. A score is None if the judge failed.
Judge = Callable[[Sequence[tuple[str, Any]]], Sequence[float | None]]


class Belief(TypedDict):
    """One graded section, as a run's sample episodes store it."""

    said: str
    truth: str
    score: NotRequired[float | None]  # absent without a judge


StepBeliefs = dict[str, Belief]  # by section


def get_graded_sections(reply_format: TaggedFormat) -> list[str]:
    return [section for section in GRADED_SECTIONS if section in reply_format.sections]


def grade_beliefs(
    reply_format: TaggedFormat, transitions: Sequence[Transition], judge: Judge | None
) -> list[StepBeliefs]:
    """Return the beliefs of each transition, with one call of `judge`. Invalid replies and summaries have none."""
    step_beliefs: list[StepBeliefs] = []
    ungraded_beliefs = []
    cases = []
    for transition in transitions:
        beliefs_by_section: StepBeliefs = {}
        for section, (description, state) in _get_cases(reply_format, transition).items():
            belief = Belief(said=description, truth=_format_state(state))
            beliefs_by_section[section] = belief
            ungraded_beliefs.append(belief)
            cases.append((description, state))
        step_beliefs.append(beliefs_by_section)

    if judge is not None:
        for belief, score in zip(ungraded_beliefs, judge(cases), strict=True):
            belief["score"] = score
    return step_beliefs


def compute_mean_scores(
    reply_format: TaggedFormat, transitions: Sequence[Transition], step_beliefs: Sequence[StepBeliefs]
) -> dict[str, float]:
    """Return each section's mean score over one episode, in which an invalid reply scores 0.

    `first_perception` is the score of the first turn, whose state is the same for every policy.
    """
    scores_by_section: dict[str, list[float]] = {section: [] for section in get_graded_sections(reply_format)}
    for transition, beliefs_by_section in zip(transitions, step_beliefs, strict=True):
        if transition.prompt.is_summary:
            continue
        for section, scores in scores_by_section.items():
            score = beliefs_by_section[section].get("score") if section in beliefs_by_section else None
            scores.append(score or 0.0)

    mean_scores = {section: fmean(scores) for section, scores in scores_by_section.items()}
    if "perception" in scores_by_section:
        mean_scores["first_perception"] = scores_by_section["perception"][0]
    return mean_scores


def _get_cases(reply_format: TaggedFormat, transition: Transition) -> dict[str, tuple[str, Any]]:
    """Return the text of each section that can be graded, and the state that it describes."""
    if transition.prompt.is_summary or transition.action is None:
        return {}
    texts = reply_format.parse_sections(transition.reply)
    states = {"perception": transition.observation.state, "prediction": transition.next_observation.state}
    cases = {}
    for section, state in states.items():
        if section in texts and state is not None:
            cases[section] = (texts[section], state)
    return cases


def _format_state(state: Any) -> str:
    return rule_judge.describe_state(state) if rule_judge.is_grid_state(state) else json.dumps(state)
