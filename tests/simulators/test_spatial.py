"""The spatial task: its score against worked examples, and its frames against its ground-truth state."""

import json
import math

import numpy as np
import pytest

from vldac_lib.envs import make_env
from vldac_lib.simulators.spatial import BOX_COUNT, SUCCESS_THRESHOLD
from vldac_lib.simulators.spatial_map import Pose, format_map, parse_map, score_map

TRUE_MAP = {"red": Pose(3, 0, "north"), "blue": Pose(0, 3, "east"), "green": Pose(-3, 0, "west")}
MAX_SCORE = 9.0625


@pytest.fixture(scope="module")
def env():
    return make_env("spatial").unwrapped


def reset_with_two_boxes(env, monkeypatch, red_facing):
    """Reset `env` with a red box in front of the agent, slightly to the right, and a blue box out of view."""
    box_map = {"red": Pose(1, 3, red_facing), "blue": Pose(-3, -1, "north")}
    monkeypatch.setattr(env, "_sample_task", lambda generate: box_map)
    return env.reset(seed=0)


def test_score_of_a_partly_correct_map():
    predicted_map = {"red": Pose(3, 0, "north"), "blue": Pose(0, 7, "east"), "grey": Pose(1, 1, "west")}
    position = math.exp(-(8**0.5) / 3) * 2 / 3
    expected = {
        "direction": 1 / 3,
        "facing": 2 / 3,
        "position": position,
        "coverage": 1 / 3,
        "score": 2.5 * (1 / 3 - 1 / 8 + 2 / 3 - 1 / 4 + position + 1 / 3),
    }
    assert score_map(predicted_map, TRUE_MAP, observed_count=1) == pytest.approx(expected)


def test_empty_map_scores_only_coverage_and_true_map_scores_the_maximum():
    assert score_map({}, TRUE_MAP, observed_count=3)["score"] == 2.5
    assert score_map(TRUE_MAP, TRUE_MAP, observed_count=3)["score"] == MAX_SCORE


def test_coincident_boxes_have_no_correct_direction():
    predicted_map = dict.fromkeys(TRUE_MAP, Pose(0, 0, "south"))
    assert score_map(predicted_map, TRUE_MAP, observed_count=3)["direction"] == 0


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("Red box: (3, 0) north; blue 9 9 south\nblue 0.0 3 EAST. green -3,0 west", id="prose"),
        pytest.param(json.dumps(TRUE_MAP), id="json"),
        pytest.param(format_map(TRUE_MAP), id="format_map"),
    ],
)
def test_map_is_parsed_from_prose_or_json(text):
    assert parse_map(text) == TRUE_MAP


def test_random_map_is_no_success_even_with_full_coverage(env):
    env.reset(seed=0)
    true_maps = [env._generate_map() for _ in range(3000)]
    scores = []
    for true_map in true_maps:
        random_poses = env._generate_map().values()
        random_map = dict(zip(true_map, random_poses, strict=True))
        scores.append(score_map(random_map, true_map, BOX_COUNT)["score"])
    assert 4 < max(scores) < SUCCESS_THRESHOLD - 1


@pytest.mark.parametrize(("facing", "knob_direction"), [("east", 1), ("west", -1)])
def test_box_is_rendered_at_its_position_with_the_knob_on_its_facing_side(env, monkeypatch, facing, knob_direction):
    observation, info = reset_with_two_boxes(env, monkeypatch, facing)
    assert info["state"]["in view"] == ["red"]

    image = observation["image"].astype(int)
    red_mask = (image[..., 0] > 100) & (image[..., 1:].max(axis=-1) < 30)
    _, red_columns = np.nonzero(red_mask)
    assert red_columns.mean() == pytest.approx(192 * (1 + 1 / 3), abs=6)

    white_mask = image[:255].min(axis=-1) == 255
    _, knob_columns = np.nonzero(white_mask)
    knob_offset = knob_columns.mean() - red_columns.mean()
    assert 8 < knob_direction * knob_offset < 24


def test_go_to_moves_the_camera_only_to_a_visible_box(env, monkeypatch):
    reset_with_two_boxes(env, monkeypatch, "west")
    observation, _, _, _, _ = env.step("go to blue")
    assert "failed" in observation["text"]
    assert env.observed_colours == {"red"}

    _, _, _, _, info = env.step("go to red")
    assert info["state"]["you"] == [1, 3, 90]

    env.step("turn around")
    observation, _, _, _, info = env.step("turn right 45")
    assert info["state"]["in view"] == ["blue"]
    centre_red_and_green = observation["image"][200:260, 188:196, :2]
    assert centre_red_and_green.max(axis=-1).min() < 10  # some pixel is pure blue


def test_move_limit_is_penalized_and_starts_the_answer_phase():
    env = make_env("spatial")
    env.reset(seed=0)
    rewards = []
    for _ in range(10):
        _, reward, _, _, info = env.step("turn left 90")
        rewards.append(reward)
    assert rewards == [-0.1] * 9 + [-2.1]
    assert info["actions"] is None

    _, reward, terminated, _, _ = env.step(env.unwrapped.expert_action())
    assert (reward, terminated) == (MAX_SCORE, True)
