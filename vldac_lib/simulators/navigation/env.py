"""The Navigation environment. It is written against the AI2-THOR client's source, and has never been run in Unity."""

import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from vldac_lib.errors import UsageError
from vldac_lib.simulators.base import BaseEnv, require_extra, select_held_out_task
from vldac_lib.simulators.navigation.planner import (
    GRID_SPACING,
    MOVE_ANGLES,
    MOVE_DISTANCE,
    FloorPoint,
    Position,
    find_shortest_path,
    is_near_target,
    project_to_floor,
)
from vldac_lib.simulators.navigation.tasks import (
    SCENES,
    NavigationTask,
    is_held_out_scene,
    load_tasks,
    load_tuning_tasks,
)
from vldac_lib.simulators.unity import check_ai2thor_version, get_gpu_index, select_x_screen

IMAGE_SIZE = 255
SUCCESS_REWARD = 10.0
ROTATION_DEGREES = {"rotate right": 90, "rotate left": 90, "look up": 30, "look down": 30}
START_ROTATIONS = (0, 90, 180, 270)
DIRECTION_NAMES = ("ahead", "right", "back", "left")  # clockwise, 90 degrees apart
MAX_ATTEMPTS_PER_SCENE = 50
MAX_SCENE_ATTEMPTS = 40  # per generated task
MIN_PATH_LENGTH = 2  # moves, in a generated task
MAX_STATE_OBJECTS = 5
INSTALL_COMMAND = 'pip install ".[navigation]"'


def start_controller() -> Any:
    """Start Unity, headless unless DISPLAY is set, and return AI2-THOR's `Controller`."""
    check_ai2thor_version("navigation", 5, INSTALL_COMMAND)
    select_x_screen()
    is_headless = not os.environ.get("DISPLAY")
    with require_extra(f"install it with {INSTALL_COMMAND}"):
        from ai2thor.controller import Controller
        from ai2thor.platform import CloudRendering
    try:
        return Controller(
            scene=SCENES[0],
            platform=CloudRendering if is_headless else None,
            gpu_device=get_gpu_index() if is_headless else None,
            snapToGrid=False,
            width=IMAGE_SIZE,
            height=IMAGE_SIZE,
            fieldOfView=100,
            visibilityDistance=10,
            gridSize=GRID_SPACING,
        )
    except Exception as error:  # the client raises plain Exceptions
        reason = str(error).strip()[:300]
        raise UsageError(
            f"AI2-THOR could not start ({reason}). It downloads Unity at its first start, "
            "and needs a GPU with Vulkan (libvulkan1 and vulkan-tools) or an X display."
        ) from None


def format_object_type(object_type: str) -> str:
    """Convert "CoffeeMachine" to "coffee machine"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", object_type).lower()


def find_target_candidates(objects: list[dict]) -> list[dict]:
    """Return the objects that their type identifies, because the scene has only one of it, sorted by id."""
    type_counts = Counter(scene_object["objectType"] for scene_object in objects)
    candidates = []
    for scene_object in objects:
        object_type = scene_object["objectType"]
        if type_counts[object_type] == 1 and object_type != "Floor":
            candidates.append(scene_object)
    return sorted(candidates, key=lambda scene_object: scene_object["objectId"])


class Navigation(BaseEnv):
    """Walk to within 1.5 m of a target. Tasks come from the file `data_path`, or are generated if it is empty."""

    actions = (*MOVE_ANGLES, *ROTATION_DEGREES)

    def __init__(self, data_path: str = "") -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE), has_text=True)
        tasks = load_tasks(Path(data_path)) if data_path else []
        self.tuning_task_list = load_tuning_tasks(Path(data_path), tasks) if data_path else []
        self.train_tasks = [task for task in tasks if not is_held_out_scene(task.scene)]
        self.eval_tasks = [task for task in tasks if is_held_out_scene(task.scene)]
        self.held_out_tasks = len(self.eval_tasks) or None
        self.tuning_tasks = len(self.tuning_task_list) or None
        self.sim = start_controller()

    def _reset_state(self) -> None:
        if self.held_out_tasks:
            task = self._select_loaded_task()
            self.sim.reset(task.scene)
        else:
            task = self._generate_task()
        self.sim.step(
            "Teleport",
            position=task.start_position,
            rotation=task.start_rotation,
            horizon=task.start_horizon,
            standing=True,
            raise_for_failure=True,
        )
        self.task = task.instruction
        self.target = task.target
        self.reachable_positions = self._query_reachable_positions()
        self.feedback = ""

    def _select_loaded_task(self) -> NavigationTask:
        if self.eval_index is None:
            return self._sample_choice(self.train_tasks)
        return select_held_out_task(self.eval_index, self.eval_tasks, self.tuning_task_list)

    def _generate_task(self) -> NavigationTask:
        """Sample a scene, a target and a start at least `MIN_PATH_LENGTH` moves away. The scene stays loaded."""
        is_eval = self.eval_index is not None
        scenes = [scene for scene in SCENES if is_held_out_scene(scene) == is_eval]
        for _ in range(MAX_SCENE_ATTEMPTS):
            scene = self._sample_choice(scenes)
            event = self.sim.reset(scene)
            candidates = find_target_candidates(event.metadata["objects"])
            reachable_positions = self._query_reachable_positions()
            if not candidates or not reachable_positions:
                continue
            for _ in range(MAX_ATTEMPTS_PER_SCENE):
                target_object = self._sample_choice(candidates)
                start_position = self._sample_choice(reachable_positions)
                rotation = self._sample_choice(START_ROTATIONS)
                target = project_to_floor(target_object["position"])
                path = find_shortest_path(reachable_positions, project_to_floor(start_position), rotation, target)
                if len(path) >= MIN_PATH_LENGTH:
                    instruction = f"Walk to the {format_object_type(target_object['objectType'])}."
                    return NavigationTask(scene, instruction, target, start_position, rotation, start_horizon=0)
        raise UsageError(
            f"none of {MAX_SCENE_ATTEMPTS} sampled scenes has a uniquely named object that is reachable and at least "
            f"{MIN_PATH_LENGTH} moves from a start position. Name a file of tasks with --navigation-data."
        )

    def _query_reachable_positions(self) -> list[Position]:
        event = self.sim.step("GetReachablePositions", raise_for_failure=True)
        return sorted(event.metadata["actionReturn"], key=project_to_floor)

    def _get_agent_pose(self) -> tuple[FloorPoint, float]:
        """Return the agent's point on the floor and its heading in degrees."""
        agent = self.sim.last_event.metadata["agent"]
        return project_to_floor(agent["position"]), agent["rotation"]["y"]

    def _apply_action(self, action: str) -> tuple[float, bool]:
        thor_action = action.title().replace(" ", "")  # "move ahead" is MoveAhead
        if action in MOVE_ANGLES:
            event = self.sim.step(thor_action, moveMagnitude=MOVE_DISTANCE)
        else:
            event = self.sim.step(thor_action, degrees=ROTATION_DEGREES[action])
        # AI2-THOR's own errorMessage would reveal object names to the agent.
        self.feedback = "" if event.metadata["lastActionSuccess"] else f"You could not {action}."

        agent_point, _ = self._get_agent_pose()
        self.success = is_near_target(agent_point, self.target)
        reward = SUCCESS_REWARD if self.success else 0.0
        return reward, self.success

    def _get_observation(self) -> tuple[dict, dict]:
        observation = {"image": np.ascontiguousarray(self.sim.last_event.frame), "text": self.feedback}
        info = {
            "state": {"target": self._describe_location(self.target), "visible": self._describe_visible_objects()},
            "tasks": "NAVIGATION_DATA's tasks" if self.held_out_tasks else "the scenes' own objects",
        }
        return observation, info

    def _describe_location(self, point: FloorPoint) -> str:
        """Return the distance and direction of `point` from the agent, such as "3.0 m ahead"."""
        agent_point, heading = self._get_agent_pose()
        dx = point[0] - agent_point[0]
        dz = point[1] - agent_point[1]
        bearing = math.degrees(math.atan2(dx, dz)) - heading
        direction = DIRECTION_NAMES[round(bearing / 90) % 4]
        return f"{math.dist(agent_point, point):.1f} m {direction}"

    def _describe_visible_objects(self) -> list[str]:
        """Return the name and location of each of the `MAX_STATE_OBJECTS` nearest visible objects."""
        objects = self.sim.last_event.metadata["objects"]
        visible_objects = [scene_object for scene_object in objects if scene_object["visible"]]
        visible_objects.sort(key=lambda scene_object: scene_object["distance"])
        descriptions = []
        for scene_object in visible_objects[:MAX_STATE_OBJECTS]:
            name = format_object_type(scene_object["objectType"])
            location = self._describe_location(project_to_floor(scene_object["position"]))
            descriptions.append(f"{name}: {location}")
        return descriptions

    def expert_action(self) -> str:
        agent_point, heading = self._get_agent_pose()
        path = find_shortest_path(self.reachable_positions, agent_point, heading, self.target)
        return path[0] if path else "rotate right"

    def close(self) -> None:
        self.sim.stop()
