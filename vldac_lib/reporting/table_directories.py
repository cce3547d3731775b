"""The table of run directories that the user names: one row per experiment, over its seeds."""

import hashlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vldac_lib import scripts
from vldac_lib.errors import RunError, UsageError
from vldac_lib.reporting.records import RunRecord, read_run
from vldac_lib.reporting.table_jobs import Job, get_checkpoint_step
from vldac_lib.reporting.table_labels import Experiment, describe_experiment, label_experiments
from vldac_lib.reporting.table_settings import describe_changes
from vldac_lib.reporting.table_specs import RowResult, SeedResult, TableResult
from vldac_lib.run_directory import METRICS_FILE, read_provenance
from vldac_lib.settings_file import RUN_CONFIG_FILE
from vldac_lib.task_data import GENERATED_DIGEST


def tabulate_directories(
    directories: Sequence[Path],
    script_paths: Sequence[Path],
    episode_count: int,
    checkpoint: str,
    log_directory: Path,
    job_count: int,
) -> TableResult:
    """Return the table of the runs in or under `directories`, evaluating those that lack a matching score.

    Args:
        script_paths: The forks that may be executed, for the runs that have their own prompt builder.
    """
    runs = []
    unreadable_results = []
    for run_directory in _find_run_directories(directories):
        try:
            runs.append(read_run(run_directory))
        except UsageError as error:
            unreadable_results.append(_make_job(run_directory, log_directory, job_count).record_failure(error, 0))
    scripts_by_digest = _match_scripts(script_paths, runs)
    distinct_runs = _remove_copies(runs)

    def score_run(run: RunRecord) -> SeedResult:
        job = _make_job(run.directory, log_directory, job_count)
        seed = run.settings["seed"]
        try:
            score = job.score_episodes(episode_count, checkpoint, scripts_by_digest.get(run.script.digest or ""))
        except (RunError, UsageError, OSError) as error:
            return job.record_failure(error, seed)
        return SeedResult(run.directory, score, seed=seed)

    with ThreadPoolExecutor(job_count) as executor:
        seed_results = list(executor.map(score_run, distinct_runs))

    experiments = [_describe_run(run) for run in distinct_runs]
    for run, experiment in zip(distinct_runs, experiments, strict=True):
        step = get_checkpoint_step(run) or 0
        is_finished = step >= (run.settings["total_steps"] or 0)
        experiment.settings["stopped at"] = "" if is_finished else str(step)
    columns, labels = label_experiments(experiments)
    rows = {row_labels: RowResult(row_labels, []) for row_labels in labels}
    for row_labels, seed_result in zip(labels, seed_results, strict=True):
        rows[row_labels].seed_results.append(seed_result)
    for row in rows.values():
        row.seed_results.sort(key=lambda seed_result: seed_result.seed)
    for seed_result in unreadable_results:
        row_labels = (str(seed_result.run_directory), *[""] * (len(columns) - 1))
        rows[row_labels] = RowResult(row_labels, [seed_result])
    return TableResult("Comparison of runs", columns, "", list(rows.values()))


def _find_run_directories(directories: Sequence[Path]) -> list[Path]:
    run_directories: dict[Path, Path] = {}  # by resolved path
    for directory in directories:
        found_directories = [directory]
        if not (directory / RUN_CONFIG_FILE).is_file():
            found_directories = sorted(path.parent for path in directory.rglob(METRICS_FILE))
        if not found_directories:
            raise UsageError(f"{directory} is no run directory and contains none. Name the one that a run printed.")
        for run_directory in found_directories:
            run_directories.setdefault(run_directory.resolve(), run_directory)
    return list(run_directories.values())


def _make_job(run_directory: Path, log_directory: Path, job_count: int) -> Job:
    resolved_directory = run_directory.resolve()
    digest = hashlib.blake2b(bytes(resolved_directory), digest_size=3).hexdigest()
    return Job(run_directory, log_directory / f"{resolved_directory.name}-{digest}.log", job_count)


def _match_scripts(script_paths: Sequence[Path], runs: Sequence[RunRecord]) -> dict[str, Path]:
    """Return `script_paths` by digest."""
    scripts_by_digest = {scripts.compute_digest(path): path for path in script_paths}
    for digest, path in scripts_by_digest.items():
        if all(run.script.digest != digest for run in runs):
            raise UsageError(
                f"--script {path} (digest {digest[:6]}) trained none of these runs. If it was edited since, name a "
                "run's copy, script.py."
            )
    return scripts_by_digest


def _describe_run(run: RunRecord) -> Experiment:
    provenance = read_provenance(run.directory)
    experiment = describe_experiment(run.method_label, run.settings, run.script.resumable_settings)
    experiment.settings["changes"] = describe_changes(provenance)
    data_digests = (provenance.get("task_data") or {}).values()  # the content at one path may have changed
    experiment.settings["task data"] = " ".join(
        str(digest)[:8] for digest in data_digests if digest != GENERATED_DIGEST
    )
    if run.script.prompt_builder:  # it may be in another file, which the script's digest does not cover
        experiment.settings["prompt builder"] = run.script.prompt_builder
    return experiment


def _remove_copies(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Of the runs of one experiment that share a seed or a run id, keep the one that has trained longest."""
    originals: dict[tuple[object, ...], RunRecord] = {}
    copy_directories = set()
    for run in sorted(runs, key=lambda run: -(get_checkpoint_step(run) or 0)):
        method_label, env, settings = _describe_run(run)
        experiment_key = (method_label, env, frozenset(settings.items()))
        run_id = read_provenance(run.directory).get("run_id") or run.directory
        keys = [(experiment_key, "seed", run.settings["seed"]), (experiment_key, "run_id", run_id)]
        if original := next((originals[key] for key in keys if key in originals), None):
            print(f"warning: {run.directory} repeats {original.directory}, so it is left out.", file=sys.stderr)
            copy_directories.add(run.directory)
        else:
            originals.update(dict.fromkeys(keys, run))
    return [run for run in runs if run.directory not in copy_directories]
