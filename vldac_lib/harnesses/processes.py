"""Subprocesses that cannot outlive the comparison that started them."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

POLL_INTERVAL_SECONDS = 0.2


@contextlib.contextmanager
def start_process(command: Sequence[str], log_path: Path, **popen_options: Any) -> Iterator[subprocess.Popen]:
    """Start `command`, with its output appended to `log_path`. On exit, kill it and every process that it started."""
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, start_new_session=True, **popen_options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that context managers such as `start_process` clean up."""

    def raise_system_exit(signal_number: int, frame: object) -> None:
        raise SystemExit(128 + signal_number)

    previous_handler = signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
