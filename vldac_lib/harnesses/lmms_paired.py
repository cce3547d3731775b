"""Pair lmms-eval's results for the base and the tuned model. This runs in lmms-eval's Python, and imports no vldac.

Most tasks' scores are not means of per-question values, so the interval is a block jackknife over the task's own
aggregation: both scores are computed again with each block of questions left out.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import pvariance
from typing import Any, NamedTuple

from lmms_eval.api.registry import get_aggregation
from lmms_eval.tasks import TaskManager
from lmms_eval.utils import load_yaml_config
from scipy import stats

MAX_BLOCK_COUNT = 20
JUDGED_METRIC_KEYWORDS = ("gpt", "llm", "judge")  # their aggregation may query a hosted model, so it is not repeated


class ValuePair(NamedTuple):
    """The two models' values of one metric on one question, in the form that the task's aggregation takes."""

    base: Any
    tuned: Any


def assign_blocks(pairs: list[ValuePair]) -> list[int]:
    """Return the block index of each pair. MME's two questions on an image share an id, and are scored together."""
    blocks_by_id: dict[str, int] = {}
    block_indices = []
    for index, pair in enumerate(pairs):
        question_id = str(pair.base.get("question_id", index) if isinstance(pair.base, dict) else index)
        if question_id not in blocks_by_id:
            blocks_by_id[question_id] = len(blocks_by_id) % MAX_BLOCK_COUNT
        block_indices.append(blocks_by_id[question_id])
    return block_indices


def compute_jackknife_interval(aggregate: Callable, pairs: list[ValuePair], difference: float) -> list[float] | None:
    """Return the 95% interval around `difference`, the tuned minus the base score, or None for a single block."""
    block_indices = assign_blocks(pairs)
    block_count = len(set(block_indices))
    if block_count < 2:
        return None
    differences = []
    for omitted_block in range(block_count):
        remaining_pairs = [pair for pair, block in zip(pairs, block_indices, strict=True) if block != omitted_block]
        tuned_score = aggregate([pair.tuned for pair in remaining_pairs])
        base_score = aggregate([pair.base for pair in remaining_pairs])
        differences.append(float(tuned_score) - float(base_score))
    standard_error = ((block_count - 1) * pvariance(differences)) ** 0.5
    half_width = float(stats.t.ppf(0.975, block_count - 1)) * standard_error
    return [difference - half_width, difference + half_width]


def get_samples_path(results_path: Path, task: str) -> Path:
    return results_path.with_name(results_path.name.replace("results.json", f"samples_{task}.jsonl"))


def read_samples(results_path: Path, task: str) -> list[dict[str, Any]]:
    """Return the per-question records of `task` that lie beside `results_path`, in the dataset's order."""
    lines = get_samples_path(results_path, task).read_bytes().splitlines()
    return sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])


def read_task_scores(results_path: Path, task: str) -> dict[str, Any]:
    """Return the scores of `task`, by keys of the form "metric,filter"."""
    return json.loads(results_path.read_text())["results"][task]


def load_aggregations(task_manager: TaskManager, task: str) -> dict[str, Callable | str]:
    """Return each metric's aggregation, as a function or as a name in lmms-eval's registry."""
    task_config = load_yaml_config(task_manager.task_index[task]["yaml_path"], mode="full")
    return {metric["metric"]: metric.get("aggregation", "mean") for metric in task_config.get("metric_list", ())}


def compare_task(task: str, base_path: Path, tuned_path: Path, task_manager: TaskManager) -> dict[str, dict[str, Any]]:
    """Return the comparison of each numeric metric of `task`, given the two models' results files."""
    tuned_scores = read_task_scores(tuned_path, task)
    sample_pairs = list(zip(read_samples(base_path, task), read_samples(tuned_path, task), strict=True))
    aggregations = load_aggregations(task_manager, task)

    metrics = {}
    for key, base_score in read_task_scores(base_path, task).items():
        metric = key.partition(",")[0]
        pairs = [ValuePair(base[metric], tuned[metric]) for base, tuned in sample_pairs if metric in base]
        if not pairs or not isinstance(base_score, int | float):
            continue
        difference = tuned_scores[key] - base_score
        interval = None
        if not any(keyword in metric for keyword in JUDGED_METRIC_KEYWORDS):
            aggregation = aggregations.get(metric, "mean")
            try:
                aggregate = aggregation if callable(aggregation) else get_aggregation(aggregation)
                interval = compute_jackknife_interval(aggregate, pairs, difference)
            except Exception as error:  # a task's code may need every category of question, or its command line
                print(f"{task}, {metric}: no interval: {error!r}")
        metrics[f"{task}/{key.removesuffix(',none')}"] = {
            "base": base_score,
            "tuned": tuned_scores[key],
            "difference": difference,
            "ci95": interval,
            "pairs": len(pairs),
        }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--include_path")
    arguments, _ = parser.parse_known_args()  # the others are lmms-eval's
    task_manager = TaskManager(include_path=arguments.include_path)

    base_path = next(arguments.output_directory.glob("base/*/*_results.json"))
    tuned_path = next(arguments.output_directory.glob("tuned/*/*_results.json"))
    metrics: dict[str, dict[str, Any]] = {}
    for task in json.loads(base_path.read_text())["results"]:
        if get_samples_path(base_path, task).exists():  # a group of tasks has no samples
            metrics |= compare_task(task, base_path, tuned_path, task_manager)
    (arguments.output_directory / "paired.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
