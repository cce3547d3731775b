"""What the runner needs from a harness, and the argument checks that harnesses share."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from vldac_lib.errors import UsageError
from vldac_lib.harnesses.config import HarnessConfig

VARIANTS = ("base", "tuned")  # the two models, and the names of their output directories
REQUEST_TIMEOUT_SECONDS = 3600  # the harnesses' defaults, 10 and 60, are for hosted models
FIND_MODULE_CODE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


class Harness(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def working_directory(self) -> Path | None: ...

    def check_tasks(self) -> None:
        """Raise `UsageError` if a selected task is unknown, or lacks a package or a login."""

    def build_commands(self, base_url: str, output_directory: Path) -> list[list[str]]:
        """Return the commands that score the model at `base_url` and write their results in `output_directory`."""

    def compute_metrics(self, output_directory: Path) -> dict[str, dict[str, Any]]:
        """Return each metric's `base`, `tuned`, `difference`, `ci95` and `pairs`.

        Args:
            output_directory: Has the results of each of `VARIANTS` in a subdirectory of that name.
        """


def find_harness_python(config: HarnessConfig, module_name: str, working_directory: Path | None = None) -> str:
    """Return the absolute path of `--harness-python`, or raise `UsageError` unless it can import `module_name`."""
    python = shutil.which(os.path.expanduser(config.harness_python or sys.executable))
    if python:
        python = os.path.abspath(python)  # not resolved, because a virtual environment's Python is a symlink
        search = subprocess.run([python, "-c", FIND_MODULE_CODE, module_name], cwd=working_directory)
        if search.returncode == 0:
            return python
    raise UsageError(
        f"{python or config.harness_python} has no {module_name}; name the harness's Python in --harness-python."
    )


def run_check_command(command: Sequence[str], subject: str, working_directory: Path | None = None) -> None:
    """Raise `UsageError`, with `subject` and the last line of the error output, if `command` fails."""
    process = subprocess.run(
        command, cwd=working_directory, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if process.returncode != 0:
        last_line = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise UsageError(f"{subject} cannot run with {command[0]}: {last_line}")


def split_harness_args(config: HarnessConfig) -> list[str]:
    try:
        return shlex.split(config.harness_args)
    except ValueError as error:
        raise UsageError(f"--harness-args {config.harness_args!r} cannot be split into arguments: {error}.") from None
