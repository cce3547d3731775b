"""Tuning sets share no task with the test set, or are refused. Also which held-out episodes evaluation reports."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import eval as eval_script
from vldac_lib.config import Config
from vldac_lib.distributed import ProcessGroup
from vldac_lib.env_server import EnvLimits
from vldac_lib.envs import EVAL_SEED_START, EVAL_SET_STRIDE, make_env
from vldac_lib.errors import PromptTooLongError, RunError, UsageError
from vldac_lib.held_out import get_held_out_seeds
from vldac_lib.periodic_evaluation import PeriodicEvaluator
from vldac_lib.simulators.alfworld import games
from vldac_lib.simulators.navigation import env as navigation
from vldac_lib.simulators.svg import env as svg
from vldac_lib.simulators.svg.dataset import find_target_files

TUNING_SEED = EVAL_SEED_START + EVAL_SET_STRIDE
FINITE_ENV_SOURCE = """
import gymnasium as gym
from toy_envs import Colors

class Finite(Colors):
    held_out_tasks = 3

class Tunable(Finite):
    tuning_tasks = 2

gym.register("Finite-v0", Finite)
gym.register("Tunable-v0", Tunable)
"""


def make_mock_pool(held_out_count, tuning_count):
    return SimpleNamespace(limits_by_name={"svg": EnvLimits(2, held_out_count, tuning_count)})


def evaluate(**options):
    return eval_script.evaluate(eval_script.EvalConfig(policy="random", config="cpu", num_envs=1, **options))


@pytest.mark.parametrize(
    ("task_counts", "set_index", "expected"),
    [
        ((None, None), 0, range(EVAL_SEED_START, EVAL_SEED_START + 10)),
        ((None, None), 1, range(TUNING_SEED, TUNING_SEED + 10)),
        ((3, None), 0, range(EVAL_SEED_START, EVAL_SEED_START + 3)),
        ((3, 5), 1, range(TUNING_SEED, TUNING_SEED + 5)),
    ],
)
def test_a_set_has_at_most_one_episode_per_task(task_counts, set_index, expected):
    assert get_held_out_seeds(make_mock_pool(*task_counts), set_index, 10) == expected


@pytest.mark.parametrize("tuning_count", [None, 0])
def test_a_set_that_would_repeat_the_test_tasks_is_refused(tuning_count):
    with pytest.raises(UsageError, match=r"--seed is 2, but svg has no tuning tasks.*vldac-tuning"):
        get_held_out_seeds(make_mock_pool(3, tuning_count), 2, 10)


def test_a_users_finite_environment_needs_tuning_tasks(tmp_path, monkeypatch):
    (tmp_path / "finite_envs.py").write_text(FINITE_ENV_SOURCE)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="`tuning_tasks` attribute"):
        evaluate(env="finite_envs:Finite-v0", seed=1)
    outcomes = evaluate(env="finite_envs:Tunable-v0", seed=1)["outcomes"]
    assert [outcome["seed"] for outcome in outcomes] == [TUNING_SEED, TUNING_SEED + 1]


def make_evaluator(eval_every, tuning_count):
    env_pool = make_mock_pool(3, tuning_count)
    collector = SimpleNamespace(prompt_builder=None, env_pool=env_pool, process_group=ProcessGroup())
    return PeriodicEvaluator(Config.without_presets(env="svg", eval_every=eval_every), None, collector, None, {})


def test_evaluation_during_training_needs_a_tuning_set(capsys):
    assert make_evaluator(8, tuning_count=2).is_due({"step": 8}, None, is_last_update=False)
    assert not make_evaluator(0, tuning_count=0).is_enabled
    assert capsys.readouterr().err == ""

    assert not make_evaluator(None, tuning_count=0).is_due({"step": 10**6}, None, is_last_update=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Evaluation during training is off: svg has no tuning tasks")
    with pytest.raises(UsageError, match=r"--eval-every is 8.*Use --eval-every 0"):
        make_evaluator(8, tuning_count=0)


def test_alfworld_tunes_on_the_games_that_only_valid_train_has(tmp_path):
    for split, trials in {"train": "ab", "valid_seen": "cd", "valid_unseen": "e", "valid_train": "acefg"}.items():
        for trial in trials:
            game_path = tmp_path / split / "pick_two_obj_and_place-A" / trial / "game.tw-pddl"
            game_path.parent.mkdir(parents=True)
            game_path.write_text('{"solvable": true}')

    def collect_trials(set_index):
        eval_indices = range(set_index * EVAL_SET_STRIDE, set_index * EVAL_SET_STRIDE + 6)
        return {games.select_game(tmp_path, "valid_seen", index, None)[0].parent.name for index in eval_indices}

    assert collect_trials(0) == {"c", "d"}
    assert collect_trials(1) == collect_trials(2) == {"f", "g"}


def test_webshop_tunes_on_other_goals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    env = make_env("webshop").unwrapped

    def collect_goal_indices(first_index, count):
        goal_indices = set()
        for eval_index in range(first_index, first_index + count):
            env.eval_index = eval_index
            goal_indices.add(env._select_goal_index())
        assert len(goal_indices) == count
        return goal_indices

    test_indices = collect_goal_indices(0, env.held_out_tasks)
    assert test_indices == set(range(env.held_out_tasks))
    assert test_indices.isdisjoint(collect_goal_indices(EVAL_SET_STRIDE, env.tuning_tasks))


def test_svg_tunes_on_its_subdirectory_and_keeps_the_other_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(svg, "load_image_encoder", lambda metric: None)
    for index in range(12):
        (tmp_path / f"{index}.svg").write_text(str(index))
    expected = find_target_files.__wrapped__(str(tmp_path))
    tuning_path = tmp_path / "vldac-tuning/0.svg"
    tuning_path.parent.mkdir()
    tuning_path.write_text("x")

    env = make_env("svg", data_path=str(tmp_path)).unwrapped
    assert env.target_files == (expected.train_paths, expected.eval_paths, [tuning_path])
    assert env.tuning_tasks == 1
    env.eval_index = EVAL_SET_STRIDE
    assert env._select_target_file(env.target_files) == tuning_path

    tuning_path.write_bytes(expected.eval_paths[0].read_bytes())
    with pytest.raises(UsageError, match="is a copy of"):
        find_target_files.__wrapped__(str(tmp_path))


def make_navigation_task(scene, instruction, x):
    pose = {"position": {"x": x, "y": 0.9, "z": 0}, "rotation": 0, "horizon": 0}
    return {"scene": scene, "instruction": instruction, "target_position": {"x": 3, "z": 0}, "agentPose": pose}


def test_navigation_tunes_on_the_files_tuning_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(navigation, "start_controller", lambda: None)
    path = tmp_path / "tasks.json"
    tasks = [make_navigation_task("FloorPlan1", "train", 0), make_navigation_task("FloorPlan5", "test", 0)]
    path.write_text(json.dumps({"tasks": tasks, "tuning_tasks": [make_navigation_task("FloorPlan5", "tune", 1)]}))
    env = make_env("navigation", data_path=str(path)).unwrapped
    for eval_index, expected in ((None, "train"), (0, "test"), (EVAL_SET_STRIDE, "tune")):
        env.eval_index = eval_index
        assert env._select_loaded_task().instruction == expected

    path.write_text(json.dumps({"tasks": tasks, "tuning_tasks": [make_navigation_task("FloorPlan5", "tune", 0)]}))
    with pytest.raises(UsageError, match="task 1 of `tuning_tasks`"):
        make_env("navigation", data_path=str(path))


def test_the_video_has_the_first_episodes_and_only_they_record_frames(tmp_path, monkeypatch):
    frame_counts = {}
    video_seeds = []
    summarize_episode = eval_script.summarize_episode
    add_episode = eval_script.VideoWriter.add_episode

    def count_frames_and_summarize(episode):
        frame_counts[episode.seed - EVAL_SEED_START] = len(episode.frames)
        return summarize_episode(episode)

    def record_seed_and_add(video, episode):
        video_seeds.append(episode.seed - EVAL_SEED_START)
        add_episode(video, episode)

    monkeypatch.setattr(eval_script, "summarize_episode", count_frames_and_summarize)
    monkeypatch.setattr(eval_script.VideoWriter, "add_episode", record_seed_and_add)
    evaluate(env="toy_envs:Colors-v0", episodes=4, video=str(tmp_path / "video.gif"), video_episodes=2)
    assert frame_counts == {0: 2, 1: 2, 2: 0, 3: 0}
    assert video_seeds == [0, 1]
    assert (tmp_path / "video.gif").exists()


def test_there_is_no_score_if_no_prompt_fits(monkeypatch):
    def refuse_prompt(episodes, rngs):
        raise PromptTooLongError("the prompt is too long", episodes[0].prompt)

    monkeypatch.setattr(eval_script, "open_agent", lambda *_: nullcontext(refuse_prompt))
    with pytest.raises(RunError, match="no prompt of toy_envs:Colors-v0 fits"):
        evaluate(env="toy_envs:Colors-v0", episodes=3)
