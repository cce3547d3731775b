"""A run directory's settings, logs and scores, read as data. Its copy of the script is never opened."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vldac_lib.config import Config
from vldac_lib.errors import UsageError
from vldac_lib.run_directory import (
    EPISODES_FILE,
    METRICS_FILE,
    UNSAVED_SETTINGS,
    read_raw_settings,
    read_script_record,
)
from vldac_lib.scripts import ScriptRecord
from vldac_lib.settings_file import PROVENANCE_KEY, read_run_settings

# By built-in script, the settings of `Config` that it lacks. A format-1 config.yaml has placeholder values for them.
INAPPLICABLE_SETTINGS = {
    "dwell": (
        "init",
        "frames",
        "lora_layers",
        "lora_init",
        "value_widths",
        "standardise_features",
        "reply",
        "max_reply_tokens",
        "max_answer_tokens",
        "min_reply_tokens",
        "invalid_penalty",
        "sampler",
        "max_importance_weight",
        "kl_coef",
        "micro_batch_tokens",
        "max_logprob_gap",
    )
}


@dataclass(frozen=True)
class RunRecord:
    """What a run directory says of its run.

    Attributes:
        settings: config.yaml, with the default of any setting that the run predates.
        metrics: The lines of metrics.jsonl, one per update.
        episodes: The lines of episodes.jsonl, one per finished training episode.
        scores: The evaluation results under scores/, oldest first.
        copies: Other directories that hold the same run, as found by `group_runs`.
    """

    directory: Path
    script: ScriptRecord
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    episodes: list[dict[str, Any]]
    scores: list[dict[str, Any]]
    copies: tuple[Path, ...] = ()

    @property
    def provenance(self) -> dict[str, Any]:
        provenance = self.settings.get(PROVENANCE_KEY)
        return provenance if isinstance(provenance, dict) else {}

    @property
    def changes(self) -> list[dict[str, Any]]:
        """What `--resume` changed. Each change has the keys `step`, `setting`, `from` and `to`."""
        return self.provenance.get("changes") or []

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def method_label(self) -> str:
        """A fork is labelled by its script, whatever its `method` setting is."""
        if self.script.is_fork:
            return self.script.label
        return str(self.settings.get("method", "vldac"))


def read_run(run_directory: Path) -> RunRecord:
    script = read_script_record(run_directory)
    return RunRecord(
        directory=run_directory,
        script=script,
        settings=_read_settings(run_directory, script),
        metrics=read_jsonl(run_directory / METRICS_FILE),
        episodes=read_jsonl(run_directory / EPISODES_FILE),
        scores=_read_scores(run_directory),
    )


def _read_scores(run_directory: Path) -> list[dict[str, Any]]:
    scores_by_path = {path: read_json(path) for path in sorted(run_directory.glob("scores/*.json"))}
    paths = sorted(scores_by_path, key=lambda path: path.stat().st_mtime_ns)
    return [scores_by_path[path] for path in paths]


def _read_settings(run_directory: Path, script: ScriptRecord) -> dict[str, Any]:
    raw_settings = read_raw_settings(run_directory)
    if script.is_fork:  # it may have changed the type of any setting
        return raw_settings
    default_settings = vars(Config.without_presets())
    settings = default_settings | raw_settings | read_run_settings(Config, run_directory)
    for name in (*UNSAVED_SETTINGS, *INAPPLICABLE_SETTINGS.get(script.base, ())):
        del settings[name]
    return settings


def read_json(path: Path) -> Any:
    """Return the value in a JSON file. Raise `UsageError` if the file is missing or corrupt."""
    with _convert_read_errors(path):
        return json.loads(path.read_bytes())


def read_jsonl(path: Path) -> list[Any]:
    """Return the objects in a JSON Lines log, without a last line that is still being written. No file is no lines."""
    with _convert_read_errors(path):
        if not path.exists():
            return []
        *lines, unterminated_line = path.read_bytes().split(b"\n")
        if unterminated_line.rstrip().endswith(b"}"):
            lines.append(unterminated_line)
        array_items = b",\n".join(line for line in lines if line.strip())
        return json.loads(b"[" + array_items + b"]")  # several times faster than one call per line


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} ({error}). Restore it from a copy.") from None
