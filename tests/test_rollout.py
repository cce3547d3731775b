"""The episode loop: seeds, invalid replies, what an agent may see, replay, and groups."""

from collections import defaultdict
from operator import attrgetter

from helpers import make_prompt_builder, make_tiny_config
from scripted_agents import make_scripted_collector

import vldac
from vldac_lib import make_collector, make_env_pool
from vldac_lib.envs import EVAL_SEED_START
from vldac_lib.rollout import ScriptedReply


def run_episode(config, env_pool, *replies, seed, blind=False):
    (episode,) = make_scripted_collector(config, env_pool, *replies, blind=blind).iterate_episodes([seed])
    return episode


def sample_random_replies(episodes, rngs):
    return [ScriptedReply(("left", "right")[rng.integers(2)]) for rng in rngs]


def test_training_never_starts_from_a_held_out_layout():
    config = make_tiny_config(env="miniworld-onerooms6fast", max_episode_steps=1)
    held_out_seeds = range(EVAL_SEED_START, EVAL_SEED_START + 200)
    with make_env_pool(config) as env_pool:
        training_episodes = make_scripted_collector(config, env_pool, "left").collect_steps(50).finished_episodes
        held_out_episodes = list(make_scripted_collector(config, env_pool, "left").iterate_episodes(held_out_seeds))
    assert max(episode.seed for episode in training_episodes) < EVAL_SEED_START
    all_episodes = [*training_episodes, *held_out_episodes]
    first_frames = {episode.transitions[0].prompt.images[0].tobytes() for episode in all_episodes}
    assert len(first_frames) == 400


def test_an_invalid_reply_costs_a_step_and_a_penalty_so_stalling_earns_less_than_solving():
    config = make_tiny_config(env="toy_envs:Counter-v0", num_envs=1, max_episode_steps=6)
    with make_env_pool(config) as env_pool:
        solved_episode = run_episode(config, env_pool, "left", seed=2)
        slow_episode = run_episode(config, env_pool, "left right", "left", seed=2)
        stalled_episode = run_episode(config, env_pool, "", seed=2)
        invalid_rollout = make_scripted_collector(config, env_pool, "").collect_steps(4)

    prompt_texts = [transition.prompt.text for transition in slow_episode.transitions]
    assert prompt_texts == ["2 0", "2 0", "2 1", "2 1", "2 2", "2 2"]
    episodes = [solved_episode, slow_episode, stalled_episode]
    for episode, expected_return in zip(episodes, [3, 0, -6], strict=True):
        assert sum(vldac.compute_reward(config, transition) for transition in episode.transitions) == expected_return
    assert [episode.total_reward for episode in episodes] == [3, 3, 0]
    assert [episode.observation.success for episode in episodes] == [True, True, False]
    assert [transition.action for transition in invalid_rollout.transitions] == [None] * 4
    assert [vldac.compute_reward(config, transition) for transition in invalid_rollout.transitions] == [-1] * 4


def test_the_state_never_leaves_the_worker_and_blind_frames_are_black():
    config = make_tiny_config(env="toy_envs:LongColors-v0")
    with make_env_pool(config) as env_pool:
        episode = run_episode(config, env_pool, "left", seed=0, blind=True)
    assert "SECRET" not in repr(episode)
    assert [frame.max() for frame in episode.frames] == [0] * 8
    assert episode.prompt.images[0].max() == 0


def test_an_episode_that_does_not_replay_is_replaced_on_resume(capsys):
    config = make_tiny_config(env="toy_envs:Unseeded-v0")
    with make_env_pool(config) as env_pool:
        collector = make_scripted_collector(config, env_pool, "left")
        collector.collect_steps(4)
        resumed_collector = make_scripted_collector(config, env_pool, "left")
        resumed_collector.load_state_dict(collector.state_dict())
        assert "4 episodes did not replay" in capsys.readouterr().err
        assert len(resumed_collector.collect_steps(4).transitions) == 16


# Groups


def test_a_group_finishes_one_task_of_one_environment_and_its_members_sample_independently():
    config = make_tiny_config(env="toy_envs:LongColors-v0,toy_envs:Counter-v0", num_envs=12)
    with make_env_pool(config) as env_pool:
        collector = make_collector(config, env_pool, sample_random_replies, make_prompt_builder(config))
        rollout = collector.collect_groups(group_size=3, min_steps=144)
    assert not collector.active_episodes
    assert collector.step_count == len(rollout.transitions)

    action_sequences_by_group = defaultdict(list)
    episode_transitions = []
    for episode in rollout.finished_episodes:
        actions = tuple(transition.action for transition in episode.transitions)
        action_sequences_by_group[episode.env_name, episode.seed].append(actions)
        episode_transitions += episode.transitions
    get_key = attrgetter("episode_index", "step_index", "action")
    assert list(map(get_key, rollout.transitions)) == list(map(get_key, episode_transitions))
    assert len(action_sequences_by_group) == 8
    for (env_name, _), action_sequences in action_sequences_by_group.items():
        assert len(action_sequences) == 3
        if env_name == "toy_envs:LongColors-v0":
            assert len(set(action_sequences)) > 1


def test_a_group_episode_that_a_crash_interrupted_gives_no_transitions(monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "raise")
    monkeypatch.setenv("FAULT_ONCE", str(tmp_path / "failed"))
    config = make_tiny_config(env="toy_envs:Faulty-v0")
    with make_env_pool(config) as env_pool:
        collector = make_scripted_collector(config, env_pool, "left")
        rollout = collector.collect_groups(group_size=2, min_steps=16)
    assert env_pool.restart_count == 1
    assert len(rollout.transitions) == sum(1 + episode.seed % 7 for episode in rollout.finished_episodes)
    assert len(rollout.transitions) < collector.step_count
