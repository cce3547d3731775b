"""The adapters that a run keeps beside its last: the best on the tuning set, and periodic ones."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vldac_lib.checkpoint import AdaptedModel, save_kept_adapter
from vldac_lib.run_directory import get_kept_adapter_directory, read_adapter_metadata


def keep_if_best(run_directory: Path, state: dict[str, Any], policy: AdaptedModel, metrics: Mapping[str, Any]) -> None:
    """Keep the adapter in `state` unless an earlier one had a higher success rate, or the same and a higher return."""
    directory = get_kept_adapter_directory(run_directory, "best")
    score = [metrics["eval/success_rate"], metrics["eval/episode_return"]]
    best_score = read_adapter_metadata(directory).get("score")
    if best_score is None or score >= json.loads(best_score):
        save_kept_adapter(directory, state, policy, {"score": json.dumps(score)})


def keep_if_periodic(
    run_directory: Path, state: dict[str, Any], policy: AdaptedModel, interval: int, previous_step: int
) -> None:
    """Keep the adapter in `state` if the update since `previous_step` reached a multiple of `interval`."""
    step = state["collector"]["steps"]
    if interval and step // interval > previous_step // interval:
        save_kept_adapter(get_kept_adapter_directory(run_directory, str(step)), state, policy, {})
