"""A table's results as files: the table in three formats, figures, and a report."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from vldac_lib.files import write_atomically
from vldac_lib.reporting.charts import SUCCESS_PANELS, Panel, plot_curves
from vldac_lib.reporting.comparisons import COMPARISON_HEADER, format_comparison_rows
from vldac_lib.reporting.formatting import format_table
from vldac_lib.reporting.grouping import RunGroups, group_runs
from vldac_lib.reporting.html_report import write_report
from vldac_lib.reporting.records import RunRecord, read_run
from vldac_lib.reporting.seed_scores import estimate_success
from vldac_lib.reporting.table_captions import format_caption
from vldac_lib.reporting.table_labels import FIXED_COLUMNS
from vldac_lib.reporting.table_specs import RowSpec, SeedResult, TableResult

EPISODE_COLUMNS = ["Steps", "Episodes", "Success", "95% interval", "By seed", "Return"]
HARNESS_COLUMNS = ["Seed", *COMPARISON_HEADER]
FILE_SUFFIXES = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
HELD_OUT_METRIC = "eval/success_rate"
HELD_OUT_PANELS = (Panel(HELD_OUT_METRIC, "steps"), Panel(HELD_OUT_METRIC, "minutes"))


def write_table(table: TableResult, path_stem: Path, has_figure_per_env: bool) -> tuple[dict[str, str], list[Path]]:
    """Write STEM.md, STEM.tex, STEM.csv, STEM.html and figures. Return the table's text by format, and all paths.

    Args:
        has_figure_per_env: Write training curves as STEM-ENV.png, instead of one line per row in STEM.png.
    """
    run_directories = [result.run_directory for result in table.get_seed_results() if not result.failure]
    runs_by_directory = {directory: read_run(directory) for directory in dict.fromkeys(run_directories)}
    runs = list(runs_by_directory.values())

    texts = format_table(format_caption(table, runs), _format_header(table), _format_rows(table))
    paths = []
    for format_name, text in texts.items():
        paths.append(path_stem.with_suffix(FILE_SUFFIXES[format_name]))
        with write_atomically(paths[-1]) as temporary_path:
            temporary_path.write_text(text, "utf-8", errors="replace")
    if not runs:
        return texts, paths

    if has_figure_per_env:
        paths += _write_env_figures(runs, path_stem)
    else:
        paths.append(path_stem.with_suffix(".png"))
        _write_figure(_group_runs_by_row(table, runs_by_directory), _select_panels(runs), paths[-1])
    paths.append(path_stem.with_suffix(".html"))
    write_report(list(runs_by_directory), paths[-1])
    return texts, paths


def _format_header(table: TableResult) -> list[str]:
    header = list(table.label_columns)
    header += HARNESS_COLUMNS if table.uses_harnesses else EPISODE_COLUMNS
    if table.paper_source:
        header.append("Paper")
    return header


def _format_rows(table: TableResult) -> list[list[str]]:
    rows = []
    for labels, seed_results, spec in table.rows:
        paper_cells = [spec.paper_result] if spec and table.paper_source else []
        if spec and spec.harness:
            for cells in _format_harness_cells(seed_results, spec):
                rows.append([*labels, *cells, *paper_cells])
        else:
            rows.append([*labels, *_format_episode_cells(seed_results), *paper_cells])
    return rows


def _format_episode_cells(seed_results: Sequence[SeedResult]) -> list[str]:
    """Return the cells under EPISODE_COLUMNS. A row with a failed seed has no mean, which would be biased."""
    seed_cells = ["failed" if result.failure else f"{result.score['success_rate']:.2f}" for result in seed_results]
    if log_paths := [str(result.log_path) for result in seed_results if result.failure]:
        return ["", "", "failed", f"see {log_paths[0]}", " ".join(seed_cells), ""]

    scores = [result.score for result in seed_results]
    mean_step = fmean(score["step"] or 0 for score in scores)
    mean_return = fmean(score["mean_return"] for score in scores)
    return [
        f"{mean_step:.0f}",
        str(scores[0]["episodes"]),
        *estimate_success(scores).format_cells(),
        " ".join(seed_cells),
        f"{mean_return:.2f}",
    ]


def _format_harness_cells(seed_results: Sequence[SeedResult], spec: RowSpec) -> list[list[str]]:
    """Return the cells under HARNESS_COLUMNS for each seed and each metric that `spec` selects."""
    empty_cells = [""] * (len(COMPARISON_HEADER) - 1)
    rows = []
    for result in seed_results:
        if result.failure:
            rows.append([str(result.seed), f"failed: see {result.log_path}", *empty_cells])
            continue
        for metric_name, *cells in format_comparison_rows(result.score, spec.as_percentage):
            if spec.metric_filter in metric_name:
                rows.append([str(result.seed), metric_name, *cells])
    return rows or [["", "not run", *empty_cells]]


def _group_runs_by_row(table: TableResult, runs_by_directory: dict[Path, RunRecord]) -> RunGroups:
    groups = {}
    setting_names = table.label_columns[len(FIXED_COLUMNS) :]
    for row in table.rows:
        method_label, env, *values = row.labels
        settings = [f"{name}={value}" for name, value in zip(setting_names, values, strict=True) if value]
        runs = [runs_by_directory[result.run_directory] for result in row.seed_results if not result.failure]
        if runs:
            groups[" ".join([f"{method_label} on {env}", *settings])] = runs
    return groups


def _select_panels(runs: Sequence[RunRecord]) -> Sequence[Panel]:
    """Held-out curves need every run to have one, or else a row would be missing from the figure."""
    for run in runs:
        if not any(HELD_OUT_METRIC in line for line in run.metrics):
            return SUCCESS_PANELS
    return HELD_OUT_PANELS


def _write_env_figures(runs: Sequence[RunRecord], path_stem: Path) -> list[Path]:
    runs_by_env = defaultdict(list)
    for run in runs:
        runs_by_env[run.settings["env"]].append(run)
    paths = []
    for env, env_runs in runs_by_env.items():
        env_slug = re.sub(r"[^a-z0-9]+", "-", env.lower())
        paths.append(Path(f"{path_stem}-{env_slug}.png"))
        _write_figure(group_runs(env_runs), SUCCESS_PANELS, paths[-1])
    return paths


def _write_figure(groups: RunGroups, panels: Sequence[Panel], path: Path) -> None:
    figure = plot_curves(groups, panels)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
