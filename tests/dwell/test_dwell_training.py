"""Whole runs of dwell.py on tiny models: resuming, learning, and the commands that read a run."""

import math
import signal
from dataclasses import replace

import pytest
import torch
from helpers import (
    assert_runs_are_identical,
    count_logged_updates,
    read_jsonl,
    resume_run,
    start_script,
    wait_for_success,
    wait_until,
    write_settings_file,
)
from string_subclass_envs import STRING_TYPES, Corridor

import vldac
from vldac_lib import checkpoint
from vldac_lib.commands import dwell
from vldac_lib.dwell import agent as agent_module
from vldac_lib.envs import validate_step_result
from vldac_lib.errors import UsageError
from vldac_lib.run import Run


def load_all_tensors(run_directory):
    state = checkpoint.load_checkpoint(run_directory)
    del state["policy"]["actions"]
    return [state["policy"], state["learner"]["state"], state["world"]["state"]]


def test_resume_is_exact_from_every_stage(config, tmp_path, monkeypatch):
    """The second run stops at the end of every other update, after any new episodes have reached the replay files."""
    complete_run = dwell.train(replace(config, out=str(tmp_path / "complete")))
    stages = [line["stage"] for line in read_jsonl(complete_run / "metrics.jsonl")]
    assert stages == ["prefill"] * 2 + ["fit"] * 2 + ["warm-up"] + ["ppo"] * 3

    log_update = Run.log_update
    call_count = 0

    def interrupt_every_other_update(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        if call_count % 2 == 0:
            raise KeyboardInterrupt
        log_update(*args, **kwargs)

    monkeypatch.setattr(Run, "log_update", interrupt_every_other_update)
    interrupted_run = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        dwell.train(replace(config, out=str(interrupted_run)))
    for _ in range(len(stages) - 2):
        with pytest.raises(KeyboardInterrupt):
            resume_run(interrupted_run, script=dwell)
    resume_run(interrupted_run, script=dwell)

    assert_runs_are_identical(complete_run, interrupted_run)
    torch.testing.assert_close(load_all_tensors(interrupted_run), load_all_tensors(complete_run), rtol=0, atol=0)
    assert checkpoint.load_checkpoint(interrupted_run)["replay"] == checkpoint.load_checkpoint(complete_run)["replay"]


def test_a_checkpoint_holds_no_simulator_state_and_needs_every_replay_file(config, tmp_path):
    run_directory = dwell.train(replace(config, out=str(tmp_path)))
    for path in (run_directory / "checkpoint").rglob("*.pt"):
        assert b"SECRET" not in path.read_bytes()
    (run_directory / "checkpoint" / "replay" / "000001.pt").write_bytes(b"")
    with pytest.raises(UsageError, match=r"000001\.pt is missing or damaged"):
        resume_run(run_directory, script=dwell)


def test_the_policy_learns_in_imagination_and_the_other_commands_read_its_run(config, tmp_path):
    config = replace(
        config,
        env="toy_envs:Colors-v0",
        out=str(tmp_path),
        prefill_steps=128,
        total_steps=320,
        num_envs=8,
        fit_updates=4,
        fit_steps=50,
        world_batch=16,
        world_lr=3e-3,
        outcome_coef=3,
        check_every=2,
        starts=32,
        rounds=2,
        minibatch_size=32,
        lr=3e-3,
    )
    run_directory = dwell.train(config)

    assert vldac.evaluate(run_directory, episodes=100)["success_rate"] > 0.9
    assert vldac.evaluate(run_directory, episodes=100, blind=True)["success_rate"] < 0.65
    last_check = [line for line in read_jsonl(run_directory / "metrics.jsonl") if "real_return" in line][-1]
    assert last_check["reward_accuracy"] > 0.9
    assert last_check["imagined_return"] == pytest.approx(last_check["real_return"], abs=0.2)
    with pytest.raises(UsageError, match=r"offers \[-, \+\] as well as \[left, right\]"):
        vldac.evaluate(run_directory, env="numberline", episodes=1)
    assert "dwell on toy_envs:Colors-v0" in (run_directory / "report.html").read_text()

    export = start_script("export.py", run_directory, tmp_path / "merged")
    _, error_output = export.communicate(timeout=120)
    assert export.returncode == 2
    assert "is a run of dwell.py" in error_output


@pytest.mark.parametrize("max_cache_bytes", [agent_module.MAX_CACHE_BYTES, 0])
def test_a_loaded_agent_repeats_the_evaluation_episodes(config, tmp_path, monkeypatch, max_cache_bytes):
    run_directory = dwell.train(replace(config, env="frozenlake", max_episode_steps=8, out=str(tmp_path)))
    outcomes = vldac.evaluate(run_directory, episodes=8)["outcomes"]
    assert max(outcome["steps"] for outcome in outcomes) > 1

    monkeypatch.setattr(agent_module, "MAX_CACHE_BYTES", max_cache_bytes)
    agent = vldac.load_agent(run_directory)
    with vldac.make_env("frozenlake", max_episode_steps=8) as env:
        for outcome in outcomes:
            observation, info = env.reset(seed=outcome["seed"])
            agent.reset(seed=outcome["seed"])
            rewards = []
            done = False
            while not done:
                observation, reward, terminated, truncated, info = env.step(agent.act(observation, info))
                rewards.append(reward)
                done = terminated or truncated
            assert len(rewards) == outcome["steps"]
            assert sum(rewards) == pytest.approx(outcome["return"])


@pytest.mark.parametrize("preset", ["dwell-no-grounding", "dwell-no-dynamics", "dwell-frozen"])
def test_the_ablations_train_on_a_text_environment(config, tmp_path, preset):
    settings_path = write_settings_file(replace(config, env="toy_envs:Counter-v0", total_steps=41), tmp_path)
    dwell.main(["--config", f"{settings_path},{preset}", "--out", str(tmp_path / "run")])
    *_, fit_metrics, _, ppo_metrics = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert ppo_metrics["stage"] == "ppo"  # although the prefill has used all of total_steps
    assert ("grounding_loss" in fit_metrics) == (preset != "dwell-no-grounding")
    assert ("dynamics_loss" in ppo_metrics) == (preset != "dwell-frozen")


def test_training_in_bfloat16_with_a_video_teacher_gives_finite_losses(
    config, make_random_model, make_random_teacher, tmp_path
):
    config = replace(config, model=make_random_model("qwen2_vl"), teacher=make_random_teacher("vjepa2"))
    run_directory = dwell.train(replace(config, dtype="bfloat16", total_steps=41, out=str(tmp_path)))
    last_metrics = read_jsonl(run_directory / "metrics.jsonl")[-1]
    for name in ("grounding_loss", "dynamics_loss", "policy_loss"):
        assert math.isfinite(last_metrics[name])


@pytest.mark.parametrize("env_name", STRING_TYPES)
def test_string_subclasses_are_converted_to_their_plain_values(env_name):
    result = validate_step_result(*Corridor(STRING_TYPES[env_name]).reset())
    strings = [*result.actions, result.task, result.text]
    assert strings == ["left", "right", "Go left.", "A corridor."]
    assert {type(string) for string in strings} == {str}


@pytest.mark.parametrize("env_name", STRING_TYPES)
def test_a_run_on_string_subclasses_resumes_and_is_evaluated(config, tmp_path, env_name):
    env = f"string_subclass_envs:{env_name}-v0"
    run_directory = dwell.train(replace(config, env=env, total_steps=41, out=str(tmp_path)))
    update_count = count_logged_updates(run_directory)
    resume_run(run_directory, "--total-steps", 70, script=dwell)
    assert count_logged_updates(run_directory) > update_count
    assert len(vldac.evaluate(run_directory, episodes=2)["outcomes"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("env", ["frozenlake", "babyai", "miniworld"])
def test_the_smoke_preset_resumes_after_sigterm_and_is_evaluated(env, tmp_path):
    process = start_script("dwell.py", "--env", env, "--config", "smoke", "--out", tmp_path)
    wait_until(lambda: count_logged_updates(tmp_path), process)
    process.send_signal(signal.SIGTERM)
    _, error_output = process.communicate()
    assert "Saved at step" in error_output
    wait_for_success(start_script("dwell.py", "--resume", tmp_path))
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["stage"] == "ppo"
    assert "over 2 episodes" in wait_for_success(start_script("eval.py", tmp_path, "--episodes", 2))
