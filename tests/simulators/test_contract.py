"""One contract for every built-in environment that runs without external data."""

from collections import defaultdict

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from helpers import make_tiny_config, read_jsonl, start_script, wait_for_success
from scripted_agents import make_scripted_collector

import vldac
from vldac_lib import checkpoint, envs, make_env_pool
from vldac_lib.simulators.formulas import find_formula

EXTERNAL_ENVS = {"alfworld-thor", "alfworld-unseen", "navigation", "svg-dreamsim"}  # need data, weights or Unity
ENV_NAMES = [name for name in envs.REGISTRY if name not in EXTERNAL_ENVS and not name.startswith("primitive-skill-")]
FAST_ENVS = {name for name in ENV_NAMES if not name.startswith(("miniworld", "alfworld", "primitive", "svg"))}
FAST_ENVS |= {"alfworld", "miniworld-onerooms6fast"}
INVALID_ACTIONS = ["", "nonsense", "__import__('os')._exit(1)", "click[nothing]", "search[]", "\0\n" * 5000]
# By the first word of the environment's name.
EXPERT_EPISODE_COUNTS = {"blackjack": 2000, "miniworld": 4, "alfworld": 18, "crafter": 6, "primitive": 40, "svg": 40}


@pytest.fixture(params=[pytest.param(name, marks=[] if name in FAST_ENVS else pytest.mark.slow) for name in ENV_NAMES])
def env_name(request):
    return request.param


def record_expert_observations(env_name, seeds, worker_count):
    """Return, by seed, up to three initial observations of the expert's episode. Each worker has one environment."""
    config = make_tiny_config(env=env_name, num_envs=worker_count, workers=worker_count)
    observations_by_seed = defaultdict(list)
    with make_env_pool(config, "expert") as env_pool:
        for start in range(0, len(seeds), worker_count):
            seeds_by_env = dict(enumerate(seeds[start : start + worker_count]))
            actions = {}
            for step_index in range(3):
                results = env_pool.step(actions) if step_index else env_pool.reset(seeds_by_env)
                actions = {}
                for env_index, result in results.items():
                    assert result.image is None or result.image.std() > 1
                    pixels = None if result.image is None else result.image.tobytes()
                    observations_by_seed[seeds_by_env[env_index]].append((result.task, result.text, pixels))
                    if result.scripted_action:
                        actions[env_index] = result.scripted_action
    return observations_by_seed


def is_points24_solvable(env, seed):
    _, info = env.reset(seed=seed)
    numbers = tuple(sorted(info["state"]["numbers"]))
    return bool(find_formula(numbers, "+-*/", 24))


def test_gymnasium_accepts_the_environment_and_invalid_actions_change_nothing(env_name):
    env = envs.make_env(env_name).unwrapped
    check_env(env, skip_render_check=True)
    observation, info = env.reset(seed=1)
    assert info["state"]
    assert envs.validate_step_result(observation, info).task
    for action in INVALID_ACTIONS:
        assert data_equivalence(env.step(action), (observation, 0.0, False, False, info), exact=True)


def test_a_seed_determines_the_episode_with_one_worker_or_eight(env_name):
    seeds = [*range(4), *range(envs.EVAL_SEED_START, envs.EVAL_SEED_START + 4)]
    observations_by_seed = record_expert_observations(env_name, seeds, worker_count=1)
    assert record_expert_observations(env_name, seeds, worker_count=8) == observations_by_seed
    distinct_episodes = {tuple(observations) for observations in observations_by_seed.values()}
    assert len(distinct_episodes) > 5


def test_the_expert_succeeds_through_the_real_prompt_and_parser(env_name):
    # The paper's limit of 128 steps is too low for the farthest starts in its larger rooms.
    max_episode_steps = 300 if env_name in ("miniworld-fourrooms", "miniworld-wallgap") else None
    episode_count = EXPERT_EPISODE_COUNTS.get(env_name.partition("-")[0], 100)
    result = vldac.evaluate(
        policy="expert",
        env=env_name,
        config="paper",
        episodes=episode_count,
        num_envs=2,
        max_episode_steps=max_episode_steps,
    )
    assert result["invalid_rate"] == 0
    if env_name == "blackjack":  # test_games.py shows that the expert is optimal
        assert result["mean_return"] == pytest.approx(-0.046, abs=0.06)
    elif env_name == "points24":
        env = envs.make_env(env_name)
        expected_successes = [is_points24_solvable(env, outcome["seed"]) for outcome in result["outcomes"]]
        assert [outcome["success"] for outcome in result["outcomes"]] == expected_successes
        assert 60 < sum(expected_successes) < 100
    else:
        assert result["success_rate"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("env_name", [name for name in ENV_NAMES if not name.startswith("miniworld")])
def test_the_smoke_preset_trains(env_name, tmp_path):
    wait_for_success(start_script("vldac.py", "--env", env_name, "--config", "smoke", "--out", tmp_path))
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [16, 32, 48]
    assert checkpoint.load_checkpoint(tmp_path)["progress"]["update"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("env_name", ["primitive-skill", "svg", "spatial"])
def test_the_smoke_preset_trains_vagen(env_name, tmp_path):
    wait_for_success(start_script("vagen.py", "--env", env_name, "--config", "smoke", "--out", tmp_path))
    final_metrics = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert final_metrics["step"] >= 48
    assert np.isfinite(final_metrics["policy_loss"])


def test_a_mixture_trains_one_policy_with_each_environments_own_defaults_and_metrics(smolvlm, tmp_path):
    env_names = ["miniworld-oneroom", "numberline", "sokoban-vagen"]
    config = make_tiny_config(
        smolvlm, env=" Miniworld, numberline,sokoban-vagen", out=str(tmp_path), num_envs=6, total_steps=72
    )
    assert (config.env_names, config.frames, config.max_episode_steps) == (env_names, None, None)
    with make_env_pool(config) as env_pool:
        assert list(env_pool.max_episode_steps.values()) == [128, 10, 3] * 2
        rollout = make_scripted_collector(config, env_pool, "").collect_steps(1)
    assert [len(prompt.images) for prompt in rollout.next_prompts] == [4, 1, 1] * 2

    vldac.train(config)
    final_metrics = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    episodes = read_jsonl(tmp_path / "episodes.jsonl")
    assert sum(episode["world"] == "miniworld-oneroom" for episode in episodes) < 2
    assert final_metrics["success_rate/miniworld-oneroom"] is None  # one of its first two episodes is still running
    pending_seeds = {episode["seed"] for episode in checkpoint.load_checkpoint(tmp_path)["progress"]["pending"]}
    counted_episodes = [episode for episode in episodes if episode["seed"] not in pending_seeds]
    success_rates = []
    for name in env_names[1:]:
        success_rate = np.mean([episode["success"] for episode in counted_episodes if episode["world"] == name])
        assert final_metrics[f"success_rate/{name}"] == success_rate
        success_rates.append(success_rate)
    assert final_metrics["success_rate"] == pytest.approx(np.mean(success_rates))

    mixture_result = vldac.evaluate(tmp_path, env="numberline,sokoban-vagen", episodes=5)
    numberline_result = vldac.evaluate(tmp_path, env="numberline", episodes=5)
    assert mixture_result["episodes"] == 10
    assert mixture_result["worlds"]["sokoban-vagen"]["max_episode_steps"] == 3
    assert mixture_result["outcomes"][:5] == numberline_result["outcomes"]
