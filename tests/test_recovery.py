"""A run is never worse for a command: divergence, changes on resume, restarts, damage and full disks."""

import contextlib
import os
import random
import shutil
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
from helpers import (
    assert_runs_are_identical,
    count_logged_updates,
    make_tiny_config,
    read_jsonl,
    resume_run,
    train_until_interrupted,
    write_settings_file,
)

import vldac
from vldac_lib import checkpoint
from vldac_lib.commands import report
from vldac_lib.errors import RunError, UsageError
from vldac_lib.run_directory import ADAPTER_FILE, read_adapter_step, read_provenance


@pytest.mark.parametrize("total_steps", [48, 96], ids=["last update", "earlier update"])
def test_a_diverged_update_is_discarded_and_the_remedy_applies(total_steps, smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, out=str(tmp_path), epochs=1, minibatch_size=16, total_steps=32, value_lr=0.01)
    vldac.train(config)
    good_adapter = checkpoint.load_adapter(tmp_path)
    with pytest.raises(RunError, match=r"update 3 diverged.*Resume with a lower --lr"):
        resume_run(tmp_path, "--lr", 1e30, "--total-steps", total_steps)
    torch.testing.assert_close(checkpoint.load_adapter(tmp_path), good_adapter, rtol=0, atol=0)

    resume_run(tmp_path, "--lr", 0.005, "--lr-final-ratio", 1)
    assert read_jsonl(tmp_path / "metrics.jsonl")[2]["lr"] == pytest.approx(0.005)
    lr_changes = [change for change in read_provenance(tmp_path)["changes"] if change["setting"] == "lr"]
    assert [(change["step"], change["from"], change["to"]) for change in lr_changes] == [
        (32, 0.01, 1e30),
        (32, 1e30, 0.005),
    ]


def test_a_diverged_value_head_is_discarded(smolvlm, tmp_path):
    with pytest.raises(RunError, match="update 1 diverged"):
        vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), epochs=1, minibatch_size=16, value_lr=1e38))
    assert not checkpoint.load_checkpoint(tmp_path)["policy"]["value"]["mlp.2.weight"].any()


def test_an_overlong_observation_ends_only_its_episode(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, env="toy_envs:LongText-v0", out=str(tmp_path), total_steps=96))
    episodes = read_jsonl(tmp_path / "episodes.jsonl")
    outcomes = {(episode["seed"] % 2, episode["steps"], episode["success"]) for episode in episodes}
    assert outcomes == {(0, 4, False), (1, 6, True)}
    overlong_count = sum(line["overlong_prompts"] for line in read_jsonl(tmp_path / "metrics.jsonl"))
    assert overlong_count == sum(episode["steps"] == 4 for episode in episodes)
    assert [outcome["steps"] for outcome in vldac.evaluate(tmp_path, episodes=4)["outcomes"]] == [4, 6, 4, 6]


def test_a_run_stops_if_no_prompt_fits(smolvlm, tmp_path):
    with pytest.raises(RunError, match="context of 2048 tokens"):
        vldac.train(make_tiny_config(smolvlm, env="toy_envs:AlwaysLongText-v0", out=str(tmp_path)))


def test_the_original_command_resumes_and_takes_a_moved_model(smolvlm, make_random_model, tmp_path):
    model_directory = shutil.copytree(smolvlm, tmp_path / "model")
    run_directory = tmp_path / "run"
    settings_path = write_settings_file(make_tiny_config(str(model_directory), total_steps=32), tmp_path)
    command = ["--config", f"cpu,{settings_path}", "--out", str(run_directory), "--gamma", "0.5"]
    vldac.main(command)
    vldac.main([*command, "--resume", str(run_directory), "--total-steps", "48"])

    moved_directory = model_directory.rename(tmp_path / "moved")
    resume_run(run_directory, "--model", moved_directory, "--total-steps", 64)
    assert count_logged_updates(run_directory) == 4
    assert str(moved_directory) in (run_directory / "adapter" / "adapter_config.json").read_text()

    weights_path = moved_directory / "model.safetensors"
    other_weights = {key: 2 * weight for key, weight in safetensors.torch.load_file(weights_path).items()}
    safetensors.torch.save_file(other_weights, weights_path, {"format": "pt"})
    with pytest.raises(UsageError, match="has other weights"):
        resume_run(run_directory)


def test_one_command_starts_continues_and_finishes_a_run(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, env="toy_envs:LongColors-v0", lr_decay_updates=None)
    expected_directory = vldac.train(replace(config, out=str(tmp_path / "expected")))
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    (run_directory / ".lock").touch()  # as after a kill during start-up

    command = ["--config", str(write_settings_file(config, tmp_path)), "--out", str(run_directory), "--auto-resume"]
    train_until_interrupted(replace(config, out=str(run_directory), auto_resume=True), 2)
    for _ in range(2):
        vldac.main(command)
        assert_runs_are_identical(expected_directory, run_directory)


def test_a_partial_last_line_is_dropped_before_logging_continues(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), total_steps=32))
    metrics_path = tmp_path / "metrics.jsonl"
    metrics_path.write_bytes(metrics_path.read_bytes()[:-20])
    resume_run(tmp_path, "--total-steps", 48)
    assert [line["update"] for line in read_jsonl(metrics_path)] == [1, 3]
    report.main([str(tmp_path)])


class SimulatedKill(BaseException):
    pass


@contextlib.contextmanager
def kill_at_file_replacement(replacement_count):
    """From the given atomic file replacement on, nothing reaches the disk, as after kill -9."""
    remaining_counts = iter(range(replacement_count))
    replace_file = os.replace

    def replace_or_kill(*args, **kwargs):
        if next(remaining_counts, None) is None:
            raise SimulatedKill
        replace_file(*args, **kwargs)

    with mock.patch("pathlib.Path.replace", replace_or_kill), contextlib.suppress(SimulatedKill):
        yield


def damage_file(path, rng):
    kind = rng.choice(["delete", "truncate", "empty", "overwrite"])
    if kind == "delete":
        path.unlink()
    elif kind == "overwrite":
        path.write_bytes(rng.randbytes(path.stat().st_size))
    else:
        os.truncate(path, path.stat().st_size // 2 if kind == "truncate" else 0)


def find_trained_adapters(run_directory):
    """Return the adapters that can still be read from the run, by step."""
    adapters = {}
    with contextlib.suppress(UsageError):
        adapters[read_adapter_step(run_directory)] = checkpoint.load_adapter(run_directory)
    with contextlib.suppress(UsageError):
        if state := checkpoint.load_checkpoint(run_directory):
            adapters[state["collector"]["steps"]] = state["policy"]["adapters"]
    return adapters


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 10))])
def test_no_sequence_of_kills_damage_and_commands_loses_a_trained_adapter(seed, smolvlm, tmp_path):
    rng = random.Random(seed)
    config = make_tiny_config(smolvlm, num_envs=2, rollout_steps=2, warmup_updates=0, checkpoint_seconds=0)
    reference = vldac.train(replace(config, out=str(tmp_path / "reference"), total_steps=48, save_every=4))
    run_directory = tmp_path / "run"
    settings_path = write_settings_file(config, tmp_path)

    def train(total_steps):
        flags = ["--config", settings_path, "--out", run_directory, "--auto-resume", "--total-steps", total_steps]
        vldac.main(list(map(str, flags)))

    train(4)
    secured_step = 4
    is_damaged = False
    for total_steps in range(8, 49, 8):
        action = rng.choice(["train", "kill", "kill", "damage", "damage", "evaluate"])
        if action == "damage" and not is_damaged:
            names = [ADAPTER_FILE, "checkpoint/state.pt", "config.yaml", "metrics.jsonl", "adapter/adapter_config.json"]
            damage_file(run_directory / rng.choice(names), rng)
            is_damaged = True
        try:
            if action == "evaluate":
                vldac.evaluate(run_directory, episodes=1)
            elif action == "kill":
                with kill_at_file_replacement(rng.randrange(20)):
                    train(total_steps)
            else:
                train(total_steps)
                is_damaged = False
        except UsageError:
            assert is_damaged

        adapters = find_trained_adapters(run_directory)
        assert max(adapters) >= secured_step
        for step, adapter in adapters.items():
            torch.testing.assert_close(adapter, checkpoint.load_adapter(reference, str(step)), rtol=0, atol=0)
        secured_step = min(adapters)  # one further damaged file may take the newer copy


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", directory], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@contextlib.contextmanager
def fill_disk(directory):
    path = directory / "filler"
    with contextlib.suppress(OSError):
        path.write_bytes(bytes(8 * 2**20))
    yield
    path.unlink()


def test_a_full_disk_gives_a_message_and_the_same_command_works_later(smolvlm, small_disk, tmp_path):
    config = make_tiny_config(smolvlm, out=str(small_disk / "run"), auto_resume=True)
    with fill_disk(small_disk), pytest.raises(RunError, match="is its disk full"):
        vldac.train(config)
    train_until_interrupted(config, 2)
    with fill_disk(small_disk), pytest.raises(RunError, match="is its disk full"):
        vldac.train(config)
    assert read_adapter_step(small_disk / "run") == 32
    assert_runs_are_identical(vldac.train(config), vldac.train(replace(config, out=str(tmp_path / "expected"))))
