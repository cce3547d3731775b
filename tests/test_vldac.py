"""The training script's own functions, on a tiny model: advantages, losses, and learning from end to end."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    WHITENED,
    make_mixed_prompts,
    make_perturbed_policy,
    make_prompt_builder,
    make_tiny_config,
    read_jsonl,
    resume_run,
    sample_completions,
    train_until_interrupted,
)

import vldac
import vldac_lib as lib
from vldac_lib import checkpoint
from vldac_lib.samplers import TransformersSampler


def collect_batch(config, policy):
    """Return one rollout, and its batch with advantages."""
    agent = lib.SamplerAgent(TransformersSampler(policy))
    with lib.make_env_pool(config) as env_pool:
        collector = lib.make_collector(config, env_pool, agent, make_prompt_builder(config))
        rollout = collector.collect_steps(config.rollout_steps)
    batch = lib.make_learner(config, policy).prepare_batch(rollout.completions, with_reference=config.kl_coef > 0)
    return rollout, vldac.add_advantages(config, policy, rollout, batch)


def make_policy_with_random_values(config):
    policy = make_perturbed_policy(config)
    torch.nn.init.normal_(policy.value_head.mlp[-1].weight)
    return policy


# Advantages and values


def test_truncated_and_cut_off_episodes_bootstrap_from_the_true_next_observation(smolvlm):
    config = make_tiny_config(smolvlm, env="toy_envs:Endless-v0", num_envs=2, rollout_steps=5, gamma=0.5, gae_lambda=1)
    policy = make_policy_with_random_values(config)
    rollout, batch = collect_batch(config, policy)
    step_counters = [prompt.text.split()[1] for prompt in rollout.next_prompts]
    assert step_counters == list("12312") * 2  # no reset is stored as a step

    next_features = policy.compute_value_features(rollout.next_prompts, config.num_envs)
    next_values = policy.value_head(next_features).tolist()
    for start in (0, 5):
        truncation_value = next_values[start + 2]
        cutoff_value = next_values[start + 4]
        assert min(abs(truncation_value), abs(cutoff_value)) > 0.01
        expected = [1.75 + truncation_value / 8, 1.5 + truncation_value / 4, 1 + truncation_value / 2]
        expected += [1.5 + cutoff_value / 4, 1 + cutoff_value / 2]
        assert batch.returns[start : start + 5].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_return_of_a_terminal_step_is_its_reward(smolvlm):
    config = make_tiny_config(smolvlm)
    rollout, batch = collect_batch(config, make_policy_with_random_values(config))
    rewards = [transition.reward for transition in rollout.transitions]
    assert batch.returns.tolist() == pytest.approx(rewards, abs=1e-6)


def test_the_reply_cannot_change_the_value(model):
    policy = make_perturbed_policy(make_tiny_config(model, reply="thoughts"))
    prompt = make_mixed_prompts()[2]
    first, second = sample_completions(policy, [prompt, prompt])
    assert first.completion_ids != second.completion_ids
    (expected,) = policy.compute_value_features([prompt], batch_size=1)
    torch.testing.assert_close(first.value_features, expected)
    torch.testing.assert_close(second.value_features, expected)


# Losses


def test_the_value_loss_has_no_gradient_in_the_adapters(smolvlm):
    config = make_tiny_config(smolvlm)
    policy = make_policy_with_random_values(config)
    _, batch = collect_batch(config, policy)
    _, metrics = vldac.compute_loss(config, policy, batch[[0, 1, 2]])
    metrics["value_loss"].sum().backward()
    assert all(parameter.grad is None for parameter in policy.lora.parameters())
    assert all(parameter.grad.any() for parameter in policy.value_head.parameters())


def test_the_loss_equals_a_worked_example(smolvlm):
    """Two tokens, with ratios 2 and 1 and an advantage of 3. The value is 0 and its target 2."""
    config = make_tiny_config(smolvlm, reply="free", min_reply_tokens=2, max_reply_tokens=2)
    policy = make_perturbed_policy(config)
    completions = sample_completions(policy, make_mixed_prompts()[:1])
    batch = lib.make_learner(config, policy).prepare_batch(completions, with_reference=False)
    logprobs = batch.sampler_logprobs
    old_logprobs = logprobs - logprobs.new_tensor([2, 1]).log()
    batch = batch.with_columns(
        old_logprobs=old_logprobs,
        sampler_logprobs=old_logprobs,
        ref_logprobs=logprobs + logprobs.new_tensor([1, 2]).log(),
        old_values=logprobs.new_tensor([0]),
        returns=logprobs.new_tensor([2]),
        advantages=logprobs.new_tensor([3]),
    )
    loss, _ = vldac.compute_loss(config, policy, batch)
    policy_loss = (-1.1 * 3 - 3) / 2
    kl = (1 - math.log(2)) / 2
    assert loss.item() == pytest.approx(policy_loss + 0.05 * kl + 0.25 * 4, abs=1e-4)


def test_an_external_samplers_drift_is_importance_weighted_up_to_the_limit_and_not_clipped(smolvlm):
    config = make_tiny_config(
        smolvlm, reply="free", min_reply_tokens=3, max_reply_tokens=3, max_logprob_gap=2, kl_coef=0
    )
    policy = make_perturbed_policy(config)
    (completion,) = sample_completions(policy, make_mixed_prompts()[:1])
    drifted_logprobs = torch.tensor(completion.logprobs) - torch.tensor([0.5, 1.5, 5]).log()
    external_completion = replace(
        completion, logprobs=tuple(drifted_logprobs.tolist()), value_features=None, frozen_hidden_states=None
    )
    batch = lib.make_learner(config, policy).prepare_batch([external_completion], with_reference=False)
    assert batch.metrics["logprob_gap"] == pytest.approx(math.log(5), abs=1e-4)
    assert batch.old_logprobs[0].tolist() == pytest.approx(completion.logprobs, abs=1e-4)
    torch.testing.assert_close(batch.value_features[0], completion.value_features, atol=1e-4, rtol=0)

    zeros = batch.old_logprobs.new_zeros(1)
    batch = batch.with_columns(old_values=zeros, returns=zeros, advantages=zeros + 3)
    loss, _ = vldac.compute_loss(config, policy, batch)
    assert loss.item() == pytest.approx(-3 * (0.5 + 1.5 + 2) / 3, abs=1e-3)


def test_the_micro_batch_size_does_not_change_the_gradient(model):
    config = make_tiny_config(model, reply="thoughts", max_reply_tokens=60, temperature=3.0, entropy_coef=0.1)
    policy = make_policy_with_random_values(config)
    rollout, _ = collect_batch(config, policy)
    assert len({len(completion.sampled_indices) for completion in rollout.completions}) > 3

    gradients = []
    for micro_batch_tokens in (1, 200, 10**6):
        learner = lib.make_learner(replace(config, micro_batch_tokens=micro_batch_tokens), policy)
        batch = learner.prepare_batch(rollout.completions, with_reference=True)
        batch = vldac.add_advantages(config, policy, rollout, batch)
        learner.compute_gradients(batch, partial(vldac.compute_loss, config, policy))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learner.parameters]))
    assert gradients[0].norm() > 0.01
    torch.testing.assert_close(gradients[:2], gradients[1:], atol=1e-5, rtol=1e-4)


def test_a_rollout_without_reward_gives_no_gradient(smolvlm):
    config = make_tiny_config(smolvlm, reply="free", invalid_penalty=0, kl_coef=0)
    policy = lib.make_policy(config, make_prompt_builder(config))
    rollout, batch = collect_batch(config, policy)
    assert not any(transition.reward for transition in rollout.transitions)
    assert not batch.advantages.any()
    metrics = lib.make_learner(config, policy).update(batch, partial(vldac.compute_loss, config, policy), 5)
    assert (metrics["policy_loss"], metrics["value_loss"], metrics["grad_norm"]) == (0, 0, 0)


# Training


@pytest.mark.parametrize("settings", [{}, WHITENED], ids=["plain", "whitened"])
def test_the_warmup_trains_the_value_head_and_not_the_policy(smolvlm, settings, tmp_path):
    train_until_interrupted(make_tiny_config(smolvlm, out=str(tmp_path), warmup_updates=2, **settings), 2)
    state = checkpoint.load_checkpoint(tmp_path)["policy"]
    assert not any(weight.any() for name, weight in state["adapters"].items() if "lora_B" in name)
    assert state["value"]["mlp.2.weight"].any()

    resume_run(tmp_path, "--total-steps", 48)
    assert all(weight.any() for weight in checkpoint.load_adapter(tmp_path).values())


def test_the_cpu_preset_takes_a_small_step_where_the_text_varies(tmp_path):
    flags = "--config cpu --env babyai --num-envs 8 --rollout-steps 2 --minibatch-size 8 --warmup-updates 0"
    vldac.main([*flags.split(), "--total-steps", "16", "--out", str(tmp_path)])
    update_kl = read_jsonl(tmp_path / "metrics.jsonl")[0]["update_kl"]
    assert 0 < update_kl < 0.5  # it is 2.8 with adapters at full gain


def test_the_cpu_preset_takes_a_small_step_where_there_are_only_two_images(lamp_env_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--config cpu --image-size 64 --rollout-steps 1 --minibatch-size 8 --warmup-updates 0"
    vldac.main([*flags.split(), "--env", lamp_env_id, "--total-steps", "1", "--out", "run"])
    update_kl = read_jsonl(tmp_path / "run/metrics.jsonl")[0]["update_kl"]
    assert 0 < update_kl < 0.05


@pytest.mark.parametrize(
    "settings",
    [{"lr": 3e-3}, {**WHITENED, "lr": 1e-2, "lora_layers": (), "advantage_eps": 0.05}],
    ids=["plain", "whitened"],
)
def test_a_tiny_model_learns_an_image_task_and_fails_it_blind(model, settings, tmp_path):
    sizes = {"num_envs": 16, "minibatch_size": 32, "total_steps": 1600}
    vldac.train(make_tiny_config(model, out=str(tmp_path), kl_coef=0.005, clip=0.2, **sizes, **settings))
    assert vldac.evaluate(tmp_path)["success_rate"] > 0.9
    assert vldac.evaluate(tmp_path, blind=True)["success_rate"] < 0.65
    assert vldac.evaluate(tmp_path, policy="base")["success_rate"] < 0.7
