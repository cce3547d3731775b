"""The table of `--sweep`: each script at each combination of the values in `--grid`."""

import hashlib
import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from vldac_lib import scripts
from vldac_lib.errors import UsageError
from vldac_lib.reporting import table_settings
from vldac_lib.reporting.table_labels import Experiment, describe_experiment, format_setting, label_experiments
from vldac_lib.reporting.table_specs import RowSpec, TableSpec, TrainingSpec
from vldac_lib.settings import get_flag, get_resumable_settings, get_setting_types
from vldac_lib.settings_file import BOOLEANS

MAX_NAME_LENGTH = 120  # of a row's directory


def define_grid_table(script_names: Sequence[str], axes: Sequence[str], training_flags: Sequence[str]) -> TableSpec:
    """Return one row per script and combination. An axis applies to the scripts that have its setting."""
    grid = _parse_grid(axes, training_flags)
    unused_names = set(grid)
    trainings = []
    experiments: list[Experiment] = []
    for script_name in script_names:
        script_path = _find_script(script_name)
        script = TrainingSpec("", shlex.quote(script_path.name), script_path=script_path)
        setting_types = get_setting_types(table_settings.load_config_class(script))
        names = [name for name in grid if name in setting_types]
        unused_names -= set(names)
        for values in itertools.product(*(grid[name] for name in names)):
            point = dict(zip(names, values, strict=True))
            command = [script_path.name]
            for name, value in point.items():
                command += _format_flags(name, value, setting_types[name])
            training = replace(script, command=shlex.join(command))
            experiment = _describe_training(training, point, training_flags)
            if experiment in experiments:
                raise UsageError(f"--sweep and --grid give the same run twice ({training.command}); keep one.")
            experiments.append(experiment)
            trainings.append(replace(training, name=_make_directory_name(experiment, names)))
    if unused_names:
        raise UsageError(f"--grid has {min(unused_names)}, which is no setting of {' or '.join(script_names)}.")

    columns, labels = label_experiments(experiments, [name for name in grid if name != "env"])
    rows = [RowSpec(row_labels, training) for row_labels, training in zip(labels, trainings, strict=True)]
    return TableSpec("Sweep", columns, rows)


def _parse_grid(axes: Sequence[str], training_flags: Sequence[str]) -> dict[str, list[str]]:
    grid = {}
    for axis in axes:
        name, _, joined_values = axis.partition("=")
        name = name.replace("-", "_")
        values = [value.strip() for value in joined_values.split(",")]
        if not name or not all(values):
            raise UsageError(f"--grid has {axis!r}; write each setting as NAME=VALUE,VALUE, such as lr=0.02,0.04.")
        if name in table_settings.RESERVED_SETTINGS:
            raise UsageError(f"--grid has {name}, which tables.py sets for each run; use --seeds and --out.")
        if name in grid:
            raise UsageError(f"--grid has {name} twice; list all its values in one argument.")
        if name != "config" and name in table_settings.list_flag_names(training_flags):
            raise UsageError(f"--flags has {get_flag(name)}, which would override --grid {axis}; keep one.")
        grid[name] = values
    return grid


def _find_script(script_name: str) -> Path:
    """A built-in script can be named from any working directory."""
    if Path(script_name).is_file():
        return Path(script_name).resolve()
    built_in_name = script_name.removesuffix(".py")
    if built_in_name not in scripts.TRAINING_SCRIPTS:
        raise UsageError(f"--sweep {script_name} is no file, and none of {', '.join(scripts.TRAINING_SCRIPTS)}.")
    return scripts.get_command_path(built_in_name)


def _format_flags(name: str, value: str, setting_type: object) -> list[str]:
    if setting_type is bool:
        if value.lower() not in BOOLEANS:
            raise UsageError(f"--grid has {name}={value}; it must be true or false.")
        return [get_flag(name if BOOLEANS[value.lower()] else f"no_{name}")]
    if Ellipsis in get_args(setting_type):
        return [get_flag(name), *value.split()]
    return [f"{get_flag(name)}={value}"]


def _describe_training(training: TrainingSpec, point: dict[str, str], training_flags: Sequence[str]) -> Experiment:
    """The labels are the resolved values, which each run is checked against."""
    settings = table_settings.resolve_training(training, training_flags)
    method_label = str(settings.get("method", "vldac"))
    if table_settings.is_fork(training):
        script_path = table_settings.get_script_path(training)
        method_label = f"{script_path.stem}@{scripts.compute_digest(script_path)[:6]}"
    resumable_names = get_resumable_settings(table_settings.load_config_class(training))
    experiment = describe_experiment(method_label, settings, resumable_names)
    for name, value in point.items():
        if name != "env":
            experiment.settings[name] = format_setting(settings.get(name, value))  # a run does not save `config`
    return experiment


def _make_directory_name(experiment: Experiment, grid_names: Sequence[str]) -> str:
    parts = [experiment.env, experiment.method_label]
    for name in sorted(set(grid_names) - {"env"}):
        parts.append(f"{name}={experiment.settings[name]}")
    name = "-".join(parts)
    safe_name = re.sub(r"[^\w.@=+-]", "_", name, flags=re.ASCII)[:MAX_NAME_LENGTH]
    if safe_name == name:
        return name
    return f"{safe_name}-{hashlib.blake2b(name.encode(), digest_size=3).hexdigest()}"
