"""Training and evaluating a table's rows in subprocesses. Finished work is reused, and interrupted runs resume.

For each training and seed, the output directory holds:

    NAME/seedN/           the run directory, with cached evaluation results under tables/
    NAME/seedN.command    the command line that started it, which is also its lock file
    NAME/seedN.log        the standard error of its subprocesses
"""

import fcntl
import math
import shlex
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from vldac_lib.config import BaseConfig
from vldac_lib.errors import RunError, UsageError
from vldac_lib.reporting import table_settings
from vldac_lib.reporting.table_jobs import Job
from vldac_lib.reporting.table_settings import Settings
from vldac_lib.reporting.table_specs import (
    Harness,
    RowResult,
    RowSpec,
    SeedResult,
    TableResult,
    TableSpec,
    TrainingSpec,
)
from vldac_lib.run_directory import is_unused_directory, load_run_config, read_adapter_step, read_raw_settings
from vldac_lib.settings_file import RUN_CONFIG_FILE

COMMAND_PREFIX = "python "  # the .command files of format 1 start with the script's name instead


@dataclass(frozen=True)
class TableRunner:
    """Runs the commands behind a table.

    Attributes:
        training_flags: Added to every training command.
        harness_flags: The flags for eval.py that locate each harness. A harness without any has its rows skipped.
        job_count: The number of subprocesses that run at once.
        checkpoint: The adapter of each run to evaluate.
    """

    output_directory: Path
    seed_count: int
    episode_count: int
    training_flags: Sequence[str]
    harness_flags: Mapping[Harness, Sequence[str]]
    job_count: int
    checkpoint: str = "last"
    _settings: dict[TrainingSpec, Settings] = field(default_factory=dict, init=False)
    _training_errors: dict[Path, RunError] = field(default_factory=dict, init=False)  # by run directory

    def run_table(self, table: TableSpec) -> TableResult:
        """Raise `UsageError`, before any training, if a row has invalid flags or a saved run that does not match."""
        rows = [row for row in table.rows if row.harness is None or self.harness_flags[row.harness]]
        job_rows = []
        job_seeds = []
        for seed in range(self.seed_count):
            for row in rows:
                if row.max_seeds is None or seed < row.max_seeds:
                    self._check_training(row.training, seed)
                    job_rows.append(row)
                    job_seeds.append(seed)

        with ThreadPoolExecutor(self.job_count) as executor:
            seed_results = list(executor.map(self._evaluate_row, job_rows, job_seeds))
        row_results = {row: RowResult(row.labels, [], row) for row in table.rows}
        for row, seed_result in zip(job_rows, seed_results, strict=True):
            row_results[row].seed_results.append(seed_result)
        notes = self._describe_former_schedules(job_rows, seed_results)
        return TableResult(table.title, table.label_columns, table.paper_source, list(row_results.values()), notes)

    def _make_job(self, training: TrainingSpec, seed: int) -> Job:
        run_directory = self.output_directory / training.name / f"seed{seed}"
        return Job(run_directory, run_directory.with_suffix(".log"), self.job_count)

    def _check_training(self, training: TrainingSpec, seed: int) -> None:
        if training.init:
            self._check_training(training.init, seed)
        run_directory = self._make_job(training, seed).run_directory
        is_started = (run_directory / RUN_CONFIG_FILE).exists()
        if not (is_started and _is_finished(run_directory)):
            _check_script_is_unmodified(training)
        if training not in self._settings:
            self._settings[training] = table_settings.resolve_training(training, self.training_flags)
        if is_started:
            self._check_saved_run(training, seed)
        elif not is_unused_directory(run_directory) and not _read_saved_command(run_directory):
            raise UsageError(f"{run_directory} was trained by another command (unknown). Name another --out.")

    def _check_saved_run(self, training: TrainingSpec, seed: int) -> None:
        run_directory = self._make_job(training, seed).run_directory
        expected = self._settings[training] | {"seed": seed}
        if training.init:
            expected["init"] = str(self._make_job(training.init, seed).run_directory)
        is_format1_table = not _read_saved_command(run_directory).startswith(COMMAND_PREFIX)
        config_class = table_settings.load_config_class(training)
        table_settings.check_run_script(run_directory, training)
        table_settings.check_run_settings(run_directory, config_class, expected, is_format1_table)

    def _evaluate_row(self, row: RowSpec, seed: int) -> SeedResult:
        job = self._make_job(row.training, seed)
        episode_count = math.ceil(row.episode_fraction * self.episode_count)
        try:
            self._train_run(row.training, seed)
            if row.harness:
                score = job.evaluate_run([*self.harness_flags[row.harness], *row.eval_flags.split()], self.checkpoint)
            elif row.eval_flags:
                score = job.evaluate_run([*row.eval_flags.split(), "--episodes", str(episode_count)], self.checkpoint)
            else:
                score = job.score_episodes(episode_count, self.checkpoint, row.training.script_path)
        except (RunError, UsageError, OSError) as error:
            return job.record_failure(error, seed)
        return SeedResult(job.run_directory, score, seed=seed)

    def _train_run(self, training: TrainingSpec, seed: int) -> Path:
        """Start or resume the run unless it is finished, and return its directory."""
        job = self._make_job(training, seed)
        run_directory = job.run_directory
        command = table_settings.build_command(training, self.training_flags)
        command += ["--seed", str(seed), "--out", str(run_directory), "--auto-resume"]
        init_directory = self._train_run(training.init, seed) if training.init else None

        run_directory.parent.mkdir(parents=True, exist_ok=True)
        with run_directory.with_suffix(".command").open("a") as command_file:
            # Another row or table may be training this run. The trainer inherits the lock, in case it is orphaned.
            fcntl.flock(command_file, fcntl.LOCK_EX)
            if run_directory in self._training_errors:
                raise self._training_errors[run_directory]
            self._check_training(training, seed)

            if (run_directory / RUN_CONFIG_FILE).exists():
                if _is_finished(run_directory):
                    return run_directory
                if init_directory:  # --resume compares paths as text
                    command += ["--init", read_raw_settings(run_directory)["init"]]
            else:
                if init_directory:
                    command += ["--init", str(init_directory)]
                _remove_aborted_run(run_directory)
                command_file.truncate(0)
                command_file.write(COMMAND_PREFIX + shlex.join(command))
                command_file.flush()

            try:
                job.run_script(table_settings.get_script_path(training), command[1:], [command_file.fileno()])
            except RunError as error:
                self._training_errors[run_directory] = RunError(f"{error} The log is {job.log_path}.")
                raise self._training_errors[run_directory] from None
            self._check_saved_run(training, seed)  # a preset or the script may have been edited since the table began
            if not _is_finished(run_directory):
                raise RunError(f"{command[0]} exited before --total-steps. Repeat the command to resume it.")
        return run_directory

    def _describe_former_schedules(self, rows: list[RowSpec], seed_results: list[SeedResult]) -> tuple[str, ...]:
        run_names = []
        update_counts = set()
        for row, seed_result in zip(rows, seed_results, strict=True):
            if seed_result.failure:
                continue
            update_count = read_raw_settings(seed_result.run_directory).get("lr_decay_updates")
            if update_count != self._settings[row.training].get("lr_decay_updates", update_count):
                run_names.append(f"{row.training.name}/{seed_result.run_directory.name}")
                update_counts.add(update_count)
        if not run_names:
            return ()
        return (
            f"Runs of an earlier release decay the learning rate over {' or '.join(sorted(map(str, update_counts)))} "
            f"updates, not over their budget: {', '.join(dict.fromkeys(run_names))}.",
        )


def _read_saved_command(run_directory: Path) -> str:
    path = run_directory.with_suffix(".command")
    return path.read_text(errors="replace") if path.exists() else ""


def _is_finished(run_directory: Path) -> bool:
    saved_step = read_adapter_step(run_directory) or 0
    total_steps = load_run_config(BaseConfig, run_directory).total_steps or 0
    return saved_step >= total_steps


def _check_script_is_unmodified(training: TrainingSpec) -> None:
    """A built-in script that is edited in place is a fork, and its runs would get the built-in method's row."""
    if training.script_path is None and table_settings.is_fork(training):
        raise UsageError(
            f"{table_settings.get_script_path(training)} has been modified, and a table's rows name the built-in "
            "methods. Move the changes into a copy and restore the file. --sweep compares the copy with any script."
        )


def _remove_aborted_run(run_directory: Path) -> None:
    """Remove what a trainer left if it was killed before it wrote config.yaml, and never a trained adapter."""
    if read_adapter_step(run_directory):
        raise UsageError(
            f"{run_directory} has a trained adapter but no {RUN_CONFIG_FILE}. Restore it, or move the run."
        )
    shutil.rmtree(run_directory, ignore_errors=True)
