"""The run directory: its logs, checkpoints and adapter, resuming it, and starting another run from it."""

import json
import math
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from helpers import (
    WHITENED,
    assert_runs_are_identical,
    compute_stock_logprobs,
    make_mixed_prompts,
    make_prompt_builder,
    make_tiny_config,
    read_jsonl,
    resume_run,
    sample_completions,
    train_until_interrupted,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vldac
import vldac_lib as lib
from vldac_lib import checkpoint, startup
from vldac_lib.errors import RunError, UsageError
from vldac_lib.run_directory import ADAPTER_FILE, EPISODES_FILE, METRICS_FILE, STATE_FILE


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


# Files and logs


def test_a_run_writes_metrics_sample_episodes_tensorboard_wandb_and_versions(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    vldac.train(make_tiny_config(smolvlm, env="toy_envs:LongColors-v0", out=str(tmp_path), wandb="test"))
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [16, 32, 48, 64]
    assert [line["episode_return"] is None for line in metrics] == [True, False, False, False]
    for name in ("invalid_rate", "policy_loss", "value_loss", "kl", "entropy", "logprob_gap", "steps_per_second"):
        assert all(math.isfinite(line[name]) for line in metrics)

    entropy_events = EventAccumulator(str(tmp_path)).Reload().Scalars("entropy")
    assert [event.value for event in entropy_events] == pytest.approx([line["entropy"] for line in metrics])
    (sample_path,) = tmp_path.glob("episodes/*.json")
    assert len(json.loads(sample_path.read_text())["turns"]) == 7
    assert sample_path.with_suffix(".png").exists()
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    torch_version = torch.__version__.partition("+")[0]
    assert f"torch: {torch_version}" in (tmp_path / "config.yaml").read_text()


def test_the_saved_adapter_reproduces_the_logprobs_in_stock_peft(model, tmp_path):
    config = make_tiny_config(model, out=str(tmp_path), reply="thoughts", **WHITENED)
    vldac.train(config)
    policy = lib.make_policy(config, make_prompt_builder(config))
    policy.load_state_dict(checkpoint.load_checkpoint(tmp_path)["policy"])
    (completion,) = sample_completions(policy, [make_mixed_prompts()[2]])

    base_model = transformers.AutoModelForImageTextToText.from_pretrained(model)
    stock_model = peft.PeftModel.from_pretrained(base_model, tmp_path / "adapter")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "adapter")
    expected, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-3, rtol=0)
    with stock_model.disable_adapter():
        base_logprobs, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
    assert (base_logprobs - expected).abs().max() > 0.01


def test_invalid_replies_cause_one_warning(smolvlm, tmp_path, capsys):
    vldac.train(make_tiny_config(smolvlm, reply="free", out=str(tmp_path), total_steps=32))
    assert capsys.readouterr().err.count("most replies are invalid") == 1
    assert [line["invalid_rate"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 1]


def test_logs_that_cannot_be_written_stop_the_run_with_a_checkpoint(smolvlm, tmp_path, monkeypatch):
    make_policy = lib.make_policy

    def obstruct_logs_and_make_policy(*args):
        (tmp_path / "episodes").write_text("")  # a file at the path of the sample episodes' directory
        return make_policy(*args)

    monkeypatch.setattr(lib, "make_policy", obstruct_logs_and_make_policy)
    with pytest.raises(RunError, match="cannot write the logs"):
        vldac.train(make_tiny_config(smolvlm, out=str(tmp_path)))
    assert checkpoint.load_checkpoint(tmp_path)["progress"]["update"] == 0


def test_a_failed_save_reports_the_step_that_is_on_disk(smolvlm, tmp_path, monkeypatch, capsys):
    save = torch.save

    def save_until_disk_is_full(state, path):
        if state["collector"]["steps"] > 16:
            raise OSError(28, "No space left on device")
        save(state, path)

    monkeypatch.setattr(torch, "save", save_until_disk_is_full)
    with pytest.raises(RunError, match="is its disk full"):
        vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), checkpoint_seconds=0))
    assert "Saved at step 16." in capsys.readouterr().err
    assert checkpoint.load_checkpoint(tmp_path)["collector"]["steps"] == 16


# Resuming


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "miniworld-hallway", "reply": "thoughts", "frames": 3, "max_episode_steps": 11},
        {"env": "toy_envs:LongColors-v0", "warmup_updates": 3, **WHITENED},
    ],
    ids=["miniworld", "whitened"],
)
def test_four_updates_equal_two_plus_two_bit_for_bit(model, settings, tmp_path):
    whole_directory = vldac.train(make_tiny_config(model, out=str(tmp_path / "whole"), total_steps=64, **settings))
    resumed_directory = train_until_interrupted(make_tiny_config(model, out=str(tmp_path / "resumed"), **settings), 2)
    resume_run(resumed_directory, "--total-steps", 64)
    assert_runs_are_identical(whole_directory, resumed_directory)
    assert len(read_jsonl(whole_directory / "metrics.jsonl")) == 4


def test_a_run_is_never_overwritten_or_reconfigured(smolvlm, tmp_path, monkeypatch):
    config = make_tiny_config(smolvlm, out=str(tmp_path), total_steps=16)
    vldac.train(config)
    expected_files = read_all_files(tmp_path)

    with pytest.raises(UsageError, match="already in use"):
        vldac.main(["--out", str(tmp_path)])
    with pytest.raises(UsageError, match="cannot change --gamma"):
        resume_run(tmp_path, "--gamma", 0.5)
    locking_run = lib.start_run(vldac.Config(resume=tmp_path), vldac.__file__, vldac.make_prompt_builder)
    with locking_run, pytest.raises(UsageError, match="another run"):
        resume_run(tmp_path)
    # Two runs that start at the same time both find the directory empty.
    monkeypatch.setattr(startup, "_check_output_directory", lambda out: None)
    with pytest.raises(UsageError, match="another run"):
        vldac.train(config)
    assert read_all_files(tmp_path) == expected_files


def test_a_newer_or_damaged_checkpoint_is_refused(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), total_steps=16))
    state_path = tmp_path / STATE_FILE
    intact_bytes = state_path.read_bytes()

    torch.save({"format": 99}, state_path)
    with pytest.raises(UsageError, match="format 99"):
        resume_run(tmp_path)
    state_path.write_bytes(intact_bytes[:999])
    with pytest.raises(UsageError, match="damaged"):
        resume_run(tmp_path)


def test_resuming_without_the_checkpoint_is_refused_and_changes_no_file(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), total_steps=32))
    shutil.rmtree(tmp_path / "checkpoint")
    expected_files = read_all_files(tmp_path)
    assert all(expected_files[tmp_path / name] for name in (ADAPTER_FILE, METRICS_FILE, EPISODES_FILE))

    with pytest.raises(UsageError, match=r"checkpoint/state\.pt is missing.*--init"):
        resume_run(tmp_path, "--total-steps", 64)
    assert read_all_files(tmp_path) == expected_files


# Starting from another run


def test_a_run_starts_from_another_runs_adapter_and_keeps_it_as_its_reference(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, **WHITENED)
    init_directory = vldac.train(replace(config, out=str(tmp_path / "init"), seed=1))
    with pytest.raises(UsageError, match="--lora-alpha 32, and this run 8"):
        vldac.main(["--config", f"{init_directory}/config.yaml", "--init", str(init_directory), "--lora-alpha", "8"])

    config = replace(config, init=str(init_directory), epochs=1, minibatch_size=16)
    whole_directory = vldac.train(replace(config, out=str(tmp_path / "whole")))
    resumed_directory = train_until_interrupted(replace(config, out=str(tmp_path / "resumed")), 1)  # only the warm-up
    initial_adapter = checkpoint.load_adapter(init_directory)
    torch.testing.assert_close(checkpoint.load_adapter(resumed_directory), initial_adapter, rtol=0, atol=0)

    shutil.rmtree(init_directory)
    resume_run(resumed_directory, "--total-steps", 48)
    resume_run(resumed_directory, "--total-steps", 64)
    assert_runs_are_identical(whole_directory, resumed_directory)
    kl_by_update = [line["kl"] for line in read_jsonl(whole_directory / "metrics.jsonl")]
    assert kl_by_update[1] == 0
    assert kl_by_update[2] > 0
