"""Exit with a one-line message if lmms-eval cannot run `--tasks`. This runs in its Python, and imports no vldac.

Nothing is downloaded: the requirements come from each task's configuration and the modules that it names.
"""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token
from lmms_eval.tasks import TaskManager
from lmms_eval.utils import load_yaml_config

# The module and attribute that each backend of qwen-vl-utils needs. It extracts the frames for the OpenAI client.
VIDEO_DECODERS = {
    "decord": ("decord", "VideoReader"),
    "torchcodec": ("torchcodec.decoders", "VideoDecoder"),
    "torchvision": ("torchvision.io", "read_video"),
}


def find_task_problems(name: str, task_manager: TaskManager) -> list[str]:
    """Return what prevents `name` from running. It may be a task, group, tag, pattern or YAML file."""
    if name in task_manager.task_index:
        entry = task_manager.task_index[name]
        if entry["yaml_path"] == -1:  # a tag, which has no file
            return find_member_problems(entry.get("task", []), task_manager)
        yaml_path = entry["yaml_path"]
    elif Path(name).is_file():
        yaml_path = name
    elif Path(name).is_dir():
        return find_member_problems([str(path) for path in Path(name).glob("*.yaml")], task_manager)
    elif matching_names := task_manager.match_tasks([name]):
        return find_member_problems(matching_names, task_manager)
    else:
        return [f"it has no task {name!r}"]

    try:
        config = load_yaml_config(yaml_path, mode="full")
    except ModuleNotFoundError as error:
        return [f"the module {error.name} is missing (install the package that provides it)"]
    if isinstance(config.get("task"), list):  # a group
        return find_member_problems(config["task"], task_manager)
    return find_dataset_problems(name, config)


def find_member_problems(members: list[Any], task_manager: TaskManager) -> list[str]:
    """A member is a name, or a mapping whose `task` is a name or further members."""
    problems = []
    for member in members:
        if isinstance(member, str):
            problems += find_task_problems(member, task_manager)
        elif isinstance(member.get("task"), list):
            problems += find_member_problems(member["task"], task_manager)
        elif member.get("task") in task_manager.task_index:
            problems += find_task_problems(member["task"], task_manager)
    return problems


def find_dataset_problems(name: str, config: dict[str, Any]) -> list[str]:
    dataset_options = config.get("dataset_kwargs") or {}
    problems = []
    if dataset_options.get("video") and not has_video_decoder():
        problems.append(f"{name} needs a video decoder (pip install decord, and uninstall a torchcodec that fails)")
    is_local = constants.HF_HUB_OFFLINE or Path(config.get("dataset_path") or name).is_dir()
    if dataset_options.get("token") is True and not is_local and not get_token():
        problems.append(f"{name} needs a Hub login (hf auth login, or set HF_TOKEN)")
    return problems


def has_video_decoder() -> bool:
    from qwen_vl_utils.vision_process import get_video_reader_backend

    for backend in (get_video_reader_backend(), "torchvision"):  # the second is its fallback
        module_name, attribute_name = VIDEO_DECODERS[backend]
        try:
            getattr(importlib.import_module(module_name), attribute_name)
        except (ImportError, AttributeError, OSError, RuntimeError):  # the last two: a missing FFmpeg library
            continue
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tasks", required=True)
    parser.add_argument("--include_path")
    arguments, _ = parser.parse_known_args()  # the others are lmms-eval's
    task_manager = TaskManager(include_path=arguments.include_path)
    problems = find_member_problems(arguments.tasks.split(","), task_manager)
    if problems:
        sys.exit("; ".join(dict.fromkeys(problems)) + ".")


if __name__ == "__main__":
    main()
