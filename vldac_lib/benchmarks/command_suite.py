"""`bench.py --suite commands`: the wall time of start-up, resuming, evaluation, export and the report."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vldac_lib.benchmarks.timing import Result, time_command
from vldac_lib.benchmarks.workloads import Workload
from vldac_lib.reporting.records import read_jsonl
from vldac_lib.run_directory import EPISODES_FILE, METRICS_FILE

LONG_RUN_UPDATES = 10_000
LONG_RUN_STEPS_PER_UPDATE = 256
LONG_RUN_EPISODE_STEPS = 8


def time_commands(workload: Workload, row_names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    """Yield the row of a smoke run, which the others need, and then those of `row_names`, or all if it is empty."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        smoke_flags = [*workload.get_common_flags(), "--config", "smoke", "--out", run_directory]
        total_seconds = time_command("vldac", smoke_flags)
        last_metrics = read_jsonl(run_directory / METRICS_FILE)[-1]
        yield "start-up, saving and the report of a smoke run", {"seconds": total_seconds - last_metrics["seconds"]}

        long_run_directory = Path(directory, "long")
        shutil.copytree(run_directory, long_run_directory)
        _write_long_logs(long_run_directory, last_metrics)

        commands: dict[str, tuple[str, list[object]]] = {
            "vldac.py --help": ("vldac", ["--help"]),
            "vagen.py --help": ("vagen", ["--help"]),
            "dwell.py --help": ("dwell", ["--help"]),
            "eval.py --help": ("eval", ["--help"]),
            "resume, with nothing left to train": ("vldac", ["--resume", run_directory]),
            "eval.py, 32 episodes": ("eval", [run_directory, "--episodes", 32, "--num-envs", 32]),
            "export.py": ("export", [run_directory, Path(directory, "merged")]),
            f"report.py, {LONG_RUN_UPDATES:,} updates": ("report", [long_run_directory]),
        }
        for name, (script, flags) in commands.items():
            if not row_names or name in row_names:
                yield name, {"seconds": time_command(script, flags)}


def _write_long_logs(run_directory: Path, metrics: Result) -> None:
    """Replace the logs in `run_directory` with those of `LONG_RUN_UPDATES` updates, each of which repeats `metrics`."""
    with (run_directory / METRICS_FILE).open("w") as file:
        for update in range(1, LONG_RUN_UPDATES + 1):
            step = update * LONG_RUN_STEPS_PER_UPDATE
            line = {**metrics, "update": update, "step": step, "cohort_step": step, "seconds": update}
            print(json.dumps(line), file=file)
    with (run_directory / EPISODES_FILE).open("w") as file:
        for start_step in range(0, LONG_RUN_UPDATES * LONG_RUN_STEPS_PER_UPDATE, LONG_RUN_EPISODE_STEPS):
            line = {"success": True, "return": 1, "steps": LONG_RUN_EPISODE_STEPS, "started_at": start_step}
            print(json.dumps(line), file=file)
