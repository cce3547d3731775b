"""One self-contained HTML page for some runs: their scripts, settings, scores, curves and episodes."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from vldac_lib.errors import UsageError
from vldac_lib.files import write_atomically
from vldac_lib.reporting.charts import SUCCESS_PANELS, Panel, plot_curves
from vldac_lib.reporting.comparisons import COMPARISON_HEADER, format_comparison_rows, format_comparison_title
from vldac_lib.reporting.curves import compute_curve, explain_missing_outcomes, is_plottable
from vldac_lib.reporting.episode_viewer import encode_data_url, load_viewer_episodes
from vldac_lib.reporting.grouping import RunGroups, group_runs
from vldac_lib.reporting.records import RunRecord, read_json, read_run
from vldac_lib.reporting.seed_scores import SCORE_HEADER, format_score_rows
from vldac_lib.scripts import ScriptRecord

TEMPLATE_PATH = Path(__file__).with_name("template.html")
CHANGE_HEADER = ["Run", "Step", "Setting", "From", "To"]
HELD_OUT_PANELS = (Panel("eval/success_rate"), Panel("eval/episode_return"))
OUTCOME_PANELS = (*SUCCESS_PANELS, Panel("return", "steps"), Panel("return", "minutes"))
# Each is shown only if some run logs it. Fitting a world model takes no environment steps, so its axis is time.
DIAGNOSTIC_PANELS = (
    Panel("entropy"),
    Panel("kl"),
    Panel("update_kl"),
    Panel("policy_loss"),
    Panel("clip_fraction"),
    Panel("grad_norm"),
    Panel("value_loss"),
    Panel("explained_variance"),
    Panel("lr"),
    Panel("invalid_rate"),
    Panel("steps_per_second"),
    Panel("perception_score"),
    Panel("prediction_score"),
    Panel("judge_failures"),
    Panel("open_loop_error/1", "minutes"),
    Panel("no_change_error/1", "minutes"),
    Panel("effective_rank", "minutes"),
    Panel("reward_accuracy", "minutes"),
    Panel("termination_accuracy", "minutes"),
    Panel("accepted", "minutes"),
    Panel("imagined_return", "minutes"),
    Panel("real_return", "minutes"),
)
# The other metrics of the built-in scripts. A metric that is listed nowhere is a fork's own, and gets a panel.
UNPLOTTED_METRICS = (
    *("step", "update", "seconds", "cohort_step", "success_rate", "episode_return", "eval/episodes", "eval/seconds"),
    *("prompt_tokens", "reply_tokens", "logprob_gap", "mean_logprob_gap", "frames_encoded", "gflops_per_second"),
    *("restarts", "overlong_prompts", "format_bonus", "perception_bonus", "prediction_bonus", "action_ranking"),
    *("dynamics_loss", "grounding_loss", "outcome_loss", "sigreg_loss", "variance_loss"),
)
UNPLOTTED_METRIC_PREFIXES = (
    *("seconds/", "success_rate/", "episode_return/", "eval/success_rate/", "eval/episode_return/"),
    *("open_loop_error/", "no_change_error/"),
)
MAX_CUSTOM_PANELS = 12


def write_report(run_directories: Sequence[Path], path: Path) -> None:
    """Write the report of `run_directories` to `path`. Raise `UsageError` if a file cannot be read or written."""
    try:
        runs = [read_run(run_directory) for run_directory in dict.fromkeys(run_directories)]
        page = render_report(runs)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot make the report {path} ({error}).") from None


def render_report(runs: Sequence[RunRecord]) -> str:
    groups = group_runs(runs)
    distinct_runs = list(itertools.chain.from_iterable(groups.values()))
    episodes = []
    for run in distinct_runs:
        episodes += load_viewer_episodes(run.directory)
    comparisons = []
    for run in runs:
        comparisons += _load_comparisons(run.directory)

    metric_names = _list_numeric_metrics(distinct_runs)
    diagnostic_panels = [panel for panel in DIAGNOSTIC_PANELS if panel.name in metric_names]
    custom_names = [name for name in metric_names if _is_custom_metric(name)]
    custom_panels = [Panel(name, is_custom_metric=True) for name in custom_names[:MAX_CUSTOM_PANELS]]
    runs_without_outcomes = [run for run in distinct_runs if not len(compute_curve(run, "success").values)]
    outcome_panels = OUTCOME_PANELS if len(runs_without_outcomes) < len(distinct_runs) else ()

    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    return template.render(
        groups=groups,
        describe_script=describe_script,
        score_header=SCORE_HEADER,
        score_rows=format_score_rows(groups),
        comparison_header=COMPARISON_HEADER,
        comparisons=comparisons,
        change_header=CHANGE_HEADER,
        change_rows=_format_change_rows(distinct_runs),
        held_out_chart=_encode_chart(groups, _select_held_out_panels(metric_names), column_count=2),
        outcome_chart=_encode_chart(groups, outcome_panels, column_count=2),
        missing_outcomes={run.directory: explain_missing_outcomes(run) for run in runs_without_outcomes},
        diagnostic_chart=_encode_chart(groups, diagnostic_panels, column_count=3),
        custom_chart=_encode_chart(groups, custom_panels, column_count=3),
        max_custom_panels=MAX_CUSTOM_PANELS,
        omitted_metrics=custom_names[MAX_CUSTOM_PANELS:],
        episodes=episodes,
    )


def describe_script(script: ScriptRecord) -> str:
    if not script.is_fork:
        return f"{script.base}.py"
    if script.digest is None:
        return f"an unrecorded fork of {script.base}.py"
    return f"{script.name}.py, a fork of {script.base}.py with the digest {script.digest}"


def _load_comparisons(run_directory: Path) -> list[dict[str, Any]]:
    comparisons = []
    for path in sorted(run_directory.glob("benchmarks/*/comparison.json")):
        result = read_json(path)
        title = format_comparison_title(result)
        comparisons.append({"directory": path.parent, "title": title, "rows": format_comparison_rows(result)})
    return comparisons


def _format_change_rows(runs: Sequence[RunRecord]) -> list[list[Any]]:
    rows = []
    for run in runs:
        for change in run.changes:
            rows.append([run.directory, f"{change['step']:,}", change["setting"], change["from"], change["to"]])
    return rows


def _list_numeric_metrics(runs: Sequence[RunRecord]) -> list[str]:
    """Return the names under which some run logged a number, in the order of their first values."""
    names: dict[str, None] = {}
    for run in runs:
        for line in run.metrics:
            for name, value in line.items():
                if name not in names and is_plottable(value):
                    names[name] = None
    return list(names)


def _is_custom_metric(name: str) -> bool:
    has_panel = any(panel.name == name for panel in (*HELD_OUT_PANELS, *DIAGNOSTIC_PANELS))
    return not (has_panel or name in UNPLOTTED_METRICS or name.startswith(UNPLOTTED_METRIC_PREFIXES))


def _select_held_out_panels(metric_names: Sequence[str]) -> list[Panel]:
    """A mixture also has a success panel for each environment."""
    panels = [panel for panel in HELD_OUT_PANELS if panel.name in metric_names]
    return panels + [Panel(name) for name in metric_names if name.startswith("eval/success_rate/")]


def _encode_chart(groups: RunGroups, panels: Sequence[Panel], column_count: int) -> str | None:
    """Return the data URL of an SVG chart, or None if there are no `panels`."""
    if not panels:
        return None
    figure = plot_curves(groups, panels, column_count)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text elements are smaller than glyph outlines
        figure.savefig(buffer, format="svg")
    return encode_data_url("image/svg+xml", buffer.getvalue())
