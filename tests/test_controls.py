"""The evaluation controls change the frames that a policy sees, and nothing else."""

import numpy as np
import pytest
from helpers import make_tiny_config

from vldac_lib import evaluate, make_env_pool
from vldac_lib.envs import EVAL_SEED_START
from vldac_lib.errors import UsageError


def run_actions(env_name, actions, control=None, seed=EVAL_SEED_START):
    """Return the results of the reset and of each step."""
    with make_env_pool(make_tiny_config(env=env_name, num_envs=1), "random", control=control) as env_pool:
        results = [env_pool.reset({0: seed})[0]]
        for action in actions:
            results.append(env_pool.step({0: action})[0])
    return results


def get_rewards(results):
    return [result.reward for result in results]


def test_other_frames_shows_the_next_seeds_frames_and_keeps_the_rewards():
    env_name = "toy_envs:LongColors-v0"
    actions = ["left"] * 5
    plain_results = run_actions(env_name, actions)
    next_seed_results = run_actions(env_name, actions, seed=EVAL_SEED_START + 1)
    controlled_results = run_actions(env_name, actions, "other_frames")
    for actual, expected in zip(controlled_results, next_seed_results, strict=True):
        assert np.array_equal(actual.image, expected.image)
    assert get_rewards(controlled_results) == get_rewards(plain_results)
    assert get_rewards(controlled_results) != get_rewards(next_seed_results)


def test_redrawn_changes_the_appearance_deterministically():
    plain_results = run_actions("miniworld-hallway", ["forward"])
    redrawn_results = run_actions("miniworld-hallway", ["forward"], "redrawn")
    repeated_results = run_actions("miniworld-hallway", ["forward"], "redrawn")
    assert np.abs(plain_results[0].image.astype(int) - redrawn_results[0].image).mean() > 5
    assert np.array_equal(redrawn_results[1].image, repeated_results[1].image)


def test_no_control_changes_the_experts_outcomes():
    options = {"policy": "expert", "env": "miniworld-hallway", "episodes": 4}
    expected = evaluate(**options)["outcomes"]
    assert evaluate(**options, redrawn=True)["outcomes"] == expected
    assert evaluate(**options, other_frames=True)["outcomes"] == expected


def test_a_control_that_cannot_apply_is_refused():
    with pytest.raises(UsageError, match="no redraw"):
        evaluate(policy="random", env="numberline", redrawn=True)
    with pytest.raises(UsageError, match="choose one"):
        evaluate(policy="random", env="numberline", blind=True, other_frames=True)
