"""A table's caption: its protocol, its tasks, and how both depart from the paper's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vldac_lib.config import Config
from vldac_lib.reporting.records import RunRecord
from vldac_lib.reporting.table_labels import format_setting
from vldac_lib.reporting.table_specs import TableResult

# The settings whose defaults are the paper's values, except for those that a baseline disables.
PAPER_HYPERPARAMETERS = (
    *("lr", "gamma", "gae_lambda", "clip", "epochs", "temperature", "value_coef", "entropy_coef"),
    *("lora_rank", "lora_alpha", "lora_modules", "lora_layers", "lora_init", "value_widths"),
)
VLDAC_SCRIPTS = ("vldac", "baselines")
VAGEN_MODEL = "Qwen/Qwen2.5-VL-3B-Instruct"


def format_caption(table: TableResult, runs: Sequence[RunRecord]) -> str:
    sentences = [f"{table.title}."]
    if runs:
        sentences.append(f"Model: {_format_values(runs, 'model')}.")
        sentences.append(f"Reply: {_format_values(runs, 'reply')}.")
        sentences.append(f"Frames: {_format_values(runs, 'frames')}, at {_format_values(runs, 'image_size')} px.")
    sentences += table.notes

    if table.uses_harnesses:
        sentences.append("Each line pairs one run with its base model.")
        sentences += _describe_harness_arguments(table)
        sentences += _describe_tasks("Training tasks", _list_training_tasks(runs))
    elif runs:
        sentences.append(
            f"Success on held-out episodes, sampled at temperature {_format_values(runs, 'temperature')}; the 95% "
            "interval is Student's over seeds, and no narrower than Wilson's for one."
        )
        sentences += _describe_tasks("Tasks", _list_evaluation_tasks(table))
    if any(run.settings.get("init") for run in runs):
        sentences.append("Steps leave out those of the run that one starts from.")
    if table.paper_source:
        sentences.append(f"Paper: {table.paper_source}.")

    if vldac_runs := [run for run in runs if run.script.base in VLDAC_SCRIPTS]:
        departures = _list_vldac_departures(vldac_runs, table.uses_harnesses)
        sentences.append(f"Departures from VL-DAC's protocol: {'; '.join(departures)}.")
    if vagen_runs := [run for run in runs if run.script.base == "vagen"]:
        sentences.append(f"Departures from VAGEN's protocol: {'; '.join(_list_vagen_departures(vagen_runs))}.")
    return " ".join(sentences)


def _format_values(runs: Sequence[RunRecord], setting_name: str) -> str:
    values = set()
    for run in runs:
        if setting_name in run.settings:
            value = run.settings[setting_name]
            values.add("each environment's default" if value is None else format_setting(value))
    return ", ".join(sorted(values)) or "not applicable"


def _list_evaluation_tasks(table: TableResult) -> list[tuple[str, Any]]:
    env_tasks = []
    for seed_result in table.get_seed_results():
        score = seed_result.score
        if score:
            scores_by_env = score.get("worlds") or {score["env"]: score}
            env_tasks += [(env, env_score.get("tasks")) for env, env_score in scores_by_env.items()]
    return env_tasks


def _list_training_tasks(runs: Sequence[RunRecord]) -> set[tuple[str, Any]]:
    env_tasks: set[tuple[str, Any]] = set()
    for run in runs:
        env_tasks.update((episode.get("world", run.settings["env"]), episode.get("tasks")) for episode in run.episodes)
    return env_tasks


def _describe_tasks(title: str, env_tasks: Iterable[tuple[str, Any]]) -> list[str]:
    """`env_tasks` pairs an environment with its label of the tasks, which is None if it has one source of them."""
    labels_by_env = defaultdict(set)
    for env, label in env_tasks:
        labels_by_env[env].add(label)
    descriptions = []
    for env, labels in sorted(labels_by_env.items()):
        stated_labels = sorted(str(label) for label in labels if label)
        descriptions.append(f"{env} ({' and '.join(stated_labels)})" if stated_labels else env)
    return [f"{title}: {'; '.join(descriptions)}."] if descriptions else []


def _describe_harness_arguments(table: TableResult) -> list[str]:
    """They can restrict a benchmark, as --limit does."""
    arguments = {result.score.get("settings", {}).get("harness_args") for result in table.get_seed_results()}
    stated_arguments = sorted(filter(None, arguments))
    return [f"Harness arguments: {'; '.join(stated_arguments)}."] if stated_arguments else []


def _list_model_departure(runs: Sequence[RunRecord], paper_model: str) -> list[str]:
    paper_name = paper_model.rpartition("/")[2]
    if all(paper_name in str(run.settings["model"]) for run in runs):
        return []
    return [f"another model than {paper_name}"]


def _list_vldac_departures(runs: Sequence[RunRecord], uses_harnesses: bool) -> list[str]:
    paper_settings = vars(Config.without_presets())
    departures = _list_model_departure(runs, paper_settings["model"])
    if uses_harnesses:
        departures.append("the harnesses' settings, since the paper's are not known")
    else:
        departures.append("held-out instead of training episodes")
    departures.append("sampled instead of greedy replies")
    if any(run.settings.get("reply") != "free" for run in runs):
        departures.append("constrained instead of free replies")
    departures.append("an invalid reply takes no random action")

    miniworld_runs = [run for run in runs if "miniworld" in run.settings["env"]]
    if miniworld_runs:
        departures.append("no penalty for truncation in MiniWorld")
    if any(run.settings.get("frames") not in (4, None) for run in miniworld_runs):
        departures.append("not four frames in MiniWorld")
    if any(set(run.settings["env"].split(",")) & {"alfworld", "alfworld-unseen", "alfworld-generated"} for run in runs):
        departures.append("ALFWorld without THOR's frames")

    changed_names = []
    for name in PAPER_HYPERPARAMETERS:
        paper_value = format_setting(paper_settings[name])
        if any(format_setting(run.settings.get(name)) != paper_value for run in runs):
            changed_names.append(name)
    if changed_names:
        departures.append(f"other values of {', '.join(changed_names)}")
    return departures


def _list_vagen_departures(runs: Sequence[RunRecord]) -> list[str]:
    departures = _list_model_departure(runs, VAGEN_MODEL)
    departures.append("LoRA and an MLP critic instead of full fine-tuning and a VLM critic")
    departures.append("this project's environments, prompts and held-out tasks")
    if any(run.settings.get("init") for run in runs):
        departures.append("RL starts from a trained adapter")
    return departures
