"""Run the default command for each seed, evaluate it with real and with black frames, and keep the raw files.

python results/measure_seeds.py OUTPUT_DIRECTORY SEED...

The runs stay in OUTPUT_DIRECTORY. `time.json` has the command's wall time, and the peak memory of the trainer and its
workers together.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from vldac_lib.run_directory import EPISODES_FILE, METRICS_FILE
from vldac_lib.scripts import get_command_path
from vldac_lib.settings_file import RUN_CONFIG_FILE

RESULTS_DIRECTORY = Path(__file__).parent / "miniworld-cpu"
POLL_INTERVAL_SECONDS = 0.2
EVAL_FLAGS_BY_FILE = {"eval.json": [], "eval-blind.json": ["--blind"]}


def measure_training(seed: str, run_directory: Path) -> dict[str, float]:
    """Train, and return the wall time and peak memory. If training fails, exit with its status."""
    flags = ["--env", "miniworld", "--seed", seed, "--out", run_directory]
    start_time = time.perf_counter()
    trainer = psutil.Popen([sys.executable, get_command_path("vldac"), *flags])
    peak_bytes = 0
    while trainer.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process has just exited
            resident_bytes = sum(process.memory_info().rss for process in (trainer, *trainer.children()))
            peak_bytes = max(peak_bytes, resident_bytes)
        time.sleep(POLL_INTERVAL_SECONDS)
    if trainer.returncode != 0:
        sys.exit(trainer.returncode)
    return {"seconds": time.perf_counter() - start_time, "peak_mib": peak_bytes / 2**20}


def main() -> None:
    output_directory, *seeds = sys.argv[1:]
    for seed in seeds:
        run_directory = Path(output_directory, f"seed{seed}")
        usage = measure_training(seed, run_directory)

        seed_directory = RESULTS_DIRECTORY / f"seed{seed}"
        seed_directory.mkdir(exist_ok=True)
        (seed_directory / "time.json").write_text(json.dumps(usage))
        for file_name in (RUN_CONFIG_FILE, METRICS_FILE, EPISODES_FILE):
            shutil.copy(run_directory / file_name, seed_directory)
        for file_name, flags in EVAL_FLAGS_BY_FILE.items():
            scores = subprocess.check_output(
                [sys.executable, get_command_path("eval"), run_directory, "--json", *flags]
            )
            (seed_directory / file_name).write_bytes(scores)


if __name__ == "__main__":
    main()
