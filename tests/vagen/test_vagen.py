"""VAGEN's estimators, by computed examples and by their properties, and the script from end to end."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    make_perturbed_policy,
    make_tiny_config,
    read_jsonl,
    resume_run,
    start_two_ranks,
    wait_for_success,
    write_settings_file,
)

import vldac_lib as lib
from vldac_lib import checkpoint
from vldac_lib.commands import vagen
from vldac_lib.samplers import TransformersSampler
from vldac_lib.vagen import rule_judge
from vldac_lib.vagen.estimators import (
    TokenTrajectories,
    compute_bi_level_gae,
    compute_mixed_gae,
    compute_token_gae,
    compute_turn_gae,
)

ESTIMATORS = {
    "bi-level": lambda trajectories: compute_bi_level_gae(trajectories, 0.9, 0.8, 0.99, 0.7),
    "token": lambda trajectories: compute_token_gae(trajectories, 0.99, 0.7),
    "turn": lambda trajectories: compute_turn_gae(trajectories, 0.9, 0.8)[0],
    "mixed": lambda trajectories: compute_mixed_gae(trajectories, 0.9, 0.8),
}


def make_vagen_config(model, **settings):
    defaults = {"format": "world-modelling", "reply": "thoughts", "env": "sokoban-vagen", "total_steps": 36}
    return make_tiny_config(model, vagen.Config, **defaults | settings)


# Estimators


def make_two_turn_episode(kl_penalties):
    return TokenTrajectories(
        values=torch.tensor([0.1, 0.2, 0.3, 0.4]),
        kl_penalties=torch.tensor(kl_penalties),
        turn_lengths=torch.tensor([2, 2]),
        rewards=torch.tensor([0.5, 1.0]),
        episode_ends=torch.tensor([False, True]),
    )


def make_random_episode(seed):
    torch.manual_seed(seed)
    turn_count = 1 + seed % 4
    turn_lengths = torch.randint(1, 6, (turn_count,))
    values, kl_penalties = torch.randn(2, int(turn_lengths.sum()))
    episode_ends = torch.arange(turn_count) == turn_count - 1
    return TokenTrajectories(values, kl_penalties, turn_lengths, torch.randn(turn_count), episode_ends)


def test_estimators_match_computed_examples():
    episode = make_two_turn_episode(kl_penalties=[0.0] * 4)
    assert compute_bi_level_gae(episode, 0.95, 1, 1, 1).tolist() == pytest.approx([1.35, 1.25, 0.7, 0.6])
    assert compute_mixed_gae(episode, 0.95, 0.95).tolist() == pytest.approx([1.33756, 1.23756, 0.7, 0.6], abs=1e-5)
    assert compute_token_gae(episode, 1, 1).tolist() == pytest.approx([1.4, 1.3, 1.2, 1.1])
    advantages, returns = compute_turn_gae(episode, 0.95, 1)
    assert advantages.tolist() == pytest.approx([1.35, 1.35, 0.7, 0.7])
    assert returns.tolist() == pytest.approx([1.45, 1.45, 1, 1])


def test_estimators_match_computed_examples_with_kl_penalties():
    episode = make_two_turn_episode(kl_penalties=[0.01, 0.02, 0.03, 0.04])
    assert compute_bi_level_gae(episode, 0.5, 0.5, 0.5, 0.5).tolist() == pytest.approx([0.1525, 0.65, 0.02, 0.6])
    assert compute_token_gae(episode, 1, 0).tolist() == pytest.approx([0.09, 0.08, 0.07, 1.06])


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_advantages_do_not_cross_episode_boundaries(estimator):
    episodes = [make_random_episode(seed) for seed in range(20)]
    concatenated_fields = [torch.cat(tensors) for tensors in zip(*episodes, strict=True)]
    expected = torch.cat([estimator(episode) for episode in episodes])
    torch.testing.assert_close(estimator(TokenTrajectories(*concatenated_fields)), expected)


@pytest.mark.parametrize("seed", range(8))
def test_undiscounted_value_targets_equal_the_reward_to_go(seed):
    episode = make_random_episode(seed)
    episode = episode._replace(kl_penalties=torch.zeros_like(episode.kl_penalties))
    reward_to_go = episode.rewards.flip(0).cumsum(0).flip(0).repeat_interleave(episode.turn_lengths)
    torch.testing.assert_close(compute_bi_level_gae(episode, 1, 1, 1, 1) + episode.values, reward_to_go)
    torch.testing.assert_close(compute_mixed_gae(episode, 1, 1) + episode.values, reward_to_go)
    torch.testing.assert_close(compute_turn_gae(episode, 1, 1)[1], reward_to_go)
    episode_return = episode.rewards.sum().expand(len(episode.values))
    torch.testing.assert_close(compute_token_gae(episode, 1, 1) + episode.values, episode_return)


# Advantages and losses of a batch


def truncate_sampled_tokens(completion, token_count):
    return replace(
        completion,
        sampled_indices=completion.sampled_indices[:token_count],
        allowed_tokens=completion.allowed_tokens[:token_count],
        logprobs=completion.logprobs[:token_count],
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_advantages_and_losses_ignore_observation_length_and_padding(smolvlm, estimator):
    config = make_vagen_config(
        smolvlm,
        env="toy_envs:Counter-v0",
        context="dialogue",
        estimator=estimator,
        token_gamma=0.9,
        token_lambda=0.8,
        kl_coef=0.0,
        max_logprob_gap=1e9,  # the prompts below are not the ones that were sampled from
    )
    policy = make_perturbed_policy(config)
    learner = lib.make_learner(config, policy)
    agent = lib.SamplerAgent(TransformersSampler(policy, cache_dialogues=True))
    with lib.make_env_pool(config) as env_pool:
        collector = lib.make_collector(config, env_pool, agent, vagen.make_prompt_builder(config))
        rollout = collector.collect_groups(group_size=1, min_steps=config.num_envs * config.rollout_steps)
    rewards = [transition.reward for transition in rollout.transitions]

    def make_batch(completions):
        batch = learner.prepare_batch(completions, with_reference=True, with_ref_hidden_states=True)
        return vagen.add_advantages(config, policy, rollout, batch, rewards)

    completions = []
    longer_completions = []
    for index, sampled_completion in enumerate(rollout.completions):
        completion = truncate_sampled_tokens(sampled_completion, index % 7)
        (longer_prompt,) = policy.encode_prompts([replace(completion.source_prompt, text="A wall. " * (index % 9))])
        completions.append(completion)
        longer_completions.append(replace(completion, prompt=longer_prompt, frozen_hidden_states=None))
    batch = make_batch(completions)
    longer_batch = make_batch(longer_completions)
    torch.testing.assert_close(longer_batch.advantages, batch.advantages)
    torch.testing.assert_close(longer_batch.returns, batch.returns)

    losses, metrics = vagen.compute_loss(config, policy, batch)
    separate_losses = [vagen.compute_loss(config, policy, batch[[index]])[0] for index in range(len(batch))]
    torch.testing.assert_close(losses, torch.cat(separate_losses))

    # Before an update every ratio is 1 and every value 0, so the losses are means over the batch's tokens.
    returns = batch.returns[batch.value_mask]
    assert len(returns) == sum(max(1, len(completion.sampled_indices)) for completion in completions)
    torch.testing.assert_close(metrics["policy_loss"].mean(), -batch.advantages[batch.loss_mask].sum() / len(returns))
    torch.testing.assert_close(metrics["value_loss"].mean(), returns.square().mean())


# The script


@pytest.mark.parametrize("estimator", ["bi-level", "grpo"])
def test_training_learns_from_the_image(smolvlm, estimator, tmp_path):
    config = make_vagen_config(
        smolvlm,
        env="toy_envs:Colors-v0",
        format="no-think",
        estimator=estimator,
        group_size=4,
        num_envs=32,
        rollout_steps=1,
        total_steps=1280,
        minibatch_size=16,
        advantage_eps=0.05,
        lr=3e-3,
        kl_coef=0.001,
        out=str(tmp_path),
    )
    assert lib.evaluate(vagen.train(config), episodes=50)["success_rate"] > 0.85


@pytest.mark.parametrize("context", ["dialogue", "summary"])
def test_resumed_run_equals_an_uninterrupted_one(smolvlm, context, tmp_path):
    config = make_vagen_config(smolvlm, context=context, context_tokens=450, rollout_steps=1, max_reply_tokens=3)
    uninterrupted_directory = vagen.train(replace(config, out=str(tmp_path / "uninterrupted")))
    resumed_directory = vagen.train(replace(config, out=str(tmp_path / "resumed"), total_steps=20))
    resume_run(resumed_directory, "--total-steps", 36, script=vagen)

    expected = checkpoint.load_checkpoint(uninterrupted_directory)
    actual = checkpoint.load_checkpoint(resumed_directory)
    torch.testing.assert_close(actual["policy"]["adapters"], expected["policy"]["adapters"], atol=0, rtol=0)
    assert actual["bonuses"] == expected["bonuses"]
    assert len(expected["bonuses"]["perception"]) >= 36


def test_invalid_free_replies_earn_no_bonus_and_the_next_prompt_says_so(smolvlm, tmp_path):
    vagen.train(make_vagen_config(smolvlm, reply="free", context="dialogue", total_steps=12, out=str(tmp_path)))
    all_metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert {(line["invalid_rate"], line["format_bonus"], line["perception_score"]) for line in all_metrics} == {
        (1, 0, None)
    }
    assert "Your last reply was invalid" in next((tmp_path / "episodes").glob("*.json")).read_text()


@pytest.mark.slow
def test_two_ranks_compute_the_same_updates_as_one(smolvlm, tmp_path):
    # With one minibatch per update, the order of the steps, which depends on the number of ranks, has no effect.
    config = make_vagen_config(smolvlm, context="dialogue", epochs=1, minibatch_size=64)
    one_rank_directory = vagen.train(replace(config, out=str(tmp_path / "one")))
    two_rank_directory = tmp_path / "two"
    settings_path = write_settings_file(config, tmp_path)
    wait_for_success(*start_two_ranks(1, vagen.__file__, "--config", settings_path, "--out", two_rank_directory))

    expected_updates = read_jsonl(one_rank_directory / "metrics.jsonl")
    actual_updates = read_jsonl(two_rank_directory / "metrics.jsonl")
    assert actual_updates[-1]["step"] >= 36
    assert actual_updates[-1]["format_bonus"] == pytest.approx(0.5)
    assert actual_updates[-1]["kl"] > 0  # so the policy has been updated
    compared_names = ("step", "episode_return", "perception_bonus", "policy_loss", "value_loss", "kl", "grad_norm")
    for actual, expected in zip(actual_updates, expected_updates, strict=True):
        for name in compared_names:
            assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name

    expected_texts = checkpoint.load_checkpoint(one_rank_directory)["bonuses"]["perception"]
    actual_texts = checkpoint.load_checkpoint(two_rank_directory)["bonuses"]["perception"]
    assert sorted(actual_texts) == sorted(expected_texts)


def test_default_config_is_the_papers_full_method():
    config = lib.parse_config(vagen.Config, ["--env", "sokoban", "--config", "paper"])
    assert config.env == "sokoban-vagen"
    assert config.format == "world-modelling"
    assert config.estimator == "bi-level"
    assert config.context == "dialogue"
    assert vagen.make_judge(config) is rule_judge.score_descriptions


def test_rule_judge_is_refused_outside_the_grids():
    config = lib.parse_config(vagen.Config, ["--env", "numberline", "--judge", "rule"])
    with pytest.raises(lib.UsageError, match="rule judge"):
        vagen.make_judge(config)


def test_tagged_format_is_refused_with_action_replies():
    with pytest.raises(lib.UsageError, match="no-think"):
        lib.parse_config(vagen.Config, ["--reply", "action"])
