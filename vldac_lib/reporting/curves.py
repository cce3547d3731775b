"""A run's logs as smoothed training curves."""

import math
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vldac_lib.envs import get_registration
from vldac_lib.reporting.records import RunRecord

EPISODE_OUTCOMES = ("success", "return")  # keys of episodes.jsonl; any other name is a key of metrics.jsonl
MAX_POINTS = 200
WINDOWS_PER_RUN = 10  # an outcome is averaged over a tenth of the run's steps
MIN_EPISODES_PER_WINDOW = 20  # on average; a run with fewer has fewer windows, which do not overlap
MAX_MAGNITUDE = 1e100  # matplotlib overflows near the largest float


class Curve(NamedTuple):
    """Three arrays of one length, which is at most MAX_POINTS and may be 0."""

    steps: np.ndarray
    minutes: np.ndarray
    values: np.ndarray


def compute_curve(run: RunRecord, name: str) -> Curve:
    """Return the curve of the episode outcome or the metric `name`."""
    if name in EPISODE_OUTCOMES:
        return _compute_outcome_curve(run, name)
    return compute_metric_curve(run, name)


def is_plottable(value: Any) -> bool:
    """A fork may log any JSON value, and NaN."""
    return isinstance(value, int | float) and abs(value) < MAX_MAGNITUDE


def compute_metric_curve(run: RunRecord, name: str) -> Curve:
    """Average consecutive updates, of those that logged a number as `name`."""
    lines = [line for line in run.metrics if is_plottable(line.get(name))]
    if not lines:
        return _make_empty_curve()
    points = np.array([(line["step"], line["seconds"] / 60, line[name]) for line in lines], float)
    bins = np.array_split(points, min(MAX_POINTS, len(points)))
    bin_means = np.array([bin_points.mean(axis=0) for bin_points in bins])
    steps, minutes, values = bin_means.T
    return Curve(steps, minutes, values)


def get_cohort_step(run: RunRecord) -> int:
    """Return a step such that every episode whose `started_at` is below it has ended."""
    if not run.metrics:
        return 0
    if "cohort_step" in run.metrics[-1]:
        return int(run.metrics[-1]["cohort_step"])
    return _derive_cohort_step(run)


def explain_missing_outcomes(run: RunRecord) -> str:
    """Return why the success and return curves of `run` are empty."""
    if not run.metrics:
        return "No update has ended yet."
    if not run.episodes:
        return f"No finished episode is logged by step {run.last_step:,}."
    return (
        f"By step {run.last_step:,}, some of the first episodes may still be running. "
        "Counting only those that have ended would favour short episodes."
    )


def _make_empty_curve() -> Curve:
    return Curve(np.empty(0), np.empty(0), np.empty(0))


def _derive_cohort_step(run: RunRecord) -> int:
    """Return a lower bound on `cohort_step`, for a format-1 run, which does not log it."""
    unfinished_step_count = run.last_step - sum(episode["steps"] for episode in run.episodes)
    max_unfinished_length = _get_step_limit(run) - 1
    if unfinished_step_count >= 0:  # negative if episodes.jsonl is an update ahead of metrics.jsonl
        max_unfinished_length = min(max_unfinished_length, unfinished_step_count)
    if run.settings.get("context") == "summary":  # an episode takes no step in a summary turn, while the others do
        max_unfinished_length *= 2
    earliest_start = run.last_step - max_unfinished_length * run.settings["num_envs"]
    # Within a rollout, `started_at` counts the steps of one rank, so it is comparable only at the end of an update.
    return max((line["step"] for line in run.metrics if line["step"] <= earliest_start), default=0)


def _get_step_limit(run: RunRecord) -> float:
    """Return the largest step limit of the run's environments, or infinity if one is unknown. None is imported."""
    if run.settings.get("max_episode_steps"):
        return int(run.settings["max_episode_steps"])
    step_limits = []
    for env_name in run.settings["env"].split(","):
        spec = gym.registry.get(env_name) or get_registration(env_name).defaults
        step_limits.append(spec.max_episode_steps or math.inf)
    return max(step_limits)


def _compute_outcome_curve(run: RunRecord, name: str) -> Curve:
    """Average the outcome `name` in windows of start steps. A mixture's environments have equal weights.

    Successes end sooner than timeouts, so counting episodes where they end would be biased. They count at the step
    where they started instead, and only if every episode that started no later has ended.
    """
    cohort_step = get_cohort_step(run)
    episodes = [episode for episode in run.episodes if episode["started_at"] < cohort_step]
    if not episodes:
        return _make_empty_curve()
    start_steps = np.array([episode["started_at"] for episode in episodes], float)
    outcomes = np.array([episode[name] for episode in episodes], float)
    env_names = np.array([episode.get("world") for episode in episodes], object)
    windows = _make_windows(start_steps, cohort_step, run.last_step)

    env_means = []
    for env_name in dict.fromkeys(env_names):
        is_of_env = env_names == env_name
        env_means.append(_average_in_windows(start_steps[is_of_env], outcomes[is_of_env], windows))
    values = np.mean(env_means, axis=0)
    has_every_env = np.isfinite(values)
    steps = windows.steps[has_every_env]
    return Curve(steps, _convert_to_minutes(run, steps), values[has_every_env])


class _Windows(NamedTuple):
    """Half-open intervals of start steps, and the step at which each is plotted."""

    starts: np.ndarray
    ends: np.ndarray
    steps: np.ndarray


def _make_windows(start_steps: np.ndarray, cohort_step: int, last_step: int) -> _Windows:
    window_count = max(1, len(start_steps) // MIN_EPISODES_PER_WINDOW)
    if window_count >= WINDOWS_PER_RUN:
        steps = np.unique(np.linspace(start_steps.min(), start_steps.max(), MAX_POINTS))
        half_width = last_step / WINDOWS_PER_RUN / 2
        return _Windows(steps - half_width, steps + half_width, steps)
    edges = np.linspace(0, cohort_step, window_count + 1)
    windows = _Windows(edges[:-1], edges[1:], edges[:-1])
    return windows._replace(steps=_average_in_windows(start_steps, start_steps, windows))


def _average_in_windows(start_steps: np.ndarray, values: np.ndarray, windows: _Windows) -> np.ndarray:
    """Return the mean of `values` in each window, or NaN where no episode started."""
    order = np.argsort(start_steps, kind="stable")
    start_indices, end_indices = np.searchsorted(start_steps[order], [windows.starts, windows.ends])
    cumulative_values = np.concatenate([[0], values[order].cumsum()])
    sums = cumulative_values[end_indices] - cumulative_values[start_indices]
    with np.errstate(invalid="ignore"):
        return sums / (end_indices - start_indices)


def _convert_to_minutes(run: RunRecord, steps: np.ndarray) -> np.ndarray:
    logged_steps = [0] + [line["step"] for line in run.metrics]
    logged_seconds = [0] + [line["seconds"] for line in run.metrics]
    return np.interp(steps, logged_steps, logged_seconds) / 60
