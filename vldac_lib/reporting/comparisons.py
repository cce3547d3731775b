"""A harness's paired comparison of a base model and its tuned version (comparison.json), as a title and rows."""

from typing import Any

COMPARISON_HEADER = ["Metric", "Base", "Tuned", "Difference", "95% interval", "Pairs"]


def format_comparison_title(result: dict[str, Any]) -> str:
    settings = result["settings"]
    if result["blind"]:
        input_description = "black images"
    elif settings["images"] or settings["lmms_eval"]:
        input_description = "images"
    else:
        input_description = "text only"
    task_description = settings["lmms_eval"] or f"{settings['agent']} agent"
    conditions = [result["harness"], task_description, input_description]
    if settings["harness_args"]:
        conditions.append(settings["harness_args"])
    return f"{result['model']} before and after {result['step']} steps: {', '.join(conditions)}"


def format_comparison_rows(result: dict[str, Any], as_percentage: bool = False) -> list[list[str]]:
    """Return one row per metric of `result`, with the columns of COMPARISON_HEADER.

    Args:
        as_percentage: The metrics are fractions, to be shown as percentages.
    """
    factor = 100 if as_percentage else 1
    rows = []
    for name, metric in result["metrics"].items():
        interval = "none"
        if metric["ci95"]:
            low, high = metric["ci95"]
            interval = f"{factor * low:+.3g} to {factor * high:+.3g}"
        row = [
            f"{name} (%)" if as_percentage else name,
            f"{factor * metric['base']:.4g}",
            f"{factor * metric['tuned']:.4g}",
            f"{factor * metric['difference']:+.3g}",
            interval,
            str(metric["pairs"]),
        ]
        rows.append(row)
    return rows
