"""Creating a run directory, and keeping other processes out of it."""

import contextlib
import fcntl
import itertools
import re
import time
from pathlib import Path

from vldac_lib.errors import UsageError
from vldac_lib.run_directory import LOCK_FILE, is_unused_directory


def make_default_directory(env: str, seed: int) -> Path:
    env_label = re.sub(r"[^A-Za-z0-9-]+", "-", env)[:100]
    stem = f"{env_label}-seed{seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        directory = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            directory.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise _make_write_error(directory, error) from None
    return directory


def _make_write_error(directory: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write to {directory} ({error.strerror}). Free some space, or name another --out.")


class RunLock:
    """Locks `directory` until `release`, or until the process ends. A new run's directory must be unused."""

    def __init__(self, directory: Path, is_new_run: bool) -> None:
        self.directory = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._file = (directory / LOCK_FILE).open("a")
        except OSError as error:
            raise _make_write_error(directory, error) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = is_new_run and not is_unused_directory(directory)
        except BlockingIOError:
            is_taken = True
        if is_taken:
            self._file.close()
            raise UsageError(f"another run is using {directory}. Stop it first, or name another directory.")

    def release(self) -> None:
        """Unlock the directory, and remove it if nothing was written to it."""
        if is_unused_directory(self.directory):
            with contextlib.suppress(OSError):
                (self.directory / LOCK_FILE).unlink()
                self.directory.rmdir()
        self._file.close()
