"""The ManiSkill scene: a table, the arm, a camera and the objects of one task."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from vldac_lib.simulators.base import require_extra
from vldac_lib.simulators.primitive_skill.skills import Point
from vldac_lib.simulators.primitive_skill.tasks import (
    DRAWER_HALF_DEPTH,
    DRAWER_HALF_WIDTH,
    DRAWER_TRAVEL,
    OBJECT_HALF_SIZE,
    is_mat,
)
from vldac_lib.simulators.primitive_skill.vulkan import is_lavapipe_selected, load_lavapipe

load_lavapipe()  # SAPIEN reads VK_ICD_FILENAMES when it is imported

with require_extra('install it with pip install ".[primitive-skill]"'), warnings.catch_warnings(action="ignore"):
    import sapien
    import torch
    from mani_skill.envs.sapien_env import BaseEnv as ManiSkillEnv
    from mani_skill.sensors.camera import CameraConfig
    from mani_skill.utils.building import actors
    from mani_skill.utils.sapien_utils import look_at
    from mani_skill.utils.scene_builder.table import TableSceneBuilder

IMAGE_SIZE = 256
MILLIMETRES_PER_METRE = 1000
ARM_BASE_POSITION = (-615, 0, 0)
MAT_HALF_SIZE = (40, 40, 1)
OBJECT_COLORS = {  # by the first word of the object's name
    "red": (0.9, 0.05, 0.05),
    "green": (0.05, 0.7, 0.1),
    "purple": (0.45, 0.1, 0.8),
    "apple": (0.8, 0.1, 0.05),
}
CABINET_COLOR = (0.2, 0.3, 0.5)
DRAWER_COLOR = (0.9, 0.9, 0.9)


class Box(NamedTuple):
    center: Point
    half_size: Point


# The origin of both lists is on the table, below the center of the open drawer.
CABINET_BOXES = (
    # Top
    Box((DRAWER_TRAVEL, 0, 62), (DRAWER_HALF_DEPTH + 4, DRAWER_HALF_WIDTH + 14, 3)),
    # Back
    Box((DRAWER_TRAVEL + DRAWER_HALF_DEPTH + 12, 0, 32), (3, DRAWER_HALF_WIDTH + 14, 32)),
    # Sides
    Box((DRAWER_TRAVEL, -(DRAWER_HALF_WIDTH + 11), 30), (DRAWER_HALF_DEPTH + 4, 3, 30)),
    Box((DRAWER_TRAVEL, DRAWER_HALF_WIDTH + 11, 30), (DRAWER_HALF_DEPTH + 4, 3, 30)),
)
DRAWER_BOXES = (
    # Floor
    Box((0, 0, 5), (DRAWER_HALF_DEPTH, DRAWER_HALF_WIDTH, 3)),
    # Sides
    Box((0, -(DRAWER_HALF_WIDTH + 3), 25), (DRAWER_HALF_DEPTH, 3, 23)),
    Box((0, DRAWER_HALF_WIDTH + 3, 25), (DRAWER_HALF_DEPTH, 3, 23)),
    # Front and back
    Box((-(DRAWER_HALF_DEPTH + 3), 0, 25), (3, DRAWER_HALF_WIDTH + 6, 23)),
    Box((DRAWER_HALF_DEPTH + 3, 0, 25), (3, DRAWER_HALF_WIDTH + 6, 23)),
)


def convert_to_metres(lengths: Iterable[float]) -> list[float]:
    return [length / MILLIMETRES_PER_METRE for length in lengths]


class TabletopScene(ManiSkillEnv):
    """Each `reset` rebuilds the scene from `layout`, so that no contact state carries over between episodes.

    Attributes:
        layout: The initial position of each object, by name. Set it before `reset`.
        objects: ManiSkill's actor or articulation for each name in `layout`.
    """

    def __init__(self) -> None:
        self.layout: dict[str, Point] = {}
        use_gpu_rendering = torch.cuda.is_available() and not is_lavapipe_selected()
        super().__init__(
            robot_uids="panda",
            sim_backend="cpu",
            render_backend="gpu" if use_gpu_rendering else "cpu",
            reconfiguration_freq=1,
            obs_mode="none",
            reward_mode="none",
            control_mode="pd_ee_pose",
            render_mode="rgb_array",
        )

    def get_object_positions(self) -> dict[str, Point]:
        """Return the current position of each object, rounded to millimetres."""
        positions = {}
        for name, scene_object in self.objects.items():
            position = MILLIMETRES_PER_METRE * scene_object.pose.p[0]
            x, y, z = position.round().int().tolist()
            if name == "drawer":  # its pose is that of the fixed cabinet
                x += round(MILLIMETRES_PER_METRE * float(scene_object.qpos[0, 0]))
            positions[name] = (x, y, z)
        return positions

    def get_held_object(self) -> str | None:
        """Return the name of the object that the gripper grasps, or None."""
        for name, scene_object in self.objects.items():
            is_movable = name != "drawer" and not is_mat(name)
            if is_movable and self.agent.is_grasping(scene_object):
                return name
        return None

    # ManiSkill's hooks

    @property
    def _default_human_render_camera_configs(self) -> Any:
        pose = look_at(eye=[0.5, 0, 0.6], target=[0, 0, 0.03])  # metres
        return CameraConfig("camera", pose, width=IMAGE_SIZE, height=IMAGE_SIZE, fov=0.72, near=0.01, far=10)

    def _load_agent(self, options: dict) -> None:
        super()._load_agent(options, sapien.Pose(convert_to_metres(ARM_BASE_POSITION)))

    def _load_scene(self, options: dict) -> None:
        self.table_builder = TableSceneBuilder(self, robot_init_qpos_noise=0)
        self.table_builder.build()
        self.objects: dict[str, Any] = {}
        for name, position in self.layout.items():
            pose = sapien.Pose(convert_to_metres(position))
            if name == "drawer":
                self.objects[name] = self._build_cabinet(pose)
            elif is_mat(name):
                self.objects[name] = self._build_mat(name, pose)
            else:
                self.objects[name] = self._build_movable_object(name, pose)

    def _initialize_episode(self, env_idx: Any, options: dict) -> None:
        self.table_builder.initialize(env_idx)

    # Objects

    def _build_mat(self, name: str, pose: Any) -> Any:
        pale_color = [(1 + channel) / 2.5 for channel in _get_object_color(name)]
        return actors.build_box(
            self.scene,
            convert_to_metres(MAT_HALF_SIZE),
            color=[*pale_color, 1],
            name=name,
            initial_pose=pose,
            body_type="static",
            add_collision=False,
        )

    def _build_movable_object(self, name: str, pose: Any) -> Any:
        build_actor = actors.build_sphere if name == "apple" else actors.build_cube
        half_size = OBJECT_HALF_SIZE / MILLIMETRES_PER_METRE
        actor = build_actor(self.scene, half_size, color=[*_get_object_color(name), 1], name=name, initial_pose=pose)
        actor.angular_damping = 10  # without it, the apple never stops rolling
        return actor

    def _build_cabinet(self, pose: Any) -> Any:
        """Build a fixed cabinet with an open drawer on a prismatic joint."""
        builder = self.scene.create_articulation_builder()

        cabinet_link = builder.create_link_builder()
        cabinet_link.set_name("cabinet")
        _add_boxes(cabinet_link, CABINET_BOXES, CABINET_COLOR)

        drawer_link = builder.create_link_builder(cabinet_link)
        drawer_link.set_name("tray")
        drawer_link.set_joint_name("slide")
        joint_limits = [convert_to_metres((0, DRAWER_TRAVEL))]
        drawer_link.set_joint_properties("prismatic", joint_limits, sapien.Pose(), sapien.Pose(), damping=20)
        _add_boxes(drawer_link, DRAWER_BOXES, DRAWER_COLOR)

        builder.initial_pose = pose
        return builder.build("drawer", fix_root_link=True)


def _get_object_color(name: str) -> tuple[float, float, float]:
    return OBJECT_COLORS[name.split()[0]]


def _add_boxes(link_builder: Any, boxes: Iterable[Box], color: tuple[float, float, float]) -> None:
    for box in boxes:
        center = convert_to_metres(box.center)
        half_size = convert_to_metres(box.half_size)
        link_builder.add_box_collision(sapien.Pose(center), half_size)
        link_builder.add_box_visual(sapien.Pose(center), half_size, material=color)
