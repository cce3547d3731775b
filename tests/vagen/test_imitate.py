"""The supervised start: the expert's demonstrations, and imitate.py from end to end."""

import pytest
from helpers import make_perturbed_policy, make_tiny_config

import vldac_lib as lib
from vldac_lib.commands import imitate
from vldac_lib.vagen.demonstrations import ExpertAgent


@pytest.mark.parametrize("reply_mode", ["action", "thoughts", "free"])
@pytest.mark.parametrize("env", ["toy_envs:Colors-v0", "sokoban-vagen"])
def test_demonstrations_take_the_experts_action_and_train_no_thought_token(smolvlm, reply_mode, env):
    config = make_tiny_config(smolvlm, imitate.Config, env=env, reply=reply_mode, min_reply_tokens=2)
    policy = make_perturbed_policy(config)
    with lib.make_env_pool(config, "expert") as env_pool:
        agent = ExpertAgent(policy, reply_mode)
        collector = lib.make_collector(config, env_pool, agent, imitate.make_prompt_builder(config))
        rollout = collector.collect_steps(config.rollout_steps)
    assert rollout.finished_episodes
    assert all(episode.observation.success for episode in rollout.finished_episodes)

    for completion in rollout.completions:
        assert completion.sampled_indices
        reply = policy.grammar.decode(completion.completion_ids)
        assert policy.reply_format.parse_action(reply, completion.source_prompt.actions)
        if reply_mode == "thoughts":
            thought_length = policy.grammar.count_thought_tokens(completion.completion_ids)
            assert completion.sampled_indices[0] >= thought_length > 2

    batch = lib.make_learner(config, policy).prepare_supervised_batch(rollout.completions[:2])
    losses, _ = imitate.compute_loss(policy, batch)
    assert (losses > 0).all()
    assert (losses < 30).all()


def test_imitation_learns_from_the_image(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, imitate.Config, out=str(tmp_path), total_steps=192, lr=3e-3)
    assert lib.evaluate(imitate.train(config), episodes=100)["success_rate"] > 0.9


def test_tagged_demonstrations_describe_true_states_and_evaluation_reports_f1(smolvlm, tmp_path):
    config = make_tiny_config(
        smolvlm,
        imitate.Config,
        env="frozenlake-vagen",
        format="world-modelling",
        reply="thoughts",
        context="dialogue",
        max_reply_tokens=400,
        total_steps=4,
        out=str(tmp_path),
    )
    imitate.train(config)
    sample_episode = next((tmp_path / "episodes").glob("*.json")).read_text()
    assert "<prediction>goal here" in sample_episode
    assert "<perception>goal here" not in sample_episode

    result = lib.evaluate(tmp_path, policy="expert", episodes=4)
    assert result["success_rate"] == 1
    assert result["f1"]["perception"] == {"mean": 0, "ci95": [0, 0]}  # a scripted reply has empty sections
