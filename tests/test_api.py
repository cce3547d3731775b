"""`import vldac`: configs, training, evaluation and the agent."""

import dataclasses
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import count_logged_updates, make_tiny_config

import vldac
from vldac_lib import checkpoint
from vldac_lib.cli import parse_config
from vldac_lib.commands import vagen
from vldac_lib.envs import EVAL_SEED_START
from vldac_lib.resolve import resolve_config


def run_episode(agent, env, seed):
    observation, info = env.reset(seed=seed)
    agent.reset(seed)
    actions = []
    done = False
    while not done:
        actions.append(agent.act(observation, info))
        observation, _, terminated, truncated, info = env.step(actions[-1])
        done = terminated or truncated
    return actions


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"env": "miniworld"}, "--env miniworld"),
        ({"config": "smoke", "lr": 5e-5, "small_worlds": False}, "--config smoke --lr 5e-5 --no-small-worlds"),
        ({"config": "cpu", "model": "some/other"}, "--config=cpu --model some/other"),
    ],
)
def test_a_config_equals_that_of_the_same_flags(settings, flags):
    assert resolve_config(vldac.Config(**settings)) == parse_config(vldac.Config, flags.split())


def test_an_explicit_default_overrides_the_preset_and_replace_keeps_the_preset(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    config = dataclasses.replace(vldac.Config(temperature=0.2), seed=1)
    assert (config.temperature, config.dtype, config.lora_layers, config.seed) == (0.2, "float32", (11, 16, 17), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": "1e-5"}, "--lr is '1e-5'; it must be float"),
        ({"reply": "json"}, "--reply is 'json'"),
        ({"gamma": 2}, "--gamma is 2"),
        ({"env": "minworld"}, "cannot start"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(settings, message, tmp_path):
    with pytest.raises(vldac.UsageError, match=message):
        vldac.train(vldac.Config(out=tmp_path / "run", **settings))
    assert not list(tmp_path.iterdir())


def test_training_resuming_and_evaluating_work_off_the_main_thread(smolvlm, tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with ThreadPoolExecutor(1) as executor:
        config = make_tiny_config(smolvlm, out=tmp_path, total_steps=np.int64(32), lr=np.float64(0.01))
        run_directory = executor.submit(vldac.train, config).result()
        executor.submit(vldac.train, vldac.Config(resume=run_directory, total_steps=48)).result()
        result = executor.submit(vldac.evaluate, run_directory, episodes=3).result()
    assert (run_directory, count_logged_updates(run_directory)) == (tmp_path, 3)
    assert (result["step"], result["episodes"]) == (48, 3)
    assert [json.loads(path.read_text()) for path in run_directory.glob("scores/*.json")] == [result]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_an_interrupt_saves_the_run_and_raises(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr(vldac, "compute_loss", lambda *_: signal.raise_signal(signal.SIGINT))
    previous_handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        vldac.train(make_tiny_config(smolvlm, out=tmp_path))
    assert checkpoint.load_checkpoint(tmp_path)["progress"]["update"] == 1
    assert signal.getsignal(signal.SIGINT) is previous_handler


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (vldac, {"frames": 3, "temperature": 0.7}),
        (vldac, {"reply": "thoughts"}),
        (vagen, {"reply": "thoughts", "format": "free-think", "context": "summary", "context_tokens": 200}),
    ],
    ids=["frames", "thoughts", "summary"],
)
def test_the_agent_takes_the_actions_of_evaluation(script, settings, smolvlm, tmp_path):
    config = make_tiny_config(
        smolvlm, script.Config, env="toy_envs:LongColors-v0", out=tmp_path / "run", total_steps=32, **settings
    )
    run_directory = script.train(config)
    vldac.evaluate(run_directory, episodes=3, save_episodes=tmp_path / "episodes")

    rng_state = torch.get_rng_state()
    agent = vldac.load_agent(run_directory)
    assert torch.equal(rng_state, torch.get_rng_state())
    env = vldac.make_env("toy_envs:LongColors-v0")
    all_actions = []
    for seed in range(EVAL_SEED_START, EVAL_SEED_START + 3):
        turns = json.loads((tmp_path / "episodes" / f"{seed}.json").read_text())["turns"]
        assert (len(turns) > 7) == ("context" in settings)
        actions = run_episode(agent, env, seed)
        assert actions == [turn["action"] for turn in turns if turn["action"]]
        all_actions += actions
    assert len(all_actions) == 21


def test_the_agent_takes_a_plain_gymnasium_environments_images(smolvlm, tmp_path):
    run_directory = vldac.train(make_tiny_config(smolvlm, env="toy_envs:Plain-v0", out=tmp_path, total_steps=16))
    agent = vldac.load_agent(run_directory)
    values = run_episode(agent, gym.make("toy_envs:Plain-v0"), seed=0)
    names = run_episode(agent, vldac.make_env("toy_envs:Plain-v0"), seed=0)
    assert values == [{"stay": 5, "jump": 6}[name] for name in names]
    with pytest.raises(vldac.UsageError, match=r"vldac.make_env\('toy_envs:Plain-v0'\)"):
        agent.act(3, {})


def test_the_agent_raises_if_no_reply_is_valid(smolvlm, tmp_path):
    agent = vldac.load_agent(vldac.train(make_tiny_config(smolvlm, reply="free", out=tmp_path, total_steps=16)))
    with pytest.raises(vldac.RunError, match="32 invalid replies in a row"):
        agent.act(*vldac.make_env("toy_envs:Colors-v0").reset(seed=0))
