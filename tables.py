"""One command for each table and its figure: of your own runs, of a sweep, or beside a paper's results.

    python tables.py runs/stock runs/gspo --format latex
    python tables.py --sweep vldac.py gspo.py --grid lr=0.02,0.04 --seeds 2 --flags='--env numberline'
    python tables.py stabilisers --scale paper

Run it again after an interruption: finished runs and scores are kept, and unfinished runs resume.
vldac_lib/reporting/table_definitions.py has the rows of the named tables.
"""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import tyro

from vldac_lib.cli import run_command
from vldac_lib.config import SamplerName
from vldac_lib.errors import RunError, UsageError
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.presets import detect_machine_preset
from vldac_lib.reporting.table_definitions import TABLES, define_table, select_rows
from vldac_lib.reporting.table_directories import tabulate_directories
from vldac_lib.reporting.table_grid import define_grid_table
from vldac_lib.reporting.table_runner import TableRunner
from vldac_lib.reporting.table_settings import check_row_labels, check_training_flags
from vldac_lib.reporting.table_specs import Scale, TableResult, TableSpec
from vldac_lib.settings import check_types_and_bounds, get_flag, positive

Mode = Literal["a named table", "run directories", "--sweep"]
INAPPLICABLE_OPTIONS: dict[Mode, tuple[str, ...]] = {
    "a named table": ("grid", "script"),
    "run directories": ("grid", "rows", "scale", "seeds", "flags", "balrog", "lmms_eval"),
    "--sweep": ("rows", "script", "balrog", "lmms_eval"),
}


@dataclass
class TableConfig:
    """Tabulate run directories, or train and evaluate the runs of a sweep or of a named table."""

    targets: tyro.conf.Positional[tuple[str, ...]] = ()
    """Directories of runs, or one table: the paper's rl4vlm, loop, stabilisers and transfer; vagen; or methods, sweep
    and controls. Write a directory that is named like a table as ./NAME."""
    sweep: tuple[str, ...] = ()
    """Train these scripts, built-in ones or forks, at each combination of --grid."""
    grid: tuple[str, ...] = ()
    """The values of each setting in --sweep, as lr=0.02,0.04 clip=0.1,0.2."""
    rows: tuple[str, ...] = ()
    """Only the rows of a named table that have one of these labels, as hallway oneroom/vldac 'rl4vlm-*'."""
    scale: Scale | None = None
    """paper: its model and budgets. cpu: SmolVLM-256M on small frames. None: cpu unless there is a GPU."""
    seeds: int = positive(3)
    """Runs of each row, with seeds from 0."""
    episodes: int = positive(200)
    """Held-out episodes for each run."""
    checkpoint: str = "last"
    """Which adapter of each run to evaluate: last, best, or the step of a kept one."""
    script: tuple[Path, ...] = ()
    """The forks that trained the directories' runs, which are executed. Needed only for their own prompt builders."""
    flags: str = ""
    """More flags for every training command, as one string: --flags='--model NAME'. --config adds to the presets."""
    format: Literal["markdown", "latex", "csv"] = "markdown"
    """The format to print. All three are written, beside the figures and a report."""
    out: Path = Path("runs/tables")
    """The output directory. Each scale has a subdirectory, and so has --sweep."""
    jobs: int = positive(1)
    """Runs at a time. They share the cores and the GPU."""
    balrog: str = ""
    """transfer: eval.py's flags for it, as --balrog='--balrog DIR --harness-python PYTHON'. Empty: skip its rows."""
    lmms_eval: str = ""
    """transfer: likewise, as --lmms-eval='--harness-python PYTHON'."""

    @property
    def mode(self) -> Mode:
        if self.sweep:
            return "--sweep"
        return "a named table" if TABLES.keys() & set(self.targets) else "run directories"

    def validate(self) -> None:
        check_types_and_bounds(self)
        if bool(self.targets) == bool(self.sweep):
            raise UsageError(f"name either run directories, or one table ({', '.join(TABLES)}), or --sweep SCRIPT.")
        for target in self.targets:
            if target in TABLES and len(self.targets) > 1:
                raise UsageError(f"{target} is a table, which must be named alone. For a directory, write ./{target}.")
            if target not in TABLES and not Path(target).is_dir():
                raise UsageError(f"there is no table {target}, and no such directory. Tables: {', '.join(TABLES)}.")
        for name in INAPPLICABLE_OPTIONS[self.mode]:
            if getattr(self, name) != getattr(TableConfig, name):
                raise UsageError(f"{get_flag(name)} does not apply to {self.mode}; leave it out.")
        if not re.fullmatch(r"last|best|[1-9][0-9]*", self.checkpoint):
            raise UsageError(f"--checkpoint is {self.checkpoint}; it must be last, best or a step.")


@dataclass
class HarnessOptions:
    """The flags of eval.py that decide whether a harness can run."""

    sampler: SamplerName = "auto"
    harness: tyro.conf.OmitArgPrefixes[HarnessConfig] = field(default_factory=HarnessConfig)


def split_arguments(flag: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise UsageError(f"{flag} is {value!r}, which cannot be split into arguments: {error}.") from None


def make_runner(options: TableConfig, output_directory: Path) -> TableRunner:
    training_flags = split_arguments("--flags", options.flags)
    check_training_flags(training_flags)
    if options.sweep and options.scale:  # the rows of a named table have this preset already
        training_flags = ["--config", options.scale, *training_flags]
    return TableRunner(
        output_directory=output_directory,
        seed_count=options.seeds,
        episode_count=options.episodes,
        training_flags=training_flags,
        harness_flags={
            "balrog": split_arguments("--balrog", options.balrog),
            "lmms_eval": split_arguments("--lmms-eval", options.lmms_eval),
        },
        job_count=options.jobs,
        checkpoint=options.checkpoint,
    )


def check_harnesses(table: TableSpec, runner: TableRunner) -> None:
    """Raise `UsageError` for a harness that could only fail after the training."""
    from vldac_lib.harnesses.runner import check_harness

    harnesses = []
    for row in table.rows:
        if row.harness and runner.harness_flags[row.harness]:
            flags = [*runner.harness_flags[row.harness], *row.eval_flags.split()]
            eval_options, _ = tyro.cli(HarnessOptions, args=flags, return_unknown_args=True)
            if eval_options.harness not in harnesses:
                check_harness(eval_options.harness, eval_options.sampler)
                harnesses.append(eval_options.harness)
    if not harnesses:
        raise UsageError("this table needs --balrog, --lmms-eval or both, for its rows; --help has their form.")


def collect_results(options: TableConfig) -> tuple[TableResult, Path]:
    """Train and evaluate as needed, and return the table with the stem of its files."""
    if options.mode == "run directories":
        directories = [Path(target) for target in options.targets]
        result = tabulate_directories(
            directories, options.script, options.episodes, options.checkpoint, options.out / "logs", options.jobs
        )
        return result, options.out / "comparison"

    if options.mode == "--sweep":
        runner = make_runner(options, options.out / "grid")
        table = define_grid_table(options.sweep, options.grid, runner.training_flags)
        return runner.run_table(table), runner.output_directory / "comparison"

    (name,) = options.targets
    scale: Scale = options.scale or ("cpu" if detect_machine_preset() == "cpu" else "paper")
    runner = make_runner(options, options.out / scale)
    full_table = define_table(name, scale, runner.training_flags)
    table = select_rows(full_table, options.rows)
    check_row_labels(table, full_table, runner.training_flags)
    if table.uses_harnesses:
        check_harnesses(table, runner)
    result = runner.run_table(replace(table, title=f"{table.title}, at {scale} scale"))
    return result, runner.output_directory / (f"{name}-rows" if options.rows else name)


def print_table(options: TableConfig) -> None:
    """Write the table's files and print it. Then raise `RunError` if a row failed."""
    result, path_stem = collect_results(options)
    if options.flags:
        result = replace(result, notes=(f"Trained with {options.flags}.", *result.notes))
    if options.checkpoint != "last":
        result = replace(result, notes=(f"Checkpoint: {options.checkpoint}.", *result.notes))

    from vldac_lib.reporting.table_output import write_table  # matplotlib is slow to import

    texts, paths = write_table(result, path_stem, has_figure_per_env=options.mode == "a named table")
    print(f"Wrote {', '.join(map(str, paths))}.", file=sys.stderr)
    print(texts[options.format], end="")
    if log_paths := {str(seed_result.log_path) for seed_result in result.get_seed_results() if seed_result.failure}:
        raise RunError(f"the table has failed rows; see {', '.join(sorted(log_paths))}.")


def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(TableConfig, args=argv)
    options.validate()
    try:
        print_table(options)
    except OSError as error:
        raise RunError(f"cannot write in --out {options.out} ({error}).") from None


if __name__ == "__main__":
    run_command(main)
