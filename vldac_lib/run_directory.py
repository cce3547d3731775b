"""The files of a run directory, and reading and writing those that need no torch."""

import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors
import yaml

from vldac_lib.config import BaseConfig, Config, to_builtin_value
from vldac_lib.errors import UsageError
from vldac_lib.files import get_temporary_path, write_atomically
from vldac_lib.resolve import ConfigT
from vldac_lib.scripts import TRAINING_SCRIPTS, ScriptRecord
from vldac_lib.settings import get_resumable_settings
from vldac_lib.settings_file import (
    PROVENANCE_KEY,
    RUN_CONFIG_FILE,
    get_run_config_path,
    read_nodes,
    read_run_settings,
)

STATE_FILE = "checkpoint/state.pt"
INITIAL_ADAPTER_FILE = "checkpoint/start.safetensors"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
ADAPTER_FILE = f"adapter/{ADAPTER_WEIGHTS_NAME}"
KEPT_ADAPTERS_DIRECTORY = "adapters"  # holds best/ and step-N/
LOCK_FILE = ".lock"
SCRIPT_FILE = "script.py"
METRICS_FILE = "metrics.jsonl"
EPISODES_FILE = "episodes.jsonl"
UNSAVED_SETTINGS = ("config", "out", "resume", "auto_resume")
FRAME_MILLISECONDS = 300  # in the animation of a saved episode

# The fields of an evaluation result that define its protocol.
SCORE_KEY_FIELDS = (
    *("env", "policy", "blind", "other_frames", "redrawn", "greedy", "seed", "episodes"),
    *("max_episode_steps", "frames", "image_size", "model", "step", "task_data"),
)

# A run without a script record is identified by its `method` setting.
SCRIPTS_BY_METHOD = {
    **dict.fromkeys(("rl4vlm", "loop", "grpo"), "baselines"),
    **{"imitation": "imitate", "vagen": "vagen", "dwell": "dwell"},
}


def load_run_config(config_class: type[ConfigT], run_directory: str | Path) -> ConfigT:
    """Return a run's settings as `config_class`, without any that the class does not declare."""
    return config_class.without_presets(**read_run_settings(config_class, run_directory))


def read_raw_settings(run_directory: str | Path) -> dict[str, Any]:
    """Return everything in a run's config.yaml, with the types that YAML itself infers."""
    path = get_run_config_path(run_directory)
    constructor = yaml.constructor.SafeConstructor()
    try:
        return {name: constructor.construct_document(node) for name, _, node in read_nodes(path)}
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as plain YAML: {error}") from None


def read_script_record(run_directory: str | Path) -> ScriptRecord:
    settings = read_raw_settings(run_directory)
    provenance = settings.get(PROVENANCE_KEY)
    if not (isinstance(provenance, dict) and "script" in provenance):
        return _infer_script_record(settings)
    try:
        record = ScriptRecord(**provenance["script"])
    except TypeError:
        record = None
    if record is None or record.base not in TRAINING_SCRIPTS:
        path = Path(run_directory, RUN_CONFIG_FILE)
        raise UsageError(f"{path} has an invalid `script` record, or a newer vldac wrote it. Restore it or upgrade.")
    return record


def _infer_script_record(settings: dict[str, Any]) -> ScriptRecord:
    """Of a run that predates script records. Only a setting of its own shows that a copy of vldac.py wrote it."""
    base = SCRIPTS_BY_METHOD.get(str(settings.get("method")), "vldac")
    extra_names = settings.keys() - {setting.name for setting in fields(Config)} - {PROVENANCE_KEY}
    resumable_settings = [*get_resumable_settings(Config), "judge_url", "judge_timeout"]
    return ScriptRecord(base, base, None, base == "vldac" and bool(extra_names), None, resumable_settings)


def read_provenance(run_directory: str | Path) -> dict[str, Any]:
    provenance = read_raw_settings(run_directory).get(PROVENANCE_KEY)
    return provenance if isinstance(provenance, dict) else {}


def get_saved_settings(config: BaseConfig) -> dict[str, Any]:
    return {name: to_builtin_value(value) for name, value in vars(config).items() if name not in UNSAVED_SETTINGS}


def format_run_config(config: BaseConfig, provenance: dict[str, Any]) -> str:
    """Return the text of config.yaml."""
    try:
        return yaml.safe_dump({**get_saved_settings(config), PROVENANCE_KEY: provenance}, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        raise UsageError(f"the setting value {error.args[-1]!r} cannot be saved as YAML; use a plain type.") from None


def check_env_modules(run_directory: str | Path, env_names: Sequence[str]) -> None:
    """Refuse a saved `module:Id` name that would make a worker import code from the run directory."""
    resolved_directory = Path(run_directory).resolve()
    for env_name in env_names:
        module_name, separator, _ = env_name.rpartition(":")
        if not separator:
            continue
        for search_directory in (Path.cwd(), *map(Path, sys.path)):
            if search_directory.joinpath(*module_name.split(".")).resolve().is_relative_to(resolved_directory):
                raise UsageError(
                    f"the run's environment {env_name} would be imported from within {run_directory}, whose code is "
                    "never executed implicitly. Keep the module elsewhere, and run the command from there."
                )


def is_unused_directory(directory: Path) -> bool:
    """Return whether `directory` is absent, or holds at most what a run leaves if it is killed while starting."""
    if not directory.is_dir():
        return not directory.exists()
    leftover_paths = {directory / LOCK_FILE, get_temporary_path(directory / RUN_CONFIG_FILE)}
    return leftover_paths.issuperset(directory.iterdir())


def get_kept_adapter_directory(run_directory: Path, checkpoint: str) -> Path:
    """Return where the adapter "best", or that of a step such as "4096", is kept."""
    name = checkpoint if checkpoint == "best" else f"step-{int(checkpoint)}"
    return run_directory / KEPT_ADAPTERS_DIRECTORY / name


def find_adapter_directory(run_directory: Path, checkpoint: str = "last") -> Path:
    """Return the directory of the adapter that the `--checkpoint` value names: "last", "best" or a step."""
    last_directory = (run_directory / ADAPTER_FILE).parent
    checkpoint = checkpoint.lower()
    if checkpoint == "last":
        return last_directory
    kept_directories = [
        path.parent for path in run_directory.glob(f"{KEPT_ADAPTERS_DIRECTORY}/*/{ADAPTER_WEIGHTS_NAME}")
    ]
    choices = {str(_read_step(directory)): directory for directory in [*kept_directories, last_directory]}
    choices.pop("None", None)
    choices = dict(sorted(choices.items(), key=lambda choice: int(choice[0])))
    if (best_directory := get_kept_adapter_directory(run_directory, "best")) in kept_directories:
        choices["best"] = best_directory
    if checkpoint not in choices:
        raise UsageError(
            f"--checkpoint is {checkpoint}, but {run_directory} has only {', '.join([*choices, 'last'])}. A run keeps "
            "its best adapter if it is evaluated during training (--eval-every), and others with --save-every."
        )
    return choices[checkpoint]


def read_adapter_metadata(adapter_directory: Path) -> dict[str, str]:
    """Return the metadata of an adapter's weights, or nothing if they cannot be read."""
    try:
        with safetensors.safe_open(adapter_directory / ADAPTER_WEIGHTS_NAME, "np") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def _read_step(adapter_directory: Path) -> int | None:
    step = read_adapter_metadata(adapter_directory).get("step", "")
    return int(step) if step.isdecimal() else None


def read_adapter_step(run_directory: Path, checkpoint: str = "last") -> int | None:
    """Return the step at which one of the run's adapters was saved, or None if that is unknown."""
    return _read_step(find_adapter_directory(run_directory, checkpoint))


def save_score(run_directory: Path, result: dict[str, Any]) -> None:
    """Keep the latest result of each protocol, for the report."""
    key = json.dumps([result.get(name) for name in SCORE_KEY_FIELDS])
    digest = hashlib.blake2b(key.encode(), digest_size=4).hexdigest()
    try:
        with write_atomically(run_directory / "scores" / f"{result['policy']}-{digest}.json") as temporary_path:
            temporary_path.write_text(json.dumps(result))
    except OSError as error:
        print(f"warning: the score is not saved in {run_directory} ({error.strerror}).", file=sys.stderr)
