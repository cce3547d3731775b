"""Converts skills into ManiSkill control steps."""

import math

import numpy as np

from vldac_lib.simulators.primitive_skill.scene import (
    ARM_BASE_POSITION,
    MILLIMETRES_PER_METRE,
    TabletopScene,
    convert_to_metres,
)
from vldac_lib.simulators.primitive_skill.skills import Point, Skill

HOME_POSITION = (-200, 0, 250)
TRAVEL_HEIGHT = 200
TRAVEL_SPEED = 25  # millimetres per control step
PUSH_SPEED = 8
POSITION_TOLERANCE = 2
MAX_SETTLE_STEPS = 20

GRIPPER_OPEN = 1
GRIPPER_CLOSED = -1
GRIPPER_STEPS = 6  # control steps to open or close
DOWNWARD_ORIENTATION = (math.pi, 0, 0)  # Euler angles


class ArmController:
    """Moves the gripper in straight lines, pointing down. Create one after each `reset` of `sim`."""

    def __init__(self, sim: TabletopScene) -> None:
        self.sim = sim
        self.position_command = self._get_gripper_position()
        self.gripper_command = GRIPPER_OPEN

    def execute_skill(self, skill: Skill) -> None:
        """Approach the skill's first point from above, perform the skill, and rise to `TRAVEL_HEIGHT`."""
        start = skill.points[0]
        end = skill.points[-1]
        if skill.name == "pick":
            self._set_gripper(GRIPPER_OPEN)
            self._approach_from_above(start)
            self._set_gripper(GRIPPER_CLOSED)
        elif skill.name == "place":
            self._approach_from_above(start)
            self._set_gripper(GRIPPER_OPEN)
        else:
            self._set_gripper(GRIPPER_CLOSED)
            self._approach_from_above(start)
            self._move_to(end, PUSH_SPEED)
        self._move_above(end)

    def move_home(self) -> None:
        self._move_to(HOME_POSITION)

    def _approach_from_above(self, point: Point) -> None:
        self._move_above(point)
        self._move_to(point)

    def _move_above(self, point: Point) -> None:
        x, y, _ = point
        self._move_to((x, y, TRAVEL_HEIGHT))

    def _move_to(self, target: Point, speed: float = TRAVEL_SPEED) -> None:
        """Command waypoints at most `speed` millimetres apart, then wait for the gripper to reach `target`."""
        step_count = 1 + int(math.dist(self.position_command, target) / speed)
        waypoints = np.linspace(self.position_command, target, step_count + 1)[1:]
        for waypoint in waypoints:
            self.position_command = waypoint
            self._step_simulation()
        for _ in range(MAX_SETTLE_STEPS):
            if math.dist(self._get_gripper_position(), target) < POSITION_TOLERANCE:
                break
            self._step_simulation()

    def _set_gripper(self, command: int) -> None:
        self.gripper_command = command
        for _ in range(GRIPPER_STEPS):
            self._step_simulation()

    def _step_simulation(self) -> None:
        position_from_base = convert_to_metres(self.position_command - ARM_BASE_POSITION)
        control = np.array([*position_from_base, *DOWNWARD_ORIENTATION, self.gripper_command], np.float32)
        self.sim.step(control)

    def _get_gripper_position(self) -> np.ndarray:
        """Return the position of the tool center point, of shape [3]."""
        return MILLIMETRES_PER_METRE * self.sim.agent.tcp.pose.p[0].numpy()
