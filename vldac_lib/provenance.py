"""What a run records beside its settings: its script, its base weights, its task data, later changes, and versions."""

import contextlib
import importlib.metadata
import platform
import subprocess
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vldac_lib.config import BaseConfig
from vldac_lib.envs import DATA_SETTINGS
from vldac_lib.errors import UsageError
from vldac_lib.run_directory import get_saved_settings, load_run_config, read_provenance
from vldac_lib.scripts import ScriptRecord
from vldac_lib.settings import get_adjustable_settings
from vldac_lib.task_data import get_task_data_digests

RECORDED_PACKAGES = ("vldac", "torch", "transformers", "peft", "vllm", "gymnasium", "miniworld", "numpy")


def get_versions() -> dict[str, str | None]:
    """Return the commit (None outside a checkout), the Python version, and those of the installed packages."""
    versions = {"commit": _get_commit(), "python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _get_commit() -> str | None:
    root = Path(__file__).resolve().parents[1]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def make_provenance(config: BaseConfig, script: ScriptRecord, model_digest: str, step: int) -> dict[str, Any]:
    """Return the `provenance` of config.yaml for a run that starts, or is resumed, at `step`.

    Raises `UsageError` if a resumed run's base weights are not those that it was trained on.
    """
    saved_provenance = read_provenance(config.resume) if config.resume else {}
    if config.resume:
        check_model_digest(config.resume, config.model, model_digest)
    return {
        **saved_provenance,
        "run_id": saved_provenance.get("run_id") or uuid.uuid4().hex,  # a copy of the directory is the same run
        "script": asdict(script),
        "model_digest": model_digest,
        "task_data": get_task_data_digests(config),
        "changes": [*saved_provenance.get("changes", ()), *_list_changes(config, step)],
        **get_versions(),
    }


def check_model_digest(run_directory: str | Path, model_name: str, model_digest: str) -> None:
    """Raise `UsageError` if the run recorded other base weights than those of `model_digest`."""
    if read_provenance(run_directory).get("model_digest", model_digest) != model_digest:
        raise UsageError(
            f"--model {model_name} has other weights than the model that {run_directory} was trained on. "
            "Name that model's location with --model."
        )


def _list_changes(config: BaseConfig, step: int) -> list[dict[str, Any]]:
    """Return the changes of adjustable settings, and of the budget, that this resumption makes."""
    if not config.resume:
        return []
    saved_settings = get_saved_settings(load_run_config(type(config), config.resume))
    settings = get_saved_settings(config)
    changes = []
    for name in ("total_steps", *get_adjustable_settings(type(config))):
        if name in DATA_SETTINGS and saved_settings[name] is None:  # the run had no record of its data
            continue
        if settings[name] != saved_settings[name]:
            changes.append({"step": step, "setting": name, "from": saved_settings[name], "to": settings[name]})
    return changes
