"""Evaluation results aggregated over seeds, and the report's table of them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vldac_lib.intervals import compute_t_half_width, compute_wilson_interval
from vldac_lib.reporting.grouping import RunGroups
from vldac_lib.reporting.records import RunRecord
from vldac_lib.run_directory import SCORE_KEY_FIELDS
from vldac_lib.task_data import GENERATED_DIGEST

Score = dict[str, Any]  # a result of eval.py

SCORE_HEADER = [
    "Runs",
    "Step",
    "Environment",
    "Policy",
    "Seeds",
    "Episodes",
    "Success",
    "95% interval",
    "Return",
    "Invalid",
]
CONDITION_FLAGS = ("blind", "other_frames", "redrawn", "greedy")
# The step is compared separately, because seeds may end at different ones.
PROTOCOL_FIELDS = tuple(name for name in dict.fromkeys((*SCORE_KEY_FIELDS, "tasks", "task_data")) if name != "step")
ALWAYS_SHOWN_FIELDS = ("env", "policy", "episodes", "seed", "model", "tasks", *CONDITION_FLAGS)
FIELD_LABELS = {"max_episode_steps": "step limit"}  # any other is labelled with its name
DIGEST_PATTERN = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{8,}\b")


class SuccessEstimate(NamedTuple):
    """A mean success rate and its 95% interval."""

    mean: float
    low: float
    high: float

    def format_cells(self) -> list[str]:
        return [f"{self.mean:.3f}", f"{self.low:.2f} to {self.high:.2f}"]


def estimate_success(scores: Sequence[Score]) -> SuccessEstimate:
    """Aggregate `scores`, one per seed.

    The interval is Student's over seeds. All seeds run the same episodes, so it is widened to contain Wilson's
    interval for one seed's episodes.
    """
    success_rates = [score["success_rate"] for score in scores]
    mean = fmean(success_rates)
    half_width = compute_t_half_width(success_rates) if len(scores) > 1 else 0.0
    episode_count = scores[0]["episodes"]
    wilson_low, wilson_high = compute_wilson_interval(round(mean * episode_count), episode_count)
    low = min(wilson_low, mean - half_width)
    high = max(wilson_high, mean + half_width)
    return SuccessEstimate(mean, max(0.0, low), min(1.0, high))


class _SeedScore(NamedTuple):
    run: RunRecord
    score: Score
    protocol: dict[str, Any]
    budget: int | None  # the `total_steps` that the score's checkpoint completed, if any


def format_score_rows(groups: RunGroups) -> list[list[str]]:
    """Return one row per group, protocol and checkpoint, with the columns of SCORE_HEADER."""
    rows_by_label = {label: _group_scores(runs) for label, runs in groups.items()}
    protocols_by_env = defaultdict(list)
    for rows in rows_by_label.values():
        for row in rows:
            protocols_by_env[row[0].protocol["env"]].append(row[0].protocol)

    formatted_rows = []
    for label, rows in rows_by_label.items():
        for row in rows:
            condition = _describe_condition(row[0], protocols_by_env[row[0].protocol["env"]])
            formatted_rows.append(_format_score_row(label, condition, [seed_score.score for seed_score in row]))
    return formatted_rows


def _get_protocol(run: RunRecord, score: Score) -> dict[str, Any]:
    """Return the PROTOCOL_FIELDS of `score`. An unset field is None, and so is `model` if it is the run's."""
    protocol: dict[str, Any] = {}
    for name in PROTOCOL_FIELDS:
        # A mixture has a step limit and tasks for each environment.
        env_values = [env_score.get(name) for env_score in score.get("worlds", {}).values()]
        if name not in score and any(env_values):
            protocol[name] = " / ".join(str(value or "default") for value in env_values)
        else:
            protocol[name] = score.get(name) or None

    digests = score.get("task_data") or {}  # a format-1 score of generated tasks has none
    protocol["task_data"] = {name: digest for name, digest in digests.items() if digest != GENERATED_DIGEST} or None

    model_locations = [run.settings.get("model")]
    model_locations += [change["from"] for change in run.changes if change["setting"] == "model"]
    if protocol["model"] in model_locations:
        protocol["model"] = None
    return protocol


def _get_completed_budget(run: RunRecord, step: int | None) -> int | None:
    """Return the run's `total_steps`, present or earlier, that the update ending at `step` was the first to reach."""
    if not step:
        return None
    budgets = [run.settings.get("total_steps")]
    budgets += [change["from"] for change in run.changes if change["setting"] == "total_steps"]
    previous_step = max((line["step"] for line in run.metrics if line["step"] < step), default=0)
    return next((budget for budget in budgets if budget and previous_step < budget <= step), None)


def _list_seed_scores(run: RunRecord) -> list[_SeedScore]:
    """Return the latest score of each protocol and step. Copies of a run, and format-1 file names, can repeat one."""
    seed_scores = {}
    for score in run.scores:
        protocol = _get_protocol(run, score)
        key = json.dumps([protocol, score["step"]], sort_keys=True)
        seed_scores[key] = _SeedScore(run, score, protocol, _get_completed_budget(run, score["step"]))
    return list(seed_scores.values())


def _belongs_in_row(seed_score: _SeedScore, row: Sequence[_SeedScore]) -> bool:
    if seed_score.protocol != row[0].protocol or any(member.run is seed_score.run for member in row):
        return False
    if seed_score.score["step"] == row[0].score["step"]:
        return True
    # A method that collects whole episodes completes a budget at a slightly different step in each seed.
    return seed_score.budget is not None and seed_score.budget == row[0].budget


def _group_scores(runs: Sequence[RunRecord]) -> list[list[_SeedScore]]:
    """Group the scores of `runs` by protocol and checkpoint, with at most one score per run in a row."""
    rows: list[list[_SeedScore]] = []
    for run in runs:
        for seed_score in _list_seed_scores(run):
            matching_row = next((row for row in rows if _belongs_in_row(seed_score, row)), None)
            if matching_row is None:
                rows.append([seed_score])
            else:
                matching_row.append(seed_score)
    return sorted(rows, key=lambda row: _get_sort_key(row[0]))


def _get_sort_key(seed_score: _SeedScore) -> tuple[str, str, int, int]:
    score = seed_score.score
    return score["env"], _describe_condition(seed_score, []), score["step"] or 0, score["episodes"]


def _format_score_row(label: str, condition: str, scores: Sequence[Score]) -> list[str]:
    first_score = scores[0]
    mean_return = fmean(score["mean_return"] for score in scores)
    invalid_rate = fmean(score["invalid_rate"] for score in scores)
    return [
        label,
        _format_step_range(scores),
        first_score["env"],
        condition,
        str(len(scores)),
        str(first_score["episodes"]),
        *estimate_success(scores).format_cells(),
        f"{mean_return:.3f}",
        f"{invalid_rate:.1%}",
    ]


def _format_step_range(scores: Sequence[Score]) -> str:
    """Return an empty string for a policy that has no training step."""
    steps = [score["step"] for score in scores if score["step"]]
    if not steps:
        return ""
    if min(steps) == max(steps):
        return f"{steps[0]:,}"
    return f"{min(steps):,} to {max(steps):,}"


def _describe_condition(seed_score: _SeedScore, env_protocols: Sequence[dict[str, Any]]) -> str:
    """Return the policy and how it was evaluated, as in "trained, blind, set 1, step limit 50".

    A field outside ALWAYS_SHOWN_FIELDS is named if it differs from the run's setting, or within `env_protocols`.
    """
    protocol = seed_score.protocol
    parts = [protocol["policy"]]
    parts += [name.replace("_", " ") for name in CONDITION_FLAGS if protocol[name]]
    for name, label in (("seed", "set"), ("model", "model"), ("tasks", "on")):
        if protocol[name]:
            parts.append(f"{label} {protocol[name]}")

    for name, value in protocol.items():
        if name in ALWAYS_SHOWN_FIELDS or value is None:
            continue
        differs_from_training = seed_score.run.settings.get(name) not in (None, value)
        if differs_from_training or any(other_protocol[name] != value for other_protocol in env_protocols):
            parts.append(f"{FIELD_LABELS.get(name, name.replace('_', ' '))} {_format_field_value(value)}")
    return ", ".join(parts)


def _format_field_value(value: Any) -> str:
    """Digests are abbreviated."""
    if isinstance(value, dict):
        return " ".join(f"{name}={_format_field_value(item)}" for name, item in value.items())
    return DIGEST_PATTERN.sub(r"\1", str(value))
