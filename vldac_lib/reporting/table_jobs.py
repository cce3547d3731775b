"""The subprocesses of tables.py, and the evaluation of a run unless it has a matching score."""

import contextlib
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vldac_lib import scripts
from vldac_lib.errors import RunError, UsageError
from vldac_lib.files import write_atomically
from vldac_lib.reporting.records import RunRecord, read_json, read_run
from vldac_lib.reporting.table_specs import SeedResult
from vldac_lib.run_directory import read_adapter_step, read_script_record

MAX_ERROR_CHARACTERS = 1000  # quoted from the log of a failed subprocess
CONTROL_FIELDS = ("blind", "other_frames", "redrawn", "greedy")


@dataclass(frozen=True)
class Job:
    """The subprocesses of one run.

    Attributes:
        log_path: Receives their standard error.
        job_count: The number of jobs that run at once, and share the cores.
    """

    run_directory: Path
    log_path: Path
    job_count: int

    def run_script(self, script_path: Path, arguments: Sequence[str], inherited_descriptors: Sequence[int] = ()) -> str:
        """Return the script's standard output, or raise `RunError` with the message in its log."""
        print(f"python {shlex.join([script_path.name, *arguments])}", file=sys.stderr, flush=True)
        environment_variables = dict(os.environ)
        if self.job_count > 1:
            thread_count = max(1, (os.cpu_count() or 1) // self.job_count)
            environment_variables.setdefault("OMP_NUM_THREADS", str(thread_count))

        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log_file:
            log_offset = log_file.tell()
            process = subprocess.run(
                [sys.executable, str(script_path), *arguments],
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                env=environment_variables,
                pass_fds=inherited_descriptors,
            )
        if process.returncode == 0:
            return process.stdout
        log_text = self.log_path.read_bytes()[log_offset:].decode(errors="replace").strip()
        _, separator, cause = log_text.rpartition("error: ")
        if not separator:
            cause = log_text.rpartition("\n")[2]
        raise RunError(f"{script_path.name} exited with status {process.returncode}. {cause[-MAX_ERROR_CHARACTERS:]}")

    def record_failure(self, error: Exception, seed: int) -> SeedResult:
        print(f"warning: {self.run_directory} failed: {error}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):  # a full disk may be the failure
            self.log_path.parent.mkdir(parents=True, exist_ok=True)
            with self.log_path.open("a") as log_file:
                print(f"tables.py: {error}", file=log_file)
        return SeedResult(self.run_directory, {}, str(error), self.log_path, seed)

    def score_episodes(self, episode_count: int, checkpoint: str, script_path: Path | None) -> dict[str, Any]:
        """Return the run's score under its own protocol."""
        if score := _find_saved_score(read_run(self.run_directory), episode_count, checkpoint):
            return score
        return self.evaluate_run(["--episodes", str(episode_count)], checkpoint, script_path)

    def evaluate_run(
        self, flags: Sequence[str], checkpoint: str = "last", script_path: Path | None = None
    ) -> dict[str, Any]:
        """Return the result of eval.py with `flags`, which is cached under the run's tables/.

        Args:
            script_path: The run's script. It is executed only if the run has its own prompt builder.
        """
        flags = list(flags)
        if checkpoint != "last":
            flags += ["--checkpoint", checkpoint]
        cache_key = repr((flags, read_adapter_step(self.run_directory, checkpoint)))
        digest = hashlib.blake2b(cache_key.encode(), digest_size=6).hexdigest()
        cache_path = self.run_directory / "tables" / f"{digest}.json"
        if cache_path.exists():
            return read_json(cache_path)

        if script_path and read_script_record(self.run_directory).prompt_builder:
            flags += ["--script", str(script_path)]
        output = self.run_script(scripts.get_command_path("eval"), [str(self.run_directory), *flags, "--json"])
        last_line = output.strip().rpartition("\n")[2]  # a fork or an environment may print before it
        try:
            score = json.loads(last_line)
        except ValueError:
            raise UsageError(f"eval.py --json printed {last_line[:100]!r}, which is not JSON.") from None
        with contextlib.suppress(OSError), write_atomically(cache_path) as temporary_path:  # it may be read-only
            temporary_path.write_text(last_line)
        return score


def get_checkpoint_step(run: RunRecord, checkpoint: str = "last") -> int | None:
    """Return the step of an adapter. A run that was archived without its weights has the last step of its log."""
    step = read_adapter_step(run.directory, checkpoint)
    if step is None and checkpoint == "last" and run.metrics:
        return run.metrics[-1]["step"]
    return step


def _find_saved_score(run: RunRecord, episode_count: int, checkpoint: str) -> dict[str, Any] | None:
    """Return the score that `eval.py RUN --episodes N --checkpoint C` saved, if there is one."""
    expected = {
        "policy": "trained",
        "seed": 0,
        "step": get_checkpoint_step(run, checkpoint),
        "episodes": episode_count,
        "frames": run.settings.get("frames", 1),
        **{name: run.settings.get(name) for name in ("env", "model", "image_size", "max_episode_steps")},
    }
    for score in run.scores:
        # A mixture's score counts the episodes of all its environments, and has no single step limit to compare.
        if score.get("worlds") or any(score.get(name) for name in CONTROL_FIELDS):
            continue
        if (score.get("task_data") or {}) != (run.provenance.get("task_data") or {}):
            continue
        if all(score.get(name) == value for name, value in expected.items()):
            return score
    return None
