"""The metrics of an update that every method shares."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vldac_lib.distributed import ProcessGroup
from vldac_lib.model.batch import Completion
from vldac_lib.rollout import Rollout

RECENT_EPISODE_COUNT = 100


def _mean_or_none(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def compute_reply_metrics(rollout: Rollout, process_group: ProcessGroup) -> dict[str, float | None]:
    """Return means over the steps of all ranks. Every reply must have `entropies`."""
    completions = [reply for reply in rollout.completions if isinstance(reply, Completion)]
    values_by_name: dict[str, Sequence[float]] = {
        "invalid_rate": [float(transition.action is None) for transition in rollout.transitions],
        "entropy": [fmean(reply.entropies or [0]) for reply in rollout.completions],
        "prompt_tokens": [len(completion.prompt) for completion in completions],
        "reply_tokens": [len(completion.completion_ids) for completion in completions],
    }
    return {name: _mean_or_none(process_group.gather_items(values)) for name, values in values_by_name.items()}


class OutcomeTracker:
    """Training success and return, without a bias towards the episodes that end first.

    An episode counts once every episode of its environment that started no later has ended.
    """

    def __init__(self, env_names: Sequence[str], progress: Mapping[str, Any]) -> None:
        """`progress` holds the result of `state_dict`, if the run is resumed."""
        saved_outcomes = progress.get("recent", {})
        self.recent_outcomes = {name: list(saved_outcomes.get(name, ())) for name in env_names}  # success and return
        self.pending_summaries: list[dict[str, Any]] = list(progress.get("pending", ()))
        self.mean_episode_length: float | None = progress.get("mean_episode_length")

    def update(self, episode_summaries: Sequence[dict[str, Any]], active_starts: Sequence[tuple[str, int]]) -> None:
        """`active_starts` has the environment name and the `started_at` of each unfinished episode."""
        first_active_starts = dict.fromkeys(self.recent_outcomes, math.inf)
        for env_name, started_at in active_starts:
            first_active_starts[env_name] = min(first_active_starts[env_name], started_at)

        summaries = sorted(
            [*self.pending_summaries, *episode_summaries], key=lambda summary: (summary["started_at"], summary["seed"])
        )
        self.pending_summaries = []
        lengths = []
        for summary in summaries:
            if summary["started_at"] < first_active_starts[summary["world"]]:
                self.recent_outcomes[summary["world"]].append((summary["success"], summary["return"]))
                lengths.append(summary["steps"])
            else:
                self.pending_summaries.append(summary)
        for outcomes in self.recent_outcomes.values():
            del outcomes[:-RECENT_EPISODE_COUNT]
        self.mean_episode_length = _mean_or_none(lengths) or self.mean_episode_length

    def get_metrics(self) -> dict[str, float | None]:
        successes = {name: [success for success, _ in outcomes] for name, outcomes in self.recent_outcomes.items()}
        returns = {name: [total for _, total in outcomes] for name, outcomes in self.recent_outcomes.items()}
        return average_over_envs("success_rate", successes) | average_over_envs("episode_return", returns)

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": self.recent_outcomes,
            "pending": self.pending_summaries,
            "mean_episode_length": self.mean_episode_length,
        }


def average_over_envs(metric_name: str, values_by_env: Mapping[str, Sequence[float]]) -> dict[str, float | None]:
    """In a mixture, each environment has its own metric, and the same weight in the overall one."""
    env_means = {f"{metric_name}/{env_name}": _mean_or_none(values) for env_name, values in values_by_env.items()}
    overall_mean = _mean_or_none([mean for mean in env_means.values() if mean is not None])
    return {metric_name: overall_mean} | (env_means if len(env_means) > 1 else {})
