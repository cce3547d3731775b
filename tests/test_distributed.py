"""Two CPU ranks under torchrun: on one node, and as two nodes on the loopback interface."""

import re

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    WHITENED,
    assert_runs_are_identical,
    count_logged_updates,
    make_tiny_config,
    read_jsonl,
    resume_run,
    start_two_ranks,
    wait_for_success,
    wait_until,
    write_settings_file,
)
from rank_gradient import compute_minibatch_gradients

from vldac_lib import checkpoint
from vldac_lib.distributed import GLOO_TIMEOUT, ProcessGroup
from vldac_lib.envs import REGISTRY

NUM_ENVS = 5
STEPS_PER_UPDATE = 20
EPISODE_LENGTH = 7


@pytest.fixture
def config_flags(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, env="toy_envs:LongColors-v0", reply="thoughts", num_envs=NUM_ENVS, **WHITENED)
    return ["--config", write_settings_file(config, tmp_path)]


def load_identical_rank_files(directory, stem):
    """Return the tensors that both ranks saved, which must be equal bit for bit."""
    main_tensors = torch.load(directory / f"{stem}-0.pt")
    torch.testing.assert_close(torch.load(directory / f"{stem}-1.pt"), main_tensors, rtol=0, atol=0)
    return main_tensors


def kill_second_rank(launchers):
    """Kill rank 1, and check that the whole job then fails and leaves no process."""
    descendants = []
    for launcher in launchers:
        descendants += psutil.Process(launcher.pid).children(recursive=True)
    trainers = [process for process in descendants if "--out" in process.cmdline()]
    (second_rank,) = [process for process in trainers if process.environ().get("RANK") == "1"]
    second_rank.kill()

    for launcher in launchers:
        launcher.communicate(timeout=90)
        assert launcher.returncode != 0
    _, remaining_processes = psutil.wait_procs(descendants, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining_processes)


@pytest.mark.parametrize("node_count", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_two_ranks_compute_the_single_process_gradient(node_count, smolvlm, tmp_path):
    wait_for_success(*start_two_ranks(node_count, "rank_gradient.py", smolvlm, tmp_path))
    actual = load_identical_rank_files(tmp_path, "gradients")
    expected = compute_minibatch_gradients(smolvlm, ProcessGroup())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert min(gradient.norm() for gradient in actual) > 0.1


@pytest.mark.parametrize("node_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_killed_rank_ends_the_job_which_resumes_exactly_with_equal_weights_on_all_ranks(
    node_count, config_flags, tmp_path
):
    script = ROOT / "vldac.py"
    killed_directory = tmp_path / "killed"
    launchers = start_two_ranks(node_count, script, *config_flags, "--out", killed_directory, "--total-steps", 10**6)
    wait_until(lambda: count_logged_updates(killed_directory) >= 2, launchers[0])
    kill_second_rank(launchers)
    saved_update_count = checkpoint.load_checkpoint(killed_directory)["progress"]["update"]
    assert saved_update_count >= max(1, count_logged_updates(killed_directory) - 1)

    total_steps = STEPS_PER_UPDATE * (saved_update_count + 2)
    wait_for_success(*start_two_ranks(node_count, script, "--resume", killed_directory, "--total-steps", total_steps))
    whole_directory = tmp_path / "whole"
    flags = [*config_flags, "--out", whole_directory, "--total-steps", total_steps]
    stdout = wait_for_success(*start_two_ranks(node_count, "rank_probe.py", tmp_path, *flags))
    assert stdout.count("Run directory") == 1
    assert_runs_are_identical(killed_directory, whole_directory)
    weights = load_identical_rank_files(tmp_path, "weights")
    assert all(weight.any() for weight in weights["adapters"].values())

    # A single process continues the run, and neither loses nor repeats an episode of any rank.
    total_steps += 2 * STEPS_PER_UPDATE
    resume_run(whole_directory, "--total-steps", total_steps)
    logged_steps = [line["step"] for line in read_jsonl(whole_directory / "metrics.jsonl")]
    assert logged_steps == list(range(STEPS_PER_UPDATE, total_steps + 1, STEPS_PER_UPDATE))
    seeds = [episode["seed"] for episode in read_jsonl(whole_directory / "episodes.jsonl")]
    episodes_per_env = total_steps // NUM_ENVS // EPISODE_LENGTH
    assert len(set(seeds)) == len(seeds) == NUM_ENVS * episodes_per_env


@pytest.mark.slow
def test_a_usage_error_is_printed_once_and_fails_the_job_with_status_2(config_flags):
    (launcher,) = start_two_ranks(1, ROOT / "vldac.py", *config_flags, "--num-envs", 1)
    _, stderr = launcher.communicate(timeout=120)
    assert stderr.count("too few for 2 ranks") == 1
    # torchrun exits with 1 after any failure, and reports the status of the rank that failed first.
    assert launcher.returncode == 1
    assert re.search(r"failed \(exitcode: 2\)", stderr)


def test_ranks_wait_longer_than_any_simulator_may_take_to_start():
    assert GLOO_TIMEOUT.total_seconds() > max(entry.startup_timeout_seconds for entry in REGISTRY.values())
