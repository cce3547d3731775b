"""The label columns of a table of arbitrary runs: the method, the environment, and the settings that differ."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from vldac_lib.reporting.grouping import LOCATION_SETTINGS
from vldac_lib.settings_file import PROVENANCE_KEY

FIXED_COLUMNS = ("Method", "Environment")
# miniworld_task and small_worlds only select the values of other settings.
UNLABELLED_SETTINGS = ("seed", "env", "miniworld_task", "small_worlds", PROVENANCE_KEY)


class Experiment(NamedTuple):
    """What the seeds of one row have in common."""

    method_label: str
    env: str
    settings: dict[str, str]  # as cells


def describe_experiment(method_label: str, settings: Mapping[str, Any], resumable_names: Collection[str]) -> Experiment:
    cells = {}
    for name, value in settings.items():
        is_ignored = name in UNLABELLED_SETTINGS or (name in resumable_names and name != "total_steps")
        if is_ignored:
            continue
        cells[name] = "" if name in LOCATION_SETTINGS and not value else format_setting(value)
    if cells.get("method") == method_label:
        del cells["method"]
    if "init" in cells:  # each seed may start from the same seed of an earlier run
        cells["init"] = re.sub(r"seed\d+", "seedN", cells["init"])
    return Experiment(method_label, str(settings["env"]), cells)


def format_setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(format_setting, value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)


def label_experiments(
    experiments: Sequence[Experiment], required_names: Sequence[str] = ()
) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Return the label columns, and each experiment's labels. A setting that a method lacks has an empty cell.

    Args:
        required_names: Settings that get a column even if they do not differ.
    """
    names = list(required_names)
    all_names = dict.fromkeys(name for experiment in experiments for name in experiment.settings)
    for name in all_names:
        if name not in names and _is_distinguishing(name, experiments):
            names.append(name)
    labels = []
    for experiment in experiments:
        cells = [experiment.settings.get(name, "") for name in names]
        labels.append((experiment.method_label, experiment.env, *cells))
    return (*FIXED_COLUMNS, *names), labels


def _is_distinguishing(name: str, experiments: Sequence[Experiment]) -> bool:
    """A setting that only some methods have is shown if it differs among their experiments."""
    methods = {experiment.method_label for experiment in experiments if name in experiment.settings}
    values = {experiment.settings.get(name) for experiment in experiments if experiment.method_label in methods}
    return len(values) > 1
