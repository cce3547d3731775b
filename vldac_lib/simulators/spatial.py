"""The spatial task: explore a generated MiniWorld room, then answer with a map of its boxes.

Map coordinates are x (east) and y (north), in metres from the agent's start. MiniWorld's are (x, height, -y).
"""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np

from vldac_lib.simulators.base import BaseEnv
from vldac_lib.simulators.miniworld import MINIMAL_WINDOW, require_opengl, restore_static_geometry
from vldac_lib.simulators.spatial_map import COLOURS, FACINGS, BoxMap, Pose, format_map, parse_map, score_map

IMAGE_SIZE = 384  # pixels
FIELD_OF_VIEW_DEGREES = 90
MAX_VISIBLE_OFFSET_DEGREES = 45.1  # half the field of view, plus a tolerance for boxes exactly on its edge
START_HEADING_DEGREES = 90  # north: headings are anticlockwise from east

BOX_COUNT = 5
MAX_COORDINATE = 4  # of a box, along either axis
# In metres.
ROOM_HALF_WIDTH = MAX_COORDINATE + 1.5
BOX_SIZE = 0.6
KNOB_SIZE = 0.22  # the knob is a small white cube on top of a box, which marks its facing
KNOB_OFFSET = 0.25  # from the centre of the box
KNOB_BRIGHTNESS = 2.0  # above 1, so that the knob is white in any lighting

MAX_MOVES = 10
MOVE_REWARD = -0.1
MOVE_LIMIT_PENALTY = 2.0  # for reaching `MAX_MOVES` without "done"
SUCCESS_THRESHOLD = 8.0  # on the map's score

TURN_DEGREES = {
    "turn left 45": 45,
    "turn left 90": 90,
    "turn right 45": -45,
    "turn right 90": -90,
    "turn around": 180,
}
GO_TO_PREFIX = "go to "
ANSWER_FORMAT = "the map, with a colour, x, y and facing for each box, as in: red 2 -3 north, blue -4 0 east"


def _list_box_positions() -> list[tuple[int, int]]:
    """Return the integer (x, y) at which a box may stand: all but the start and its eight neighbours."""
    coordinates = range(-MAX_COORDINATE, MAX_COORDINATE + 1)
    return [(x, y) for x, y in itertools.product(coordinates, coordinates) if abs(x) > 1 or abs(y) > 1]


BOX_POSITIONS = _list_box_positions()


@cache
def _define_room_class() -> Any:
    """Return the simulator's class. It is defined lazily, because importing `miniworld` needs `require_opengl`."""
    from miniworld.entity import Box
    from miniworld.miniworld import MiniWorldEnv

    class Room(MiniWorldEnv):
        """A square room. Each `reset` places the boxes of `box_map` and lists their knobs in `knobs`."""

        def __init__(self) -> None:
            self.box_map: BoxMap = {}  # the base constructor calls `reset`
            super().__init__(obs_width=IMAGE_SIZE, obs_height=IMAGE_SIZE, **MINIMAL_WINDOW)

        def _gen_world(self) -> None:
            self.add_rect_room(-ROOM_HALF_WIDTH, ROOM_HALF_WIDTH, -ROOM_HALF_WIDTH, ROOM_HALF_WIDTH)
            self.knobs = []
            for colour, pose in self.box_map.items():
                box_position = np.array([pose.x, 0, -pose.y], float)
                self.place_entity(Box(colour, BOX_SIZE), pos=box_position, dir=0)

                facing_radians = FACINGS.index(pose.facing) * math.pi / 2
                knob_x = pose.x + KNOB_OFFSET * math.cos(facing_radians)
                knob_z = -pose.y - KNOB_OFFSET * math.sin(facing_radians)
                knob = Box("grey", KNOB_SIZE)
                self.place_entity(knob, pos=np.array([knob_x, BOX_SIZE, knob_z]), dir=0)
                self.knobs.append(knob)
            self.place_entity(self.agent, pos=np.zeros(3), dir=0)

    return Room


class Spatial(BaseEnv):
    """An episode has two phases.

    In the exploration phase, the agent turns or goes to a visible box, until it says "done" or has made `MAX_MOVES`
    moves. In the answer phase, `actions` is None, and the first text that contains a map ends the episode with that
    map's score as its reward.
    """

    task = (
        "Explore this room, say `done`, and then map its coloured boxes. You start at x = 0, y = 0, facing north; x "
        "counts metres to the east, and y to the north. A box is 0.6 m wide, and faces the side of its white knob."
    )

    def __init__(self) -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE), has_text=True)
        with require_opengl():
            room_class = _define_room_class()
            self.simulator = room_class()

    @property
    def is_answer_phase(self) -> bool:
        return self.actions is None

    def expert_action(self) -> str:
        if self.is_answer_phase:
            return format_map(self.true_map)
        if len(self.observed_colours) == BOX_COUNT:
            return "done"
        return "turn right 90"

    def random_action(self) -> str:
        """Return an answer with the room's colours and random poses."""
        random_poses = self._generate_map().values()
        random_map = dict(zip(self.true_map, random_poses, strict=True))
        return format_map(random_map)

    def _generate_map(self) -> BoxMap:
        colours = sorted(self.np_random.choice(COLOURS, BOX_COUNT, replace=False).tolist())
        positions = self.np_random.choice(BOX_POSITIONS, BOX_COUNT, replace=False).tolist()
        box_map = {}
        for colour, (x, y) in zip(colours, positions, strict=True):
            box_map[colour] = Pose(x, y, self._sample_choice(FACINGS))
        return box_map

    def _reset_state(self) -> None:
        self.true_map = self._sample_task(self._generate_map)
        self._reset_simulator()
        self.position = (0.0, 0.0)
        self.heading_degrees = START_HEADING_DEGREES
        self.move_history: list[str] = []
        self.observed_colours: set[str] = set()
        self.scores: dict[str, float] = {}
        go_to_actions = [GO_TO_PREFIX + colour for colour in self.true_map]
        self.actions = [*TURN_DEGREES, *go_to_actions, "done"]
        self._update_view()

    def _reset_simulator(self) -> None:
        self.simulator.box_map = self.true_map
        self.simulator.shadow_window.switch_to()
        self.simulator.reset(seed=0)
        # `reset` assigns the camera's parameters and the entities' colours, so these overrides follow it.
        self.simulator.agent.cam_fov_y = FIELD_OF_VIEW_DEGREES
        for knob in self.simulator.knobs:
            knob.color_vec = np.full(3, KNOB_BRIGHTNESS)

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if self.is_answer_phase:
            return self._apply_answer(action)
        return self._apply_move(action), False

    def _apply_move(self, action: str) -> float:
        """Apply an action of the exploration phase, and return its reward."""
        history_entry = action
        if action in TURN_DEGREES:
            self.heading_degrees = (self.heading_degrees + TURN_DEGREES[action]) % 360
        elif action.startswith(GO_TO_PREFIX):
            colour = action.removeprefix(GO_TO_PREFIX)
            if colour in self._get_visible_colours():
                self.position = self.true_map[colour].position
            else:
                history_entry += " (failed: not in view)"
        self.move_history.append(history_entry)
        self._update_view()

        reward = MOVE_REWARD
        if action == "done":
            self.actions = None
        elif len(self.move_history) == MAX_MOVES:
            self.actions = None
            reward -= MOVE_LIMIT_PENALTY
        return reward

    def _apply_answer(self, answer: str) -> tuple[float, bool]:
        predicted_map = parse_map(answer)
        if not predicted_map:
            return 0.0, False
        self.scores = score_map(predicted_map, self.true_map, len(self.observed_colours))
        score = self.scores["score"]
        self.success = score >= SUCCESS_THRESHOLD
        return score, True

    def _update_view(self) -> None:
        """Render the frame at the agent's pose, and record the boxes in it as observed."""
        x, y = self.position
        self.simulator.agent.pos = np.array([x, 0, -y])
        self.simulator.agent.dir = math.radians(self.heading_degrees)
        restore_static_geometry(self.simulator)
        self.image = self.simulator.render_obs()
        self.observed_colours |= self._get_visible_colours()

    def _get_visible_colours(self) -> set[str]:
        """Return the colours of the boxes in the field of view. The camera is high enough that none is occluded."""
        x, y = self.position
        visible_colours = set()
        for colour, pose in self.true_map.items():
            if pose.position == self.position:
                continue
            bearing_degrees = math.degrees(math.atan2(pose.y - y, pose.x - x))
            offset_degrees = (bearing_degrees - self.heading_degrees + 180) % 360 - 180
            if abs(offset_degrees) < MAX_VISIBLE_OFFSET_DEGREES:
                visible_colours.add(colour)
        return visible_colours

    def _get_observation(self) -> tuple[dict, dict]:
        colours_text = ", ".join(self.true_map)
        history_text = ", ".join(self.move_history) or "none"
        text = f"Boxes: {colours_text}. Your moves so far, of {MAX_MOVES}: {history_text}."
        state = {
            "you": [*self.position, self.heading_degrees],
            "in view": sorted(self._get_visible_colours()),
            **self.true_map,
            **self.scores,
        }
        actions_text = ANSWER_FORMAT if self.is_answer_phase else ""
        return {"image": self.image.copy(), "text": text}, {"state": state, "actions_text": actions_text}
