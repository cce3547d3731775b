"""The content of a run's task data, as digests. Resuming and evaluation compare them with the run's record."""

import contextlib
import hashlib
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from vldac_lib.config import BaseConfig
from vldac_lib.envs import list_data_settings, resolve_data_path
from vldac_lib.errors import UsageError
from vldac_lib.files import write_atomically
from vldac_lib.run_directory import read_provenance
from vldac_lib.settings import get_flag
from vldac_lib.simulators.data_files import get_cache_directory, list_data_files

GENERATED_DIGEST = "generated"  # of a setting that names no data
DIGEST_LENGTH = 32  # hexadecimal digits
MIN_CACHED_AGE_SECONDS = 2  # a newer file could change again within the resolution of its timestamps


def get_task_data_digests(config: BaseConfig) -> dict[str, str]:
    """Return the digest of each data setting that the environments of the resolved `config` use."""
    return {setting: _get_digest(config, setting) for setting in list_data_settings(config.env_names)}


def check_task_data(run_directory: str | Path, config: BaseConfig, ignored_settings: Collection[str] = ()) -> None:
    """Raise `UsageError` if the resolved `config` names other task data than the run recorded, or missing data."""
    saved_digests = read_provenance(run_directory).get("task_data", {})
    if not isinstance(saved_digests, dict):
        raise UsageError(f"the config.yaml of {run_directory} has an invalid `task_data` record. Restore it.")
    for setting in list_data_settings(config.env_names):
        if setting in ignored_settings or setting not in saved_digests:
            continue
        flag = get_flag(setting)
        description = f"{flag} is {getattr(config, setting)!r}"
        if saved_digests[setting] == GENERATED_DIGEST:
            if getattr(config, setting):
                raise UsageError(f"{description}, but {run_directory} was trained on generated tasks. Use {flag} ''.")
            continue
        remedy = f"Restore the data that {run_directory} was trained on, or name its location with {flag}."
        try:
            digest = _get_digest(config, setting)
        except UsageError:
            raise UsageError(f"{description}, where task data is missing or unreadable. {remedy}") from None
        if digest != saved_digests[setting]:
            raise UsageError(
                f"{description}, whose digest is {digest} instead of the recorded {saved_digests[setting]}. {remedy}"
            )


def _get_digest(config: BaseConfig, setting: str) -> str:
    data_path = resolve_data_path(setting, getattr(config, setting))
    if not data_path:
        return GENERATED_DIGEST
    try:
        file_paths = list_data_files(setting, Path(data_path))
        if not file_paths:
            raise UsageError(f"{get_flag(setting)} is {data_path}, which holds no task data.")
        return _get_cached_digest(Path(data_path), file_paths)
    except OSError as error:
        raise UsageError(f"{get_flag(setting)} is {data_path}, which cannot be read: {error}") from None


def _get_cached_digest(data_path: Path, file_paths: Sequence[Path]) -> str:
    """Return the digest of the files. They are read only if a path, a size or a timestamp has changed."""
    statuses = [path.stat() for path in file_paths]
    cache_key = hashlib.sha256(os.fsencode(data_path))
    for path, status in zip(file_paths, statuses, strict=True):
        cache_key.update(ascii((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    cache_path = get_cache_directory() / "task-data" / cache_key.hexdigest()
    with contextlib.suppress(OSError, ValueError):
        cached_digest = cache_path.read_text()
        if len(cached_digest) == DIGEST_LENGTH:
            return cached_digest

    age_seconds = time.time() - max(status.st_ctime for status in statuses)
    digest = _compute_digest(data_path, file_paths)
    if age_seconds >= MIN_CACHED_AGE_SECONDS:
        with contextlib.suppress(OSError), write_atomically(cache_path) as temporary_path:
            temporary_path.write_text(digest)
    return digest


def _compute_digest(data_path: Path, file_paths: Sequence[Path]) -> str:
    """Hash each file's content and its path relative to `data_path`, so that moving the data changes nothing."""
    digest = hashlib.sha256()
    for path in sorted(file_paths):
        digest.update(os.fsencode(path.relative_to(data_path)) + b"\0")
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:DIGEST_LENGTH]
