"""Evaluation scores: aggregating episode outcomes, and describing the result as text."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from vldac_lib.intervals import compute_t_half_width, compute_wilson_interval

SCORE_LINE = (
    "success {success_rate:.3f} (95% interval {ci95[0]:.3f} to {ci95[1]:.3f}) over {episodes} episodes; "
    "return {mean_return:.3f}, {mean_steps:.1f} steps, {invalid_rate:.1%} invalid replies"
)


def compute_scores(outcomes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Aggregate `outcomes`, each of which is an episode's summary."""
    success_count = sum(outcome["success"] for outcome in outcomes)
    step_count = sum(outcome["steps"] for outcome in outcomes)
    scores: dict[str, Any] = {
        "episodes": len(outcomes),
        "success_rate": success_count / len(outcomes),
        "ci95": list(compute_wilson_interval(success_count, len(outcomes))),
        "mean_return": fmean(outcome["return"] for outcome in outcomes),
        "mean_steps": step_count / len(outcomes),
        "invalid_rate": sum(outcome["invalid"] for outcome in outcomes) / max(1, step_count),
    }
    f1_by_episode = [outcome["f1"] for outcome in outcomes if "f1" in outcome]
    if f1_by_episode and f1_by_episode[0]:
        scores["f1"] = {name: _summarize_fractions([f1[name] for f1 in f1_by_episode]) for name in f1_by_episode[0]}
    return scores


def compute_scores_by_kind(outcomes: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    kinds = sorted({outcome["kind"] for outcome in outcomes if "kind" in outcome})
    return {kind: compute_scores([outcome for outcome in outcomes if outcome.get("kind") == kind]) for kind in kinds}


def _summarize_fractions(values: Sequence[float]) -> dict[str, Any]:
    mean = fmean(values)
    half_width = compute_t_half_width(values) if len(values) > 1 else 1
    return {"mean": mean, "ci95": [max(0, mean - half_width), min(1, mean + half_width)]}


def describe_scores(title: str, scores: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Yield a line for `scores`, and indented ones for its F1 scores and its environments or kinds of task."""
    tasks_clause = f" on {scores['tasks']}" if scores.get("tasks") else ""
    yield f"{indent}{title}{tasks_clause}: {SCORE_LINE.format(**scores)}"
    for name, f1 in scores.get("f1", {}).items():
        low, high = f1["ci95"]
        yield f"{indent}  {name.replace('_', ' ')} F1 {f1['mean']:.3f} ({low:.3f} to {high:.3f})"
    for name, part_scores in (scores.get("worlds") or scores.get("kinds") or {}).items():
        yield from describe_scores(name, part_scores, indent + "  ")
