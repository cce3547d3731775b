"""Which runs are seeds of one experiment. A group shares a line, a band and a score row."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vldac_lib.config import Config
from vldac_lib.reporting.records import RunRecord
from vldac_lib.run_directory import UNSAVED_SETTINGS
from vldac_lib.settings_file import PROVENANCE_KEY
from vldac_lib.task_data import GENERATED_DIGEST

RunGroups = dict[str, list[RunRecord]]  # by label

# Paths, whose content is compared by its digest.
LOCATION_SETTINGS = ("model", "alfworld_data", "webshop_data", "svg_data", "navigation_data")


def group_runs(runs: Sequence[RunRecord]) -> RunGroups:
    """Group the runs of one method that differ only in their seed and in resumable settings.

    A label names the method, the environment, the settings that differ among the runs of those two, and any changes
    made on resuming, as in "gspo@1a2b3c on miniworld-oneroom lr=0.001". Groups are in the order of their first runs.
    Copies of one run are merged into one record.
    """
    ignored_names: dict[str, set[str]] = defaultdict(lambda: {"seed", PROVENANCE_KEY, *UNSAVED_SETTINGS})
    for run in runs:
        ignored_names[run.method_label].update(run.script.resumable_settings)

    titles = [f"{run.method_label} on {run.settings['env']}" for run in runs]
    run_settings = [_get_compared_settings(run, ignored_names[run.method_label]) for run in runs]
    for name in LOCATION_SETTINGS:
        for settings, location in zip(run_settings, _get_canonical_locations(runs, name), strict=True):
            settings[name] = location
    settings_by_title = defaultdict(list)
    for title, settings in zip(titles, run_settings, strict=True):
        settings_by_title[title].append(settings)

    groups: RunGroups = {}
    for run, title, settings in zip(runs, titles, run_settings, strict=True):
        label = title
        for name, value in sorted(settings.items()):  # config.yaml's order has changed
            if any(other_settings.get(name) != value for other_settings in settings_by_title[title]):
                label += f" {name}={value}"
        label += _describe_changes(run)
        _add_run(groups.setdefault(label, []), run)
    return groups


def _get_compared_settings(run: RunRecord, ignored_names: set[str]) -> dict[str, Any]:
    """Return the settings on which the runs of a group agree."""
    all_settings = vars(Config.without_presets()) | run.settings  # a fork's record has no defaults
    settings = {name: value for name, value in all_settings.items() if name not in ignored_names}
    # Each seed may start from the same seed of an earlier run.
    settings["init"] = re.sub(r"seed\d+", "seedN", str(settings["init"])) or None
    # A fork can import its prompt builder from another file, which the script's digest does not cover.
    settings["script.prompt_builder"] = run.script.prompt_builder
    settings.pop("min_lr_decay_steps", None)
    if decay_steps := _get_lr_decay_steps(run, run.settings.get("total_steps")):
        settings["lr_decay_steps"] = decay_steps
    return settings


def _get_lr_decay_steps(run: RunRecord, total_steps: int | None) -> int | None:
    """Return the length of the default schedule, through which `total_steps` affects results, or None for another."""
    if run.settings.get("lr_decay_updates") is not None:
        return None
    return max(total_steps or 0, run.settings.get("min_lr_decay_steps") or 0)


def _get_content_digest(run: RunRecord, setting_name: str) -> str | None:
    if setting_name == "model":
        return run.provenance.get("model_digest")
    digest = (run.provenance.get("task_data") or {}).get(setting_name)
    return None if digest == GENERATED_DIGEST else digest


def _get_canonical_locations(runs: Sequence[RunRecord], setting_name: str) -> list[str | None]:
    """Return each run's value of a location setting, such that two values are equal if their content is.

    A run without a digest has the content that other runs recorded for its path, unless they disagree.
    """
    paths = [run.settings.get(setting_name) or None for run in runs]
    digests = [_get_content_digest(run, setting_name) for run in runs]
    digests_by_path = defaultdict(set)
    for path, digest in zip(paths, digests, strict=True):
        if digest:
            digests_by_path[path].add(digest)

    locations = []
    locations_by_digest: dict[str, str | None] = {}
    for path, digest in zip(paths, digests, strict=True):
        path_digests = digests_by_path[path]
        if path and not digest and len(path_digests) == 1:
            (digest,) = path_digests
        if not digest:
            locations.append(path)
            continue
        location = path if path and len(path_digests) == 1 else f"{path}@{digest[:8]}"
        locations.append(locations_by_digest.setdefault(digest, location))
    return locations


def _describe_changes(run: RunRecord) -> str:
    """Return the changes made on resuming that affect results, as in " (lr 0.01 to 0.001 at step 512)"."""
    descriptions = []
    for change in run.changes:
        name = change["setting"]
        if change["step"] == 0 or name in LOCATION_SETTINGS:
            continue
        if name == "total_steps" and _get_lr_decay_steps(run, change["from"]) == _get_lr_decay_steps(run, change["to"]):
            continue
        descriptions.append(f"{name} {change['from']} to {change['to']} at step {change['step']}")
    return f" ({', '.join(descriptions)})" if descriptions else ""


def _add_run(group: list[RunRecord], run: RunRecord) -> None:
    """Append `run` to `group`, or merge it with its copy: the logs are the longer run's, and the scores of both."""
    for index, member in enumerate(group):
        if _is_same_run(member, run):
            longer_run, shorter_run = sorted((member, run), key=lambda record: -len(record.metrics))
            copies = (*longer_run.copies, shorter_run.directory, *shorter_run.copies)
            group[index] = replace(longer_run, scores=shorter_run.scores + longer_run.scores, copies=copies)
            return
    group.append(run)


def _is_same_run(run: RunRecord, other_run: RunRecord) -> bool:
    """Of two runs of one group. A copy or a repetition has the same seed, and so is no further sample."""
    return all(run.settings.get(name) == other_run.settings.get(name) for name in ("seed", "init"))
