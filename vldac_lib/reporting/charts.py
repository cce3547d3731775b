"""Training curves as matplotlib figures. A line is the mean over a group's seeds, and its band is their range."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from vldac_lib.reporting.curves import (
    EPISODE_OUTCOMES,
    MAX_POINTS,
    Curve,
    compute_curve,
    compute_metric_curve,
    explain_missing_outcomes,
)
from vldac_lib.reporting.grouping import RunGroups
from vldac_lib.reporting.records import RunRecord

X_LABELS = {"steps": "environment steps", "minutes": "minutes"}
Y_LABELS = {  # any other metric is labelled with its key
    "success": "training success",
    "return": "training return",
    "eval/success_rate": "held-out success",
    "eval/episode_return": "held-out return",
}
COLOR_COUNT = 10  # in matplotlib's default cycle
LINE_STYLES = ("-", "--", ":")
MAX_MARKED_POINTS = 20  # a training curve with more has no markers
MARKER_SIZE = 4
AXIS_LABEL_WIDTH = 28  # in characters
LEGEND_LABEL_WIDTH = 110
MAX_AXIS_LABEL_LINES = 3


class Panel(NamedTuple):
    name: str  # of an episode outcome or a metric
    x_axis: Literal["steps", "minutes"] = "steps"
    is_custom_metric: bool = False  # a fork's metric may have the name of an episode outcome

    @property
    def is_outcome(self) -> bool:
        return self.name in EPISODE_OUTCOMES and not self.is_custom_metric


SUCCESS_PANELS = (Panel("success", "steps"), Panel("success", "minutes"))


def plot_curves(groups: RunGroups, panels: Sequence[Panel], column_count: int = 2) -> Figure:
    """Return a grid of `panels`, each with one line per group, under one legend. An empty panel states why."""
    labels = [_format_legend_label(label, len(runs)) for label, runs in groups.items()]
    legend_line_count = sum(len(label.splitlines()) for label in labels)
    row_count = math.ceil(len(panels) / column_count)
    height_inches = 2.9 * row_count + 0.25 * legend_line_count
    figure = Figure((11, height_inches), layout="constrained")
    styles = [_get_line_style(group_index) for group_index in range(len(groups))]

    for panel_number, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for runs, style in zip(groups.values(), styles, strict=True):
            _plot_group(axes, runs, panel, style)
        _format_axes(axes, panel)
        if not axes.has_data():
            _explain_empty_panel(axes, groups, panel)

    handles = [Line2D([], [], **style) for style in styles]
    legend = figure.legend(handles, labels, loc="outside upper left", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _get_line_style(group_index: int) -> dict[str, Any]:
    cycle_index, color_index = divmod(group_index, COLOR_COUNT)
    return {"color": f"C{color_index}", "linestyle": LINE_STYLES[cycle_index % len(LINE_STYLES)]}


def _wrap_label(label: str, width: int, max_lines: int | None = None) -> str:
    """Control characters are replaced, because they would make an SVG invalid."""
    printable_label = "".join(character if character.isprintable() else "?" for character in label)
    return textwrap.fill(printable_label, width, max_lines=max_lines, placeholder="...")


def _format_legend_label(group_label: str, seed_count: int) -> str:
    noun = "seed" if seed_count == 1 else "seeds"
    return _wrap_label(f"{group_label} ({seed_count} {noun})", LEGEND_LABEL_WIDTH)


def _format_axes(axes: Axes, panel: Panel) -> None:
    y_label = panel.name if panel.is_custom_metric else Y_LABELS.get(panel.name, panel.name)
    axes.set_ylabel(_wrap_label(y_label, AXIS_LABEL_WIDTH, MAX_AXIS_LABEL_LINES), parse_math=False)
    axes.set_xlabel(X_LABELS[panel.x_axis])
    x_end = axes.dataLim.x1 if axes.has_data() else 0
    axes.set_xlim(-0.02 * x_end, 1.03 * x_end or 1)  # the margins keep markers whole
    if panel.x_axis == "steps":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if panel.name.startswith("eval/success_rate") or (panel.is_outcome and panel.name == "success"):
        axes.set_ylim(-0.03, 1.03)
    axes.spines[["top", "right"]].set_visible(False)


def _explain_empty_panel(axes: Axes, groups: RunGroups, panel: Panel) -> None:
    explanation = "No run has logged this metric."
    if panel.is_outcome and groups:
        first_runs = next(iter(groups.values()))
        explanation = explain_missing_outcomes(first_runs[0])
    axes.text(0.5, 0.5, textwrap.fill(explanation, 40), transform=axes.transAxes, ha="center", va="center")
    axes.set(xticks=[], yticks=[])


def _compute_panel_curve(run: RunRecord, panel: Panel) -> Curve:
    if panel.is_outcome:
        return compute_curve(run, panel.name)
    return compute_metric_curve(run, panel.name)


def _plot_group(axes: Axes, runs: Sequence[RunRecord], panel: Panel, style: dict[str, Any]) -> None:
    """Plot the mean and the range of `runs`, over the interval that all of their curves cover.

    A marker is never interpolated: if the seeds have different x values, each seed's points are marked instead.
    """
    series = []
    for run in runs:
        curve = _compute_panel_curve(run, panel)
        if len(curve.values):
            series.append((curve.minutes if panel.x_axis == "minutes" else curve.steps, curve.values))
    if not series:
        return
    if panel.is_outcome:  # the axis spans the run, which shows where the complete cohorts end
        last_line = max((run.metrics[-1] for run in runs if run.metrics), key=lambda line: line["step"])
        run_end = last_line["seconds"] / 60 if panel.x_axis == "minutes" else last_line["step"]
        axes.update_datalim([(run_end, 0)], updatey=False)
    has_markers = panel.name.startswith("eval/") or min(len(x) for x, _ in series) <= MAX_MARKED_POINTS

    shared_x = series[0][0]
    if all(np.array_equal(x, shared_x) for x, _ in series):
        _plot_mean(axes, shared_x, np.array([y for _, y in series]), style, marker="o" if has_markers else "")
        return

    x_start = max(x[0] for x, _ in series)
    x_end = min(x[-1] for x, _ in series)
    if x_start < x_end:
        shared_x = np.linspace(x_start, x_end, MAX_POINTS)
        _plot_mean(axes, shared_x, np.array([np.interp(shared_x, x, y) for x, y in series]), style, marker="")
    if has_markers or x_start >= x_end:
        for x, y in series:
            axes.scatter(x, y, MARKER_SIZE**2, color=style["color"], alpha=0.7, linewidths=0)


def _plot_mean(axes: Axes, x: np.ndarray, values: np.ndarray, style: dict[str, Any], marker: str) -> None:
    """`values` is [seeds, points]."""
    axes.plot(x, values.mean(axis=0), marker=marker, markersize=MARKER_SIZE, **style)
    minima = values.min(axis=0)
    maxima = values.max(axis=0)
    if len(x) == 1:
        axes.vlines(x, minima, maxima, color=style["color"], alpha=0.3, linewidth=MARKER_SIZE)
    else:
        axes.fill_between(x, minima, maxima, color=style["color"], alpha=0.18, linewidth=0)
