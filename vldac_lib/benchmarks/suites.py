"""The benchmarks that time training beside the plain loop, and the suites of rows that `bench.py --suite` selects."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vldac_lib.benchmarks.command_suite import time_commands
from vldac_lib.benchmarks.timing import Result, time_training, write_preset
from vldac_lib.benchmarks.workloads import WORKLOAD_ROWS, Workload
from vldac_lib.config import Config
from vldac_lib.errors import UsageError
from vldac_lib.trained_run import load_agent_spec

SuiteName = Literal["workloads", "features", "commands"]


@dataclass(frozen=True)
class Feature:
    """A training script with its `flags`. It has a plain equivalent if the plain loop can do the same job."""

    script: str
    flags: str = ""
    has_plain_equivalent: bool = True


FEATURE_REPLY_FORMATS = ("action", "thoughts", "free")
FEATURE_ENVS = (
    *("numberline", "ezpoints", "points24", "blackjack", "sokoban", "frozenlake", "babyai", "crafter"),
    *("alfworld", "webshop", "spatial", "svg", "primitive-skill"),
)
FEATURE_BASELINES = ("rl4vlm", "loop", "grpo")
FEATURE_ROWS = {
    **{f"--reply {reply}": Feature("vldac", f"--reply {reply}") for reply in FEATURE_REPLY_FORMATS},
    **{env: Feature("vldac", f"--env {env} --max-answer-tokens 32") for env in FEATURE_ENVS},
    **{method: Feature("baselines", f"--method {method} --env numberline") for method in FEATURE_BASELINES},
    "vagen, frames": Feature("vagen", "--context frames --rollout-steps 1"),
    "vagen, dialogue": Feature("vagen", "--context dialogue --rollout-steps 1", has_plain_equivalent=False),
    "vagen, summary": Feature(
        "vagen", "--context summary --context-tokens 400 --rollout-steps 1", has_plain_equivalent=False
    ),
    "imitate": Feature("imitate", has_plain_equivalent=False),
    "dwell": Feature(
        "dwell",
        "--env frozenlake --prefill-steps 256 --fit-updates 1 --warmup-updates 1 --total-steps 512",
        has_plain_equivalent=False,
    ),
}


def run_suite(suite: SuiteName, workload: Workload, row_names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    """Yield the name and result of each of `row_names`, or of all rows if it is empty, as soon as it is timed."""
    if suite == "commands":
        yield from time_commands(workload, row_names)
    elif suite == "features":
        for name in _select_rows(row_names, FEATURE_ROWS):
            yield name, time_feature(workload, FEATURE_ROWS[name])
    else:
        for name in _select_rows(row_names, WORKLOAD_ROWS):
            yield name, time_workload(replace(workload, **WORKLOAD_ROWS[name]))


def _select_rows(row_names: Sequence[str], available_names: Collection[str]) -> Collection[str]:
    if unknown_names := set(row_names) - set(available_names):
        raise UsageError(
            f"--only names {', '.join(sorted(unknown_names))}; the rows are {', '.join(map(repr, available_names))}."
        )
    return row_names or available_names


def time_workload(workload: Workload) -> Result:
    """Time vldac.py and the plain loop on `workload`."""
    with tempfile.TemporaryDirectory() as directory:
        preset_path = write_preset(workload.make_config(), Path(directory))
        run_directory = Path(directory, "run")
        vldac_timing = time_training("vldac", ["--config", preset_path], run_directory)
        return compare_with_plain_loop(vldac_timing, run_directory, workload.plain_steps)


def time_feature(workload: Workload, feature: Feature) -> Result:
    """Time `feature` under the machine's preset, and the plain loop if it can do the same job."""
    # The budget is rounded up to whole rollouts, so one step suffices for the last update.
    total_steps = (workload.updates - 1) * workload.steps_per_update + 1
    size_flags = ["--rollout-steps", workload.rollout_steps, "--total-steps", total_steps, "--warmup-updates", 0]
    flags = [*workload.get_common_flags(), *size_flags, *feature.flags.split()]
    untimed_updates = 1 if workload.updates > 1 else 0
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        vldac_timing = time_training(feature.script, flags, run_directory, untimed_updates)
        if not feature.has_plain_equivalent:
            return {"vldac": vldac_timing}
        # A plain step is short under the machine's preset, so twice as many are timed.
        return compare_with_plain_loop(vldac_timing, run_directory, 2 * workload.plain_steps)


def compare_with_plain_loop(vldac_timing: Result, run_directory: Path, step_count: int) -> Result:
    """Time `step_count` steps of the plain loop, with the settings and mean reply length of the timed run.

    `work_ratio` is the plain loop's FLOPs per step divided by the run's. It does not depend on the kernels.
    """
    from vldac_lib.benchmarks.plain_loop import time_plain_loop

    spec = load_agent_spec(run_directory, script_path=None)
    config = spec.config
    assert isinstance(config, Config)
    plain_timing = time_plain_loop(
        config,
        spec.make_prompt_builder(config).reply_format,
        step_count,
        reply_length=round(vldac_timing["reply_tokens"]),
        include_state=spec.loader.needs_state(config),
    )
    speedup = vldac_timing["steps_per_second"] / plain_timing["steps_per_second"]
    return {
        "speedup_over_plain": speedup,
        "work_ratio": speedup * plain_timing["gflops_per_second"] / vldac_timing["gflops_per_second"],
        "vldac": vldac_timing,
        "plain": plain_timing,
        "model": config.model,
        "dtype": config.dtype,
    }
