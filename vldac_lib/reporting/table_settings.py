"""The settings that a row's command resolves to, and the checks that keep its label true."""

import contextlib
import functools
import importlib
import io
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vldac_lib import scripts
from vldac_lib.cli import HELP_FLAGS, parse_config
from vldac_lib.config import BaseConfig
from vldac_lib.errors import UsageError
from vldac_lib.presets import MACHINE_PRESETS, REQUIRED_MACHINE_PRESETS, split_preset_names
from vldac_lib.reporting.grouping import LOCATION_SETTINGS
from vldac_lib.reporting.table_specs import TableSpec, TrainingSpec
from vldac_lib.run_directory import get_saved_settings, load_run_config, read_provenance, read_script_record
from vldac_lib.settings import get_flag, get_resumable_settings
from vldac_lib.task_data import check_task_data

Settings = dict[str, Any]

RESERVED_SETTINGS = ("seed", "out", "resume", "auto_resume")  # tables.py sets them for each run
METHOD_SETTINGS = ("method", "stop_gradient", "format", "estimator")
DISABLING_VALUES = {"kl_coef": 0, "warmup_updates": 0, "judge": "none"}  # methods differ in whether they have these
FORMAT1_LR_DECAY_UPDATES = (36, 100)  # the former defaults, of the `cpu` preset and of the others


def list_flag_names(flags: Sequence[str]) -> list[str]:
    """Return the name of each setting that `flags` set."""
    names = []
    for flag in flags:
        if flag.startswith("--"):
            names.append(flag[2:].partition("=")[0].replace("-", "_").removeprefix("no_"))
    return names


def check_training_flags(training_flags: Sequence[str]) -> None:
    for name in list_flag_names(training_flags):
        if name in RESERVED_SETTINGS:
            raise UsageError(f"--flags has {get_flag(name)}, which tables.py sets for each run; leave it out.")
    if set(HELP_FLAGS) & set(training_flags):
        raise UsageError("--flags asks for --help; run the training script with it instead.")


def build_command(training: TrainingSpec, training_flags: Sequence[str]) -> list[str]:
    """Return the script's name and flags. Presets in `training_flags` apply after those of `training`."""
    arguments = iter([*shlex.split(training.command), *training_flags])
    command = []
    preset_names: list[str] = []
    for argument in arguments:
        flag, separator, value = argument.partition("=")
        if flag != "--config":
            command.append(argument)
            continue
        new_names = split_preset_names(value if separator else next(arguments, ""))
        if not new_names:
            raise UsageError("--config in --flags has no value; name a preset or a YAML file.")
        if any(name in MACHINE_PRESETS or name in REQUIRED_MACHINE_PRESETS for name in new_names):
            preset_names = [name for name in preset_names if name not in MACHINE_PRESETS]  # a run has only one
        preset_names += new_names
    if preset_names:
        command += ["--config", ",".join(preset_names)]
    return command


def get_script_path(training: TrainingSpec) -> Path:
    return training.script_path or scripts.get_command_path(_get_built_in_name(training))


def _get_built_in_name(training: TrainingSpec) -> str:
    return Path(shlex.split(training.command)[0]).stem


def load_config_class(training: TrainingSpec) -> type[BaseConfig]:
    """Return the script's `Config`. This executes a script that the user named."""
    if training.script_path is None:
        return importlib.import_module(f"vldac_lib.commands.{_get_built_in_name(training)}").Config
    return _import_config_class(training.script_path, scripts.compute_digest(training.script_path))


@functools.cache
def _import_config_class(script_path: Path, digest: str) -> type[BaseConfig]:
    """`digest` is only a cache key."""
    try:
        module = scripts.import_script(script_path)
    except Exception as error:
        raise UsageError(f"--sweep {script_path} cannot be imported: {error!r}") from None
    config_class = getattr(module, "Config", None)
    if not (isinstance(config_class, type) and issubclass(config_class, BaseConfig)):
        raise UsageError(f"--sweep {script_path} must define `Config` at its top level, as vldac.py does.")
    return config_class


def resolve_training(training: TrainingSpec, training_flags: Sequence[str]) -> Settings:
    """Return the settings that `training` would save now, except for its seed and the run that it starts from."""
    command = build_command(training, training_flags)
    config_class = load_config_class(training)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            config = parse_config(config_class, command[1:])
    except SystemExit:  # the parser has printed the reason
        raise UsageError(f"{command[0]} does not accept the flags {shlex.join(command[1:])}.") from None
    return get_saved_settings(config)


def check_row_labels(table: TableSpec, full_table: TableSpec, training_flags: Sequence[str]) -> None:
    """Refuse `training_flags` if they override what distinguishes a row of `table` within `full_table`."""
    if not training_flags:
        return
    trainings = dict.fromkeys(row.training for row in full_table.rows)
    default_settings = {training: resolve_training(training, ()) for training in trainings}
    distinguishing_names = ["env"]
    for name in (*METHOD_SETTINGS, *DISABLING_VALUES):
        if len({_get_method_trait(settings, name) for settings in default_settings.values()}) > 1:
            distinguishing_names.append(name)

    for row in table.rows:
        actual = resolve_training(row.training, training_flags)
        expected = default_settings[row.training] | dict(row.labelled_settings)
        for name in (*distinguishing_names, *dict(row.labelled_settings)):
            if _get_method_trait(actual, name) != _get_method_trait(expected, name):
                raise UsageError(
                    f"--flags changes {get_flag(name)} from {expected[name]} to {actual[name]} in the row "
                    f"{'/'.join(row.labels)}, whose label would then be false. Leave that setting out, select other "
                    "rows with --rows, or vary it with --sweep."
                )


def _get_method_trait(settings: Settings, name: str) -> Any:
    """Return the value of a setting, or only whether it is enabled if it is in DISABLING_VALUES."""
    if name in DISABLING_VALUES:
        return settings.get(name) != DISABLING_VALUES[name]
    return settings.get(name)


def is_fork(training: TrainingSpec) -> bool:
    released_digest = scripts.read_released_digests()[load_config_class(training).base_script]
    return scripts.compute_digest(get_script_path(training)) != released_digest


def check_run_script(run_directory: Path, training: TrainingSpec) -> None:
    record = read_script_record(run_directory)
    if training.script_path and is_fork(training):
        is_same_script = record.digest == scripts.compute_digest(training.script_path)
        description = str(training.script_path)
    else:
        base_script = load_config_class(training).base_script
        is_same_script = not record.is_fork and record.base == base_script
        description = f"built-in {base_script}.py"
    if not is_same_script:
        raise UsageError(
            f"{run_directory} is a run of {record.label}, not of the {description} that its row names. "
            "Move it, or name another --out."
        )


def check_run_settings(
    run_directory: Path, config_class: type[BaseConfig], expected: Mapping[str, Any], is_format1_table: bool
) -> None:
    """Refuse a run that was not trained with the settings `expected` throughout.

    Args:
        is_format1_table: An earlier tables.py started the run, so it may have a former default schedule.
    """
    saved_config = load_run_config(config_class, run_directory)
    actual = get_saved_settings(saved_config)
    ignored_names = set(get_resumable_settings(config_class)) - {"total_steps"}
    if actual.get("lr_decay_updates") is not None:
        ignored_names.add("min_lr_decay_steps")  # it has no effect
    for name in LOCATION_SETTINGS:  # None and "" both name no data, and a run of format 1 recorded none
        if not actual.get(name) and (is_format1_table or not expected.get(name)):
            ignored_names.add(name)
    has_former_schedule = is_format1_table and actual.get("lr_decay_updates") in FORMAT1_LR_DECAY_UPDATES
    if has_former_schedule and expected.get("lr_decay_updates") is None:
        ignored_names.add("lr_decay_updates")
    if (
        actual.get("init")
        and expected.get("init")
        and Path(actual["init"]).resolve() == Path(expected["init"]).resolve()
    ):
        ignored_names.add("init")

    remedy = "Move it, or name another --out."
    for name, value in expected.items():
        if name not in ignored_names and actual[name] != value:
            raise UsageError(
                f"{run_directory} was trained with {get_flag(name)} {actual[name]!r}, but its row now resolves to "
                f"{value!r}. {remedy}"
            )
    if changes := describe_changes(read_provenance(run_directory)):
        raise UsageError(f"{run_directory} was resumed with other settings than its row's ({changes}). {remedy}")
    check_task_data(run_directory, saved_config)


def describe_changes(provenance: Mapping[str, Any]) -> str:
    """Return the changes that --resume made to a run's settings during training, except for moved files."""
    descriptions = []
    for change in provenance.get("changes") or ():
        if change["step"] and change["setting"] not in LOCATION_SETTINGS:
            descriptions.append(f"{change['setting']} {change['from']} to {change['to']} at step {change['step']}")
    return ", ".join(descriptions)
