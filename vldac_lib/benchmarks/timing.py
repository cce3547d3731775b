"""Timing the real commands, each in a process of its own."""

import itertools
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from vldac_lib.config import Config
from vldac_lib.errors import RunError
from vldac_lib.profiler import PHASES
from vldac_lib.reporting.records import read_jsonl
from vldac_lib.run_directory import METRICS_FILE, UNSAVED_SETTINGS
from vldac_lib.scripts import get_command_path

Result = dict[str, Any]  # a JSON object
STDERR_FILENO = 2


def time_process(name: str, arguments: Sequence[object]) -> float:
    """Return the wall time in seconds of the process `arguments`, whose output goes to stderr."""
    start_time = time.perf_counter()
    process = subprocess.run([str(argument) for argument in arguments], stdout=STDERR_FILENO)
    if process.returncode != 0:
        raise RunError(
            f"the timed run of {name} failed with status {process.returncode}; its output is above. "
            "--only selects the rows to time."
        )
    return time.perf_counter() - start_time


def time_command(script: str, flags: Sequence[object]) -> float:
    """Return the wall time in seconds of a built-in command such as "vldac", including its start-up."""
    return time_process(f"{script}.py", [sys.executable, get_command_path(script), *flags])


def write_preset(config: Config, directory: Path) -> Path:
    """Return a new `--config` file in `directory` that has every setting of `config`, and so overrides all presets."""
    settings = {name: value for name, value in vars(config).items() if name not in UNSAVED_SETTINGS}
    path = directory / "workload.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


def time_training(script: str, flags: Sequence[object], run_directory: Path, untimed_updates: int = 0) -> Result:
    """Train into `run_directory`, and return the speed in its log: of whole updates, without start-up.

    Args:
        untimed_updates: Number of leading updates to leave out.
    """
    time_command(script, [*flags, "--out", run_directory])
    # `step` and `seconds` are cumulative, so the timed interval starts at the line before the first timed update.
    all_lines: list[Result] = [{"step": 0, "seconds": 0}, *read_jsonl(run_directory / METRICS_FILE)]
    lines = all_lines[untimed_updates:]
    updates = lines[1:]
    step_count = lines[-1]["step"] - lines[0]["step"]
    seconds = lines[-1]["seconds"] - lines[0]["seconds"]
    update_seconds = [line["seconds"] - previous_line["seconds"] for previous_line, line in itertools.pairwise(lines)]

    phase_shares = {}
    for phase in PHASES:
        phase_shares[phase] = sum(update[f"seconds/{phase}"] for update in updates) / seconds
    return {
        "steps": step_count,
        "seconds": seconds,
        "steps_per_second": step_count / seconds,
        "prompt_tokens": fmean(update["prompt_tokens"] or 0 for update in updates),
        "reply_tokens": fmean(update["reply_tokens"] or 0 for update in updates),
        "gflops_per_second": fmean([update["gflops_per_second"] for update in updates], weights=update_seconds),
        "frames_encoded": sum(update["frames_encoded"] for update in updates),
        "shares": phase_shares,
    }
