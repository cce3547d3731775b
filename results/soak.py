"""Train for 500 updates while workers are killed and frozen, the run is stopped and resumed, and its disk fills.

python results/soak.py RUN_DIRECTORY [FLAGS OF vldac.py]

RUN_DIRECTORY must be on a file system of at most 1 GiB, such as a tmpfs, which this fills. Prints one JSON object.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from vldac_lib.reporting.records import read_jsonl
from vldac_lib.run_directory import METRICS_FILE, read_adapter_step
from vldac_lib.scripts import get_command_path

UPDATE_COUNT = 500
NUM_ENVS = 4
ROLLOUT_STEPS = 2
MAX_TRAINER_STARTS = 5
POLL_INTERVAL_SECONDS = 0.5
MAX_FILE_SYSTEM_BYTES = 2**30
BYTES_PER_MIB = 2**20

# By update. The trainer is stopped late, so that one process lives long enough for a memory leak to show.
FAULTS = {
    60: "kill a worker",
    120: "freeze a worker",
    180: "kill a worker",
    240: "freeze a worker",
    400: "SIGTERM",
    430: "full disk",
    460: "SIGKILL",
}
MEMORY_REPORT_UPDATES = (60, 160, 290, 395)
MEMORY_WINDOW_UPDATES = 10
DISK_REPORT_UPDATES = (50, 250, 500)


def fill_file_system(filler_path: Path) -> None:
    with filler_path.open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(os.urandom(BYTES_PER_MIB))


def inject_fault(fault: str, trainer: psutil.Process, worker: psutil.Process, filler_path: Path) -> None:
    if fault == "kill a worker":
        worker.send_signal(signal.SIGKILL)
    elif fault == "freeze a worker":
        worker.send_signal(signal.SIGSTOP)
    elif fault == "full disk":
        fill_file_system(filler_path)
    else:
        trainer.send_signal(signal.Signals[fault])


class SoakTest:
    """
    Attributes:
        memory_bytes: The peak resident memory of the trainer and its workers, by update.
        disk_bytes: The size of the run directory, by update.
        stops: How each trainer process ended.
    """

    def __init__(self, run_directory: Path) -> None:
        self.run_directory = run_directory
        self.filler_path = run_directory.with_name(f"{run_directory.name}.filler")
        self.pending_faults = dict(FAULTS)
        self.memory_bytes: dict[int, int] = {}
        self.disk_bytes: dict[int, int] = {}
        self.stops: list[dict[str, Any]] = []

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_jsonl(self.run_directory / METRICS_FILE)

    def run_trainer(self, flags: list[str]) -> int:
        """Run vldac.py, inject each fault once it is due, and return the exit status."""
        trainer = psutil.Popen([sys.executable, get_command_path("vldac"), *flags], stdout=subprocess.DEVNULL)
        last_fault = "none"
        while trainer.poll() is None:
            time.sleep(POLL_INTERVAL_SECONDS)
            with contextlib.suppress(psutil.Error, FileNotFoundError):  # a process or a file has just gone
                update = len(self.read_metrics())
                workers = trainer.children()
                self.record_usage(update, [trainer, *workers])
                if workers and self.pending_faults and update >= min(self.pending_faults):
                    last_fault = self.pending_faults.pop(min(self.pending_faults))
                    inject_fault(last_fault, trainer, workers[0], self.filler_path)
        self.filler_path.unlink(missing_ok=True)
        self.stops.append(
            {
                "after": last_fault,
                "status": trainer.returncode,
                "update": len(self.read_metrics()),
                "saved": read_adapter_step(self.run_directory),
            }
        )
        return trainer.returncode

    def record_usage(self, update: int, processes: list[psutil.Process]) -> None:
        resident_bytes = sum(process.memory_info().rss for process in processes)
        self.memory_bytes[update] = max(self.memory_bytes.get(update, 0), resident_bytes)
        paths = [path for path in self.run_directory.rglob("*") if path.suffix != ".tmp"]
        self.disk_bytes[update] = sum(path.stat().st_size for path in paths)

    def compute_median_memory_mib(self, end_update: int) -> float:
        window = range(end_update - MEMORY_WINDOW_UPDATES, end_update)
        return median(size for update, size in self.memory_bytes.items() if update in window) / BYTES_PER_MIB

    def compute_peak_disk_mib(self, last_update: int) -> float:
        return max(size for update, size in self.disk_bytes.items() if update <= last_update) / BYTES_PER_MIB

    def summarize_results(self) -> dict[str, Any]:
        metrics = self.read_metrics()
        logged_updates = [line["update"] for line in metrics]
        return {
            "updates": len(metrics),
            "each_update_logged_once": logged_updates == list(range(1, len(metrics) + 1)),
            "restarts": metrics[-1]["restarts"],
            "stops": self.stops,
            "memory_mib": {update: self.compute_median_memory_mib(update) for update in MEMORY_REPORT_UPDATES},
            "disk_mib": {update: self.compute_peak_disk_mib(update) for update in DISK_REPORT_UPDATES},
        }


def main() -> None:
    run_directory, *extra_flags = sys.argv[1:]
    if shutil.disk_usage(Path(run_directory).parent).total > MAX_FILE_SYSTEM_BYTES:
        sys.exit(f"error: the file system of {run_directory} is larger than 1 GiB, and would be filled; use a tmpfs.")
    flags = ["--num-envs", str(NUM_ENVS), "--rollout-steps", str(ROLLOUT_STEPS), "--workers", "2"]
    flags += ["--total-steps", str(UPDATE_COUNT * NUM_ENVS * ROLLOUT_STEPS)]
    flags += ["--env-timeout", "5", "--checkpoint-seconds", "5", "--out", run_directory, *extra_flags]

    soak_test = SoakTest(Path(run_directory))
    for _ in range(MAX_TRAINER_STARTS):
        if soak_test.run_trainer(flags) == 0:
            break
        flags = ["--resume", run_directory]
    print(json.dumps(soak_test.summarize_results(), indent=1))


if __name__ == "__main__":
    main()
