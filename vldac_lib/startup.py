"""Starting a run. Every check that needs no model comes first, so that mistakes are reported before torch loads."""

from __future__ import annotations

import importlib.util
import shlex
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from vldac_lib import scripts
from vldac_lib.agent_loader import get_agent_loader, load_adapter_config
from vldac_lib.config import BaseConfig, to_builtin_value
from vldac_lib.distributed import ProcessGroup
from vldac_lib.errors import UsageError
from vldac_lib.presets import get_resumed_directory
from vldac_lib.prompts import PromptBuilder
from vldac_lib.resolve import ConfigT, resolve_config
from vldac_lib.run_directory import (
    METRICS_FILE,
    SCRIPT_FILE,
    STATE_FILE,
    check_env_modules,
    get_saved_settings,
    is_unused_directory,
    load_run_config,
    read_adapter_step,
    read_raw_settings,
    read_script_record,
)
from vldac_lib.runtime import Runtime
from vldac_lib.scripts import ScriptRecord
from vldac_lib.settings import get_adjustable_settings, get_flag, get_resumable_settings
from vldac_lib.settings_file import PROVENANCE_KEY, RUN_CONFIG_FILE
from vldac_lib.task_data import check_task_data

if TYPE_CHECKING:
    from vldac_lib.run import Run

ADAPTER_SETTINGS = ("model", "lora_rank", "lora_alpha", "lora_modules", "lora_layers")  # --init needs equal ones


def start_run(
    config: ConfigT, script_path: str | Path, make_prompt_builder: Callable[[ConfigT], PromptBuilder]
) -> Run[ConfigT]:
    """Resolve and check `config`, and lock its run directory.

    Args:
        script_path: The training script's `__file__`. The run records its identity, and keeps a copy.
        make_prompt_builder: The script's function of that name. Evaluation calls the same one.
    """
    process_group = ProcessGroup.join()
    config = process_group.broadcast_from_main(lambda: _resolve_run_config(config))
    prompt_builder = make_prompt_builder(config)
    script = _make_script_record(config, Path(script_path), prompt_builder)
    script = process_group.broadcast_from_main(lambda: _check_run(config, script, process_group.world_size))

    from vldac_lib.run import Run

    return Run(config, prompt_builder, script, scripts.read_source(Path(script_path)), Runtime(process_group))


def _resolve_run_config(config: ConfigT) -> ConfigT:
    return resolve_config(replace(config, resume=get_resumed_directory(vars(config))))


def _make_script_record(config: BaseConfig, script_path: Path, prompt_builder: PromptBuilder) -> ScriptRecord:
    digest = scripts.compute_digest(script_path)
    is_default_builder = prompt_builder == get_agent_loader(config.base_script).make_prompt_builder(config)
    return ScriptRecord(
        name=script_path.stem,
        base=config.base_script,
        digest=digest,
        is_fork=digest != scripts.read_released_digests()[config.base_script] or not is_default_builder,
        prompt_builder=None if is_default_builder else scripts.describe_prompt_builder(prompt_builder),
        resumable_settings=get_resumable_settings(type(config)),
    )


def _check_run(config: BaseConfig, script: ScriptRecord, world_size: int) -> ScriptRecord:
    """Raise `UsageError` unless the run can start, and return the script record that it will have."""
    for required_count, holders in ((world_size, "ranks"), (len(config.env_names), "environments in --env")):
        if config.num_envs < required_count:
            raise UsageError(
                f"--num-envs is {config.num_envs}, too few for {required_count} {holders} to have one each; raise it."
            )
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise UsageError("--wandb needs the wandb package: pip install wandb")
    if config.resume:
        script = _check_resuming_script(config, script)
        _check_resumed_settings(config)
        _check_checkpoint_exists(Path(config.resume))
        check_env_modules(config.resume, config.env_names)
        check_task_data(config.resume, config)
    else:
        _check_output_directory(config.out)
        _check_initial_adapter(config)
    return script


def _check_resuming_script(config: BaseConfig, script: ScriptRecord) -> ScriptRecord:
    saved_script = read_script_record(config.resume)
    known_names = {setting.name for setting in fields(config)} | config.get_inapplicable_settings() | {PROVENANCE_KEY}
    unknown_names = sorted(read_raw_settings(config.resume).keys() - known_names)

    is_same_kind = (saved_script.base, saved_script.is_fork) == (script.base, script.is_fork)
    if saved_script.digest is None:
        is_same_script = is_same_kind and not unknown_names
    else:  # a built-in script also resumes the runs of its earlier releases
        is_same_code = saved_script.digest == script.digest or (is_same_kind and not script.is_fork)
        is_same_script = is_same_code and saved_script.prompt_builder == script.prompt_builder
    if is_same_script:
        return replace(script, name=saved_script.name, is_fork=saved_script.is_fork) if saved_script.digest else script

    problem = f"{config.resume} is a run of {saved_script.label}, and this script is {script.label}"
    if unknown_names:
        problem += f", which lacks the setting `{unknown_names[0]}`"
    elif saved_script.digest == script.digest:
        problem += ", but its prompt builder has changed"
    remedy = "Resume it with the script that started it"
    copy_path = Path(config.resume, SCRIPT_FILE)
    if copy_path.exists():
        remedy += f", of which it has a copy: python {shlex.join([str(copy_path), '--resume', config.resume])}"
    raise UsageError(f"{problem}. {remedy}")


def _check_resumed_settings(config: BaseConfig) -> None:
    if config.out and Path(config.out).resolve() != Path(config.resume).resolve():
        raise UsageError(f"--out is {config.out}, but a resumed run stays in {config.resume}; leave out --out.")
    saved_config = load_run_config(type(config), config.resume)
    changeable_names = get_resumable_settings(type(config)) + get_adjustable_settings(type(config))
    for name, value in get_saved_settings(config).items():
        saved_value = to_builtin_value(getattr(saved_config, name))
        if value != saved_value and name not in changeable_names:
            changeable_flags = ", ".join(sorted(map(get_flag, changeable_names)))
            raise UsageError(
                f"--resume cannot change {get_flag(name)} from {saved_value!r} to {value!r}; start a new run, or "
                f"change only {changeable_flags}."
            )


def _check_checkpoint_exists(run_directory: Path) -> None:
    """Without a checkpoint a run starts again, which is only safe if it has no results to overwrite."""
    metrics_path = run_directory / METRICS_FILE
    has_results = read_adapter_step(run_directory) or (metrics_path.exists() and metrics_path.stat().st_size)
    if has_results and not (run_directory / STATE_FILE).exists():
        raise UsageError(
            f"{run_directory / STATE_FILE} is missing, and starting again would overwrite the run's adapter and "
            f"logs. Restore it, or start a new run with --init {run_directory}."
        )


def _check_output_directory(out: str) -> None:
    if not out or is_unused_directory(Path(out)):
        return
    resume_clause = f", or continue it with --resume {out}" if Path(out, RUN_CONFIG_FILE).exists() else ""
    raise UsageError(f"{out} is already in use. Name a new --out{resume_clause}.")


def _check_initial_adapter(config: BaseConfig) -> None:
    init_directory = getattr(config, "init", "")
    if not init_directory:
        return
    init_config = load_adapter_config(init_directory)
    for name in ADAPTER_SETTINGS:
        if getattr(init_config, name) != getattr(config, name):
            raise UsageError(
                f"--init {init_directory} has {get_flag(name)} {getattr(init_config, name)}, and this run "
                f"{getattr(config, name)}; make them equal."
            )
