"""Navigation tasks, the split of scenes into training and held-out ones, and the file of --navigation-data."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from vldac_lib.errors import UsageError
from vldac_lib.simulators.navigation.planner import FloorPoint, Position, project_to_floor

MAX_FILE_BYTES = 2**26
ROOM_TYPE_OFFSETS = (0, 200, 300, 400)  # iTHOR's kitchens, living rooms, bedrooms and bathrooms
SCENES = [f"FloorPlan{offset + number}" for offset in ROOM_TYPE_OFFSETS for number in range(1, 31)]


class NavigationTask(NamedTuple):
    scene: str
    instruction: str
    target: FloorPoint
    start_position: Position
    start_rotation: float  # degrees, clockwise from the z axis
    start_horizon: float  # the camera's pitch in degrees; positive is down


def is_held_out_scene(scene: str) -> bool:
    scene_number = int(re.findall(r"\d+", scene)[0])
    return scene_number % 5 == 0


def load_tasks(path: Path) -> list[NavigationTask]:
    """Load a JSON file in EmbodiedBench's format, which must have tasks in both training and held-out scenes."""
    tasks = _load_task_list(path, "tasks")
    held_out_count = sum(is_held_out_scene(task.scene) for task in tasks)
    if held_out_count in (0, len(tasks)):
        raise UsageError(
            f"--navigation-data {path} needs tasks both in held-out scenes, whose numbers end in 0 or 5, and in "
            f"others. Of its {len(tasks)} tasks, {held_out_count} are held out."
        )
    return tasks


def load_tuning_tasks(path: Path, other_tasks: list[NavigationTask]) -> list[NavigationTask]:
    """Load the file's optional `tuning_tasks`. None may have the scene, target and start of one of `other_tasks`."""
    tuning_tasks = _load_task_list(path, "tuning_tasks", is_optional=True)
    other_routes = {_get_route(task) for task in other_tasks}
    for task_number, task in enumerate(tuning_tasks, start=1):
        if _get_route(task) in other_routes:
            raise UsageError(
                f"--navigation-data {path}: task {task_number} of `tuning_tasks` has the scene, target and start "
                "position of one in `tasks`. Remove one of them."
            )
    return tuning_tasks


def _get_route(task: NavigationTask) -> tuple[str, FloorPoint, FloorPoint]:
    return task.scene, task.target, project_to_floor(task.start_position)


def _load_task_list(path: Path, key: str, is_optional: bool = False) -> list[NavigationTask]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"the file is larger than {MAX_FILE_BYTES} bytes")
        content = json.loads(path.read_bytes())
        records = [] if is_optional and key not in content else content[key]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"--navigation-data {path} must be JSON with a list of `{key}` ({error!r}).") from None

    tasks: list[NavigationTask] = []
    try:
        for record in records:
            tasks.append(_parse_task(record))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"--navigation-data {path}, `{key}`, task {len(tasks) + 1}: {error!r}. Each task needs scene, "
            "instruction, target_position, and agentPose with position, rotation and horizon."
        ) from None
    return tasks


def _parse_task(record: Any) -> NavigationTask:
    pose = record["agentPose"]
    scene = record["scene"].removesuffix("_physics")
    if scene not in SCENES:
        raise ValueError(f"{scene} is none of iTHOR's scenes, such as FloorPlan1")

    target_position = record["target_position"]
    target = (float(target_position["x"]), float(target_position["z"]))
    start_position = {axis: float(pose["position"][axis]) for axis in "xyz"}
    rotation = float(pose["rotation"])
    horizon = float(pose["horizon"])
    for number in (*target, *start_position.values(), rotation, horizon):
        if not math.isfinite(number):
            raise ValueError(f"{number} in target_position or agentPose is not finite")

    instruction = " ".join(record["instruction"].split())
    if not instruction:
        raise ValueError("the instruction is empty")
    return NavigationTask(scene, instruction, target, start_position, rotation, horizon)
