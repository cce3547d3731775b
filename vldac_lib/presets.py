"""How settings are layered: dataclass defaults, the machine's preset, the method's, each `--config`, then flags."""

import ctypes
import importlib.metadata
import inspect
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from vldac_lib.errors import UsageError
from vldac_lib.settings_file import (
    PROVENANCE_KEY,
    RUN_CONFIG_FILE,
    get_run_config_path,
    read_run_settings,
    read_setting_names,
    read_settings,
)

PRESET_DIRECTORY = Path(__file__).parent / "configs"
MACHINE_PRESETS = ("cpu", "paper", "gpu-24gb")
PAPER_MIN_GPU_BYTES = 38 * 2**30
MODEL_PRESETS = {"cpu": "smolvlm-256m"}  # applied after a machine preset if the model's name contains its name
REQUIRED_MACHINE_PRESETS = {"smoke": "cpu"}


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


def detect_machine_preset() -> str:
    # Importing torch takes seconds, and without NVIDIA's driver only its ROCm build could find a GPU.
    if "torch" not in sys.modules and "rocm" not in importlib.metadata.version("torch"):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return "cpu"

    import torch

    if not torch.cuda.is_available():
        return "cpu"
    return "paper" if torch.cuda.get_device_properties().total_memory >= PAPER_MIN_GPU_BYTES else "gpu-24gb"


def split_preset_names(config_flag: str) -> list[str]:
    """Return the names in a `--config` value. Preset names are lowercased, and file paths are not."""
    names = []
    for name in map(str.strip, config_flag.split(",")):
        is_path = bool(Path(name).suffix) or "/" in name
        if name:
            names.append(name if is_path else name.lower())
    return names


def get_resumed_directory(settings: dict[str, Any]) -> str:
    """Return the run directory that `settings` continue, or an empty string."""
    out = settings.get("out", "")
    if settings.get("auto_resume") and out and Path(out, RUN_CONFIG_FILE).exists():
        return settings.get("resume") or out
    return settings.get("resume", "")


def merge_presets(config_class: Any, explicit_settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return an instance of `config_class` with `explicit_settings` over its presets, and those presets' names.

    When a run is resumed, its saved settings replace the presets of the machine and the method.
    """
    requested_names = split_preset_names(explicit_settings.get("config", ""))
    if run_directory := get_resumed_directory(explicit_settings):
        settings = read_run_settings(config_class, run_directory)
        other_names = [name for name in requested_names if name not in MACHINE_PRESETS]
        for name in other_names:
            settings |= _read_preset(config_class, name)
        settings |= explicit_settings | {"resume": run_directory}
        return config_class.without_presets(**settings), [str(get_run_config_path(run_directory)), *other_names]

    config, applied_names = _apply_presets(config_class, requested_names, explicit_settings)
    if method_names := config.get_method_presets():
        return _apply_presets(config_class, method_names + requested_names, explicit_settings)
    return config, applied_names


def _apply_presets(config_class: Any, names: list[str], explicit_settings: dict[str, Any]) -> tuple[Any, list[str]]:
    automatic_names = [_select_machine_preset(names)]
    other_names = [name for name in names if name not in MACHINE_PRESETS]
    overrides = _get_redeclared_defaults(config_class)
    for name in other_names:
        overrides |= _read_preset(config_class, name)
    overrides |= explicit_settings

    settings = _read_preset(config_class, automatic_names[0])
    model_preset = MODEL_PRESETS.get(automatic_names[0])
    model_name = str((settings | overrides).get("model", ""))
    if model_preset and model_preset not in other_names and model_preset in model_name.lower():
        automatic_names.append(model_preset)
        settings |= _read_preset(config_class, model_preset)
    return config_class.without_presets(**settings | overrides), automatic_names + other_names


def _select_machine_preset(names: list[str]) -> str:
    implied_names = [REQUIRED_MACHINE_PRESETS.get(name, name) for name in names]
    machine_names = list(dict.fromkeys(name for name in implied_names if name in MACHINE_PRESETS))
    if len(machine_names) > 1:
        raise UsageError(f"--config asks for the presets of two machines, {' and '.join(machine_names)}; keep one.")
    return machine_names[0] if machine_names else detect_machine_preset()


def _get_redeclared_defaults(config_class: type) -> dict[str, Any]:
    """Return the defaults that a subclass changes. They take precedence over the machine's preset."""
    declaration_counts = Counter(name for cls in config_class.__mro__ for name in inspect.get_annotations(cls))
    redeclared_fields = [setting for setting in fields(config_class) if declaration_counts[setting.name] > 1]
    return {setting.name: setting.default for setting in redeclared_fields}


def _read_preset(config_class: Any, name: str) -> dict[str, Any]:
    is_built_in = name in list_presets()
    path = PRESET_DIRECTORY / f"{name}.yaml" if is_built_in else Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"--config {name} is no file and no preset. The presets are {', '.join(list_presets())}.")
    is_generated = is_built_in or PROVENANCE_KEY in read_setting_names(path)
    return read_settings(config_class, path, config_class.get_inapplicable_settings() if is_generated else ())
