"""Evaluation on held-out episodes, from Python and as a command."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from helpers import start_script, wait_for_success

from vldac_lib import evaluate
from vldac_lib.envs import EVAL_SEED_START
from vldac_lib.errors import UsageError

REGISTRATION = """
import gymnasium as gym

gym.register("Mine-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=MAX_STEPS)
"""


def run_eval_command(*flags, **options):
    return json.loads(wait_for_success(start_script("eval.py", *flags, "--json", **options)))


def evaluate_with_workers(worker_count, directory):
    settings_path = directory / "workers.yaml"
    settings_path.write_text(f"workers: {worker_count}")
    return evaluate(policy="random", env="miniworld", config=f"cpu,{settings_path}", episodes=20, num_envs=worker_count)


def test_any_number_of_workers_runs_each_episode_once(tmp_path):
    result = evaluate_with_workers(1, tmp_path)
    assert evaluate_with_workers(8, tmp_path) == result
    assert [outcome["seed"] for outcome in result["outcomes"]] == list(range(EVAL_SEED_START, EVAL_SEED_START + 20))
    assert {1, 30} <= {outcome["steps"] for outcome in result["outcomes"]}  # the longest episodes are not dropped


def test_the_confidence_interval_is_wilsons():
    result = evaluate(policy="expert", env="toy_envs:Colors-v0", config="cpu", episodes=10)
    assert result["ci95"] == pytest.approx([10 / (10 + 1.959964**2), 1])


def test_a_crashed_episode_is_repeated(monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "exit")
    monkeypatch.setenv("FAULT_ONCE", str(tmp_path / "failed"))
    options = {"policy": "random", "env": "toy_envs:Faulty-v0", "config": "cpu", "episodes": 9}
    crashed_result = evaluate(**options)
    clean_result = evaluate(**options)
    assert crashed_result["restarts"] == 1
    assert clean_result["restarts"] == 0
    assert crashed_result["outcomes"] == clean_result["outcomes"]


# The command


def test_the_json_flag_prints_one_json_object():
    result = run_eval_command("--policy", "expert", "--env", "miniworld", "--episodes", 3)
    assert (result["episodes"], result["success_rate"], result["invalid_rate"]) == (3, 1, 0)


def test_the_expert_solves_the_example_environment_of_the_docs(lamp_env_id, tmp_path):
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run_eval_command("--policy", "expert", "--env", lamp_env_id, "--config", "cpu", env=variables)
    assert result["success_rate"] == 1


@pytest.mark.parametrize(
    ("env_name", "files"),
    [
        ("my_env:Mine-v0", {"config.py": "MAX_STEPS = 5", "my_env.py": f"from config import MAX_STEPS{REGISTRATION}"}),
        ("envs:Mine-v0", {"envs/__init__.py": f"MAX_STEPS = 5{REGISTRATION}"}),
    ],
    ids=["config-module", "envs-package"],
)
def test_modules_in_the_working_directory_are_not_shadowed_by_vldacs(env_name, files, tmp_path):
    for relative_path, source in files.items():
        path = tmp_path / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    result = run_eval_command("--policy", "random", "--env", env_name, "--episodes", 2, cwd=tmp_path)
    assert (result["env"], result["episodes"], result["max_episode_steps"]) == (env_name, 2, 5)


def test_an_adapter_of_step_0_is_not_scored_as_trained(tmp_path):
    (tmp_path / "config.yaml").write_text("env: numberline")
    (tmp_path / "adapter").mkdir()
    adapter_path = tmp_path / "adapter" / "adapter_model.safetensors"
    safetensors.numpy.save_file({"weight": np.zeros(1)}, adapter_path, {"step": "0"})
    with pytest.raises(UsageError, match=r"saved at step 0.*--policy base"):
        evaluate(tmp_path)
    assert not (tmp_path / "scores").exists()
