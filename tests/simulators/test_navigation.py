"""Navigation on the real AI2-THOR client, with a fake in place of Unity."""

import itertools
import json
import math

import numpy as np
import pytest

from vldac_lib.envs import EVAL_SEED_START, make_env, validate_step_result
from vldac_lib.errors import UsageError
from vldac_lib.simulators.navigation.tasks import SCENES, load_tasks

TASK_WITHOUT_SCENE = {
    "instruction": "I am thirsty.",
    "target_position": {"x": 3, "y": 1, "z": 0},
    "agentPose": {"position": {"x": 0, "y": 0.9, "z": 0}, "rotation": 90, "horizon": 30},
}
TRAIN_TASK = {**TASK_WITHOUT_SCENE, "scene": "FloorPlan1"}
EVAL_TASK = {**TASK_WITHOUT_SCENE, "scene": "FloorPlan205_physics"}
FRAME_COLOR = [200, 100, 50]


class FakeRoom:
    """Answers AI2-THOR's actions for a room of 4 m by 4 m, which a wall with a gap divides in half."""

    CELLS_PER_METRE = 4
    OBJECTS = (("Fridge", 3.9, 0), ("CoffeeMachine", 0, 3.9), ("Chair", 1, 1), ("Chair", 3, 3), ("Floor", 2, 2))
    MOVES = ("MoveAhead", "MoveRight", "MoveBack", "MoveLeft")
    NO_OP_ACTIONS = ("none", "Reset", "Initialize", "LookUp", "LookDown")

    def __init__(self):
        self.position = (0, 0)
        self.heading = 0
        wall_cells = {(x, 8) for x in range(12)}
        self.free_cells = set(itertools.product(range(17), repeat=2)) - wall_cells
        self.query_results = {
            "GetScenesInBuild": [f"{scene}_physics" for scene in SCENES],
            "GetReachablePositions": [
                {"x": x / self.CELLS_PER_METRE, "y": 0.9, "z": z / self.CELLS_PER_METRE} for x, z in self.free_cells
            ],
        }

    def apply_action(self, request):
        """Return the metadata of the resulting event."""
        name = request["action"]
        succeeded = True
        if name == "Teleport":
            assert {"horizon", "standing"} <= request.keys()
            self.position = (request["position"]["x"], request["position"]["z"])
            self.heading = request["rotation"]["y"]
        elif name in self.MOVES:
            succeeded = self.move_agent(90 * self.MOVES.index(name), request["moveMagnitude"])
        elif name == "RotateRight":
            self.heading += request["degrees"]
        elif name == "RotateLeft":
            self.heading -= request["degrees"]
        else:
            assert name in self.NO_OP_ACTIONS or name in self.query_results
        return {
            "screenWidth": 255,
            "screenHeight": 255,
            "thirdPartyCameras": None,
            "colors": None,
            "lastActionSuccess": succeeded,
            "errorCode": None,
            "errorMessage": "SECRET is in the way",
            "actionReturn": self.query_results.get(name),
            "objects": [self.describe_object(*scene_object) for scene_object in self.OBJECTS],
            "agent": {"position": {"x": self.position[0], "z": self.position[1]}, "rotation": {"y": self.heading}},
        }

    def move_agent(self, degrees_from_heading, distance):
        """Return whether the move was possible."""
        direction = math.radians(self.heading + degrees_from_heading)
        offset = distance * np.array([math.sin(direction), math.cos(direction)])
        midpoint = self.position + offset / 2
        end = self.position + offset
        for point in (midpoint, end):
            cell = tuple((self.CELLS_PER_METRE * point).round())
            if cell not in self.free_cells:
                return False
        self.position = tuple(end.tolist())
        return True

    def describe_object(self, object_type, x, z):
        return {
            "objectId": f"{object_type}|{x}",
            "objectType": object_type,
            "position": {"x": x, "y": 1, "z": z},
            "visible": object_type != "Floor",
            "distance": math.dist(self.position, (x, z)),
        }


@pytest.fixture
def fake_unity(monkeypatch):
    """Keep the client's own Controller and events, and replace its server with one that simulates a `FakeRoom`."""
    from ai2thor import controller, server

    class FakeServer(server.Server):
        def __init__(self, width, height):
            super().__init__(width, height, None)
            self.room = FakeRoom()
            self.last_request = {"action": "none"}

        def start(self):
            pass

        def stop(self):
            pass

        def send(self, action):
            self.last_request = json.loads(json.dumps(action))  # a request must be serializable

        def receive(self, timeout=None):
            metadata = self.room.apply_action(self.last_request)
            rgba_frame = np.full((255, 255, 4), (*FRAME_COLOR, 255), np.uint8)
            return self.create_event({"sequenceId": 0, "agents": [metadata]}, {"image": [rgba_frame.tobytes()]})

    class ControllerWithoutUnity(controller.Controller):
        def __init__(self, **settings):
            super().__init__(start_unity=False, **settings)

        def _build_server(self, host, port, width, height):
            self.server = FakeServer(width, height)

    monkeypatch.setattr(controller, "Controller", ControllerWithoutUnity)


def run_expert_episode(env):
    """Return the rewards and the last info."""
    rewards = []
    while True:
        _, reward, terminated, truncated, info = env.step(env.unwrapped.expert_action())
        rewards.append(reward)
        if terminated or truncated:
            return rewards, info


@pytest.mark.slow
def test_generated_tasks_are_solved_by_the_expert_and_split_by_scene(fake_unity):
    env = make_env("navigation")
    train_scenes = set()
    eval_scenes = set()
    instructions = set()
    for first_seed, scenes in ((0, train_scenes), (EVAL_SEED_START, eval_scenes)):
        for seed in range(first_seed, first_seed + 20):
            observation, info = env.reset(seed=seed)
            assert validate_step_result(observation, info).image[0, 0].tolist() == FRAME_COLOR
            assert len(info["actions"]) == 8
            _, repeated_info = env.reset(seed=seed)
            assert repeated_info == info
            scenes.add(env.unwrapped.sim.scene)
            instructions.add(info["task"])

            rewards, last_info = run_expert_episode(env)
            assert last_info["success"]
            assert len(rewards) > 1
            assert sum(rewards) == rewards[-1] == 10

    assert train_scenes.isdisjoint(eval_scenes)
    assert len(train_scenes) > 8
    assert len(eval_scenes) > 8
    assert instructions == {"Walk to the fridge.", "Walk to the coffee machine."}


@pytest.mark.slow
def test_tasks_come_from_navigation_data(fake_unity, tmp_path, monkeypatch):
    path = tmp_path / "base.json"
    path.write_text(json.dumps({"tasks": [TRAIN_TASK, EVAL_TASK]}))
    monkeypatch.setenv("NAVIGATION_DATA", str(path))
    env = make_env("navigation").unwrapped

    _, info = env.reset(seed=EVAL_SEED_START)
    assert info["task"] == "I am thirsty."
    assert env.held_out_tasks == 1
    assert env.sim.scene == "FloorPlan205_physics"
    assert info["state"]["target"] == "3.0 m ahead"
    assert info["state"]["visible"][-1] == "chair: 4.2 m ahead"

    observation, *_ = env.step("move back")
    assert observation["text"] == "You could not move back."
    for action in ("look up", "look down", "rotate right", "rotate left"):
        observation, *_ = env.step(action)
        assert observation["text"] == ""

    *_, info = env.step("rotate left")
    assert info["state"]["target"] == "3.0 m right"
    for expected in ((0, False), (0, False), (10, True)):
        _, reward, terminated, _, _ = env.step("move right")
        assert (reward, terminated) == expected


def test_task_file_may_have_a_byte_order_mark_and_crlf_line_endings(tmp_path):
    path = tmp_path / "tasks.json"
    path.write_text(json.dumps({"tasks": [TRAIN_TASK, EVAL_TASK]}, indent=1), "utf-8-sig", newline="\r\n")

    task = load_tasks(path)[1]

    assert task.scene == "FloorPlan205"
    assert task.instruction == "I am thirsty."
    assert task.target == (3, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[", "must be JSON with a list of `tasks`"),
        ({"tasks": [TRAIN_TASK, {"scene": "FloorPlan5"}]}, "task 2: KeyError"),
        ({"tasks": [{**TRAIN_TASK, "scene": "Kitchen"}]}, "none of iTHOR's scenes"),
        ({"tasks": [{**TRAIN_TASK, "target_position": {"x": math.nan, "z": 0}}]}, "not finite"),
        ({"tasks": [TRAIN_TASK]}, "both in held-out scenes"),
    ],
)
def test_invalid_task_file_raises_usage_error(tmp_path, content, message):
    path = tmp_path / "tasks.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=message):
        load_tasks(path)
