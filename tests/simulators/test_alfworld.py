"""ALFWorld's official and generated games on the TextWorld engine, and the AI2-THOR adapter against a mock."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import get_real_data_directory, make_tiny_config

from vldac_lib import evaluate, make_env_pool
from vldac_lib.envs import EVAL_SEED_START, make_env, validate_step_result
from vldac_lib.errors import UsageError
from vldac_lib.simulators.alfworld import generator, thor
from vldac_lib.simulators.alfworld.text import AlfWorld


def test_expert_wins_each_official_game_once(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(get_real_data_directory("alfworld")))
    result = evaluate(policy="expert", env="alfworld", config="cpu", num_envs=2)
    assert result["episodes"] == 6
    assert result["tasks"] == "official valid_seen, 6 games"
    success_rates = {task_type: metrics["success_rate"] for task_type, metrics in result["kinds"].items()}
    assert success_rates == dict.fromkeys(generator.TASK_TYPES, 1)


def test_training_without_the_train_split_is_a_usage_error(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(get_real_data_directory("alfworld")))
    with pytest.raises(UsageError, match=r"train holds no games\. Run alfworld-download"):
        make_env_pool(make_tiny_config(env="alfworld"))


def convert_to_current_grammar(game_path):
    """Rewrite an official game with the installed package's grammar and domain, and with a byte order mark."""
    from alfworld import info

    game = json.loads(game_path.read_text())
    game["grammar"] = Path(info.ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", "put some book on sidetable")
    game["pddl_domain"] = Path(info.ALFRED_PDDL_PATH).read_text()
    game_path.write_text(json.dumps(game), encoding="utf-8-sig")


def test_expert_wins_an_official_game_in_both_grammars(tmp_path, monkeypatch):
    (task_directory,) = get_real_data_directory("alfworld").glob("*/valid_seen/pick_and_place_simple*")
    for split in ("valid_seen", "valid_unseen"):
        shutil.copytree(task_directory, tmp_path / "json_2.1.1" / split / task_directory.name)
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    (unseen_game_path,) = tmp_path.glob("*/valid_unseen/*/*/game.tw-pddl")
    convert_to_current_grammar(unseen_game_path)

    for env_name, expected_last_command in (("alfworld", "put book"), ("alfworld-unseen", "move book")):
        env = make_env(env_name).unwrapped
        _, info = env.reset(seed=EVAL_SEED_START)
        assert info["task"] == "put some book on sidetable."
        while not env.success:
            action = env.expert_action()
            env.step(action)
        assert action.startswith(expected_last_command)


def test_generated_games_cover_all_task_types_in_disjoint_rooms(monkeypatch):
    load_room = generator.load_room
    loaded_room_ids = []

    def record_and_load_room(room_id):
        loaded_room_ids.append(room_id)
        return load_room(room_id)

    monkeypatch.setattr(generator, "load_room", record_and_load_room)
    env = AlfWorld(split=None)

    def collect_room_ids(held_out):
        loaded_room_ids.clear()
        env.np_random = np.random.default_rng(0)
        task_types = set()
        for _ in range(200):
            task_type, _ = generator.generate_game(env._sample_choice, held_out)
            task_types.add(task_type)
        assert task_types == set(generator.TASK_TYPES)
        return set(loaded_room_ids)

    training_room_ids = collect_room_ids(held_out=False)
    held_out_room_ids = collect_room_ids(held_out=True)
    assert training_room_ids.isdisjoint(held_out_room_ids)
    assert len(held_out_room_ids) == 24

    for seed, expected_room_ids in ((0, generator.TRAINING_ROOM_IDS), (EVAL_SEED_START, held_out_room_ids)):
        _, info = env.reset(seed=seed)
        assert info["tasks"] == "generated households"
        assert loaded_room_ids[-1] in expected_room_ids


@pytest.mark.parametrize(
    ("env_name", "data_directory", "expected_message"),
    [
        ("alfworld", "nonexistent", "holds no games. Run alfworld-download"),
        ("alfworld-unseen", None, "alfworld-download"),
        ("alfworld-thor", None, "alfworld-download"),
        ("alfworld-thor", ".", "set DISPLAY"),
    ],
)
def test_missing_data_or_display_is_reported_with_its_remedy(
    env_name, data_directory, expected_message, tmp_path, monkeypatch
):
    (tmp_path / "json_2.1.1").mkdir()
    monkeypatch.delenv("DISPLAY", raising=False)
    if data_directory:
        monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / data_directory))
    with pytest.raises(UsageError, match=expected_message):
        make_env_pool(make_tiny_config(env=env_name))
    assert not (tmp_path / "nonexistent").exists()


class MockThorSimulator:
    """Follows `AlfredThorEnv`: batched values, BGR frames, no reward, and a task from the global random generator.

    Each "work" action meets one of two goal conditions.
    """

    def reset(self):
        (self.game_path,) = self.json_file_list
        self.met_condition_count = 0
        intro = f"-= Welcome to TextWorld, ALFRED! =-\n\nYou see a desk 1.\n\nYour task is to: task {random.random()}"
        return [intro], self.get_infos()

    def step(self, actions):
        if actions == ["work"]:
            self.met_condition_count += 1
        infos = self.get_infos()
        return ["You did."], None, infos["won"], infos

    def get_infos(self):
        return {
            "admissible_commands": [["look", "work"]],
            "won": [self.met_condition_count == 2],
            "extra.expert_plan": [["work"]],
            "goal_condition_success_rate": [self.met_condition_count / 2],
        }

    def get_frames(self):
        bgr_pixel = np.array([0, 100, 200], np.uint8)
        return np.broadcast_to(bgr_pixel, (1, 300, 300, 3))


THOR_TRIAL_PATH = "pick_two_obj_and_place-A/trial"


@pytest.fixture
def thor_env(tmp_path, monkeypatch):
    for split in ("train", "valid_seen"):
        trial_directory = tmp_path / "json_2.1.1" / split / THOR_TRIAL_PATH
        trial_directory.mkdir(parents=True)
        (trial_directory / "game.tw-pddl").write_text('{"solvable": true}')
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(thor, "start_simulator", MockThorSimulator)
    return make_env("alfworld-thor").unwrapped


def test_thor_observation_has_an_rgb_image_and_the_room_description(thor_env):
    result = validate_step_result(*thor_env.reset(seed=EVAL_SEED_START))
    assert result.image[0, 0].tolist() == [200, 100, 0]
    assert result.text == "You see a desk 1."


def test_thor_seed_determines_the_split_and_the_task(thor_env, tmp_path):
    held_out_result = validate_step_result(*thor_env.reset(seed=EVAL_SEED_START))
    expected_path = tmp_path / "json_2.1.1" / "valid_seen" / THOR_TRIAL_PATH / "traj_data.json"
    assert thor_env.simulator.game_path == str(expected_path)

    _, repeated_info = thor_env.reset(seed=EVAL_SEED_START)
    assert repeated_info["task"] == held_out_result.task

    training_result = validate_step_result(*thor_env.reset(seed=0))
    assert dict(training_result.labels)["tasks"] == "official train, 1 games"


def test_thor_rewards_progress_once_and_success(thor_env):
    thor_env.reset(seed=EVAL_SEED_START)
    outcomes = []
    for action in (thor_env.expert_action(), "look", "invalid", "work"):
        _, reward, terminated, _, _ = thor_env.step(action)
        outcomes.append((reward, terminated))
    assert outcomes == [(0.5, False), (0, False), (0, False), (1.5, True)]
