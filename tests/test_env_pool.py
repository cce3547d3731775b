"""Real simulators in worker processes: start-up errors, isolation, crashes and clean-up."""

import os

import numpy as np
import psutil
import pytest
from helpers import ROOT, make_tiny_config, start_python, wait_for_success
from scripted_agents import make_scripted_collector

from vldac_lib import env_worker, make_env_pool
from vldac_lib.errors import RunError, UsageError


def find_workers():
    workers = []
    for child in psutil.Process().children(recursive=True):
        if env_worker.__file__ in (child.as_dict(["cmdline"])["cmdline"] or ()):
            workers.append(child)
    return workers


def find_simulator_children():
    """Return the processes that the faulty environment started in this test. Other tests may be running too."""
    current_test = os.environ["PYTEST_CURRENT_TEST"]
    children = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        variables = process.info["environ"] or {}
        if process.info["cmdline"] == ["sleep", "600"] and variables.get("PYTEST_CURRENT_TEST") == current_test:
            children.append(process)
    return children


def assert_no_process_remains():
    _, remaining_processes = psutil.wait_procs(find_simulator_children() + find_workers(), timeout=5)
    assert not remaining_processes


def render_first_env(seeds):
    """Return four frames of the first environment, in a worker that runs one environment per seed."""
    with make_env_pool(make_tiny_config(env="miniworld-mazes3", num_envs=len(seeds))) as env_pool:
        frames = [env_pool.reset(dict(enumerate(seeds)))[0].image]
        for action in ("left", "forward", "back"):
            results = env_pool.step(dict.fromkeys(env_pool.env_indices, action))
            frames.append(results[0].image)
    return np.stack(frames)


def test_frames_are_not_blank_and_do_not_depend_on_the_workers_other_environments():
    frames = render_first_env([1])
    assert frames.shape == (4, 60, 80, 3)
    assert all(frame.std() > 10 for frame in frames)
    assert np.array_equal(frames, render_first_env([1, 2, 3]))
    assert not np.array_equal(frames, render_first_env([2]))


def test_a_plain_gymnasium_environment_is_adapted():
    config = make_tiny_config(env="CartPole-v1", num_envs=1)
    with make_env_pool(config) as env_pool:
        (episode,) = make_scripted_collector(config, env_pool, "0").iterate_episodes([0])
    assert env_pool.max_episode_steps == {0: 500}
    assert episode.prompt.actions == ("0", "1")
    assert episode.prompt.images[0].shape == (400, 600, 3)
    assert episode.total_reward == len(episode.transitions)
    assert not episode.observation.success  # the return is far below the reward threshold


def test_workers_do_not_import_torch():
    code = "import sys; from vldac_lib import env_server; env_server.envs.make_env('miniworld-hallway')"
    process = start_python("-c", f"{code}; print('torch' in sys.modules)", cwd=ROOT)
    assert wait_for_success(process) == "False\n"


def test_closing_the_pool_ends_its_workers():
    with make_env_pool(make_tiny_config(workers=2)):
        assert len(find_workers()) == 2
    assert_no_process_remains()


# Start-up errors


@pytest.mark.parametrize(
    ("env_name", "cause"),
    [
        ("minworld", "short name such as miniworld"),
        ("nowhere:Thing-v0", "No module named 'nowhere'"),
        ("Pendulum-v1", "Only Discrete actions"),
        ("toy_envs:FloatImage-v0", "uint8 array of shape .* not float64"),
    ],
)
def test_an_environment_that_cannot_start_is_refused_with_the_cause(env_name, cause):
    with pytest.raises(UsageError, match=cause):
        make_env_pool(make_tiny_config(env=env_name))
    assert_no_process_remains()


def test_missing_opengl_is_reported_with_its_remedy(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "none")
    with pytest.raises(UsageError, match="apt-get install -y libegl1"):
        make_env_pool(make_tiny_config(env="miniworld"))


# Crashes


@pytest.mark.parametrize("fault", ["exit", "hang", "raise"])
def test_a_crash_is_counted_and_ends_a_segment_without_terminating_the_episode(fault, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setenv("FAULT_ONCE", str(tmp_path / "failed"))
    config = make_tiny_config(env="toy_envs:AlwaysFaulty-v0", num_envs=2, env_timeout=1)
    with make_env_pool(config) as env_pool:
        rollout = make_scripted_collector(config, env_pool, "left").collect_steps(6)
    assert env_pool.restart_count == 1
    assert not rollout.finished_episodes

    # Both environments share the worker, so both restart after two steps.
    assert [transition.env_index for transition in rollout.transitions] == [0] * 5 + [1] * 5
    assert [prompt.text.split()[1] for prompt in rollout.next_prompts] == list("12123") * 2
    assert rollout.segment_ends == [False, True, False, False, True] * 2
    assert not any(rollout.terminated)
    assert all(transition.reward == 1 for transition in rollout.transitions)
    assert_no_process_remains()


@pytest.mark.parametrize(
    ("fault", "cause"), [("exit", "status 7"), ("hang", "no answer"), ("raise", "simulated failure")]
)
def test_repeated_crashes_raise_an_error_with_the_cause_and_leave_no_process(fault, cause, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    config = make_tiny_config(env="toy_envs:AlwaysFaulty-v0", env_timeout=0.5)
    with pytest.raises(RunError, match=f"AlwaysFaulty-v0 failed 5 times.*{cause}"), make_env_pool(config) as env_pool:
        make_scripted_collector(config, env_pool, "left").collect_steps(99)
    assert_no_process_remains()


def test_a_working_environment_in_a_mixture_does_not_hide_a_broken_one(monkeypatch):
    monkeypatch.setenv("FAULT", "raise")
    config = make_tiny_config(env="toy_envs:Colors-v0,toy_envs:AlwaysFaulty-v0", num_envs=2)
    message = "the environment toy_envs:AlwaysFaulty-v0 failed 5 times"
    with pytest.raises(RunError, match=message), make_env_pool(config) as env_pool:
        make_scripted_collector(config, env_pool, "left").collect_steps(30)
